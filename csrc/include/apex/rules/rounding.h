// What a value becomes when it is stored, in arithmetic that every processor has and vectorises.
#pragma once

#include "apex/rules/rule.h"

namespace apex {

union FloatBits {
  float value;
  uint32_t bits;
};

APEX_SHARED uint32_t bits_of_float(float value) { return FloatBits{value}.bits; }

APEX_SHARED float float_of_bits(uint32_t bits) {
  FloatBits both;
  both.bits = bits;
  return both.value;
}

APEX_SHARED float stored_in_bf16(float value) {
  const uint32_t bits = bits_of_float(value);
  return value != value ? value : float_of_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u);
}

// A sum with 2^13 times the value's power of two has no room for the digits that fp16 lacks.
APEX_SHARED float stored_in_f16(float value) {
  const float power = float_of_bits(bits_of_float(value) & 0x7f800000u);
  const float large = 0x1p13f * (power < 0x1p-14f ? 0x1p-14f : power > 0x1p16f ? 0x1p16f : power);
  const float size = (std::fabs(value) + large) - large;
  const uint32_t bits = size > 65504 ? 0x7f800000u : bits_of_float(size);
  return float_of_bits(bits | (bits_of_float(value) & 0x80000000u));
}

template <class A>
APEX_SHARED A stored_in(int dtype, A value) {
  if (dtype == APEX_F16) return stored_in_f16(float(value));
  if (dtype == APEX_BF16) return stored_in_bf16(float(value));
  return dtype == APEX_F32 ? A(float(value)) : value;
}

}  // namespace apex
