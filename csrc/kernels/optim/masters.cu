#include "apex/rules/masters.h"
#include "optim/multi_tensor_reduce.cuh"

using namespace apex;
using ForF16 = Dtypes<APEX_F32, APEX_F16>;
using ForBf16 = Dtypes<APEX_F32, APEX_BF16>;

int32_t apex_reconcile_masters(ApexQueue queue, const ApexTensorLists* lists,
                               const ApexMasters* args, ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    if (reduce<ForF16, ForBf16>(gpu, *lists, CompareMastersRule{{{}, *args}}, workspace)) {
      launch_rule<ForF16, ForBf16>(gpu, *lists, ReconcileMastersRule{{{}, *args}});
    }
  });
}

int32_t apex_publish_masters(ApexQueue queue, const ApexTensorLists* lists, const ApexMasters* args,
                             ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    reduce<ForF16, ForBf16>(gpu, *lists, PublishMastersRule{{{}, *args}}, workspace);
  });
}
