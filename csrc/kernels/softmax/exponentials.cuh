// The largest value of a row, and the sum of its exponentials.
#pragma once

#include <float.h>

#include "common/reduce.cuh"
#include "common/rows.cuh"
#include "common/typed_runs.cuh"

namespace apex {

// A score must round alike where it is compared and where the largest is taken from it, or the
// largest could exceed itself and overflow. So no compiler may fuse this product with what follows.
APEX_DEVICE float score_of(float value, float scale) {
#ifdef __HIPCC__
  // HIP's __fmul_rn is a plain product.
  uint32_t bits = __float_as_uint(value * scale);
  forget_derived(bits);
  return __uint_as_float(bits);
#else
  return __fmul_rn(value, scale);
#endif
}

// Over the threads of a row, once in a kernel. LaneSum takes no negative terms, so the floats go
// through it as unsigned numbers of the same order.
APEX_DEVICE float row_maximum(float value) {
  constexpr uint32_t kSign = 0x80000000u;
  const uint32_t bits = __float_as_uint(value);
  const uint32_t key = LaneSum<uint32_t, 1, Terms::kMax>()(bits & kSign ? ~bits : bits | kSign);
  return __uint_as_float(key & kSign ? key ^ kSign : ~key);
}

// Over neighbouring lanes of a wave, whose number is a power of two.
APEX_DEVICE float wave_maximum(float value, int lanes) {
  for (int mask = 1; mask < lanes; mask *= 2) value = fmaxf(value, exchange(value, mask));
  return value;
}

// Keeps the sum of exp(value - largest) while the largest value is not yet known.
template <class Math>
struct RunningExponentials {
  // Finite, so that a value of -inf adds 0 and not NaN.
  float largest = -FLT_MAX, sum = 0;

  template <int kCount>
  APEX_DEVICE void add(const float (&values)[kCount]) {
    float next = largest;
#pragma unroll
    for (float value : values) next = fmaxf(next, value);
    raise_to(next);
#pragma unroll
    for (float value : values) sum += Math::exp(value - largest);
  }

  APEX_DEVICE void raise_to(float next) {
    sum *= Math::exp(largest - next);
    largest = next;
  }
};

constexpr int kMostWalkers = 512;

// The block for walk_row. It depends on the width alone.
inline dim3 walking_block(const Gpu& gpu, int64_t cols, int run) {
  const int64_t runs = ceil_div(cols, run);
  const int64_t lanes = std::max(ceil_div(runs, 8), std::min<int64_t>(runs, 8));
  return row_block(gpu, std::min<int64_t>(lanes, kMostWalkers), 128);
}

APEX_DEVICE int64_t row_of_thread() { return int64_t(blockIdx.x) * blockDim.y + threadIdx.y; }

}  // namespace apex
