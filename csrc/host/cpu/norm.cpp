// The norms on the CPU. A row stays in the cache between its passes. The parameters' gradients are
// summed by bands of rows, and the bands in order, so no result depends on the number of threads.
#include "apex/norm.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "elements.h"
#include "runtime.h"

namespace apex::cpu {
namespace {

// Fewer elements are not worth another thread.
constexpr int64_t kNormGrain = 16384;
constexpr int64_t kMostBands = 128, kLeastBandRows = 32;

// Sums term(i) in independent lanes, which vectorise, and long rows a piece at a time in double.
template <class A, class Term>
double row_sum(int64_t count, Term term) {
  constexpr int kLanes = 128 / sizeof(A), kPiece = 32 * kLanes;
  double total = 0;
  int64_t i = 0;
  while (i + kLanes <= count) {
    A lanes[kLanes] = {};
    for (const int64_t end = std::min(i + kPiece, count); i + kLanes <= end; i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
    }
    A sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int lane = 0; lane < kLanes / 4; ++lane) {
      sum += (lanes[lane] + lanes[lane + kLanes / 4]) +
             (lanes[lane + kLanes / 2] + lanes[lane + kLanes / 4 * 3]);
    }
    total += sum;
  }
  A rest = 0;
#pragma omp simd reduction(+ : rest)
  for (int64_t j = i; j < count; ++j) rest += term(j);
  return total + rest;
}

template <class A>
std::vector<A> parameter_row(ApexArray array, int64_t cols, A absent) {
  std::vector<A> values(cols, absent);
  if (array.data) read_run(array, 0, cols, values.data());
  return values;
}

template <class A>
struct RowNorm {
  const ApexNorm& norm;
  const std::vector<A> weight = parameter_row<A>(norm.weight, norm.cols, 1);
  const std::vector<A> bias = parameter_row<A>(norm.bias, norm.cols, 0);
};

template <class A>
APEX_VECTORISED void forward_rows(const RowNorm<A>& rows, ApexArray input, ApexArray output,
                                  int64_t first, int64_t last, A* buffer) {
  const ApexNorm& norm = rows.norm;
  const int64_t cols = norm.cols;
  const A *weight = rows.weight.data(), *bias = rows.bias.data();
  for (int64_t row = first; row < last; ++row) {
    const A* x = fetch(input, row * cols, cols, buffer);
    const A mean = norm.rms ? 0 : row_sum<A>(cols, [=](int64_t i) { return x[i]; }) / cols;
    const double squares =
        row_sum<A>(cols, [=](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
    const A invvar = 1 / std::sqrt(A(squares / cols + norm.eps));
    A* y = place_of(output, row * cols, buffer);
#pragma omp simd
    for (int64_t i = 0; i < cols; ++i) y[i] = (x[i] - mean) * invvar * weight[i] + bias[i];
    flush(output, row * cols, cols, buffer);
    if (!norm.invvar) continue;
    if (!norm.rms) static_cast<A*>(norm.mean)[row] = mean;
    static_cast<A*>(norm.invvar)[row] = invvar;
  }
}

template <class A>
void forward(const Threads& threads, const ApexNorm& norm, ApexArray x, ApexArray y) {
  const RowNorm<A> rows{norm};
  threads.for_ranges(norm.rows, kNormGrain / norm.cols + 1, [&](int64_t first, int64_t last) {
    std::vector<A> buffer(norm.cols);
    forward_rows(rows, x, y, first, last, buffer.data());
  });
}

// `undo` turns an output, less its bias, back into the normalised value. `buffer` holds two rows,
// and `sums` the band's gradients of the weight and then the bias.
template <class A>
APEX_VECTORISED void backward_rows(const RowNorm<A>& rows, const ApexNormGradients& arrays,
                                   const A* undo, int64_t first, int64_t last, A* buffer, A* sums) {
  const ApexNorm& norm = rows.norm;
  const int64_t cols = norm.cols;
  const A *weight = rows.weight.data(), *bias = rows.bias.data();
  for (int64_t row = first; row < last; ++row) {
    const A* dy = fetch(arrays.dy, row * cols, cols, buffer + cols);
    const A* x = fetch(arrays.saved, row * cols, cols, buffer);
    const A invvar = static_cast<const A*>(norm.invvar)[row];
    A mean = 0, scale = 1;
    if (arrays.from_output) {
#pragma omp simd
      for (int64_t i = 0; i < cols; ++i) buffer[i] = (x[i] - bias[i]) * undo[i];
      x = buffer;
    } else {
      mean = norm.rms ? 0 : static_cast<const A*>(norm.mean)[row];
      scale = invvar;
    }
    const auto n = [=](int64_t i) { return (x[i] - mean) * scale; };
    const auto g = [=](int64_t i) { return dy[i] * weight[i]; };
    const A slope = row_sum<A>(cols, [=](int64_t i) { return g(i) * n(i); }) / cols;
    const A offset = norm.rms ? 0 : row_sum<A>(cols, g) / cols;
    A* dx = place_of(arrays.dx, row * cols, buffer);
#pragma omp simd
    for (int64_t i = 0; i < cols; ++i) {
      const A normalised = n(i), d = dy[i];
      dx[i] = (g(i) - offset - normalised * slope) * invvar;
      sums[i] += d * normalised;
      sums[cols + i] += d;
    }
    flush(arrays.dx, row * cols, cols, buffer);
  }
}

template <class A>
void backward(const Threads& threads, const ApexNorm& norm, const ApexNormGradients& arrays) {
  const RowNorm<A> rows{norm};
  const int64_t cols = norm.cols;
  std::vector<A> undo(arrays.from_output ? cols : 0, 1);
  // A weight near zero is raised, so the result stays finite.
  const A least = std::max<double>(norm.eps, FLT_MIN);
  for (size_t i = 0; norm.weight.data && i < undo.size(); ++i) {
    undo[i] = 1 / std::copysign(std::max(std::abs(rows.weight[i]), least), rows.weight[i]);
  }

  const int64_t height = std::max(kLeastBandRows, (norm.rows + kMostBands - 1) / kMostBands);
  const int64_t bands = (norm.rows + height - 1) / height;
  std::vector<A> sums(bands * 2 * cols);
  threads.for_ranges(bands, kNormGrain / (height * cols) + 1, [&](int64_t first, int64_t last) {
    std::vector<A> buffer(2 * cols);
    for (int64_t band = first; band < last; ++band) {
      backward_rows(rows, arrays, undo.data(), band * height,
                    std::min((band + 1) * height, norm.rows), buffer.data(),
                    &sums[band * 2 * cols]);
    }
  });
  for (int64_t band = 1; band < bands; ++band) {
    for (int64_t i = 0; i < 2 * cols; ++i) sums[i] += sums[band * 2 * cols + i];
  }
  if (arrays.dweight.data) write_run(arrays.dweight, 0, cols, &sums[0]);
  if (arrays.dbias.data) write_run(arrays.dbias, 0, cols, &sums[cols]);
}

}  // namespace
}  // namespace apex::cpu

using namespace apex::cpu;

int32_t apex_norm_forward(ApexQueue queue, const ApexNorm* norm, ApexArray x, ApexArray y) {
  return entry_point(x, [&](auto zero) { forward<decltype(zero)>(Threads(queue), *norm, x, y); });
}

int32_t apex_norm_backward(ApexQueue queue, const ApexNorm* norm, const ApexNormGradients* arrays,
                           ApexWorkspace*) {
  return entry_point(arrays->dy,
                     [&](auto zero) { backward<decltype(zero)>(Threads(queue), *norm, *arrays); });
}
