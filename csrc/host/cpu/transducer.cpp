// The transducer on the CPU, for arrays that are all fp32 or all fp64.
#include "apex/rules/transducer.h"

#include <algorithm>

#include "runtime.h"

namespace apex::cpu {
namespace {

using namespace transducer;

template <class A>
A* row_of(ApexArray array, const ApexLattices& all, int64_t row) {
  return static_cast<A*>(array.data) + row * all.cols;
}

template <class A>
void joint_forward(const Threads& threads, const ApexTransducerJoint& joint, ApexArray out) {
  const ApexLattices& all = joint.lattices;
  threads.for_each(all.rows, all.cols, [&](int64_t row) {
    const Place place = place_of(all, row);
    A* result = row_of<A>(out, all, row);
    if (!place.is_node) return void(std::fill_n(result, all.cols, place.filler()));
    const A* f = row_of<A>(joint.f, all, place.b * all.frames + place.t);
    const A* g = row_of<A>(joint.g, all, place.b * all.steps + place.u);
    for (int64_t j = 0; j < all.cols; ++j) result[j] = joined(f[j], g[j], joint.relu);
  });
}

template <class A>
void sum_lines(const Threads& threads, const ApexTransducerJoint& joint, bool of_f, ApexArray dout,
               ApexArray out) {
  const ApexLattices& all = joint.lattices;
  const int64_t length = of_f ? all.frames : all.steps, partners = of_f ? all.steps : all.frames;
  threads.for_each(all.batch * length, all.cols * partners, [&](int64_t row) {
    const Line line = line_of(all, of_f, row);
    const A* own = row_of<A>(of_f ? joint.f : joint.g, all, row);
    A* sums = row_of<A>(out, all, row);
    std::fill_n(sums, all.cols, 0);
    for (int64_t i = 0; i < line.count; ++i) {
      const A* other = row_of<A>(of_f ? joint.g : joint.f, all, line.first_partner + i);
      const A* gradient = row_of<A>(dout, all, line.first + i * line.stride);
      for (int64_t j = 0; j < all.cols; ++j) {
        sums[j] += passes(own[j], other[j], joint.relu) ? gradient[j] : A(0);
      }
    }
  });
}

template <class A>
void loss_forward(const Threads& threads, const ApexTransducerLoss& loss, void* losses) {
  const ApexLattices& all = loss.lattices;
  threads.for_each(all.rows, all.cols, [&](int64_t row) {
    const Place place = place_of(all, row);
    loss.nodes[row] = {};
    if (!place.is_node) return;
    const A* logits = row_of<A>(loss.x, all, row);
    const A top = *std::max_element(logits, logits + all.cols);
    double sum = 0;
    for (int64_t j = 0; j < all.cols; ++j) sum += std::exp(logits[j] - top);
    loss.nodes[row] =
        new_node(loss, place, top + std::log(sum), [&](int64_t j) { return logits[j]; });
  });
  threads.for_each(all.batch, all.rows / all.batch, [&](int64_t b) {
    const Sequence s = sequence_of(all, b);
    for (int64_t t = 0; t < s.frames; ++t) {
      for (int64_t u = 0; u < s.steps; ++u) {
        set_alpha<A>(loss.nodes, s, t, u);
        set_beta<A>(loss.nodes, s, s.frames - 1 - t, s.steps - 1 - u);
      }
    }
    static_cast<A*>(losses)[b] = loss_of(loss.nodes, s);
  });
}

template <class A>
void loss_backward(const Threads& threads, const ApexTransducerLoss& loss, const void* dlosses,
                   ApexArray dx) {
  const ApexLattices& all = loss.lattices;
  threads.for_each(all.rows, all.cols, [&](int64_t row) {
    const Place place = place_of(all, row);
    A* result = row_of<A>(dx, all, row);
    if (!place.is_node) return void(std::fill_n(result, all.cols, place.filler()));
    const NodeGradient<A> gradient(loss, place, static_cast<const A*>(dlosses)[place.b]);
    const A* logits = row_of<A>(loss.x, all, row);
    for (int64_t j = 0; j < all.cols; ++j) result[j] = gradient(logits[j], j);
  });
}

}  // namespace
}  // namespace apex::cpu

using namespace apex::cpu;

int32_t apex_transducer_joint_forward(ApexQueue queue, const ApexTransducerJoint* joint,
                                      ApexArray out) {
  return entry_point(
      out, [&](auto zero) { joint_forward<decltype(zero)>(Threads(queue), *joint, out); });
}

int32_t apex_transducer_joint_backward(ApexQueue queue, const ApexTransducerJoint* joint,
                                       ApexArray dout, ApexArray df, ApexArray dg) {
  return entry_point(dout, [&](auto zero) {
    sum_lines<decltype(zero)>(Threads(queue), *joint, true, dout, df);
    sum_lines<decltype(zero)>(Threads(queue), *joint, false, dout, dg);
  });
}

int32_t apex_transducer_loss_forward(ApexQueue queue, const ApexTransducerLoss* loss,
                                     void* losses) {
  return entry_point(
      loss->x, [&](auto zero) { loss_forward<decltype(zero)>(Threads(queue), *loss, losses); });
}

int32_t apex_transducer_loss_backward(ApexQueue queue, const ApexTransducerLoss* loss,
                                      const void* dlosses, ApexArray dx) {
  return entry_point(
      dx, [&](auto zero) { loss_backward<decltype(zero)>(Threads(queue), *loss, dlosses, dx); });
}
