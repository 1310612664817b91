// Each block of a norm's backward has a share of dweight and dbias. They lie in the workspace as
// [gradient][block][column], dweight first, until a last kernel adds them up.
#pragma once

#include "apex/norm.h"
#include "common/rows.cuh"

namespace apex {

// Adds up the shares that the block's rows hold of each column, into out[0 .. cols).
template <class Access, int kPacks, class A>
APEX_DEVICE void write_shares(const A (&shares)[kPacks][Access::kWidth], int cols, A* buffer,
                              A* out) {
  const int run = blockDim.x * Access::kWidth, threads = blockDim.x * blockDim.y;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < Access::kWidth; ++j) {
      buffer[threadIdx.y * run + Access::column(0, j)] = shares[p][j];
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < min(run, cols - p * run);
         i += threads) {
      A sum = 0;
#pragma unroll 1
      for (int y = 0; y < blockDim.y; ++y) sum += buffer[y * run + i];
      out[p * run + i] = sum;
    }
  }
}

constexpr int kSumColumns = 32, kSumRows = 16;

// Adds up `count` rows of shares. blockIdx.y chooses the gradient.
template <class A>
__global__ void sum_shares(const A* shares, int count, int64_t cols, ApexArray first,
                           ApexArray second) {
  __shared__ A buffer[kSumRows][kSumColumns];
  const int64_t column = int64_t(blockIdx.x) * kSumColumns + threadIdx.x;
  shares += int64_t(blockIdx.y) * count * cols + column;
  A sum = 0;
  if (column < cols) {
#pragma unroll 8
    for (int i = threadIdx.y; i < count; i += kSumRows) sum += shares[i * cols];
  }
  buffer[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= cols) return;
  for (int y = 1; y < kSumRows; ++y) sum += buffer[y][threadIdx.x];
  const ApexArray out = blockIdx.y ? second : first;
  store(out.data, out.dtype, column, sum);
}

inline int count_wanted(const ApexNormGradients& gradients) {
  return bool(gradients.dweight.data) + bool(gradients.dbias.data);
}

template <class A>
void launch_sum(const Gpu& gpu, const ApexNorm& norm, const ApexNormGradients& gradients,
                const A* shares, int walkers) {
  if (!count_wanted(gradients)) return;
  gpu.launch(sum_shares<A>, dim3(ceil_div(norm.cols, kSumColumns), count_wanted(gradients)),
             dim3(kSumColumns, kSumRows), shares, walkers, norm.cols,
             gradients.dweight.data ? gradients.dweight : gradients.dbias, gradients.dbias);
}

}  // namespace apex
