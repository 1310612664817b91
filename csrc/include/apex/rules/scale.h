#pragma once

#include "apex/rules/rule.h"

namespace apex {

struct ScaleRule : Rule {
  enum { kIn, kOut, kLists };
  static constexpr unsigned kReads = list_bits(kIn), kWrites = list_bits(kOut);
  static constexpr Terms kTerms = Terms::kCheck;

  ApexScale args;

  template <class A>
  struct Bound {
    A scale;
    APEX_SHARED A operator()(A (&x)[kLists]) const {
      x[kOut] = x[kIn] * scale;
      return x[kIn] * A(0);  // NaN for an infinity or a NaN, and no sum of these overflows
    }
  };

  template <class A>
  APEX_SHARED Bound<A> bind() const {
    return {args.device_scale ? A(*args.device_scale) : A(args.scale)};
  }

  APEX_SHARED int32_t* flag() const { return args.flag; }
};

}  // namespace apex
