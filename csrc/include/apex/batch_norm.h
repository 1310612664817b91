/* A batch norm's backward sums by sample; fp32 or 16-bit. channels.h has the general form. */
#pragma once

#include "apex/abi.h"

typedef struct {
  int64_t batch, channels, size; /* all positive */
  ApexArray dy, x;               /* [batch, channels, size] */
  const float* mean;             /* [channels] */
} ApexChannelSums;

/* Writes [2, batch, channels]: the sums of dy, then those of dy * (x - mean). */
APEX_API int32_t apex_channel_sums(ApexQueue queue, const ApexChannelSums* args, float* sums);
