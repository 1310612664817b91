// What platform/platform.cuh describes, for HIP.
#pragma once

#include <hip/hip_runtime.h>

#define APEX_RUNTIME(name) hip##name

namespace apex {

using Attribute = hipDeviceAttribute_t;
constexpr Attribute kMultiprocessors = hipDeviceAttributeMultiprocessorCount;
constexpr Attribute kWaveWidth = hipDeviceAttributeWarpSize;
constexpr Attribute kMostShared = hipDeviceAttributeMaxSharedMemoryPerBlock;

APEX_DEVICE int wave_width() { return warpSize; }

template <class A>
APEX_DEVICE A exchange(A value, int mask) {
  return __shfl_xor(value, mask);
}

#define APEX_WITHOUT_CLUSTERS
#define APEX_WITHOUT_BACKGROUND_COPIES

// These GPUs have no such instruction.
APEX_DEVICE void prefetch(const void*) {}

APEX_DEVICE void forget_derived(uint32_t& word) { asm volatile("" : "+v"(word)); }

using HalfPair = _Float16 __attribute__((vector_size(4)));

APEX_DEVICE float2 from_f16_pair(uint32_t word) {
  const HalfPair pair = __builtin_bit_cast(HalfPair, word);
  return {float(pair[0]), float(pair[1])};
}

APEX_DEVICE uint32_t to_f16_pair(float low, float high) {
  return __builtin_bit_cast(uint32_t, HalfPair{_Float16(low), _Float16(high)});
}

// Rounds to the nearest, ties to even.
APEX_DEVICE uint32_t to_bf16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return isnan(value) ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

APEX_DEVICE uint32_t to_bf16_pair(float low, float high) {
  return to_bf16(low) | to_bf16(high) << 16;
}

}  // namespace apex
