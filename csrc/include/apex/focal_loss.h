/* The sigmoid focal loss, summed over a dense matrix of logits. */
#pragma once

#include "apex/abi.h"

/* The scalars on the device are fp64 if the logits are, and otherwise fp32. */
typedef struct {
  int64_t rows, cols;     /* both positive */
  int64_t classes;        /* later columns are padding */
  ApexArray logits;       /* [rows, cols] */
  const int64_t* targets; /* [rows]: the positive column, if any; -2 leaves the row out */
  const void* divisor;    /* a scalar */
  double alpha, gamma, smoothing;
} ApexFocalLoss;

/* Writes the scalar `loss`. */
APEX_API int32_t apex_focal_loss_forward(ApexQueue queue, const ApexFocalLoss* focal, void* loss,
                                         ApexWorkspace* workspace);

/* Writes dlogits, which has the logits' dtype, given the scalar `dloss`. */
APEX_API int32_t apex_focal_loss_backward(ApexQueue queue, const ApexFocalLoss* focal,
                                          const void* dloss, ApexArray dlogits);
