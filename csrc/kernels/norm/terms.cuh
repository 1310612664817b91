// The arithmetic that the norms' kernels share.
#pragma once

#include <cfloat>
#include <cmath>

#include "apex/norm.h"
#include "common/rows.cuh"

namespace apex {

APEX_DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }
APEX_DEVICE double inverse_sqrt(double value) { return rsqrt(value); }

APEX_DEVICE float divide(float a, float b) { return __fdividef(a, b); }
APEX_DEVICE double divide(double a, double b) { return a / b; }

template <class A, int kWidth>
APEX_DEVICE A sum_of(const A (&values)[kWidth]) {
  A sum = 0;
#pragma unroll
  for (A value : values) sum += value;
  return sum;
}

// The squared distances of pack p's values from the mean.
template <class Access, class A>
APEX_DEVICE A sum_of_squares(A (&values)[Access::kWidth], A mean, int cols, int p) {
#pragma unroll
  for (A& value : values) value -= mean;
  clear_outside<Access>(cols, p, values);
  A sum = 0;
#pragma unroll
  for (A value : values) sum += value * value;
  return sum;
}

template <class A>
APEX_DEVICE void keep_statistics(const ApexNorm& norm, int64_t row, A mean, A invvar) {
  if (!norm.invvar) return;
  if (!norm.rms) static_cast<A*>(norm.mean)[row] = mean;
  static_cast<A*>(norm.invvar)[row] = invvar;
}

// The normalised input that gave an output. A weight near zero has lost it, and must not give inf.
template <class A>
APEX_DEVICE A undo_affine(const ApexNorm& norm, A output, A weight, A bias) {
  const A least = norm.weight.data ? std::fmax(A(norm.eps), A(FLT_MIN)) : A(1);
  return divide(output - bias, std::copysign(std::fmax(std::fabs(weight), least), weight));
}

APEX_DEVICE float parameter(ApexArray array, int column, float otherwise) {
  return array.data ? load<float>(array.data, array.dtype, column) : otherwise;
}

}  // namespace apex
