#include "apex/rules/loss_scale.h"
#include "common/runtime.cuh"

namespace apex {
namespace {

__global__ void update_scale(const ApexLossScale state) { update_loss_scale(state); }

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_update_loss_scale(ApexQueue queue, const ApexLossScale* args) {
  return entry_point(queue, [&](const Gpu& gpu) { gpu.launch(update_scale, 1, 1, *args); });
}
