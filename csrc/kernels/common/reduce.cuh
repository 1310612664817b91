// Sums across threads, in a fixed order, so that results are the same from run to run.
#pragma once

#include "apex/rules/rule.h"
#include "platform/platform.cuh"

namespace apex {

// Sums kCount values over the threads that share threadIdx.y, and gives each of them the totals.
// blockDim.x is a power of two within a wave, or a multiple of the wave; the block is whole waves.
// Every thread of the block makes every call, through one object. Terms::kMax takes the largest.
template <class A, int kCount = 1, Terms kTerms = Terms::kSum>
class LaneSum {
 public:
  APEX_DEVICE void operator()(A (&values)[kCount]) {
    const int lanes = blockDim.x;
    if (lanes <= wave_width()) return within_wave(values, lanes);

    // Calls alternate between two buffers, so one barrier a call is enough.
    __shared__ A buffers[2][kCount][kMostWaves];
    auto& buffer = buffers[turn_ ^= 1];
    const int waves = lanes / wave_width(), first = threadIdx.y * waves,
              lane = threadIdx.x % wave_width();
    within_wave(values, wave_width());
    if (lane == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) buffer[i][first + threadIdx.x / wave_width()] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = lane < waves ? buffer[i][first + lane] : A(0);
    within_wave(values, wave_width());
  }

  APEX_DEVICE A operator()(A value) {
    A values[1] = {value};
    (*this)(values);
    return values[0];
  }

  APEX_DEVICE static void within_wave(A (&values)[kCount], int lanes) {
#pragma unroll
    for (int mask = 1; mask < kWidestWave; mask *= 2) {
      if (mask >= lanes) continue;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] = Combine<kTerms>()(values[i], exchange(values[i], mask));
      }
    }
  }

 private:
  static constexpr int kMostWaves = 32, kWidestWave = 64;

  int turn_ = 0;
};

}  // namespace apex
