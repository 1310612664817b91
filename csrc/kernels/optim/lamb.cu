#include "apex/rules/lamb.h"
#include "optim/multi_tensor_reduce.cuh"

using namespace apex;

int32_t apex_lamb_update(ApexQueue queue, const ApexTensorLists* lists, const ApexLambUpdate* args,
                         ApexWorkspace* workspace) {
  return reduce_rule<Dtypes<APEX_F16, APEX_F32, APEX_F32, APEX_F32, APEX_F16>,
                     Dtypes<APEX_BF16, APEX_F32, APEX_F32, APEX_F32, APEX_BF16>>(
      queue, *lists, LambUpdateRule{{}, *args}, workspace);
}

int32_t apex_lamb_apply(ApexQueue queue, const ApexTensorLists* lists, const ApexLambApply* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const LambApplyRule rule{{}, *args};
    if (lists->lists == rule.kLists) return launch_uniform(gpu, *lists, rule);
    launch_rule<Dtypes<APEX_F32, APEX_F16, APEX_F16>, Dtypes<APEX_F32, APEX_BF16, APEX_BF16>>(
        gpu, *lists, WithCopy<LambApplyRule>{rule});
  });
}
