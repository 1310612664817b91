/* Adam with less memory for each weight. Its rounding is in apex/rules/lean_adam.h. */
#pragma once

#include "apex/optimizers.h"

/* Lists: gradient, parameter, first moment, second moment, and perhaps what the weights hold beyond
 * the parameter: fp32 masters, or the int16 remainders of a bf16 parameter, passed as APEX_BF16.
 * The moments are fp32 or bf16, and no tensor is fp64. The gradient is only read. */
typedef struct {
  ApexAdam moments;
  ApexScalar lr, inv_scale;
  int64_t step;
  const int32_t* steps; /* [slots]; replaces step, if not null */
  const int32_t* skip;  /* nothing is written unless this is null or 0 */
  int64_t seed;
  /* [slots], in the host's memory: the index of each shard's first element. Null stands for 0. */
  const int64_t* offsets;
  int32_t stochastic; /* 0: a parameter without a fifth list is rounded to nearest */
} ApexLeanAdam;

APEX_API int32_t apex_lean_adam(ApexQueue queue, const ApexTensorLists* lists,
                                const ApexLeanAdam* args);
