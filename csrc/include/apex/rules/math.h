// The functions that a rule can be given. Those of the standard library take most of a GPU's time.
#pragma once

#include "apex/rules/rule.h"

namespace apex {

template <class A>
struct PlainMath {
  APEX_SHARED static A exp(A x) { return std::exp(x); }
  APEX_SHARED static A power(A log_base, A exponent) { return std::exp(exponent * log_base); }
  APEX_SHARED static A inverse(A x) { return 1 / x; }
  // For x from 0 to 1.
  APEX_SHARED static A log1p(A x) { return std::log1p(x); }
};

}  // namespace apex
