#include "apex/rules/adam.h"
#include "apex/rules/masters.h"
#include "optim/multi_tensor.cuh"

namespace apex {
namespace {

// Tuned for a gradient and parameter of one dtype, followed by the lists of kState.
template <int... kState, class Rule>
void launch_adam(const Gpu& gpu, const ApexTensorLists& lists, const Rule& rule) {
  launch_rule<Dtypes<APEX_F32, APEX_F32, kState...>, Dtypes<APEX_F16, APEX_F16, kState...>,
              Dtypes<APEX_BF16, APEX_BF16, kState...>>(gpu, lists, rule);
}

template <int kModel>
using Mastered = Dtypes<kModel, APEX_F32, APEX_F32, APEX_F32, kModel>;

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_adam(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args, double lr,
                  int64_t step) {
  return entry_point(queue, [&](const Gpu& gpu) {
    launch_adam<APEX_F32, APEX_F32>(gpu, *lists, AdamRule{{}, AdamConstants(*args), lr, step});
  });
}

int32_t apex_adam_capturable(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args,
                             const ApexStepState* state) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const AdamConstants constants(*args);
    if (lists->lists == CapturableAdamRule<true>::kLists) {
      launch_adam<APEX_F32, APEX_F32, APEX_F32>(gpu, *lists,
                                                CapturableAdamRule<true>{{}, constants, *state});
    } else {
      launch_adam<APEX_F32, APEX_F32>(gpu, *lists,
                                      CapturableAdamRule<false>{{}, constants, *state});
    }
  });
}

int32_t apex_adam_step(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args,
                       const ApexStepState* state) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const CapturableAdamRule<false> rule{{}, AdamConstants(*args), *state, true};
    if (lists->lists == rule.kLists) return launch_adam<APEX_F32, APEX_F32>(gpu, *lists, rule);
    launch_rule<Mastered<APEX_F32>, Mastered<APEX_F16>, Mastered<APEX_BF16>>(
        gpu, *lists, WithModel<CapturableAdamRule<false>>{rule});
  });
}
