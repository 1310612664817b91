// GroupNorm that reads its arrays once. A strip is whole groups, and a cluster takes all of its
// slabs, so each block keeps its tile in shared memory while they add up the groups.
#pragma once

#include <numeric>

#include "contrib/group_norm_tiles.cuh"

namespace apex {
namespace {

constexpr int kMostHolders = 320;

// blockDim.y is a multiple of this, the most sums that a thread has.
constexpr int kMostSums = 16;

// The block's tile of kArrays arrays. Every thread of the cluster makes every call.
template <class Access, int kArrays>
class HeldTile : public Tile {
 public:
  static constexpr int kWidth = Access::kWidth;

  // Two sums for each thread's channels, the inbox, and the packs.
  static int64_t bytes(const Plan& plan, dim3 block) {
    return (block.x * block.y * 2 * kWidth + inbox_size(plan.strip_cols / plan.group_size)) *
               sizeof(float) +
           int64_t(kArrays) * plan.slab_rows * block.x * kVectorBytes;
  }

  APEX_DEVICE HeldTile(const Plan& plan)
      : Tile(plan, cluster_index() / unsigned(plan.strips), cluster_rank(),
             cluster_index() % unsigned(plan.strips)),
        plan_(plan),
        threads_(blockDim.x * blockDim.y),
        group_size_(plan.group_size),
        groups_(cols / group_size_),
        partial_(dynamic_shared<float>()),
        inbox_(partial_ + threads_ * 2 * kWidth),
        packs_(reinterpret_cast<uint4*>(inbox_ + inbox_size(groups_))) {}

  // Starts to fetch the tile. Any later load waits behind it.
  APEX_DEVICE void start(const ApexArray (&arrays)[kArrays]) const {
    each_place([&](int place, int64_t at) {
#pragma unroll
      for (int a = 0; a < kArrays; ++a) {
        const auto* pack = Access::Pack::at(arrays[a].data, at) + threadIdx.x;
        start_copy(packs_of(a) + place, reinterpret_cast<const uint4*>(pack));
      }
    });
  }

  // Waits for this thread's packs, which no other reads, and for the other blocks to start.
  APEX_DEVICE void settle() const {
    if (cluster_size() > 1) cluster_meeting();
    finish_copies();
  }

  // Calls visit(offset, values) for each of this thread's rows.
  template <class Visit>
  APEX_DEVICE void each_row(Visit visit) const {
    each_place([&](int place, int64_t at) {
      float values[kArrays][kWidth];
#pragma unroll
      for (int a = 0; a < kArrays; ++a) {
        const uint4 words = packs_of(a)[place];
        Access::unpack({{words.x, words.y, words.z, words.w}}, values[a]);
      }
      visit(at, values);
    });
  }

  // Gives thread `s * cols + c` the tile's total of the sums [s] of channel c.
  APEX_DEVICE float sum_channels(const float (&sums)[2][kWidth]) const {
    const int thread = thread_in_block();
#pragma unroll
    for (int i = 0; i < 2 * kWidth; i += 4) {
      const float* four = sums[i / kWidth] + i % kWidth;
      const int at = (threadIdx.y * 2 + i / kWidth) * cols + Access::column(0, i % kWidth);
      reinterpret_cast<float4*>(partial_)[at / 4] = float4{four[0], four[1], four[2], four[3]};
    }
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) total += partial_[thread + i * threads_];
    partial_[thread] = total;
    __syncthreads();
    if (thread >= 2 * cols) return 0;
#pragma unroll 1
    for (int i = thread + 2 * cols; i < threads_; i += 2 * cols) total += partial_[i];
    return total;
  }

  // Turns those totals into means over the whole sample, and gives thread c the two of its
  // channel's group. There can be two turns.
  APEX_DEVICE float2 average_groups(float total, int turn = 0) const {
    const int thread = thread_in_block(), group = thread / group_size_, first = group * group_size_;
    const bool has_channel = thread < cols;
    if (thread < 2 * cols) partial_[thread] = total;
    __syncthreads();
    float2 sums{0, 0};
    if (has_channel) {
#pragma unroll 10
      for (int i = first; i < first + group_size_; ++i)
        sums = {sums.x + partial_[i], sums.y + partial_[cols + i]};
    }
    if (cluster_size() > 1) {
      float2* totals =
          reinterpret_cast<float2*>(inbox_) + (turn * groups_ + group) * kLargestCluster;
#pragma unroll 1
      for (int rank = thread - first; has_channel && rank < cluster_size(); rank += group_size_) {
        *in_block(totals + cluster_rank(), rank) = sums;
      }
      cluster_barrier();
      sums = {0, 0};
#pragma unroll
      for (int rank = 0; rank < kLargestCluster; ++rank) {
        if (has_channel && rank < cluster_size())
          sums = {sums.x + totals[rank].x, sums.y + totals[rank].y};
      }
    }
    const float size = plan_.group_size * plan_.positions;
    return has_channel ? float2{sums.x / size, sums.y / size} : sums;
  }

 private:
  // Two sums of each group from each block, in each turn.
  __host__ __device__ static int inbox_size(int groups) { return 4 * groups * kLargestCluster; }

  APEX_DEVICE uint4* packs_of(int array) const { return packs_ + array * rows * blockDim.x; }

  template <class Visit>
  APEX_DEVICE void each_place(Visit visit) const {
    const int64_t step = blockDim.y * plan_.channels;
    int64_t at = offset + threadIdx.y * plan_.channels;
#pragma unroll 1
    for (int place = thread_in_block(); place < rows * blockDim.x; place += threads_, at += step) {
      visit(place, at);
    }
  }

  const Plan& plan_;
  const int threads_, group_size_, groups_;
  float *const partial_, *const inbox_;
  uint4* const packs_;
};

// The moments are taken about a pivot, which is exact for constant input. If the pivot is so far
// from the mean that the result could show it, they are taken again about that mean.
template <class Access>
__global__ void __launch_bounds__(kMostHolders, 3) normalise_held(const Plan plan, ApexArray y) {
  constexpr int kWidth = Access::kWidth;
  constexpr float kMostVariances = kVectorBytes / kWidth == 2 ? 16 : 0;
  const HeldTile<Access, 1> tile(plan);
  const int thread = thread_in_block(), group = thread / int(plan.group_size);
  const int first = group * int(plan.group_size);
  const bool has_channel = thread < tile.cols;
  const int64_t corner = tile.sample * plan.positions * plan.channels + tile.channel;
  const Pending pivot(has_channel ? plan.x : ApexArray{}, corner + first, 0);
  const Lookup lookup(plan, tile, nullptr, nullptr);
  tile.start({plan.x});
  lookup.finish();
  float mean = pivot.value(), variance;
  if (has_channel) table_of(kMean)[thread] = mean;
  tile.settle();

#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    const Channels<Access> channels;
    float sums[2][kWidth] = {};
    tile.each_row([&](int64_t, auto& x) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const float distance = x[0][j] - channels.facts[kMean][j];
        sums[0][j] += distance;
        sums[1][j] += distance * distance;
      }
    });
    const float2 moments = tile.average_groups(tile.sum_channels(sums), turn);
    mean += moments.x;
    variance = moments.y - moments.x * moments.x;
    if (has_channel) table_of(kMean)[thread] = mean;
    // The blocks of a cluster have the same moments, and so agree.
    if (!__syncthreads_or(!(moments.x * moments.x <= kMostVariances * variance))) break;
  }
  if (variance < 0) variance = 0;
  if (has_channel) {
    const float invstd = table_of(kInvstd)[thread] = 1.f / sqrtf(variance + plan.eps);
    if (tile.slab == 0 && thread == first) {
      const int64_t at = cluster_index() * int64_t(tile.cols / int(plan.group_size)) + group;
      plan.statistics[2 * at] = mean;
      plan.statistics[2 * at + 1] = invstd;
    }
  }

  const Channels<Access> channels;
  tile.each_row([&](int64_t offset, auto& x) {
    channels.step(plan.silu, x[0]);
    Access::write(y, offset, tile.cols, 0, x[0]);
  });
}

// Leaves the tile's shares of the gradients of the bias and the weight.
template <class Access>
__global__ void __launch_bounds__(kMostHolders, 2)
    differentiate_held(const Plan plan, ApexArray dy, ApexArray dx) {
  const HeldTile<Access, 2> tile(plan);
  const Lookup lookup(plan, tile, plan.statistics, nullptr);
  tile.start({plan.x, dy});
  lookup.finish();
  tile.settle();
  float sums[2][Access::kWidth] = {};
  const Channels<Access> before;
  tile.each_row([&](int64_t, auto& in) { before.add_gradients(plan.silu, in[0], in[1], sums); });

  const float share = tile.sum_channels(sums);
  const int which = thread_in_block() / tile.cols, at = thread_in_block() - which * tile.cols;
  const float2 pulls = tile.average_groups(share * table_of(kWeight)[at]);
  if (which == 0) table_of(kPull)[at] = pulls.x, table_of(kNormalPull)[at] = pulls.y;
  if (which < 2) {
    const int64_t channel = tile.sample * plan.channels + tile.channel + at;
    reinterpret_cast<float*>(plan.shares + channel * plan.slabs + tile.slab)[which] = share;
  }

  const Channels<Access> channels;
  tile.each_row([&](int64_t offset, auto& in) {
    channels.step_back(plan.silu, in[0], in[1]);
    Access::write(dx, offset, tile.cols, 0, in[0]);
  });
}

// The launch of one of those kernels, if the tiles fit.
template <class Access, int kArrays>
struct Holding {
  Plan plan;
  dim3 block;
  bool fits = false;

  template <class Kernel>
  Holding(const Gpu& gpu, const ApexGroupNorm& norm, Kernel kernel) : plan{norm} {
    constexpr int kWidth = Access::kWidth;
    // Two of the largest tiles share a multiprocessor.
    constexpr int kFewestLanes = 4, kFewestRows = 5, kLargestTile = 108 * 1024,
                  kMostStrips = 1 << 18;
    plan.group_size = norm.channels / norm.groups;
    const int64_t unit = std::lcm(plan.group_size, kWidth);
    int64_t cols = unit;
    while (cols < std::min<int64_t>(norm.channels, kMostChannels + 1) &&
           (cols < kFewestLanes * kWidth || norm.channels % cols))
      cols += unit;
    if (cols > std::min(kMostChannels, kMostHolders / kMostSums * kWidth)) return;
    plan.strip_cols = cols;
    plan.strips = norm.channels / cols;
    block.x = cols / kWidth;
    block.y = kMostSums * std::clamp<int64_t>(norm.positions / kFewestRows / kMostSums, 1,
                                              kMostHolders / block.x / kMostSums);
    if (norm.positions > kLargestTile || norm.batch * plan.strips > kMostStrips) return;
    for (plan.slabs = 1;; plan.slabs *= 2) {
      plan.slab_rows = ceil_div(norm.positions, plan.slabs);
      plan.tiles = norm.batch * plan.strips * plan.slabs;
      const bool has_room = 2 * plan.tiles <= gpu.multiprocessors();
      if (!(has_room || bytes() > kLargestTile) || plan.slab_rows < 4 * int(block.y)) break;
      if (plan.slabs == kLargestCluster || !gpu.runs_in_clusters(kernel)) break;
    }
    // Large clusters that take turns on the GPU wait for longer than it takes to read twice.
    fits = bytes() <= std::min(int(kLargestTile), gpu.most_shared_bytes()) &&
           (plan.slabs <= 2 || plan.tiles <= gpu.multiprocessors()) &&
           (plan.slabs == 1 || gpu.resident_blocks(kernel, block, plan.slabs, bytes()) > 0);
  }

  int64_t bytes() const { return HeldTile<Access, kArrays>::bytes(plan, block); }
  Grid grid() const { return Grid(plan.tiles, plan.slabs, bytes()); }
};

}  // namespace
}  // namespace apex
