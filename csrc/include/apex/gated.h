/* y = activation(gate) * up, for matrices of one dtype, fp32 or 16-bit. */
#pragma once

#include "apex/abi.h"

enum { APEX_SILU = 0, APEX_GELU = 1, APEX_GELU_TANH = 2 };

/* A matrix whose columns are neighbours. It is absent if its array is. */
typedef struct {
  ApexArray array;
  int64_t row_stride;
} ApexRows;

typedef struct {
  int64_t rows, cols; /* both positive */
  int32_t activation;
  ApexRows gate, up;
  ApexRows y;              /* optional */
  ApexRows dy, dgate, dup; /* optional, together */
} ApexGated;

/* Writes those of y, dgate and dup that are given. */
APEX_API int32_t apex_gated(ApexQueue queue, const ApexGated* gated);
