// LAMB in two passes. The first clips the gradient, finds Adam's direction u, and sums the squares
// of p and u on the way. The second takes the step p -= lr (|p| / |u|) u.
//
// amp_C's functions store u. The optimizers find it again from the moments, which moves as many
// bytes, rounds less, and leaves the gradient as it is.
#pragma once

#include "apex/rules/adam.h"
#include "apex/rules/l2norm.h"

namespace apex {

// What unscales a gradient and clips it.
template <class A, class Args>
APEX_SHARED A clipping_of(const Args& args) {
  const A norm = value_of<A>(args.norm), limit = value_of<A>(args.limit);
  return value_of<A>(args.inv_scale) * (0 < limit && limit < norm ? limit / norm : A(1));
}

template <class A, class Args>
APEX_SHARED A rate_of(const Args& args, int64_t slot) {
  const A p_norm = args.parameter_norms[slot], u_norm = args.update_norms[slot];
  return value_of<A>(args.lr) * (args.adapts && p_norm != 0 && u_norm != 0 ? p_norm / u_norm : 1);
}

struct LambPass : Rule {
  ApexLamb args;
  AdamConstants constants{args.moments, args.grad_averaging != 0};

  APEX_SHARED bool skipped() const { return args.skip && *args.skip != 0; }
  APEX_SHARED bool skips(int64_t slot) const { return args.steps && args.steps[slot] < 0; }

  template <class A>
  APEX_SHARED AdamUpdate<A> adam_for(int64_t slot) const {
    return constants.at(A(0), args.steps ? A(args.steps[slot]) : A(args.step));
  }
};

struct LambMomentsRule : LambPass {
  enum { kG, kP, kM, kV, kLists };
  static constexpr unsigned kReads = list_bits(kG, kP, kM, kV), kWrites = list_bits(kM, kV);
  static constexpr Terms kTerms = Terms::kSum;
  static constexpr int kTermCount = 2;

  template <class A>
  APEX_SHARED auto bind(int64_t slot) const {
    return [adam = adam_for<A>(slot), scale = clipping_of<A>(args)](A* x, A* terms) {
      const A u = adam.direction(x[kG] * scale, x[kP], x[kM], x[kV]);
      terms[0] = x[kP] * x[kP];
      terms[1] = u * u;
    };
  }

  bool wants_each() const { return true; }
  bool wants_total() const { return false; }

  APEX_SHARED void finish(int64_t slot, const double* sums) const {
    args.parameter_norms[slot] = norm_of(sums[0], nullptr);
    args.update_norms[slot] = norm_of(sums[1], nullptr);
  }
};

struct LambMoveRule : LambPass {
  enum { kP, kM, kV, kLists };
  static constexpr unsigned kReads = list_bits(kP, kM, kV), kWrites = list_bits(kP);

  template <class A>
  APEX_SHARED auto bind(int64_t slot) const {
    return [adam = adam_for<A>(slot), rate = rate_of<A>(args, slot)](A* x, A*) {
      x[kP] -= rate * adam.direction_of(x[kP], x[kM], x[kV]);
    };
  }
};

struct LambUpdateRule : Rule {
  enum { kG, kP, kM, kV, kU, kLists };
  static constexpr unsigned kReads = list_bits(kG, kP, kM, kV), kWrites = list_bits(kM, kV, kU);
  static constexpr Terms kTerms = Terms::kSum;
  static constexpr int kTermCount = 2;

  ApexLambUpdate args;
  AdamConstants constants{args.moments, args.grad_averaging != 0};

  APEX_SHARED bool skipped() const { return args.skip && *args.skip != 0; }

  template <class A>
  APEX_SHARED auto bind(int64_t slot) const {
    AdamUpdate<A> adam = constants.at(A(0), args.device_step ? A(*args.device_step) : A(args.step));
    if (args.decays) adam.update_decay = args.decays[slot];
    const A scale = clipping_of<A>(args);
    return [=](A* x, A* terms) {
      x[kU] = adam.direction(x[kG] * scale, x[kP], x[kM], x[kV]);
      terms[0] = x[kP] * x[kP];
      terms[1] = x[kU] * x[kU];
    };
  }

  bool wants_each() const { return args.parameter_norms; }
  bool wants_total() const { return false; }

  APEX_SHARED void finish(int64_t slot, const double* sums) const {
    args.parameter_norms[slot] = norm_of(sums[0], args.flag);
    args.update_norms[slot] = norm_of(sums[1], args.flag);
  }
};

struct LambApplyRule : Rule {
  enum { kP, kU, kLists };
  static constexpr unsigned kReads = list_bits(kP, kU), kWrites = list_bits(kP);

  ApexLambApply args;

  APEX_SHARED bool skipped() const { return args.skip && *args.skip != 0; }

  template <class A>
  APEX_SHARED auto bind(int64_t slot) const {
    return [rate = rate_of<A>(args, slot)](A* x, A*) { x[kP] -= rate * x[kU]; };
  }
};

}  // namespace apex
