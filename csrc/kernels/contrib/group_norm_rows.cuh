// A thread's rows of a tile of x, and with kArrays = 2 of dy.
//
// GroupNorm's facts about its channels take so many registers that few threads fit, and those could
// not hide the wait for their rows. So vectors come by way of a ring of slots in shared memory.
#pragma once

#include "common/runs.cuh"
#include "contrib/group_norm_tiles.cuh"

namespace apex {
namespace {

template <class Access, int kArrays>
class Rows {
 public:
  static constexpr int kWidth = Access::kWidth;

  // Starts to fetch the first. A second pass goes `backwards`, to begin with what is in the cache.
  APEX_DEVICE Rows(const Plan& plan, const Tile& tile, ApexArray dy, bool backwards)
      : arrays_{plan.x, dy},
        cols_(tile.cols),
        count_(Access::has(cols_, 0) ? (tile.rows + blockDim.y - 1 - threadIdx.y) / blockDim.y : 0),
        step_(blockDim.y * plan.channels),
        offset_(tile.offset + threadIdx.y * plan.channels) {
    if (backwards) offset_ += (count_ - 1) * step_, step_ = -step_;
    ahead_ = offset_;
    if constexpr (Access::kVectors) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) start(turn * kAtOnce);
    }
  }

  // Calls visit(offset, x, dy) for each row.
  template <class Visit>
  APEX_DEVICE void each(Visit visit) {
#pragma unroll 1
    for (int first = 0; first < count_; first += kAtOnce) {
      typename Access::Pack packs[kAtOnce][kArrays];
      take(first, packs);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, offset_ += step_) {
        if (first + i >= count_) break;
        float values[2][kWidth];
#pragma unroll
        for (int a = 0; a < kArrays; ++a) Access::unpack(packs[i][a], values[a]);
        visit(offset_, values[0], values[1]);
      }
    }
  }

 private:
  // The ring holds kTurns times the rows that a thread takes at once.
  static constexpr int kSlots = 8, kTurns = 2;
  static constexpr int kAtOnce = Access::kVectors ? kSlots / kArrays / kTurns : 1;

  APEX_DEVICE static uint4* slots_of(unsigned first) {
    __shared__ uint4 ring[kSlots][runs::kThreads];
    return &ring[first * kArrays % kSlots][thread_in_block()];
  }

  APEX_DEVICE void start(int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, ahead_ += step_) {
      if (first + i >= count_) continue;
#pragma unroll
      for (int a = 0; a < kArrays; ++a) {
        const auto* pack = Access::Pack::at(arrays_[a].data, ahead_) + threadIdx.x;
        start_copy(slots_of(first) + (i * kArrays + a) * runs::kThreads,
                   reinterpret_cast<const uint4*>(pack));
      }
    }
    close_copies();
  }

  APEX_DEVICE void take(int first, typename Access::Pack (&packs)[kAtOnce][kArrays]) {
    if constexpr (Access::kVectors) {
      finish_copies_but<kTurns - 1>();
#pragma unroll
      for (int i = 0; i < kAtOnce * kArrays; ++i) {
        const uint4 words = slots_of(first)[i * runs::kThreads];
        packs[i / kArrays][i % kArrays] = {{words.x, words.y, words.z, words.w}};
      }
      start(first + kTurns * kAtOnce);
    } else {
#pragma unroll
      for (int a = 0; a < kArrays; ++a) packs[0][a] = Access::fetch(arrays_[a], offset_, cols_, 0);
#pragma unroll
      for (int a = 0; a < kArrays; ++a) packs[0][a] = Access::settle(packs[0][a], arrays_[a].dtype);
    }
  }

  const ApexArray arrays_[2];
  const int cols_, count_;
  int64_t step_, offset_, ahead_;
};

}  // namespace
}  // namespace apex
