// m = b1 m + (1 - b1) g;  v = b2 v + (1 - b2) g^2;  p -= lr (m / c1) / (sqrt(v / c2) + eps),
// with c = 1 - b^step. Weight decay joins either g or the update.
#pragma once

#include "apex/optimizers.h"
#include "apex/rules/rule.h"

namespace apex {

template <class A>
struct AdamUpdate {
  A beta1, beta2, rest1, rest2, eps, gradient_decay, update_decay;
  A lr, inverse_c1, inverse_c2;

  // Updates the moments, and returns what the learning rate multiplies.
  APEX_SHARED A direction(A g, A p, A& m, A& v) const {
    g = decayed(g, gradient_decay, p);
    m = beta1 * m + rest1 * g;
    v = beta2 * v + rest2 * g * g;
    return direction_of(p, m, v);
  }

  // The same, from moments that are updated already.
  APEX_SHARED A direction_of(A p, A m, A v) const {
    return decayed(m * inverse_c1 / (std::sqrt(v * inverse_c2) + eps), update_decay, p);
  }

  APEX_SHARED void operator()(A g, A& p, A& m, A& v) const { p -= lr * direction(g, p, m, v); }
};

// The constants, worked out on the host in double and kept in both precisions: most GPUs are slow
// at double, and 1 - 0.999f is wrong in its fifth digit.
class AdamConstants {
 public:
  // Without `averages`, the gradient joins m with weight 1.
  explicit AdamConstants(const ApexAdam& args, bool averages = true)
      : single_(args, averages), double_(args, averages) {}

  template <class A>
  APEX_SHARED AdamUpdate<A> at(A lr, A step) const {
    if constexpr (sizeof(A) == sizeof(float)) {
      return single_.at(lr, step);
    } else {
      return double_.at(lr, step);
    }
  }

 private:
  template <class A>
  struct In {
    AdamUpdate<A> update;
    A log_beta1, log_beta2;
    bool corrects;

    In(const ApexAdam& a, bool averages)
        : update{A(a.beta1),
                 A(a.beta2),
                 A(averages ? 1 - a.beta1 : 1),
                 A(1 - a.beta2),
                 A(a.eps),
                 A(a.decoupled_decay ? 0 : a.weight_decay),
                 A(a.decoupled_decay ? a.weight_decay : 0),
                 0,
                 1,
                 1},
          log_beta1(std::log(a.beta1)),
          log_beta2(std::log(a.beta2)),
          corrects(a.bias_correction) {}

    APEX_SHARED AdamUpdate<A> at(A lr, A step) const {
      AdamUpdate<A> result = update;
      result.lr = lr;
      if (corrects) {
        result.inverse_c1 = -1 / std::expm1(step * log_beta1);
        result.inverse_c2 = -1 / std::expm1(step * log_beta2);
      }
      return result;
    }
  };

  In<float> single_;
  In<double> double_;
};

struct AdamLists : Rule {
  enum { kG, kP, kM, kV, kMaster };
};

struct AdamRule : AdamLists {
  static constexpr int kLists = 4;
  static constexpr unsigned kReads = list_bits(kG, kP, kM, kV), kWrites = list_bits(kP, kM, kV);

  AdamConstants constants;
  double lr;
  int64_t step;

  template <class A>
  APEX_SHARED auto bind(int64_t) const {
    return
        [update = constants.at(A(lr), A(step))](A* x, A*) { update(x[kG], x[kP], x[kM], x[kV]); };
  }
};

template <bool kHasMaster>
struct CapturableAdamRule : AdamLists {
  static constexpr int kLists = kHasMaster ? 5 : 4;
  static constexpr int kWeight = kHasMaster ? kMaster : kP;
  static constexpr unsigned kReads = list_bits(kG, kWeight, kM, kV);
  static constexpr unsigned kWrites = kReads | list_bits(kP);

  AdamConstants constants;
  ApexStepState state;
  bool counts_by_slot = false;

  APEX_SHARED bool skipped() const { return *state.skip == 1; }
  APEX_SHARED bool skips(int64_t slot) const { return counts_by_slot && state.step[slot] < 0; }

  template <class A>
  APEX_SHARED auto bind(int64_t slot) const {
    const A step = state.step[counts_by_slot ? slot : 0];
    const AdamUpdate<A> update = constants.at(A(*state.lr), step);
    return [update, inv_scale = A(*state.inv_scale)](A* x, A*) {
      x[kG] *= inv_scale;
      update(x[kG], x[kWeight], x[kM], x[kV]);
      x[kP] = x[kWeight];
    };
  }
};

}  // namespace apex
