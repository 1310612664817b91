/* Rotary position embedding of queries and keys at once, for fp32 and 16-bit arrays. */
#pragma once

#include "apex/abi.h"

/* x is [batch, heads, positions, channels] with neighbouring channels, and these are the strides of
 * its other axes. y is dense, as [batch, positions, heads, channels]. */
typedef struct {
  ApexArray x, y;
  int64_t heads, strides[3];
} ApexHeads;

/* Channel j turns with j + rotated / 2, and those from `rotated` on are copied. */
typedef struct {
  int64_t batch, positions, channels, rotated; /* all positive */
  ApexHeads q, k;                              /* of one dtype */
  ApexArray cos, sin;   /* [batch, positions, rotated], both of that dtype or both fp32 */
  int64_t table_stride; /* along the batch, so 0 if it shares its tables */
  int32_t transposed;   /* applies the transpose of the map, as a backward does */
} ApexRopeQk;

APEX_API int32_t apex_rope_qk(ApexQueue queue, const ApexRopeQk* rope);
