// What norm/forward.cu computes, for the rows of common/staged_rows.cuh.
#pragma once

#include "common/reduce.cuh"
#include "common/staged_rows.cuh"
#include "common/typed_runs.cuh"
#include "norm/terms.cuh"

namespace apex::staged {

template <int kDtype>
__global__ void __launch_bounds__(kThreads)
    norm_forward(const ApexNorm norm, const ApexArray x, const ApexArray y) {
  __shared__ float2 statistics[kThreads];
  const int64_t first = int64_t(blockIdx.x) * blockDim.y;
  const int cols = norm.cols, rows = min(norm.rows - first, int64_t(blockDim.y));
  const Rows<kDtype> copy(x, first * cols, rows * cols, dynamic_shared<uint4>());
  finish_copies();
  __syncthreads();

  // Threads past the last row still take part in the sums.
  const int own = copy.own_row(cols), length = own < rows ? cols : 0;
  const auto sum_along = [&](auto term) {
    float sum[1] = {};
    each_step(threadIdx.x, length, blockDim.x,
              [&](int column) { sum[0] += term(copy[own * cols + column]); });
    LaneSum<float>::within_wave(sum, blockDim.x);
    return sum[0];
  };
  const float mean = norm.rms ? 0 : sum_along([](float value) { return value; }) / cols;
  const float squares = sum_along([&](float value) { return (value - mean) * (value - mean); });
  const float invvar = inverse_sqrt(divide(squares, float(cols)) + float(norm.eps));
  if (threadIdx.x == 0) statistics[own] = {mean, invvar};
  __syncthreads();

  if (const int row = thread_in_block(); row < rows) {
    keep_statistics(norm, first + row, statistics[row].x, statistics[row].y);
  }
  const Columns columns(cols);
  columns.each([&](int place, int column) {
    const float weight = parameter(norm.weight, column, 1), bias = parameter(norm.bias, column, 0);
    columns.write<kDtype>(y, first * cols, rows, place, [&](int row, int element) {
      const float2 of_row = statistics[row];
      return (copy[element] - of_row.x) * of_row.y * weight + bias;
    });
  });
}

// Returns false, having done nothing, for other rows.
inline bool try_forward(const Gpu& gpu, const ApexNorm& norm, ApexArray x, ApexArray y) {
  if (!suits(norm.cols, 2560, {x, y})) return false;
  const dim3 block = block_for(norm.cols, x.dtype);
  const int shared = vectors_for(block.y, norm.cols, x.dtype) * kVectorBytes;
  with_dtype(x.dtype, [&](auto dtype) {
    gpu.launch(norm_forward<decltype(dtype)::value>, {blocks_for(norm.rows, block.y), 1, shared},
               block, norm, x, y);
  });
  return true;
}

}  // namespace apex::staged
