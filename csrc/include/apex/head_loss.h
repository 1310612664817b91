/* The loss of a language model's logits, which their gradient replaces in the same pass. */
#pragma once

#include "apex/abi.h"

/* With z = softcap * tanh(logits / softcap), or the logits if softcap is 0, a row's loss is the
 * cross entropy of z plus z_loss * logsumexp(z)^2. A row with a negative label has no loss and no
 * gradient, and a label past the last column gives a loss of NaN. */
typedef struct {
  int64_t rows, cols; /* both positive */
  ApexArray logits;   /* fp32 or 16-bit, aligned to 16 bytes */
  const int64_t* labels;
  const float* dloss; /* [rows]; if null, the logits stay as they are */
  float* loss;        /* [rows] */
  float smoothing, softcap, z_loss;
} ApexHeadLoss;

APEX_API int32_t apex_head_loss(ApexQueue queue, const ApexHeadLoss* head);
