// Reading and writing the four dtypes. A dtype that is a constant costs no branch.
#pragma once

#include <type_traits>

#include "apex/abi.h"
#include "platform/platform.cuh"

namespace apex {

// The widest load and store of a thread.
constexpr int kVectorBytes = 16;

__host__ __device__ constexpr int size_of(int dtype) {
  return dtype == APEX_F64 ? 8 : dtype == APEX_F32 ? 4 : 2;
}

__host__ __device__ inline bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

APEX_DEVICE float2 from_bf16_pair(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
}

APEX_DEVICE float2 from_pair(uint32_t word, int dtype) {
  return dtype == APEX_F16 ? from_f16_pair(word) : from_bf16_pair(word);
}

APEX_DEVICE uint32_t to_pair(float low, float high, int dtype) {
  return dtype == APEX_F16 ? to_f16_pair(low, high) : to_bf16_pair(low, high);
}

// Calls body(dtype) with an fp32 or 16-bit dtype as a constant.
template <class Body>
void with_dtype(int dtype, Body body) {
  if (dtype == APEX_F32) return body(std::integral_constant<int, APEX_F32>());
  if (dtype == APEX_F16) return body(std::integral_constant<int, APEX_F16>());
  body(std::integral_constant<int, APEX_BF16>());
}

// One element. The dtype can be fp64 only where A is double.
template <class A>
APEX_DEVICE A load(const void* data, int dtype, int64_t index) {
  if (sizeof(A) == 8 && dtype == APEX_F64) return static_cast<const double*>(data)[index];
  if (dtype == APEX_F32) return static_cast<const float*>(data)[index];
  return from_pair(static_cast<const uint16_t*>(data)[index], dtype).x;
}

template <class A>
APEX_DEVICE void store(void* data, int dtype, int64_t index, A value) {
  if (sizeof(A) == 8 && dtype == APEX_F64) {
    static_cast<double*>(data)[index] = value;
  } else if (dtype == APEX_F32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = to_pair(value, 0, dtype);
  }
}

// kCount neighbouring fp32 or 16-bit elements, which move in one instruction.
template <int kDtype, int kCount>
struct alignas(size_of(kDtype) * kCount) Vector {
  static constexpr int kWords = size_of(kDtype) * kCount / 4;
  uint32_t words[kWords];

  APEX_DEVICE static Vector* at(void* data, int64_t element) {
    return reinterpret_cast<Vector*>(static_cast<char*>(data) + element * size_of(kDtype));
  }

  APEX_DEVICE static Vector of(const float* values) {
    Vector result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kDtype == APEX_F32) {
        result.words[i] = __float_as_uint(values[i]);
      } else {
        result.words[i] = to_pair(values[2 * i], values[2 * i + 1], kDtype);
      }
    }
    return result;
  }

  APEX_DEVICE void unpack(float* values) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kDtype == APEX_F32) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = from_pair(words[i], kDtype);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }
};

}  // namespace apex
