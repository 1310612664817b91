// A block takes a strip of columns from top to bottom, so one launch gives their sums.
#pragma once

#include "apex/dense.h"
#include "common/runs.cuh"

namespace apex {
namespace {

constexpr int kStripLanes = 2, kStripRows = 256, kStripWidth = 8 * kStripLanes;

__global__ void __launch_bounds__(kStripLanes* kStripRows)
    activation_backward(int64_t first_block, ApexActivationGradients args) {
  __shared__ float shares[kStripRows][kStripWidth + 1];
  const int64_t strip = (first_block + blockIdx.x) * kStripWidth, column = strip + threadIdx.x * 8;
  const int count = runs::length_within<float>(args.cols - column);
  float sums[8] = {};
#pragma unroll 1
  for (int64_t row = threadIdx.y; row < args.rows && count > 0; row += kStripRows) {
    float dy[8], y[8];
    runs::read(args.dy, row * args.cols + column, count, dy);
    runs::read(args.y, row * args.cols + column, count, y);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      sums[j] += dy[j] = args.sigmoid ? dy[j] * (1 - y[j]) * y[j] : y[j] <= 0 ? 0 : dy[j];
    }
    runs::write(args.dz, row * args.cols + column, count, dy);
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) shares[threadIdx.y][threadIdx.x * 8 + j] = sums[j];

  const int thread = threadIdx.y * kStripLanes + threadIdx.x;
#pragma unroll 1
  for (int half = kStripRows / 2; half > 0; half /= 2) {
    __syncthreads();
    for (int i = thread; i < half * kStripWidth; i += kStripLanes * kStripRows) {
      shares[i / kStripWidth][i % kStripWidth] += shares[half + i / kStripWidth][i % kStripWidth];
    }
  }
  if (thread < kStripWidth && strip + thread < args.cols) {
    store(args.dbias.data, args.dbias.dtype, strip + thread, shares[0][thread]);
  }
}

}  // namespace
}  // namespace apex

int32_t apex_activation_backward(ApexQueue queue, const ApexActivationGradients* args) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::launch_blocks(gpu, activation_backward, ceil_div(args->cols, kStripWidth),
                        dim3(kStripLanes, kStripRows), *args);
  });
}
