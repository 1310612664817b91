#include "apex/rules/legacy_adam.h"
#include "optim/multi_tensor.cuh"

namespace apex {
namespace {

// The gradient and the copy have the model's dtype, and the rest is fp32.
template <int kModel>
using WithMasters = Dtypes<kModel, APEX_F32, APEX_F32, APEX_F32, kModel>;

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_legacy_adam(ApexQueue queue, const ApexTensorLists* lists,
                         const ApexLegacyAdam* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    launch_rule<WithMasters<APEX_F32>, WithMasters<APEX_F16>, WithMasters<APEX_BF16>>(
        gpu, *lists, LegacyAdamRule{{}, *args});
  });
}
