// The instruction sets that loops are compiled for, and inline conversions of fp32 and 16-bit
// elements. Counts are multiples of 16.
#pragma once

#include "elements.h"

namespace apex::cpu {

// How many bytes ahead to prefetch. fp32 loops wait for memory, and lose by looking further.
constexpr int kAhead32 = 256, kAhead16 = 1024;
// In elements, for a loop over both kinds.
constexpr int kAheadMixed = 256;

// Rounds both to nearest even. A NaN becomes all ones.
inline uint32_t bf16_pair(float low, float high) {
  const auto rounded = [](float value) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? ~0u : bits + 0x7fff + (bits >> 16 & 1);
  };
  return rounded(low) >> 16 | (rounded(high) & 0xffff0000u);
}

}  // namespace apex::cpu

#if defined(__x86_64__)
#include <immintrin.h>

#define APEX_AVX2 __attribute__((target("avx2,f16c")))
#define APEX_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,prefer-vector-width=512")))

namespace apex::cpu {

inline bool has_wide_vectors() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}

inline bool has_vectors() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
}

APEX_AVX2 inline void read_vectors(ApexArray array, int64_t start, int64_t count, float* to) {
  if (array.dtype == APEX_F32) {
    const float* from = static_cast<const float*>(array.data) + start;
    for (int64_t i = 0; i < count; i += 16) {
      __builtin_prefetch(from + i + kAhead32 / 4);
      _mm256_storeu_ps(to + i, _mm256_loadu_ps(from + i));
      _mm256_storeu_ps(to + i + 8, _mm256_loadu_ps(from + i + 8));
    }
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(array.data) + start;
  for (int64_t i = 0; i < count; i += 32) __builtin_prefetch(from + i + kAhead16 / 2);
  if (array.dtype == APEX_F16) {
    for (int64_t i = 0; i < count; i += 8) {
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(from + i))));
    }
  } else {
    for (int64_t i = 0; i < count; i += 8) {
      const __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)(from + i)));
      _mm256_storeu_ps(to + i, (__m256)_mm256_slli_epi32(words, 16));
    }
  }
}

// Rounds to nearest even, into the low half of each word. A NaN becomes all ones.
APEX_AVX2 inline __m256i rounded_to_bf16(const float* from) {
  const __m256 values = _mm256_loadu_ps(from);
  const __v8su bits = (__v8su)values, nan = (__v8su)_mm256_cmp_ps(values, values, _CMP_UNORD_Q);
  return (__m256i)(((bits + 0x7fff + (bits >> 16 & 1)) | nan) >> 16);
}

APEX_AVX2 inline void write_vectors(ApexArray array, int64_t start, int64_t count,
                                    const float* from) {
  if (array.dtype == APEX_F32) {
    float* to = static_cast<float*>(array.data) + start;
    for (int64_t i = 0; i < count; i += 8) _mm256_storeu_ps(to + i, _mm256_loadu_ps(from + i));
    return;
  }
  uint16_t* to = static_cast<uint16_t*>(array.data) + start;
  if (array.dtype == APEX_F16) {
    for (int64_t i = 0; i < count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128((__m128i*)(to + i), halves);
    }
  } else {
    for (int64_t i = 0; i < count; i += 16) {
      const __m256i mixed =
          _mm256_packus_epi32(rounded_to_bf16(from + i), rounded_to_bf16(from + i + 8));
      _mm256_storeu_si256((__m256i*)(to + i), _mm256_permute4x64_epi64(mixed, 0b11'01'10'00));
    }
  }
}

}  // namespace apex::cpu
#else
#define APEX_AVX2
#define APEX_AVX512

namespace apex::cpu {

inline bool has_wide_vectors() { return false; }
inline bool has_vectors() { return false; }

inline void read_vectors(ApexArray array, int64_t start, int64_t count, float* to) {
  read_run(array, start, count, to);
}

inline void write_vectors(ApexArray array, int64_t start, int64_t count, const float* from) {
  write_run(array, start, count, from);
}

}  // namespace apex::cpu
#endif
