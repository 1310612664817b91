// A rule is the arithmetic of a multi-tensor operator on one element of each list. It is written
// once, and both the GPU launcher and the CPU launcher compile it. A rule derives from Rule and has
//
//   kLists, kReads, kWrites   the number of lists, and a bit for each one that is read or written
//   bind<A>(slot)             a function of `(A* x, A* terms)`: it updates x, and may set terms
//
// where A is float or double. A rule that names a list as kDtypeOf has bind<A>(slot, dtype).
#pragma once

#include <cmath>

#include "apex/multi_tensor.h"

#if defined(__CUDACC__) || defined(__HIPCC__)
#define APEX_SHARED __host__ __device__ inline __attribute__((always_inline))
#else
#define APEX_SHARED inline __attribute__((always_inline))
#endif

namespace apex {

// What a launcher does with the terms.
enum class Terms {
  kIgnore,
  kCheck,  // sets the rule's flag() if one is not finite
  // These combine them, and pass the results to the rule's finish(slot, results): for each slot if
  // it wants_each(), and for kAllSlots if it wants_total().
  kSum,
  kMax,  // of terms that are not negative; a NaN wins
};

constexpr int64_t kAllSlots = -1;

template <Terms kTerms>
struct Combine {
  template <class A>
  APEX_SHARED A operator()(A a, A b) const {
    if constexpr (kTerms == Terms::kMax) {
      return a > b || a != a ? a : b;
    } else {
      return a + b;
    }
  }
};

struct Rule {
  static constexpr Terms kTerms = Terms::kIgnore;
  static constexpr int kTermCount = 1;
  static constexpr int kDtypeOf = -1;
  APEX_SHARED bool skipped() const { return false; }
  // Whether this slot alone is left as it is. Its terms are then zero.
  APEX_SHARED bool skips(int64_t) const { return false; }
  // The lists that this call neither reads nor writes after all.
  APEX_SHARED unsigned idle() const { return 0; }
};

template <class Rule>
constexpr bool kReduces = Rule::kTerms == Terms::kSum || Rule::kTerms == Terms::kMax;

// `dtype_of` gives the dtype of a list. Where that is a constant, the rule's code for others goes.
template <class A, class Rule, class DtypeOf>
APEX_SHARED auto bind_rule(const Rule& rule, int64_t slot, DtypeOf dtype_of) {
  if constexpr (Rule::kDtypeOf < 0) {
    return rule.template bind<A>(slot);
  } else {
    return rule.template bind<A>(slot, dtype_of(Rule::kDtypeOf));
  }
}

template <class... Index>
constexpr unsigned list_bits(Index... index) {
  return (0u | ... | (1u << index));
}

// Base with one more list, which receives the new parameter, usually in a narrower dtype.
template <class Base>
struct WithCopy : Base {
  static constexpr int kCopy = Base::kLists, kLists = kCopy + 1;
  static constexpr unsigned kWrites = Base::kWrites | list_bits(kCopy);

  template <class A, class... Dtype>
  APEX_SHARED auto bind(int64_t slot, Dtype... dtype) const {
    return [update = Base::template bind<A>(slot, dtype...)](A* x, A* terms) {
      update(x, terms);
      x[kCopy] = x[Base::kP];
    };
  }
};

template <class A>
APEX_SHARED A value_of(const ApexScalar& scalar) {
  return scalar.on_device ? A(*scalar.on_device) : A(scalar.value);
}

// Not multiplying by a decay of zero keeps an infinite parameter out of the state.
template <class A>
APEX_SHARED A decayed(A value, A decay, A parameter) {
  return value + (decay != 0 ? decay * parameter : A(0));
}

// NaN for an infinity or a NaN, and otherwise 0, so that no sum of these overflows.
template <class A>
APEX_SHARED A finiteness(A value) {
  return value * A(0);
}

inline bool has_double(const ApexArray* arrays, int count) {
  for (int i = 0; i < count; ++i) {
    if (arrays[i].dtype == APEX_F64) return true;
  }
  return false;
}

}  // namespace apex
