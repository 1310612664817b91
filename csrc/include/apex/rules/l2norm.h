#pragma once

#include "apex/rules/rule.h"

namespace apex {

struct SquareRule : Rule {
  static constexpr int kLists = 1;
  static constexpr unsigned kReads = list_bits(0), kWrites = list_bits();
  static constexpr Terms kTerms = Terms::kSum;

  template <class A>
  struct Bound {
    APEX_SHARED A operator()(A (&x)[kLists]) const { return x[0] * x[0]; }
  };

  template <class A>
  APEX_SHARED Bound<A> bind() const {
    return {};
  }
};

// A sum past fp32's range gives infinity, however it was split on the way.
APEX_SHARED float norm_of(double sum_of_squares, int32_t* flag) {
  const float norm = std::sqrt(float(sum_of_squares));
  if (!std::isfinite(norm)) *flag = 1;
  return norm;
}

}  // namespace apex
