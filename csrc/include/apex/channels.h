/* Passes with a few numbers for each channel: batch norm, and what follows a convolution.
 *
 * The arrays of [outer, channels, inner] share one dtype, fp32 or 16-bit. Channels that come last
 * have an `inner` of 1. Each array of [channels] may have a dtype of its own, or be absent: a scale
 * is then 1, and anything else 0. */
#pragma once

#include "apex/abi.h"

typedef struct {
  int64_t outer, channels, inner; /* all positive */
} ApexChannels;

typedef struct {
  ApexChannels shape;
  ApexArray x, z;                        /* z is optional */
  ApexArray mean, scale, shift, z_scale; /* [channels] */
  const uint8_t* mask;                   /* optional, shaped like x */
  int32_t relu;
} ApexEpilogue;

/* With g = dy, but 0 where y <= 0. */
typedef struct {
  ApexChannels shape;
  ApexArray dy, y, x;             /* y and x are optional */
  ApexArray mean, scale, z_scale; /* [channels] */
  ApexArray dx, dz;               /* optional results: g * scale and g * z_scale */
} ApexGatedSums;

/* y = (x - mean) * scale + shift + z * z_scale, but 0 where the mask is, and then the ReLU. */
APEX_API int32_t apex_epilogue(ApexQueue queue, const ApexEpilogue* args, ApexArray y);

/* Writes [2, channels]: the means, then the biased variances. */
APEX_API int32_t apex_channel_moments(ApexQueue queue, const ApexChannels* shape, ApexArray x,
                                      float* moments, ApexWorkspace* workspace);

/* Writes [2, channels]: the sums of g, then those of g * (x - mean), or zeros without an x. */
APEX_API int32_t apex_gated_sums(ApexQueue queue, const ApexGatedSums* args, float* sums,
                                 ApexWorkspace* workspace);
