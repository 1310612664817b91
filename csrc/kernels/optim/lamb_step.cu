#include "apex/rules/lamb.h"
#include "apex/rules/masters.h"
#include "optim/multi_tensor_reduce.cuh"

using namespace apex;

namespace {

// The lists of kFirst, the two moments, and for a model with masters its parameters.
template <int... kFirst>
using Plain = Dtypes<kFirst..., APEX_F32, APEX_F32>;
template <int kModel, int... kFirst>
using Mastered = Dtypes<kFirst..., APEX_F32, APEX_F32, APEX_F32, kModel>;

}  // namespace

int32_t apex_lamb_moments(ApexQueue queue, const ApexTensorLists* lists, const ApexLamb* args,
                          ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const LambMomentsRule rule{{{}, *args}};
    if (lists->lists == rule.kLists) {
      reduce<Plain<APEX_F32, APEX_F32>, Plain<APEX_F16, APEX_F16>, Plain<APEX_BF16, APEX_BF16>>(
          gpu, *lists, rule, workspace);
    } else {
      reduce<Mastered<APEX_F16, APEX_F16>, Mastered<APEX_BF16, APEX_BF16>>(
          gpu, *lists, WithModel<LambMomentsRule>{rule}, workspace);
    }
  });
}

int32_t apex_lamb_move(ApexQueue queue, const ApexTensorLists* lists, const ApexLamb* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const LambMoveRule rule{{{}, *args}};
    if (lists->lists == rule.kLists) {
      launch_rule<Plain<APEX_F32>, Plain<APEX_F16>, Plain<APEX_BF16>>(gpu, *lists, rule);
    } else {
      launch_rule<Mastered<APEX_F16>, Mastered<APEX_BF16>>(gpu, *lists,
                                                           WithModel<LambMoveRule>{rule});
    }
  });
}
