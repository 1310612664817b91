#include "apex/rules/scale.h"
#include "cpu_launcher.h"
#include "libapex.h"
#include "operators.h"

namespace apex {
namespace {

void scale(const at::Tensor& flag, at::TensorList in, at::TensorList out, double factor,
           const std::optional<at::Tensor>& device_factor) {
  const TensorLists lists("multi_tensor_scale", {in, out}, ScaleRule::kWrites, flag.device());
  const ApexScale args{factor,
                       device_factor ? lists.scalar<float>(*device_factor, "scale") : nullptr,
                       lists.scalar<int32_t>(flag, "noop_flag")};
  if (lists.device().is_cuda()) {
    GpuCall(lists.device()).run(APEX_KERNEL(apex_scale), lists.get(), &args);
  } else if (lists.device().is_cpu()) {
    run_on_cpu(*lists.get(), ScaleRule{{}, args});
  }
  lists.write_back();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(apex, m) {
  define_operator<scale>(
      m, "scale",
      "(Tensor(a!) flag, Tensor[] sources, Tensor(b!)[] targets, float scale, Tensor? device_scale)"
      " -> ()");
}

}  // namespace apex
