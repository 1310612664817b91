// Both passes walk the logits as one flat array, so any number of classes gets vector loads. The
// backward computes the slopes anew: kept in fp16, they would underflow before the loss is scaled.
#pragma once

#include "apex/rules/focal_loss.h"
#include "common/reduce.cuh"
#include "common/runs.cuh"

namespace apex {
namespace {

using runs::kLength;
using runs::kThreads;

// Calls visit(index, count, terms) for each of this thread's runs.
template <class A, class Visit>
APEX_DEVICE void each_term(const ApexFocalLoss& focal, Visit visit) {
  const FocalRule<A> rule(focal);
  const int64_t size = focal.rows * focal.cols, step = int64_t(gridDim.x) * kThreads * kLength<A>;
#pragma unroll 1
  for (int64_t index = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kLength<A>; index < size;
       index += step) {
    const int count = runs::length_within<A>(size - index);
    A logits[kLength<A>];
    runs::read(focal.logits, index, count, logits);
    int64_t row = index / focal.cols, column = index - row * focal.cols;
    int64_t target = focal.targets[row];
    typename FocalRule<A>::Term terms[kLength<A>] = {};
#pragma unroll
    for (int j = 0; j < kLength<A>; ++j) {
      if (j >= count) continue;
      if (column == focal.cols) {
        column = 0;
        target = focal.targets[++row];
      }
      terms[j] = rule(logits[j], column++, target);
    }
    visit(index, count, terms);
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads) focal_shares(ApexFocalLoss focal, A* shares) {
  A sum = 0;
  each_term<A>(focal, [&](int64_t, int, const auto& terms) {
    A run = 0;
#pragma unroll
    for (int j = 0; j < kLength<A>; ++j) run += terms[j].loss;
    sum += run;
  });
  sum = LaneSum<A>()(sum);
  if (threadIdx.x == 0) shares[blockIdx.x] = sum;
}

template <class A>
__global__ void __launch_bounds__(kThreads)
    focal_total(const A* shares, int count, const A* divisor, A* loss) {
  A sum = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) sum += shares[i];
  sum = LaneSum<A>()(sum);
  if (threadIdx.x == 0) *loss = sum / *divisor;
}

template <class A>
__global__ void __launch_bounds__(kThreads)
    focal_gradient(ApexFocalLoss focal, const A* dloss, ApexArray dlogits) {
  const A scale = *dloss / *static_cast<const A*>(focal.divisor);
  each_term<A>(focal, [&](int64_t index, int count, const auto& terms) {
    A values[kLength<A>];
#pragma unroll
    for (int j = 0; j < kLength<A>; ++j) values[j] = terms[j].slope * scale;
    runs::write(dlogits, index, count, values);
  });
}

template <class A>
int focal_blocks(const ApexFocalLoss& focal) {
  return std::min<int64_t>(ceil_div(focal.rows * focal.cols, kThreads * kLength<A>), 4096);
}

}  // namespace
}  // namespace apex

int32_t apex_focal_loss_forward(ApexQueue queue, const ApexFocalLoss* focal, void* loss,
                                ApexWorkspace* workspace) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::with_arithmetic(focal->logits.dtype, [&](auto zero) {
      using A = decltype(zero);
      const int blocks = focal_blocks<A>(*focal);
      if (!reserve(workspace, blocks * sizeof(A))) return;
      A* shares = static_cast<A*>(workspace->data);
      gpu.launch(focal_shares<A>, blocks, kThreads, *focal, shares);
      gpu.launch(focal_total<A>, 1, kThreads, shares, blocks, static_cast<const A*>(focal->divisor),
                 static_cast<A*>(loss));
    });
  });
}

int32_t apex_focal_loss_backward(ApexQueue queue, const ApexFocalLoss* focal, const void* dloss,
                                 ApexArray dlogits) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::with_arithmetic(focal->logits.dtype, [&](auto zero) {
      using A = decltype(zero);
      gpu.launch(focal_gradient<A>, focal_blocks<A>(*focal), kThreads, *focal,
                 static_cast<const A*>(dloss), dlogits);
    });
  });
}
