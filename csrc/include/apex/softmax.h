/* Softmax and cross entropy over the rows of a dense matrix. The matrices of a call share one
 * dtype, fp32 or 16-bit. They and the mask are aligned to 16 bytes. */
#pragma once

#include "apex/abi.h"

typedef struct {
  int64_t rows, cols; /* both positive */
  float scale;
  int32_t causal; /* row i covers only the columns up to i % cols */
  /* Optional: a byte for each column, not zero where hidden. The rows count through [batch, heads,
   * queries], and the strides of those axes are multiples of cols. */
  const uint8_t* mask;
  int64_t heads, queries, mask_strides[3];
} ApexSoftmax;

/* A hidden position gives 0, even if its whole row is hidden. */
APEX_API int32_t apex_softmax_forward(ApexQueue queue, const ApexSoftmax* softmax, ApexArray x,
                                      ApexArray y);

/* Ignores the mask. */
APEX_API int32_t apex_softmax_backward(ApexQueue queue, const ApexSoftmax* softmax, ApexArray dy,
                                       ApexArray y, ApexArray dx);

/* A row whose label is negative or `ignored` has no loss and no gradient. Any other label past the
 * last column gives a loss of NaN. */
typedef struct {
  int64_t rows, cols; /* both positive */
  ApexArray logits;
  const int64_t* labels;
  float* lse; /* [rows]: the logarithm of the sum of exponentials */
  int64_t ignored;
  float smoothing;
} ApexCrossEntropy;

/* Writes loss and lse. */
APEX_API int32_t apex_cross_entropy_forward(ApexQueue queue, const ApexCrossEntropy* entropy,
                                            float* loss);

APEX_API int32_t apex_cross_entropy_backward(ApexQueue queue, const ApexCrossEntropy* entropy,
                                             const float* dloss, ApexArray dlogits);
