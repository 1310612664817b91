// The transducer's loss in three kernels: the softmax's denominator of each node, a sweep over each
// lattice from either corner, and the gradient. The softmax itself is never stored.
#pragma once

#include <float.h>

#include "apex/rules/transducer.h"
#include "common/runs.cuh"
#include "common/typed_runs.cuh"
#include "platform/quick_math.cuh"

namespace apex::transducer {
namespace {

using runs::kThreads;

// The run for fp64, and for arrays that are not aligned.
template <class A>
struct SingleRun {
  static constexpr int kCount = 1;

  APEX_DEVICE static void write(ApexArray array, int64_t index, const A* values) {
    store(array.data, array.dtype, index, values[0]);
  }
};

// Walks a row that is only written.
template <class Run>
struct UnreadRun : Run {
  APEX_DEVICE static UnreadRun at(ApexArray, int64_t) { return {}; }
};

// As walk_row, for any of these runs.
template <class Run, class A, class Visit>
APEX_DEVICE void walk(ApexArray x, int64_t offset, int64_t cols, Visit visit) {
  if constexpr (Run::kCount > 1) {
    walk_row<Run>({x}, offset, cols, visit);
  } else {
#pragma unroll 1
    for (int64_t column = threadIdx.x; column < cols; column += blockDim.x) {
      A values[1][1] = {{load<A>(x.data, x.dtype, offset + column)}};
      visit(Run(), column, values);
    }
  }
}

// A job is a row. Its lanes lie within one wave.
template <class Run, class A>
__global__ void __launch_bounds__(kThreads)
    make_nodes(int64_t first_block, ApexTransducerLoss loss) {
  using Math = QuickMath<A>;
  const int64_t row = runs::job_of(first_block), cols = loss.lattices.cols;
  const bool exists = row < loss.lattices.rows;
  const Place place = place_of(loss.lattices, exists ? row : 0);
  // The sum is of exp(logit - top). A finite start lets logits be minus infinity.
  A top = sizeof(A) == 8 ? A(-DBL_MAX) : A(-FLT_MAX), sum = 0;
  if (exists && place.is_node) {
    walk<Run, A>(loss.x, row * cols, cols, [&](auto, int64_t, auto& logits) {
      const A old_top = top;
#pragma unroll
      for (A logit : logits[0]) top = std::fmax(top, logit);
      sum *= Math::exp(old_top - top);
#pragma unroll
      for (A logit : logits[0]) sum += Math::exp(logit - top);
    });
  }
  const A own_top = top;
  for (int mask = 1; mask < blockDim.x; mask *= 2) top = std::fmax(top, exchange(top, mask));
  sum *= Math::exp(own_top - top);
  for (int mask = 1; mask < blockDim.x; mask *= 2) sum += exchange(sum, mask);
  if (!exists || threadIdx.x != 0) return;
  const auto logit = [&](int64_t column) {
    return load<A>(loss.x.data, loss.x.dtype, row * cols + column);
  };
  loss.nodes[row] = place.is_node ? new_node(loss, place, double(top) + std::log(sum), logit)
                                  : ApexTransducerNode{};
}

// Two blocks take a sequence, one for the alphas and one for the betas, which count t and u from
// the far corner. They compute what set_alpha and set_beta do, a strip of steps at a time. A thread
// keeps to one step, a frame behind its neighbour, so no node waits for a read of global memory.
template <class A>
__global__ void __launch_bounds__(kThreads)
    sweep(int64_t first_block, ApexTransducerLoss loss, A* losses) {
  constexpr int kAhead = 8;
  __shared__ double handed[2][kThreads];
  const int64_t block = first_block + blockIdx.x, b = block / 2;
  const bool backward = block % 2;
  const Sequence s = sequence_of(loss.lattices, b);
  const int64_t corner = backward ? s.row(s.frames - 1, s.steps - 1) : s.first;
  const int along = backward ? -1 : 1;
  const int64_t down = along * s.stride;
  for (int64_t strip = 0; strip < s.steps; strip += blockDim.x) {
    const int64_t u = strip + threadIdx.x, frames = u < s.steps ? s.frames : 0;
    const int64_t end = s.frames + min(s.steps - strip, int64_t(blockDim.x)) - 1 - threadIdx.x;
    ApexTransducerNode* node = loss.nodes + corner + along * u;
    double own = u == 0 ? 0 : -INFINITY, blank = 0, label = 0, edge = -INFINITY;
#pragma unroll 1
    for (int64_t t = -1 - int(threadIdx.x); t < end; ++t) {
      const Ways ways{blank, label};
      const double beside = threadIdx.x == 0 || t < 0 ? edge : handed[t & 1][threadIdx.x - 1];
      if (uint64_t(t + kAhead) < frames) prefetch(&node[(t + kAhead) * down].label);
      if (uint64_t(t + 1) < frames) {
        const ApexTransducerNode* next = node + (t + 1) * down;
        blank = next->blank, label = next->label;
        if (threadIdx.x == 0 && u > 0)
          edge = backward ? next[1].beta : next[-1].alpha + next[-1].label;
      }
      if (uint64_t(t) < frames) {
        const double value =
            log_add<A>(backward ? ways.blank + own : own, backward ? ways.label + beside : beside);
        own = backward ? value : value + ways.blank;
        handed[t & 1][threadIdx.x] = backward ? value : value + ways.label;
        (backward ? node[t * down].beta : node[t * down].alpha) = value;
      }
      __syncthreads();
    }
  }
  if (backward && threadIdx.x == 0) losses[b] = loss_of(loss.nodes, s);
}

// A job is a row.
template <class Run, class A>
__global__ void __launch_bounds__(kThreads)
    differentiate(int64_t first_block, ApexTransducerLoss loss, const A* dlosses, ApexArray dx) {
  const int64_t row = runs::job_of(first_block), cols = loss.lattices.cols, offset = row * cols;
  if (row >= loss.lattices.rows) return;
  const Place place = place_of(loss.lattices, row);
  if (!place.is_node) {
    return walk<UnreadRun<Run>, A>(loss.x, offset, cols,
                                   [&](auto run, int64_t column, auto& values) {
#pragma unroll
                                     for (A& value : values[0]) value = place.filler();
                                     run.write(dx, offset + column, values[0]);
                                   });
  }
  const NodeGradient<A, QuickMath<A>> gradient(loss, place, dlosses[place.b]);
  walk<Run, A>(loss.x, offset, cols, [&](auto run, int64_t column, auto& values) {
#pragma unroll
    for (A& value : values[0]) value = gradient.spread(value);
    if (gradient.leaves_by(column, run.kCount)) {
#pragma unroll
      for (int j = 0; j < run.kCount; ++j) values[0][j] = gradient.leave(values[0][j], column + j);
    }
    run.write(dx, offset + column, values[0]);
  });
}

// Few lanes to a row, since each of them first works out the row's place. No wave has under 32.
dim3 block_for(const ApexLattices& all, int columns_of_a_lane) {
  return runs::block_of(std::max<int64_t>(all.cols / columns_of_a_lane, 4), 32);
}

// Calls body(Run(), A()) with what suits both arrays.
template <class Body>
void with_run(ApexArray x, ApexArray other, Body body) {
  if (x.dtype == APEX_F64) return body(SingleRun<double>(), double());
  if (x.dtype != other.dtype || !is_aligned(x.data, kVectorBytes) ||
      !is_aligned(other.data, kVectorBytes)) {
    return body(SingleRun<float>(), float());
  }
  with_vector_run(x.dtype, [&](auto run) { body(run, float()); });
}

}  // namespace
}  // namespace apex::transducer

int32_t apex_transducer_loss_forward(ApexQueue queue, const ApexTransducerLoss* loss,
                                     void* losses) {
  using namespace apex;
  using namespace apex::transducer;
  return entry_point(queue, [&](const Gpu& gpu) {
    with_run(loss->x, loss->x, [&](auto run, auto zero) {
      using A = decltype(zero);
      const ApexLattices& all = loss->lattices;
      runs::launch_jobs(gpu, make_nodes<decltype(run), A>, all.rows, block_for(all, 128), *loss);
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
    with_run(loss->x, dx, [&](auto run, auto zero) {
      using A = decltype(zero);
      const ApexLattices& all = loss->lattices;
      runs::launch_jobs(gpu, differentiate<decltype(run), A>, all.rows, block_for(all, 64), *loss,
                        static_cast<const A*>(dlosses), dx);
    });
  });
}
