// The joint, and the loss in three kernels: the softmax's denominator of each node, a sweep over
// each lattice from either corner, and the gradient. The softmax itself is never stored.
#pragma once

#include <float.h>

#include "apex/rules/transducer.h"
#include "common/runs.cuh"

namespace apex::transducer {
namespace {

using runs::kLength;
using runs::kThreads;

// A job is a row of the result.
template <class A>
__global__ void __launch_bounds__(kThreads)
    join(int64_t first_block, ApexTransducerJoint joint, ApexArray out) {
  const ApexLattices& all = joint.lattices;
  const int64_t row = runs::job_of(first_block);
  if (row >= all.rows) return;
  const Place place = place_of(all, row);
  runs::each_run<A>(all.cols, [&](int64_t column, int count) {
    A f[kLength<A>] = {}, g[kLength<A>] = {};
    if (place.is_node) {
      runs::read(joint.f, (place.b * all.frames + place.t) * all.cols + column, count, f);
      runs::read(joint.g, (place.b * all.steps + place.u) * all.cols + column, count, g);
    }
#pragma unroll
    for (int j = 0; j < kLength<A>; ++j) {
      f[j] = place.is_node ? joined(f[j], g[j], joint.relu) : A(place.filler());
    }
    runs::write(out, row * all.cols + column, count, f);
  });
}

// A job is a row of dg or, after those longer ones, of df.
template <class A>
__global__ void __launch_bounds__(kThreads)
    sum_lines(int64_t first_block, ApexTransducerJoint joint, ApexArray dout, ApexArray df,
              ApexArray dg) {
  const ApexLattices& all = joint.lattices;
  const int64_t job = runs::job_of(first_block), g_rows = all.batch * all.steps;
  if (job >= g_rows + all.batch * all.frames) return;
  const bool of_f = job >= g_rows;
  const int64_t row = of_f ? job - g_rows : job;
  const Line line = line_of(all, of_f, row);
  const ApexArray own = of_f ? joint.f : joint.g, partners = of_f ? joint.g : joint.f;
  const ApexArray result = of_f ? df : dg;
  runs::each_run<A>(all.cols, [&](int64_t column, int count) {
    A values[kLength<A>], sums[kLength<A>] = {};
    runs::read(own, row * all.cols + column, count, values);
#pragma unroll 1
    for (int64_t i = 0; i < line.count; ++i) {
      // The loop is too short to hide the wait for a row.
      constexpr int kAhead = 4;
      if (i + kAhead < line.count) {
        const int64_t later = (line.first + (i + kAhead) * line.stride) * all.cols + column;
        prefetch(static_cast<const char*>(dout.data) + later * size_of(dout.dtype));
      }
      A gradients[kLength<A>], others[kLength<A>] = {};
      runs::read(dout, (line.first + i * line.stride) * all.cols + column, count, gradients);
      if (joint.relu) {
        runs::read(partners, (line.first_partner + i) * all.cols + column, count, others);
      }
#pragma unroll
      for (int j = 0; j < kLength<A>; ++j) {
        sums[j] += joined_gradient(values[j], others[j], joint.relu, gradients[j]);
      }
    }
    runs::write(result, row * all.cols + column, count, sums);
  });
}

// As each_run, but the first run is cut so that the others are aligned, whatever the vocabulary.
template <class A, class Visit>
APEX_DEVICE void each_aligned_run(int64_t row, int64_t cols, Visit visit) {
  const int lead = row * cols % kLength<A>;
  runs::each_run<A>(lead + cols, [&](int64_t at, int count) {
    visit(at == 0 ? 0 : at - lead, at == 0 ? count - lead : count);
  });
}

// A job is a row. Its lanes lie within one wave.
template <class A>
__global__ void __launch_bounds__(kThreads)
    make_nodes(int64_t first_block, ApexTransducerLoss loss) {
  const int64_t row = runs::job_of(first_block), cols = loss.lattices.cols;
  const bool exists = row < loss.lattices.rows;
  const Place place = place_of(loss.lattices, exists ? row : 0);
  // The sum is of exp(logit - top). A finite start lets logits be minus infinity.
  A top = sizeof(A) == 8 ? A(-DBL_MAX) : A(-FLT_MAX), sum = 0;
  if (exists && place.is_node) {
    each_aligned_run<A>(row, cols, [&](int64_t column, int count) {
      A logits[kLength<A>];
      runs::read(loss.x, row * cols + column, count, logits, A(-INFINITY));
      const A old_top = top;
#pragma unroll
      for (int j = 0; j < kLength<A>; ++j) top = logits[j] > top ? logits[j] : top;
      sum *= std::exp(old_top - top);
#pragma unroll
      for (int j = 0; j < kLength<A>; ++j) sum += std::exp(logits[j] - top);
    });
  }
  const A own_top = top;
  for (int mask = 1; mask < blockDim.x; mask *= 2) {
    const A other = exchange(top, mask);
    top = other > top ? other : top;
  }
  sum *= std::exp(own_top - top);
  for (int mask = 1; mask < blockDim.x; mask *= 2) sum += exchange(sum, mask);
  if (!exists || threadIdx.x != 0) return;
  const auto logit = [&](int64_t column) {
    return load<A>(loss.x.data, loss.x.dtype, row * cols + column);
  };
  loss.nodes[row] = place.is_node ? new_node(loss, place, double(top) + std::log(sum), logit)
                                  : ApexTransducerNode{};
}

// Two blocks take a sequence, one for the alphas and one for the betas. The nodes of a diagonal
// depend only on the diagonal before it.
template <class A>
__global__ void __launch_bounds__(kThreads)
    sweep(int64_t first_block, ApexTransducerLoss loss, A* losses) {
  const int64_t block = first_block + blockIdx.x, b = block / 2;
  const bool backward = block % 2;
  const Sequence s = sequence_of(loss.lattices, b);
  for (int64_t diagonal = 0; diagonal < s.frames + s.steps - 1; ++diagonal) {
#pragma unroll 1
    for (int64_t u = threadIdx.x; u < s.steps && u <= diagonal; u += blockDim.x) {
      const int64_t t = diagonal - u;
      if (t >= s.frames) continue;
      if (backward) {
        set_beta<A>(loss.nodes, s, s.frames - 1 - t, s.steps - 1 - u);
      } else {
        set_alpha<A>(loss.nodes, s, t, u);
      }
    }
    __syncthreads();
  }
  if (backward && threadIdx.x == 0) losses[b] = loss_of(loss.nodes, s);
}

// A job is a row.
template <class A>
__global__ void __launch_bounds__(kThreads)
    differentiate(int64_t first_block, ApexTransducerLoss loss, const A* dlosses, ApexArray dx) {
  const int64_t row = runs::job_of(first_block), cols = loss.lattices.cols;
  if (row >= loss.lattices.rows) return;
  const Place place = place_of(loss.lattices, row);
  A values[kLength<A>];
  if (!place.is_node) {
#pragma unroll
    for (A& value : values) value = place.filler();
    each_aligned_run<A>(row, cols, [&](int64_t column, int count) {
      runs::write(dx, row * cols + column, count, values);
    });
    return;
  }
  const NodeGradient<A> gradient(loss, place, dlosses[place.b]);
  each_aligned_run<A>(row, cols, [&](int64_t column, int count) {
    runs::read(loss.x, row * cols + column, count, values);
#pragma unroll
    for (int j = 0; j < kLength<A>; ++j) values[j] = gradient(values[j], column + j);
    runs::write(dx, row * cols + column, count, values);
  });
}

// Few lanes to a row, since each of them first works out the row's place. No wave has under 32.
dim3 block_for(const ApexLattices& all) {
  return runs::block_of(std::max<int64_t>(all.cols / 64, 4), 32);
}

}  // namespace
}  // namespace apex::transducer

int32_t apex_transducer_joint_forward(ApexQueue queue, const ApexTransducerJoint* joint,
                                      ApexArray out) {
  using namespace apex;
  using namespace apex::transducer;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::with_arithmetic(out.dtype, [&](auto zero) {
      const ApexLattices& all = joint->lattices;
      runs::launch_jobs(gpu, join<decltype(zero)>, all.rows, block_for(all), *joint, out);
    });
  });
}

int32_t apex_transducer_joint_backward(ApexQueue queue, const ApexTransducerJoint* joint,
                                       ApexArray dout, ApexArray df, ApexArray dg) {
  using namespace apex;
  using namespace apex::transducer;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::with_arithmetic(dout.dtype, [&](auto zero) {
      using A = decltype(zero);
      const ApexLattices& all = joint->lattices;
      runs::launch_jobs(gpu, sum_lines<A>, all.batch * (all.frames + all.steps),
                        runs::block_of(ceil_div(all.cols, kLength<A>)), *joint, dout, df, dg);
    });
  });
}

int32_t apex_transducer_loss_forward(ApexQueue queue, const ApexTransducerLoss* loss,
                                     void* losses) {
  using namespace apex;
  using namespace apex::transducer;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::with_arithmetic(loss->x.dtype, [&](auto zero) {
      using A = decltype(zero);
      const ApexLattices& all = loss->lattices;
      runs::launch_jobs(gpu, make_nodes<A>, all.rows, block_for(all), *loss);
      const dim3 block(runs::block_of(all.steps).x);
      runs::launch_blocks(gpu, sweep<A>, 2 * all.batch, block, *loss, static_cast<A*>(losses));
    });
  });
}

int32_t apex_transducer_loss_backward(ApexQueue queue, const ApexTransducerLoss* loss,
                                      const void* dlosses, ApexArray dx) {
  using namespace apex;
  using namespace apex::transducer;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::with_arithmetic(dx.dtype, [&](auto zero) {
      using A = decltype(zero);
      const ApexLattices& all = loss->lattices;
      runs::launch_jobs(gpu, differentiate<A>, all.rows, block_for(all), *loss,
                        static_cast<const A*>(dlosses), dx);
    });
  });
}
