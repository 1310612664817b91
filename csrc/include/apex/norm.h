/* LayerNorm and RMSNorm over the rows of a dense matrix. */
#pragma once

#include "apex/abi.h"

/* Either every array is fp64 or none is. The statistics are fp64 or fp32 to match. */
typedef struct {
  int64_t rows, cols; /* both positive */
  ApexArray weight;   /* [cols], optional */
  ApexArray bias;     /* [cols], optional */
  void* mean;         /* [rows]; null for RMSNorm, and unused in a backward from the output */
  void* invvar;       /* [rows]; if null, a forward writes no statistics */
  double eps;         /* in a backward from the output, the least that a weight counts as */
  int32_t rms;
} ApexNorm;

/* Writes y, mean and invvar. */
APEX_API int32_t apex_norm_forward(ApexQueue queue, const ApexNorm* norm, ApexArray x, ApexArray y);

typedef struct {
  ApexArray dy;
  ApexArray saved; /* the forward's input, or its output if from_output */
  ApexArray dx;
  ApexArray dweight; /* optional */
  ApexArray dbias;   /* optional */
  int32_t from_output;
} ApexNormGradients;

/* Writes dx, dweight and dbias. */
APEX_API int32_t apex_norm_backward(ApexQueue queue, const ApexNorm* norm,
                                    const ApexNormGradients* gradients, ApexWorkspace* workspace);
