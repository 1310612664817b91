#include "apex/rules/adagrad.h"
#include "apex/rules/adam.h"
#include "apex/rules/lamb.h"
#include "apex/rules/legacy_adam.h"
#include "apex/rules/loss_scale.h"
#include "apex/rules/masters.h"
#include "apex/rules/novograd.h"
#include "apex/rules/sgd.h"
#include "launcher.h"

using namespace apex;
using cpu::run, cpu::run_and_copy;

namespace {

// For a rule that may be given master weights, and then one more list for the model.
template <class Rule>
int32_t run_with_model(ApexQueue queue, const ApexTensorLists* lists, const Rule& rule) {
  return lists->lists == Rule::kLists ? run(queue, lists, rule)
                                      : run(queue, lists, WithModel<Rule>{rule});
}

}  // namespace

int32_t apex_adam(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args, double lr,
                  int64_t step) {
  return run(queue, lists, AdamRule{{}, AdamConstants(*args), lr, step});
}

int32_t apex_adam_capturable(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args,
                             const ApexStepState* state) {
  const AdamConstants constants(*args);
  return lists->lists == CapturableAdamRule<true>::kLists
             ? run(queue, lists, CapturableAdamRule<true>{{}, constants, *state})
             : run(queue, lists, CapturableAdamRule<false>{{}, constants, *state});
}

int32_t apex_adam_step(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args,
                       const ApexStepState* state) {
  const CapturableAdamRule<false> rule{{}, AdamConstants(*args), *state, true};
  return run_with_model(queue, lists, rule);
}

int32_t apex_legacy_adam(ApexQueue queue, const ApexTensorLists* lists,
                         const ApexLegacyAdam* args) {
  return run(queue, lists, LegacyAdamRule{{}, *args});
}

int32_t apex_sgd(ApexQueue queue, const ApexTensorLists* lists, const ApexSgd* args) {
  return run_and_copy(queue, lists, SgdRule{{}, *args});
}

int32_t apex_lars_step(ApexQueue queue, const ApexTensorLists* lists, const ApexLarsStep* args) {
  return run_and_copy(queue, lists, LarsRule{{}, *args});
}

int32_t apex_adagrad(ApexQueue queue, const ApexTensorLists* lists, const ApexAdagrad* args) {
  return run(queue, lists, AdagradRule{{}, *args});
}

int32_t apex_novograd(ApexQueue queue, const ApexTensorLists* lists, const ApexNovoGrad* args) {
  return run(queue, lists, NovoGradRule{{}, *args});
}

int32_t apex_lamb_moments(ApexQueue queue, const ApexTensorLists* lists, const ApexLamb* args,
                          ApexWorkspace*) {
  return run_with_model(queue, lists, LambMomentsRule{{{}, *args}});
}

int32_t apex_lamb_move(ApexQueue queue, const ApexTensorLists* lists, const ApexLamb* args) {
  return run_with_model(queue, lists, LambMoveRule{{{}, *args}});
}

int32_t apex_lamb_update(ApexQueue queue, const ApexTensorLists* lists, const ApexLambUpdate* args,
                         ApexWorkspace*) {
  return run(queue, lists, LambUpdateRule{{}, *args});
}

int32_t apex_lamb_apply(ApexQueue queue, const ApexTensorLists* lists, const ApexLambApply* args) {
  return run_and_copy(queue, lists, LambApplyRule{{}, *args});
}

int32_t apex_update_loss_scale(ApexQueue, const ApexLossScale* args) {
  update_loss_scale(*args);
  return 0;
}
