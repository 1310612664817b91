// The focal loss of one logit, for the GPU and the CPU.
//
// Let u be the logit, negated for the positive class, so that sigmoid(u) is the probability of the
// wrong answer. The loss is weight * sigmoid(u)^gamma * (softplus(u) - u * smoothing / 2).
#pragma once

#include "apex/focal_loss.h"
#include "apex/rules/math.h"

namespace apex {

template <class A, class Math = PlainMath<A>>
class FocalRule {
 public:
  struct Term {
    A loss, slope;
  };

  APEX_SHARED explicit FocalRule(const ApexFocalLoss& focal)
      : classes_(focal.classes),
        alpha_(focal.alpha),
        other_alpha_(1 - focal.alpha),
        gamma_(focal.gamma),
        half_smoothing_(focal.smoothing / 2) {}

  APEX_SHARED static bool ignores(int64_t target) { return target == -2; }

  APEX_SHARED Term operator()(A logit, int64_t column, int64_t target) const {
    return ignores(target) || column >= classes_ ? Term{0, 0} : term(logit, column == target);
  }

  // The usual gamma. Given that, `term` may be told to square, which is quicker for the slope.
  APEX_SHARED bool squares() const { return gamma_ == 2; }

  APEX_SHARED Term term(A logit, bool positive, bool square = false) const {
    const A u = positive ? -logit : logit;
    const A small = Math::exp(-std::fabs(logit)), tail = Math::log1p(small);
    const A large = Math::inverse(1 + small);
    const A wrong = u > 0 ? large : small * large, right = u > 0 ? small * large : large;
    const A above = u > 0 ? u : A(0), below = u > 0 ? A(0) : u;
    const A entropy = above + tail - half_smoothing_ * u;
    const A focus = square ? wrong * wrong : Math::power(below - tail, gamma_);
    const A slope = focus * (gamma_ * right * entropy + wrong - half_smoothing_);
    return {(positive ? alpha_ : other_alpha_) * focus * entropy,
            (positive ? -alpha_ : other_alpha_) * slope};
  }

 private:
  int64_t classes_;
  A alpha_, other_alpha_, gamma_, half_smoothing_;
};

}  // namespace apex
