// The optimizers that keep one momentum buffer.
#pragma once

#include "apex/optimizers.h"
#include "apex/rules/rounding.h"

namespace apex {

struct MomentumLists : Rule {
  enum { kG, kP, kBuffer, kLists };
  static constexpr unsigned kReads = list_bits(kG, kP, kBuffer), kWrites = list_bits(kP, kBuffer);
};

// b = momentum b + (1 - dampening) g, or b = g at first;  p -= lr b, or for Nesterov
// p -= lr (g + momentum b). Weight decay joins either g or the update. As in torch.optim, the step
// is that of b as it is stored.
struct SgdRule : MomentumLists {
  static constexpr int kDtypeOf = kBuffer;

  ApexSgd args;

  APEX_SHARED bool skipped() const { return *args.step.skip != 0; }
  APEX_SHARED unsigned idle() const { return args.step.momentum == 0 ? 1u << kBuffer : 0; }

  template <class A>
  APEX_SHARED auto bind(int64_t, int dtype) const {
    const A lr = args.step.lr, momentum = args.step.momentum, weight = 1 - args.dampening;
    const A scale = value_of<A>(args.gradient_scale), decay = args.step.weight_decay;
    const A early = args.decay_after_momentum ? 0 : decay, late = decay - early;
    const int restarts = args.first_run, nesterov = args.step.nesterov;
    return [=](A* x, A*) {
      const A g = decayed(x[kG] * scale, early, x[kP]);
      x[kBuffer] = stored_in(dtype, restarts ? g : momentum * x[kBuffer] + weight * g);
      const A ahead = nesterov ? g + momentum * x[kBuffer] : x[kBuffer];
      x[kP] -= lr * decayed(momentum == 0 ? g : ahead, late, x[kP]);
    };
  }
};

// s = lr trust |p| / (|g| + decay |p| + eps);  b = momentum b - (1 - dampening) s g;  p += b, or
// for Nesterov p += momentum b - s g. Weight decay joins either g or, times s, the update. The
// first step is not dampened.
struct LarsRule : MomentumLists {
  ApexLarsStep args;

  APEX_SHARED bool skipped() const { return *args.sgd.step.skip != 0; }

  template <class A>
  APEX_SHARED auto bind(int64_t slot) const {
    const ApexSgd& sgd = args.sgd;
    const A momentum = sgd.step.momentum, decay = sgd.step.weight_decay;
    const A scale = value_of<A>(sgd.gradient_scale);
    const A g_norm = args.gradient_norms[slot] * scale, p_norm = args.parameter_norms[slot];
    A rate = sgd.step.lr;
    if (args.adapts && g_norm != 0 && p_norm != 0) {
      rate *= A(args.trust) * p_norm / (decayed(g_norm, decay, p_norm) + A(args.eps));
    }
    const A weight = sgd.first_run || momentum == 0 ? 1 : 1 - sgd.dampening;
    const A early = sgd.decay_after_momentum ? 0 : decay, late = rate * (early - decay);
    const int nesterov = sgd.step.nesterov;
    return [=](A* x, A*) {
      const A step = rate * decayed(x[kG] * scale, early, x[kP]);
      x[kBuffer] = momentum * x[kBuffer] - weight * step;
      x[kP] += decayed(nesterov ? momentum * x[kBuffer] - step : x[kBuffer], late, x[kP]);
    };
  }
};

}  // namespace apex
