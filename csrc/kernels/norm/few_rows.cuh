// dweight and dbias of a small batch. A launch takes longer than reading such a batch again, so
// blocks beside those that write dx each sum a vector of columns from top to bottom.
#pragma once

#include "common/reduce.cuh"
#include "norm/shares.cuh"

namespace apex {

// Whether that pays, on a device that runs `resident` blocks of this size at once.
inline bool has_few_rows(const ApexNorm& norm, const ApexNormGradients& gradients, int64_t vectors,
                         int64_t resident, dim3 block) {
  const int threads = block.x * block.y;
  return count_wanted(gradients) && !gradients.from_output && norm.rows <= 4 * threads &&
         vectors <= 4 * resident && norm.rows * vectors <= 2 * resident * threads;
}

// `buffer` is shared memory, for two vectors of floats a wave.
template <class Access>
APEX_DEVICE void sum_columns(const ApexNorm& norm, const ApexNormGradients& gradients, int vector,
                             float* buffer) {
  constexpr int kWidth = Access::kWidth;
  using Pack = typename Access::Pack;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  float sums[2 * kWidth] = {};
#pragma unroll 1
  for (int row = thread; row < norm.rows; row += threads) {
    const int64_t offset = row * norm.cols + vector * kWidth;
    const Pack slopes = *Pack::at(gradients.dy.data, offset);
    const Pack inputs = *Pack::at(gradients.saved.data, offset);
    const float mean = norm.rms ? 0 : static_cast<const float*>(norm.mean)[row];
    const float invvar = static_cast<const float*>(norm.invvar)[row];
    float dy[kWidth], x[kWidth];
    slopes.unpack(dy);
    inputs.unpack(x);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      sums[j] += dy[j] * ((x[j] - mean) * invvar);
      sums[kWidth + j] += dy[j];
    }
  }
#pragma unroll 1
  for (int mask = 1; mask < wave_width(); mask *= 2) {
#pragma unroll
    for (float& sum : sums) sum += exchange(sum, mask);
  }
  if (thread % wave_width() == 0) {
#pragma unroll
    for (int j = 0; j < 2 * kWidth; ++j) buffer[thread / wave_width() * 2 * kWidth + j] = sums[j];
  }
  __syncthreads();
  const ApexArray out = thread < kWidth ? gradients.dweight : gradients.dbias;
  if (thread >= 2 * kWidth || !out.data) return;
  float sum = 0;
#pragma unroll 1
  for (int wave = 0; wave < threads / wave_width(); ++wave)
    sum += buffer[wave * 2 * kWidth + thread];
  store(out.data, out.dtype, vector * kWidth + thread % kWidth, sum);
}

}  // namespace apex
