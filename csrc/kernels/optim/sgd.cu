#include "apex/rules/sgd.h"
#include "optim/multi_tensor.cuh"

namespace apex {
namespace {

// Copying are the Dtypes that get their own kernel when there is a list of copies.
template <class... Copying, class Rule>
int32_t launch_momentum(ApexQueue queue, const ApexTensorLists& lists, const Rule& rule) {
  return entry_point(queue, [&](const Gpu& gpu) {
    if (lists.lists == Rule::kLists) return launch_uniform(gpu, lists, rule);
    launch_rule<Copying...>(gpu, lists, WithCopy<Rule>{rule});
  });
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_sgd(ApexQueue queue, const ApexTensorLists* lists, const ApexSgd* args) {
  return launch_momentum<Dtypes<APEX_F16, APEX_F32, APEX_F32, APEX_F16>,
                         Dtypes<APEX_F32, APEX_F32, APEX_F32, APEX_F16>>(queue, *lists,
                                                                         SgdRule{{}, *args});
}

int32_t apex_lars_step(ApexQueue queue, const ApexTensorLists* lists, const ApexLarsStep* args) {
  return launch_momentum(queue, *lists, LarsRule{{}, *args});
}
