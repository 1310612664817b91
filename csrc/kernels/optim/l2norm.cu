#include "apex/rules/l2norm.h"
#include "optim/multi_tensor_reduce.cuh"

using namespace apex;

int32_t apex_l2norm(ApexQueue queue, const ApexTensorLists* lists, const ApexL2Norm* args,
                    ApexWorkspace* workspace) {
  return reduce_rule(queue, *lists, SquareRule{{{}, *args}}, workspace);
}

int32_t apex_unscale_l2norm(ApexQueue queue, const ApexTensorLists* lists, const ApexL2Norm* args,
                            const float* inv_scale, ApexWorkspace* workspace) {
  return reduce_rule(queue, *lists, SquareRule{{{}, *args}, inv_scale}, workspace);
}

int32_t apex_l2norm_scale(ApexQueue queue, const ApexTensorLists* lists, const ApexL2Norm* args,
                          ApexScalar scale, ApexWorkspace* workspace) {
  return reduce_rule(queue, *lists, SquareAndScaleRule{{{}, *args}, scale}, workspace);
}

int32_t apex_running_norms(ApexQueue queue, const ApexTensorLists* lists,
                           const ApexRunningNorms* args, ApexWorkspace* workspace) {
  if (args->largest) return reduce_rule(queue, *lists, RunningMaxRule{{}, *args}, workspace);
  return reduce_rule(queue, *lists, running_square_rule(*args), workspace);
}
