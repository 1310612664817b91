// The indexing and the arithmetic of the transducer, for the GPU and the CPU.
//
// From node (t, u) the blank leads to (t + 1, u), and the u-th label to (t, u + 1). The loss is
// minus the log of the probability of all paths from (0, 0) that end with the last node's blank.
#pragma once

#include "apex/rules/math.h"
#include "apex/transducer.h"

namespace apex::transducer {

// One that does not fit its arrays has no nodes, so no row of a node is ever out of range.
struct Sequence {
  int64_t first, frames, steps, stride;
  bool fits;

  APEX_SHARED int64_t row(int64_t t, int64_t u) const { return first + t * stride + u; }
};

APEX_SHARED Sequence sequence_of(const ApexLattices& all, int64_t b) {
  const int64_t frames = all.frame_counts[b], count = all.step_counts[b];
  if (frames < 0 || frames > all.frames || count < 0 || count > all.steps - all.extra_steps) {
    return {};
  }
  const int64_t steps = count + all.extra_steps;
  if (!all.ends) return {b * all.frames * all.steps, frames, steps, all.steps, true};
  const int64_t first = b > 0 ? all.ends[b - 1] : 0, end = all.ends[b];
  if (first < 0 || end < first || end > all.rows || frames * steps != end - first) return {};
  return {first, frames, steps, steps, true};
}

// What a row stands for.
struct Place {
  Sequence sequence;
  int64_t b, t, u;
  bool is_node;

  // The result for a row that is not a node.
  APEX_SHARED float filler() const { return sequence.fits ? 0.f : NAN; }
};

APEX_SHARED Place place_of(const ApexLattices& all, int64_t row) {
  int64_t b = 0;
  if (all.ends) {
    for (int64_t last = all.batch - 1; b < last;) {
      const int64_t middle = (b + last) / 2;
      if (all.ends[middle] > row) {
        last = middle;
      } else {
        b = middle + 1;
      }
    }
  } else {
    b = row / (all.frames * all.steps);
  }
  const Sequence sequence = sequence_of(all, b);
  const int64_t within = row - sequence.first;
  if (sequence.stride == 0 || within < 0) return {sequence, b, 0, 0, false};
  const int64_t t = within / sequence.stride, u = within - t * sequence.stride;
  return {sequence, b, t, u, t < sequence.frames && u < sequence.steps};
}

template <class A>
APEX_SHARED bool passes(A f, A g, bool relu) {
  return !(relu && f + g <= 0);
}

template <class A>
APEX_SHARED A joined(A f, A g, bool relu) {
  return passes(f, g, relu) ? f + g : A(0);
}

// The nodes that one row of f or of g is added to. The i-th has row i of the other as its partner.
struct Line {
  int64_t count, first, stride, first_partner;
};

APEX_SHARED Line line_of(const ApexLattices& all, bool of_f, int64_t row) {
  const int64_t length = of_f ? all.frames : all.steps, b = row / length, at = row - b * length;
  const Sequence s = sequence_of(all, b);
  if (of_f) return {at < s.frames ? s.steps : 0, s.row(at, 0), 1, b * all.steps};
  return {at < s.steps ? s.frames : 0, s.row(0, at), s.stride, b * all.frames};
}

// The column of the label that leaves a node, or -1 if there is none or it is out of range.
APEX_SHARED int64_t label_of(const ApexTransducerLoss& loss, const Place& place) {
  if (place.u + 1 == place.sequence.steps) return -1;
  const int64_t label = loss.labels[place.b * loss.label_cols + place.u];
  return label >= 0 && label < loss.lattices.cols ? label : -1;
}

// A node before the sweeps. logit(column) reads its row.
template <class Logit>
APEX_SHARED ApexTransducerNode new_node(const ApexTransducerLoss& loss, const Place& place,
                                        double sum, Logit logit) {
  const int64_t label = label_of(loss, place);
  const double otherwise = place.u + 1 == place.sequence.steps ? -INFINITY : NAN;
  return {0, 0, logit(loss.blank) - sum, label >= 0 ? logit(label) - sum : otherwise, sum};
}

template <class A>
APEX_SHARED double log_add(double a, double b) {
  const double high = a > b ? a : b, low = a > b ? b : a;
  return low == -INFINITY ? high : high + std::log1p(std::exp(A(low - high)));
}

// Needs the alphas of (t - 1, u) and (t, u - 1).
template <class A>
APEX_SHARED void set_alpha(ApexTransducerNode* nodes, const Sequence& s, int64_t t, int64_t u) {
  ApexTransducerNode* node = nodes + s.row(t, u);
  const double by_blank = t > 0 ? node[-s.stride].alpha + node[-s.stride].blank : -INFINITY;
  const double by_label = u > 0 ? node[-1].alpha + node[-1].label : -INFINITY;
  node->alpha = t + u == 0 ? 0 : log_add<A>(by_blank, by_label);
}

// The log probabilities of finishing from a node by each way out.
struct Ways {
  double blank, label;
};

// Needs the betas of (t + 1, u) and (t, u + 1).
APEX_SHARED Ways ways_of(const ApexTransducerNode* nodes, const Sequence& s, int64_t t, int64_t u) {
  const ApexTransducerNode* node = nodes + s.row(t, u);
  const bool has_label = u + 1 < s.steps;
  const double after_blank = t + 1 < s.frames ? node[s.stride].beta : has_label ? -INFINITY : 0;
  return {node->blank + after_blank, has_label ? node->label + node[1].beta : -INFINITY};
}

template <class A>
APEX_SHARED void set_beta(ApexTransducerNode* nodes, const Sequence& s, int64_t t, int64_t u) {
  const Ways ways = ways_of(nodes, s, t, u);
  nodes[s.row(t, u)].beta = log_add<A>(ways.blank, ways.label);
}

APEX_SHARED double loss_of(const ApexTransducerNode* nodes, const Sequence& s) {
  if (!s.fits) return NAN;
  if (s.frames == 0) return s.steps == 1 ? 0 : INFINITY;
  return -nodes[s.first].beta;
}

// The gradient of a node's logits: the softmax times the share of the paths that pass through the
// node, less the share that leaves by that column.
template <class A, class Math = PlainMath<A>>
class NodeGradient {
 public:
  APEX_SHARED NodeGradient(const ApexTransducerLoss& loss, const Place& place, A dloss)
      : blank_(loss.blank), label_(label_of(loss, place)) {
    const ApexTransducerNode& node = loss.nodes[place.sequence.row(place.t, place.u)];
    const Ways ways = ways_of(loss.nodes, place.sequence, place.t, place.u);
    const double before = node.alpha + loss_of(loss.nodes, place.sequence);
    by_blank_ = dloss * std::exp(A(before + ways.blank));
    by_label_ = dloss * std::exp(A(before + ways.label));
    sum_ = node.sum;
  }

  APEX_SHARED A operator()(A logit, int64_t column) const { return leave(spread(logit), column); }

  APEX_SHARED A spread(A logit) const { return Math::exp(logit - sum_) * (by_blank_ + by_label_); }

  APEX_SHARED A leave(A share, int64_t column) const {
    return share - (column == blank_ ? by_blank_ : A(0)) - (column == label_ ? by_label_ : A(0));
  }

  // Whether leave() changes one of these columns.
  APEX_SHARED bool leaves_by(int64_t first, uint32_t count) const {
    return uint64_t(blank_ - first) < count || uint64_t(label_ - first) < count;
  }

 private:
  int64_t blank_, label_;
  A by_blank_, by_label_, sum_;
};

}  // namespace apex::transducer
