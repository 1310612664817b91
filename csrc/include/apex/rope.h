/* Rotary position embedding, for fp32 and 16-bit arrays. */
#pragma once

#include "apex/abi.h"

/* [positions, batch, heads, channels], with neighbouring channels. */
typedef struct {
  ApexArray array;
  int64_t strides[3];
} ApexRopeTensor;

/* The first `rotated` channels form blocks of 2 * half, in which channel j turns with j + half. */
typedef struct {
  int64_t positions, batch, heads, channels; /* all positive */
  int64_t rotated, half;
  ApexArray table; /* [table_rows, rotated]: cosines, or angles if there are no sines */
  ApexArray sines; /* optional, like table */
  int64_t table_rows;
  /* Optional: [sequences], where along the first axis the position restarts at 0. A position that
   * the table lacks gives NaN, except in the padding from the last start on. */
  const int32_t* starts;
  int64_t sequences;
  int32_t transposed; /* applies the transpose of the map, as a backward does */
} ApexRope;

/* x and y share a dtype. */
APEX_API int32_t apex_rope(ApexQueue queue, const ApexRope* rope, const ApexRopeTensor* x,
                           const ApexRopeTensor* y);
