#include <ATen/ops/copysign.h>

#include <cfloat>

#include "norm.h"

namespace apex {
namespace {

// Views the tensors of one call as a matrix, a row or a column, in the arithmetic dtype.
class NormOperands {
 public:
  NormOperands(const Norm& norm, const at::Tensor& x)
      : rows_(norm.rows(x)), cols_(norm.cols()), type_(norm.arithmetic(x)) {}

  at::Tensor matrix(const at::Tensor& t) const { return as(t, rows_, cols_); }
  at::Tensor row(const at::Tensor& t) const { return as(t, 1, cols_); }
  at::Tensor column(const at::Tensor& t) const { return as(t, rows_, 1); }

  at::Tensor normalised(const at::Tensor& x, const NormStatistics& statistics) const {
    const at::Tensor centred =
        statistics.mean.defined() ? matrix(x).sub(column(statistics.mean)) : matrix(x);
    return centred.mul(column(statistics.invvar));
  }

 private:
  at::Tensor as(const at::Tensor& t, const c10::SymInt& rows, const c10::SymInt& cols) const {
    return t.to(type_).reshape_symint({rows, cols});
  }

  c10::SymInt rows_, cols_;
  at::ScalarType type_;
};

// Undoes the affine step. A weight near zero is raised to eps, so the result stays finite.
at::Tensor normalised_from_output(const Norm& norm, const NormOperands& as, const at::Tensor& y) {
  const at::Tensor shifted =
      norm.bias.defined() ? as.matrix(y).sub(as.row(norm.bias)) : as.matrix(y);
  if (!norm.weight.defined()) return shifted;
  const at::Tensor weight = as.row(norm.weight);
  return shifted.div(
      at::copysign(weight.abs().clamp_min(std::max<double>(norm.eps, FLT_MIN)), weight));
}

}  // namespace

NormStatistics statistics_in_aten(const Norm& norm, const at::Tensor& x) {
  at::Tensor matrix = NormOperands(norm, x).matrix(x), mean;
  if (!norm.rms) {
    mean = matrix.mean(1);
    matrix = matrix.sub(mean.unsqueeze(1));
  }
  return {mean, matrix.square().mean(1).add(norm.eps).rsqrt()};
}

at::Tensor output_in_aten(const Norm& norm, const at::Tensor& x, const NormStatistics& statistics) {
  const NormOperands as(norm, x);
  at::Tensor y = as.normalised(x, statistics);
  if (norm.weight.defined()) y = y.mul(as.row(norm.weight));
  if (norm.bias.defined()) y = y.add(as.row(norm.bias));
  return y.reshape_symint(x.sym_sizes());
}

NormGradients gradients_in_aten(const Norm& norm, const at::Tensor& dy, const at::Tensor& saved,
                                const NormStatistics& statistics, bool from_output,
                                bool parameters) {
  const NormOperands as(norm, saved);
  const at::Tensor n =
      from_output ? normalised_from_output(norm, as, saved) : as.normalised(saved, statistics);
  const at::Tensor d = as.matrix(dy);
  const at::Tensor g = norm.weight.defined() ? d.mul(as.row(norm.weight)) : d;
  at::Tensor dx = g.sub(n.mul(g.mul(n).mean(1, true)));
  if (!norm.rms) dx = dx.sub(g.mean(1, true));

  NormGradients result;
  result.x = dx.mul(as.column(statistics.invvar)).reshape_symint(saved.sym_sizes());
  if (parameters && norm.weight.defined()) result.weight = d.mul(n).sum(0).view_symint(norm.shape);
  if (parameters && norm.bias.defined()) result.bias = d.sum(0).view_symint(norm.shape);
  return result;
}

}  // namespace apex
