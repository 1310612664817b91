// Both passes walk the logits as one flat array, so any number of classes gets vector loads. The
// backward computes the slopes anew: kept in fp16, they would underflow before the loss is scaled.
#pragma once

#include <numeric>

#include "apex/rules/focal_loss.h"
#include "common/reduce.cuh"
#include "common/runs.cuh"
#include "platform/quick_math.cuh"

namespace apex {
namespace {

using runs::kLength;
using runs::kThreads;

// fp32 gradients would show the rounding of a quick exponential's argument.
struct WithPlainExp : PlainMath<float> {
  APEX_SHARED static float inverse(float x) { return QuickMath<float>::inverse(x); }
  APEX_SHARED static float log1p(float x) { return QuickMath<float>::log1p(x); }
};

// A thread's runs lie `step` elements apart. That is whole rows, so they all begin in one column.
template <int kDtype>
struct FocalWalk : ApexFocalLoss {
  using A = std::conditional_t<kDtype == APEX_F64, double, float>;
  using Rule = FocalRule<A, std::conditional_t<kDtype == APEX_F32, WithPlainExp, QuickMath<A>>>;
  // 16-bit runs are bound by instructions, so the usual ones have code of their own.
  static constexpr bool kIsNarrow = size_of(kDtype) == 2;

  Rule rule;
  // The first `whole_size` elements lie in whole, aligned runs.
  int64_t size, whole_size, step, step_rows, blocks;

  FocalWalk(const ApexFocalLoss& focal, const void* dlogits) : ApexFocalLoss(focal), rule(focal) {
    constexpr int64_t kBlock = kThreads * kLength<A>, kMostBlocks = 2048;
    const int64_t unit = std::lcm(cols, kLength<A>);
    size = rows * cols;
    const bool aligned = is_aligned(logits.data, kVectorBytes) && is_aligned(dlogits, kVectorBytes);
    whole_size = aligned ? size - size % kLength<A> : 0;
    step = std::max<int64_t>(kMostBlocks * kBlock / unit, 1) * unit;
    step_rows = step / cols;
    blocks = ceil_div(std::min(size, step), kBlock);
  }

  // How many elements of a run that begins in this column are classes of the same row.
  APEX_DEVICE uint32_t classes_from(int64_t column) const {
    return column < classes ? runs::length_within<A>(classes - column) : 0;
  }

  // Calls visit(index, count, terms) for each of this thread's runs. kSlopes says which part of
  // the terms it reads.
  template <bool kSlopes, class Visit>
  APEX_DEVICE void each_term(Visit visit) const {
    const int64_t start = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kLength<A>;
    if (start >= step) return;
    const int64_t row = start / cols, column = start - row * cols;
    uint32_t within_row = runs::length_within<A>(cols - column), own_classes = classes_from(column);
    // Otherwise the compiler works them out again for each run.
    forget_derived(within_row);
    forget_derived(own_classes);
    const int64_t* target = targets + row;
    const auto take_run = [&](int64_t index, auto count) {
      // A bit for each element.
      uint32_t counted = 0, positive = 0;
      const auto mark = [&](int64_t target, int64_t column, uint32_t count, int first) {
        const uint64_t place = uint64_t(target) - column;
        if (!Rule::ignores(target)) counted |= ((1u << count) - 1) << first;
        if (place < count) positive |= 1u << (first + int(place));
      };
      const int64_t own_target = *target;
      if (index + step < size)
        prefetch(static_cast<const char*>(logits.data) + (index + step) * size_of(kDtype));
      A values[kLength<A>];
      runs::read({logits.data, kDtype}, index, count, values);
      mark(own_target, column, own_classes, 0);
#pragma unroll 1
      for (int first = within_row, i = 1; first < count; first += runs::length_within<A>(cols)) {
        mark(target[i++], 0, classes_from(0), first);
      }

      typename Rule::Term terms[kLength<A>];
      const auto find_terms = [&](bool square) {
#pragma unroll
        for (int j = 0; j < kLength<A>; ++j) {
          uint32_t bit = positive & 1u << j;
          forget_derived(bit);
          terms[j] = rule.term(values[j], bit, square);
        }
      };
      if (kSlopes && kIsNarrow && rule.squares()) {
        find_terms(true);
      } else {
        find_terms(false);
      }
      if (counted + 1 == 1u << kLength<A>) return visit(index, count, terms);
#pragma unroll
      for (int j = 0; j < kLength<A>; ++j) {
        const bool counts = counted & 1u << j;
        terms[j] = {counts ? terms[j].loss : 0, counts ? terms[j].slope : 0};
      }
      visit(index, count, terms);
    };
    int64_t index = start;
    if constexpr (kIsNarrow) {
#pragma unroll 1
      for (; index < whole_size; index += step, target += step_rows) take_run(index, runs::Whole());
    }
#pragma unroll 1
    for (; index < size; index += step, target += step_rows)
      take_run(index, runs::length_within<A>(size - index));
  }
};

template <int kDtype, class A>
__global__ void __launch_bounds__(kThreads) focal_shares(const FocalWalk<kDtype> focal, A* shares) {
  A sum = 0;
  focal.template each_term<false>([&](int64_t, int, const auto& terms) {
    A run = terms[0].loss;
#pragma unroll
    for (int j = 1; j < kLength<A>; ++j) run += terms[j].loss;
    sum += run;
  });
  sum = LaneSum<A>()(sum);
  if (threadIdx.x == 0) shares[blockIdx.x] = sum;
}

template <class A>
__global__ void __launch_bounds__(kThreads)
    focal_total(const A* shares, int count, const A* divisor, A* loss) {
  A sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += kThreads) sum += shares[i];
  sum = LaneSum<A>()(sum);
  if (threadIdx.x == 0) *loss = sum / *divisor;
}

template <int kDtype, class A>
__global__ void __launch_bounds__(kThreads)
    focal_gradient(const FocalWalk<kDtype> focal, const A* dloss, void* dlogits) {
  const A scale = *dloss / *static_cast<const A*>(focal.divisor);
  focal.template each_term<true>([&](int64_t index, auto count, const auto& terms) {
    A values[kLength<A>];
#pragma unroll
    for (int j = 0; j < kLength<A>; ++j) values[j] = terms[j].slope * scale;
    runs::write({dlogits, kDtype}, index, count, values);
  });
}

// Calls body(dtype, walk, A()) with the logits' dtype as a constant.
template <class Body>
void with_walk(const ApexFocalLoss& focal, const void* dlogits, Body body) {
  const auto call = [&](auto dtype) {
    using Walk = FocalWalk<decltype(dtype)::value>;
    body(dtype, Walk(focal, dlogits), typename Walk::A());
  };
  if (focal.logits.dtype == APEX_F64) return call(std::integral_constant<int, APEX_F64>());
  with_dtype(focal.logits.dtype, call);
}

}  // namespace
}  // namespace apex

int32_t apex_focal_loss_forward(ApexQueue queue, const ApexFocalLoss* focal, void* loss,
                                ApexWorkspace* workspace) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    with_walk(*focal, nullptr, [&](auto dtype, const auto& walk, auto zero) {
      using A = decltype(zero);
      if (!reserve(workspace, walk.blocks * sizeof(A))) return;
      A* shares = static_cast<A*>(workspace->data);
      gpu.launch(focal_shares<decltype(dtype)::value, A>, walk.blocks, kThreads, walk, shares);
      gpu.launch(focal_total<A>, 1, kThreads, shares, walk.blocks,
                 static_cast<const A*>(focal->divisor), static_cast<A*>(loss));
    });
  });
}

int32_t apex_focal_loss_backward(ApexQueue queue, const ApexFocalLoss* focal, const void* dloss,
                                 ApexArray dlogits) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    with_walk(*focal, dlogits.data, [&](auto dtype, const auto& walk, auto zero) {
      using A = decltype(zero);
      gpu.launch(focal_gradient<decltype(dtype)::value, A>, walk.blocks, kThreads, walk,
                 static_cast<const A*>(dloss), dlogits.data);
    });
  });
}
