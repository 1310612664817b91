/* Operators that work on many tensors at once. */
#pragma once

#include "apex/abi.h"

/* Parallel lists of tensors. The tensors of one slot are equally long and pair up by offset.
 * Each may have any dtype. Arithmetic is fp32, or fp64 in a slot that holds an fp64 tensor. */
typedef struct {
  int64_t slots;
  int32_t lists;
  const int64_t* sizes;    /* [slots] */
  const ApexArray* arrays; /* [slots][lists] */
} ApexTensorLists;

/* Lists: in, out. Writes out = in * scale, and sets the flag if an input is not finite. */
typedef struct {
  double scale;
  const float* device_scale; /* replaces scale, if not null */
  int32_t* flag;
} ApexScale;

APEX_API int32_t apex_scale(ApexQueue queue, const ApexTensorLists* lists, const ApexScale* args);

/* Lists: x. Sets the flag if the sum of all squares is not a finite fp32 number. */
typedef struct {
  float* total; /* [1] */
  float* each;  /* [slots], or null */
  int32_t* flag;
} ApexL2Norm;

APEX_API int32_t apex_l2norm(ApexQueue queue, const ApexTensorLists* lists, const ApexL2Norm* args,
                             ApexWorkspace* workspace);

typedef struct {
  double beta1, beta2, eps, weight_decay;
  int32_t decoupled_decay; /* 1: the decay joins the update (AdamW); 0: the gradient */
  int32_t bias_correction;
} ApexAdam;

/* Lists: gradient, parameter, first moment, second moment. The first step is 1. */
APEX_API int32_t apex_adam(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args,
                           double lr, int64_t step);

/* What changes from step to step, in device memory so that a captured graph sees it. */
typedef struct {
  const float* lr;
  const int32_t* step;
  const float* inv_scale;
  const int32_t* skip; /* nothing is written if this is 1 */
} ApexStepState;

/* As apex_adam, after multiplying the gradient by inv_scale in place. A fifth list holds master
 * weights: those are updated, and the parameter receives a rounded copy. */
APEX_API int32_t apex_adam_capturable(ApexQueue queue, const ApexTensorLists* lists,
                                      const ApexAdam* args, const ApexStepState* state);
