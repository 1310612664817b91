#include "apex/rules/masters.h"

#include "launcher.h"

using namespace apex;
using cpu::run;

int32_t apex_reconcile_masters(ApexQueue queue, const ApexTensorLists* lists,
                               const ApexMasters* args, ApexWorkspace*) {
  const int32_t status = run(queue, lists, CompareMastersRule{{{}, *args}});
  return status ? status : run(queue, lists, ReconcileMastersRule{{{}, *args}});
}

int32_t apex_publish_masters(ApexQueue queue, const ApexTensorLists* lists, const ApexMasters* args,
                             ApexWorkspace*) {
  return run(queue, lists, PublishMastersRule{{{}, *args}});
}
