// Where a row of a softmax lies, how much of it counts, and its mask.
#pragma once

#include "apex/softmax.h"
#include "platform/platform.cuh"

namespace apex {

// A row past the last has no columns, and its threads still take part in the sums.
struct SoftmaxRow {
  int64_t offset, cols, covered;
  const uint8_t* mask = nullptr;

  APEX_DEVICE explicit SoftmaxRow(const ApexSoftmax& args) {
    const int64_t row = int64_t(cluster_index()) * blockDim.y + threadIdx.y;
    offset = row * args.cols;
    cols = row < args.rows ? args.cols : 0;
    covered = args.causal && cols ? row % cols + 1 : cols;
    if (!args.mask) return;
    const int64_t matrix = row / args.queries, batch = matrix / args.heads;
    mask = args.mask + batch * args.mask_strides[0] +
           (matrix - batch * args.heads) * args.mask_strides[1] +
           (row - matrix * args.queries) * args.mask_strides[2];
  }
};

}  // namespace apex
