#include "apex/rules/l2norm.h"

#include <ATen/ops/empty.h>

#include <numeric>

#include "cpu_launcher.h"
#include "libapex.h"
#include "operators.h"

namespace apex {
namespace {

void l2norm_on_cpu(const ApexTensorLists& lists, const ApexL2Norm& args) {
  const std::vector<double> sums = run_on_cpu(lists, SquareRule{});
  *args.total = norm_of(std::accumulate(sums.begin(), sums.end(), 0.0), args.flag);
  for (size_t i = 0; args.each && i < sums.size(); ++i) args.each[i] = norm_of(sums[i], args.flag);
}

std::tuple<at::Tensor, at::Tensor> l2norm(const at::Tensor& flag, at::TensorList tensors,
                                          bool per_tensor) {
  const TensorLists lists("multi_tensor_l2norm", {tensors}, SquareRule::kWrites, flag.device());
  int32_t* flag_data = lists.scalar<int32_t>(flag, "noop_flag");
  const auto options = at::TensorOptions(at::kFloat).device(lists.device());
  at::Tensor total = at::empty({1}, options);
  at::Tensor each = at::empty({per_tensor ? int64_t(tensors.size()) : 0}, options);
  if (lists.device().is_meta()) return {total, each};

  const ApexL2Norm args{total.data_ptr<float>(), per_tensor ? each.data_ptr<float>() : nullptr,
                        flag_data};
  if (lists.device().is_cuda()) {
    GpuCall(lists.device()).run_with_workspace(APEX_KERNEL(apex_l2norm), lists.get(), &args);
  } else {
    l2norm_on_cpu(*lists.get(), args);
  }
  return {total, each};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(apex, m) {
  define_operator<l2norm>(
      m, "l2norm", "(Tensor(a!) flag, Tensor[] tensors, bool per_tensor) -> (Tensor, Tensor)");
}

}  // namespace apex
