/* A norm of the sum of two dense matrices, whose dtypes are fp32 or 16-bit. */
#pragma once

#include "apex/norm.h"

/* A row stays in the registers of one block. */
#define APEX_ADD_NORM_MOST_COLS 8192

typedef struct {
  ApexNorm norm;
  ApexArray sum; /* what is normalised */
  float offset;  /* is added to the weight, if there is one */
} ApexAddNorm;

/* Writes sum = x + residual, y and the statistics. Without a residual, sum is x and is only read.
 */
APEX_API int32_t apex_add_norm_forward(ApexQueue queue, const ApexAddNorm* add_norm, ApexArray x,
                                       ApexArray residual, ApexArray y);

typedef struct {
  ApexArray dy;
  ApexArray dsum; /* optional: the gradient from the sum's other uses */
  ApexArray dx;
  ApexArray dresidual; /* optional: dx in another dtype */
  ApexArray dweight;   /* optional */
  ApexArray dbias;     /* optional */
} ApexAddNormGradients;

/* Writes dx, dresidual, dweight and dbias. */
APEX_API int32_t apex_add_norm_backward(ApexQueue queue, const ApexAddNorm* add_norm,
                                        const ApexAddNormGradients* gradients,
                                        ApexWorkspace* workspace);
