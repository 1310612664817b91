// The softmax's forward, for the rows of common/staged_rows.cuh. It takes no mask and no diagonal:
// with those it is no faster than walking the rows.
#pragma once

#include "apex/softmax.h"
#include "common/staged_rows.cuh"
#include "softmax/exponentials.cuh"

namespace apex::staged {

template <int kDtype>
__global__ void __launch_bounds__(kThreads)
    softmax_forward(const ApexSoftmax args, const ApexArray x, const ApexArray y) {
  __shared__ float2 statistics[kThreads];
  const int64_t first = int64_t(blockIdx.x) * blockDim.y;
  const int cols = args.cols, rows = min(args.rows - first, int64_t(blockDim.y));
  const Rows<kDtype> copy(x, first * cols, rows * cols, dynamic_shared<uint4>());
  finish_copies();
  __syncthreads();

  const auto score = [&](int element) { return score_of(copy[element], args.scale); };
  // Threads past the last row still take part in the sums.
  const int own = copy.own_row(cols), length = own < rows ? cols : 0;
  const auto each_score = [&](auto visit) {
    each_step(threadIdx.x, length, blockDim.x,
              [&](int column) { visit(score(own * cols + column)); });
  };
  float largest = -FLT_MAX, sum[1] = {};
  each_score([&](float value) { largest = fmaxf(largest, value); });
  largest = wave_maximum(largest, blockDim.x);
  each_score([&](float value) { sum[0] += __expf(value - largest); });
  LaneSum<float>::within_wave(sum, blockDim.x);
  if (threadIdx.x == 0) statistics[own] = {largest, 1 / sum[0]};
  __syncthreads();

  const Columns columns(cols);
  columns.each([&](int place, int) {
    columns.write<kDtype>(y, first * cols, rows, place, [&](int row, int element) {
      const float2 of_row = statistics[row];
      return __expf(score(element) - of_row.x) * of_row.y;
    });
  });
}

inline void launch_softmax(const Gpu& gpu, const ApexSoftmax& args, ApexArray x, ApexArray y) {
  const dim3 block = block_for(args.cols, x.dtype, 96);
  const int shared = vectors_for(block.y, args.cols, x.dtype) * kVectorBytes;
  with_dtype(x.dtype, [&](auto dtype) {
    gpu.launch(softmax_forward<decltype(dtype)::value>, {blocks_for(args.rows, block.y), 1, shared},
               block, args, x, y);
  });
}

}  // namespace apex::staged
