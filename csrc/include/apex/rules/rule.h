// A rule is the arithmetic of a multi-tensor operator on one element of each list. It is written
// once, and both the GPU launcher and the CPU launcher compile it. A rule derives from Rule and has
//
//   kLists, kReads, kWrites   the number of lists, and a bit for each one that is read or written
//   bind<A>()                 a function of `A (&x)[kLists]` that updates x, and returns a term
//
// where A is float or double. Launchers pad with zeros, for which the term must be zero.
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
  kSum,    // adds them up by tensor
};

struct Rule {
  static constexpr Terms kTerms = Terms::kIgnore;
  APEX_SHARED bool skipped() const { return false; }
};

template <class... Index>
constexpr unsigned list_bits(Index... index) {
  return (0u | ... | (1u << index));
}

inline bool has_double(const ApexArray* arrays, int count) {
  for (int i = 0; i < count; ++i) {
    if (arrays[i].dtype == APEX_F64) return true;
  }
  return false;
}

}  // namespace apex
