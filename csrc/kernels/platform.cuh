// The device code that depends on the toolkit. Kernels take the width of a wave from warpSize.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>
#include <string.h>

#define APEX_DEVICE __device__ __forceinline__

namespace apex {

// The value of the thread whose lane number differs in `mask`. The whole wave must call it.
template <class A>
APEX_DEVICE A exchange(A value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

APEX_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Makes the compiler drop what it has derived from a word, which frees the registers holding that.
APEX_DEVICE void forget_derived(uint32_t& word) { asm volatile("" : "+r"(word)); }

// Two 16-bit numbers in a word, the first in the low half.
APEX_DEVICE float2 from_f16_pair(uint32_t word) {
  return {__half2float(__ushort_as_half(word & 0xffff)),
          __half2float(__ushort_as_half(word >> 16))};
}

APEX_DEVICE float2 from_bf16_pair(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
}

APEX_DEVICE uint32_t to_f16_pair(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  uint32_t word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

APEX_DEVICE uint32_t to_bf16_pair(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  uint32_t word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

}  // namespace apex
