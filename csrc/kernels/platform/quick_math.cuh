// PlainMath for fp32 in a few instructions. A result below 2^-126 can be zero. Any other is right
// to 2 units of its last place, once exp's argument has been rounded in its own last place.
#pragma once

#include "apex/rules/math.h"
#include "platform/platform.cuh"

namespace apex {

template <class A>
struct QuickMath : PlainMath<A> {};

template <>
struct QuickMath<float> {
  static constexpr float kLog2E = 1.44269504f;

  APEX_SHARED static float exp(float x) { return exp2(x * kLog2E); }

  APEX_SHARED static float power(float log_base, float exponent) {
    return exp2(exponent * kLog2E * log_base);
  }

  APEX_SHARED static float exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return std::exp2(x);
#endif
  }

  APEX_SHARED static float inverse(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
  }

  // The polynomial of this degree with the least relative error from 0 to 1.
  APEX_SHARED static float log1p(float x) {
    float sum = 0.0053648185f * x - 0.0300657693f;
    sum = sum * x + 0.0792044997f;
    sum = sum * x - 0.137537986f;
    sum = sum * x + 0.191536531f;
    sum = sum * x - 0.248571634f;
    sum = sum * x + 0.33321324f;
    sum = sum * x - 0.499996483f;
    return (sum * x + 1) * x;
  }
};

}  // namespace apex
