// Division by a number that the host knows, in two instructions instead of twenty.
#pragma once

#include "platform/platform.cuh"

namespace apex {

// Both numbers are below 2^31. The inverse is rounded up, by too little to reach the next quotient.
class Divisor {
 public:
  explicit Divisor(uint32_t value) : value_(value) {
    while (uint64_t(1) << (shift_ - 31) < value) ++shift_;
    inverse_ = ((uint64_t(1) << shift_) + value - 1) / value;
  }

  APEX_DEVICE uint32_t quotient(uint32_t n) const { return uint64_t(n) * inverse_ >> shift_; }
  APEX_DEVICE uint32_t remainder(uint32_t n) const { return n - quotient(n) * value_; }

 private:
  uint32_t value_, inverse_, shift_ = 31;
};

}  // namespace apex
