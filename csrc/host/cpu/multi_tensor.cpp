#include "apex/rules/l2norm.h"
#include "apex/rules/scale.h"
#include "launcher.h"

using namespace apex;
using cpu::run;

int32_t apex_scale(ApexQueue queue, const ApexTensorLists* lists, const ApexScale* args) {
  return run(queue, lists, ScaleRule{{}, *args});
}

int32_t apex_axpby(ApexQueue queue, const ApexTensorLists* lists, const ApexAxpby* args) {
  return run(queue, lists, AxpbyRule{{}, *args});
}

int32_t apex_l2norm(ApexQueue queue, const ApexTensorLists* lists, const ApexL2Norm* args,
                    ApexWorkspace*) {
  return run(queue, lists, SquareRule{{{}, *args}});
}

int32_t apex_unscale_l2norm(ApexQueue queue, const ApexTensorLists* lists, const ApexL2Norm* args,
                            const float* inv_scale, ApexWorkspace*) {
  return run(queue, lists, SquareRule{{{}, *args}, inv_scale});
}

int32_t apex_l2norm_scale(ApexQueue queue, const ApexTensorLists* lists, const ApexL2Norm* args,
                          ApexScalar scale, ApexWorkspace*) {
  return run(queue, lists, SquareAndScaleRule{{{}, *args}, scale});
}

int32_t apex_running_norms(ApexQueue queue, const ApexTensorLists* lists,
                           const ApexRunningNorms* args, ApexWorkspace*) {
  if (args->largest) return run(queue, lists, RunningMaxRule{{}, *args});
  return run(queue, lists, running_square_rule(*args));
}
