// Channels-last GroupNorm. Either pass is three kernels:
//
//   1. A block takes a tile of one sample, some channels by a slab of positions, and leaves two
//      numbers for each channel: its share. A thread keeps to one pack of channels.
//   2. A small kernel combines the shares of each group, in a fixed order.
//   3. The tiles are read again and the result is written. They are taken last first, since the
//      last may still be in the cache.
//
// Tiles ignore the borders of groups, so every group size gets the same loads.
#pragma once

#include <type_traits>

#include "apex/group_norm.h"
#include "common/reduce.cuh"
#include "common/rows.cuh"
#include "common/runs.cuh"

namespace apex {
namespace {

using runs::kThreads;
constexpr int kMostLanes = 8, kMostChannels = 8 * kMostLanes;

// The rows that a thread has in flight.
template <class Access>
constexpr int kDepth = Access::kVectors ? 4 : 1;

struct Plan : ApexGroupNorm {
  int64_t group_size, strips, slabs, tiles;
  int strip_cols, slab_rows;
  float2* shares;  // [batch, channels, slabs]
  float2* pulls;   // [batch, groups], in the backward: the means of dnormal and dnormal * normal

  APEX_DEVICE int rows_of(int64_t slab) const {
    return slab + 1 < slabs ? slab_rows : int(positions - slab * slab_rows);
  }

  APEX_DEVICE float weight_of(int64_t channel) const {
    return weight.data ? load<float>(weight.data, weight.dtype, channel) : 1.f;
  }
};

struct Tile {
  int64_t sample, slab, channel, offset;
  int rows, cols;

  APEX_DEVICE Tile(const Plan& plan, int64_t number) {
    const int64_t band = number / plan.strips;
    sample = band / plan.slabs;
    slab = band - sample * plan.slabs;
    channel = (number - band * plan.strips) * plan.strip_cols;
    offset = (sample * plan.positions + slab * plan.slab_rows) * plan.channels + channel;
    rows = plan.rows_of(slab);
    const int64_t left = plan.channels - channel;
    cols = left < plan.strip_cols ? int(left) : plan.strip_cols;
  }
};

APEX_DEVICE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Calls visit(offset, x, dy) for each of this thread's rows. dy is read only with kBackward.
template <class Access, bool kBackward, class Visit>
APEX_DEVICE void each_row(const Plan& plan, const Tile& tile, ApexArray dy, Visit visit) {
  if (!Access::has(tile.cols, 0)) return;
  const int64_t step = blockDim.y * plan.channels;
  int64_t offset = tile.offset + threadIdx.y * plan.channels;
#pragma unroll 1
  for (int row = threadIdx.y; row < tile.rows; row += kDepth<Access> * blockDim.y) {
    typename Access::Pack xs[kDepth<Access>] = {}, dys[kDepth<Access>] = {};
#pragma unroll
    for (int i = 0; i < kDepth<Access>; ++i) {
      if (row + i * int(blockDim.y) >= tile.rows) continue;
      xs[i] = Access::fetch(plan.x, offset + i * step, tile.cols, 0);
      if (kBackward) dys[i] = Access::fetch(dy, offset + i * step, tile.cols, 0);
    }
#pragma unroll
    for (int i = 0; i < kDepth<Access>; ++i) {
      if (row + i * int(blockDim.y) >= tile.rows) continue;
      float x[Access::kWidth], gradient[Access::kWidth];
      Access::unpack(Access::settle(xs[i], plan.x.dtype), x);
      Access::unpack(Access::settle(dys[i], dy.dtype), gradient);
      visit(offset + i * step, x, gradient);
    }
    offset += kDepth<Access> * step;
  }
}

// Sums over the threads that share threadIdx.x, and gives each of them the totals.
template <int kWidth>
APEX_DEVICE void sum_rows(float (&values)[kWidth]) {
  __shared__ float waves[kThreads / 32][kWidth][kMostLanes];
#pragma unroll 1
  for (int mask = blockDim.x; mask < warpSize; mask *= 2) {
#pragma unroll
    for (float& value : values) value += exchange(value, mask);
  }
  if (thread_in_block() % warpSize < int(blockDim.x)) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      waves[thread_in_block() / warpSize][j][threadIdx.x] = values[j];
  }
  __syncthreads();
#pragma unroll
  for (float& value : values) value = 0;
#pragma unroll 1
  for (int wave = 0; wave * warpSize < kThreads; ++wave) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) values[j] += waves[wave][j][threadIdx.x];
  }
  __syncthreads();
}

template <class Access>
APEX_DEVICE void write_shares(const Plan& plan, const Tile& tile, const float* a, const float* b) {
  if (threadIdx.y != 0) return;
  float2* shares = plan.shares + (tile.sample * plan.channels + tile.channel) * plan.slabs;
#pragma unroll
  for (int j = 0; j < Access::kWidth; ++j) {
    if (!Access::has(tile.cols, 0, j)) continue;
    shares[Access::column(0, j) * plan.slabs + tile.slab] = float2{a[j], b[j]};
  }
}

APEX_DEVICE float sigmoid(float z) { return __fdividef(1.f, 1.f + __expf(-z)); }

// What a thread knows of each of its channels. Every thread of the block makes one, once.
template <class Access>
struct Channels {
  enum { kMean, kInvstd, kWeight, kBias, kPull, kNormalPull, kFacts };
  float facts[kFacts][Access::kWidth];

  APEX_DEVICE Channels(const Plan& plan, const Tile& tile, bool with_pulls) {
    __shared__ float table[kFacts][kMostChannels];
    if (const int at = thread_in_block(); at < kMostChannels) {
      const int64_t channel = tile.channel + (at < tile.cols ? at : 0);
      const int64_t group = tile.sample * plan.groups + channel / plan.group_size;
      const float2 pulls = with_pulls ? plan.pulls[group] : float2{0, 0};
      table[kMean][at] = plan.statistics[2 * group];
      table[kInvstd][at] = plan.statistics[2 * group + 1];
      table[kWeight][at] = plan.weight_of(channel);
      table[kBias][at] = plan.bias.data ? load<float>(plan.bias.data, plan.bias.dtype, channel) : 0;
      table[kPull][at] = pulls.x;
      table[kNormalPull][at] = pulls.y;
    }
    __syncthreads();
#pragma unroll
    for (int fact = 0; fact < kFacts; ++fact) {
#pragma unroll
      for (int j = 0; j < Access::kWidth; ++j) facts[fact][j] = table[fact][Access::column(0, j)];
    }
  }

  APEX_DEVICE float normal(int j, float x) const {
    return (x - facts[kMean][j]) * facts[kInvstd][j];
  }

  APEX_DEVICE float affine(int j, float normal) const {
    return normal * facts[kWeight][j] + facts[kBias][j];
  }

  // Turns x into its normalised value, and dy into the gradient before the activation.
  APEX_DEVICE void step_back(bool silu, float* x, float* dy) const {
#pragma unroll
    for (int j = 0; j < Access::kWidth; ++j) x[j] = normal(j, x[j]);
    if (!silu) return;
#pragma unroll
    for (int j = 0; j < Access::kWidth; ++j) {
      const float z = affine(j, x[j]), gate = sigmoid(z);
      dy[j] *= gate * (1.f + z * (1.f - gate));
    }
  }

  APEX_DEVICE float input_gradient(int j, float normal, float dz) const {
    return facts[kInvstd][j] *
           (dz * facts[kWeight][j] - facts[kPull][j] - normal * facts[kNormalPull][j]);
  }
};

// A share is a mean and the sum of squared distances from it, by Welford's method. Means are
// averaged as distances from a pivot, which is exact for constant input.
template <class Access>
__global__ void __launch_bounds__(kThreads) share_moments(int64_t first_block, Plan plan) {
  constexpr int kWidth = Access::kWidth;
  const Tile tile(plan, first_block + blockIdx.x);
  float count = 0, mean[kWidth] = {}, squares[kWidth] = {}, pivot[kWidth] = {}, centre[kWidth];
  if (Access::has(tile.cols, 0)) read_or<Access>(plan.x, tile.offset, tile.cols, 0, 0.f, pivot);
  each_row<Access, false>(plan, tile, {}, [&](int64_t, float (&x)[kWidth], float*) {
    count += 1;
    const float part = __fdividef(1.f, count);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const float value = x[j] - pivot[j], distance = value - mean[j];
      mean[j] += distance * part;
      squares[j] += distance * (value - mean[j]);
    }
  });
  const float part = count / tile.rows;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) centre[j] = mean[j] * part;
  sum_rows(centre);
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    squares[j] += count * (mean[j] - centre[j]) * (mean[j] - centre[j]);
    centre[j] += pivot[j];
  }
  sum_rows(squares);
  write_shares<Access>(plan, tile, centre, squares);
}

// A job is a group of a sample.
__global__ void __launch_bounds__(kThreads) combine_moments(int64_t first_block, Plan plan) {
  const int64_t group = runs::job_of(first_block);
  const bool exists = group < plan.batch * plan.groups;
  const int64_t count = exists ? plan.group_size * plan.slabs : 0;
  const float2* shares = plan.shares + group * count;
  const float size = plan.group_size * plan.positions, pivot = exists ? shares[0].x : 0;
  LaneSum<float> sum_lanes;
  float sum = 0, squares = 0;
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
    sum += plan.rows_of(i % plan.slabs) * (shares[i].x - pivot);
  }
  const float mean = pivot + sum_lanes(sum) / size;
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
    const float2 share = shares[i];
    squares += share.y + plan.rows_of(i % plan.slabs) * (share.x - mean) * (share.x - mean);
  }
  squares = sum_lanes(squares);
  if (!exists || threadIdx.x != 0) return;
  plan.statistics[2 * group] = mean;
  plan.statistics[2 * group + 1] = 1.f / sqrtf(squares / size + plan.eps);
}

template <class Access>
__global__ void __launch_bounds__(kThreads)
    write_output(int64_t first_block, Plan plan, ApexArray y) {
  constexpr int kWidth = Access::kWidth;
  const Tile tile(plan, plan.tiles - 1 - first_block - blockIdx.x);
  const Channels<Access> channels(plan, tile, false);
  each_row<Access, false>(plan, tile, {}, [&](int64_t offset, float (&x)[kWidth], float*) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) x[j] = channels.affine(j, channels.normal(j, x[j]));
    if (plan.silu) {
#pragma unroll
      for (float& z : x) z *= sigmoid(z);
    }
    Access::write(y, offset, tile.cols, 0, x);
  });
}

// A share is the tile's part of the gradients of the bias and the weight.
template <class Access>
__global__ void __launch_bounds__(kThreads, 2)
    share_gradients(int64_t first_block, Plan plan, ApexArray dy) {
  constexpr int kWidth = Access::kWidth;
  const Tile tile(plan, first_block + blockIdx.x);
  const Channels<Access> channels(plan, tile, false);
  float dbias[kWidth] = {}, dweight[kWidth] = {};
  each_row<Access, true>(plan, tile, dy, [&](int64_t, float (&x)[kWidth], float* dz) {
    channels.step_back(plan.silu, x, dz);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      dbias[j] += dz[j];
      dweight[j] += dz[j] * x[j];
    }
  });
  sum_rows(dbias);
  sum_rows(dweight);
  write_shares<Access>(plan, tile, dbias, dweight);
}

// A job is a channel or, after those, a group of a sample.
__global__ void __launch_bounds__(kThreads)
    combine_gradients(int64_t first_block, Plan plan, ApexArray dweight, ApexArray dbias) {
  const int64_t job = runs::job_of(first_block), group = job - plan.channels;
  const bool is_channel = group < 0, is_group = !is_channel && group < plan.batch * plan.groups;
  // The job's shares lie in stretches of `slabs`: one for each sample, or for each channel.
  const int64_t stretches = is_channel ? plan.batch : is_group ? plan.group_size : 0;
  const int64_t first = is_channel ? job : group * plan.group_size;
  const int64_t stride = is_channel ? plan.channels : 1, first_channel = first % plan.channels;
  float sums[2] = {};
  for (int64_t i = threadIdx.x; i < stretches * plan.slabs; i += blockDim.x) {
    const int64_t stretch = i / plan.slabs, slab = i - stretch * plan.slabs;
    const float2 share = plan.shares[(first + stretch * stride) * plan.slabs + slab];
    const float weight = is_channel ? 1.f : plan.weight_of(first_channel + stretch);
    sums[0] += weight * share.x;
    sums[1] += weight * share.y;
  }
  LaneSum<float, 2> sum_lanes;
  sum_lanes(sums);
  if (threadIdx.x != 0) return;
  const float size = plan.group_size * plan.positions;
  if (is_group) plan.pulls[group] = float2{sums[0] / size, sums[1] / size};
  if (is_channel && dbias.data) store(dbias.data, dbias.dtype, job, sums[0]);
  if (is_channel && dweight.data) store(dweight.data, dweight.dtype, job, sums[1]);
}

template <class Access>
__global__ void __launch_bounds__(kThreads, 2)
    write_gradient(int64_t first_block, Plan plan, ApexArray dy, ApexArray dx) {
  constexpr int kWidth = Access::kWidth;
  const Tile tile(plan, plan.tiles - 1 - first_block - blockIdx.x);
  const Channels<Access> channels(plan, tile, true);
  each_row<Access, true>(plan, tile, dy, [&](int64_t offset, float (&x)[kWidth], float* dz) {
    channels.step_back(plan.silu, x, dz);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) x[j] = channels.input_gradient(j, x[j], dz[j]);
    Access::write(dx, offset, tile.cols, 0, x);
  });
}

// Slabs are as thin as it takes to fill the GPU, but give a thread from 4 to 256 rows.
Plan plan_for(const Gpu& gpu, const ApexGroupNorm& norm, dim3 block, int width) {
  constexpr int kTilesOfAMultiprocessor = 8, kFewestRows = 4, kMostRows = 256;
  Plan plan{norm};
  plan.group_size = norm.channels / norm.groups;
  plan.strip_cols = block.x * width;
  plan.strips = ceil_div(norm.channels, plan.strip_cols);
  const int64_t wanted_slabs = std::max<int64_t>(
      kTilesOfAMultiprocessor * gpu.multiprocessors() / (norm.batch * plan.strips), 1);
  const int64_t rounds = ceil_div(norm.positions, wanted_slabs * block.y * kFewestRows);
  plan.slab_rows = block.y * std::min<int64_t>(rounds * kFewestRows, kMostRows);
  plan.slabs = ceil_div(norm.positions, plan.slab_rows);
  plan.tiles = norm.batch * plan.slabs * plan.strips;
  return plan;
}

// Calls body(Access(), plan, block) if the workspace is large enough.
template <class Body>
void with_plan(const Gpu& gpu, const ApexGroupNorm& norm, std::initializer_list<ApexArray> arrays,
               ApexWorkspace* workspace, Body body) {
  with_access<false>(norm.channels, arrays, [&](auto access) {
    using Access = decltype(access);
    if constexpr (std::is_same_v<typename Access::Arithmetic, float>) {
      const dim3 block = runs::block_of(ceil_div(norm.channels, Access::kWidth), kMostLanes);
      Plan plan = plan_for(gpu, norm, block, Access::kWidth);
      const int64_t shares = norm.batch * norm.channels * plan.slabs;
      if (!reserve(workspace, (shares + norm.batch * norm.groups) * sizeof(float2))) return;
      plan.shares = static_cast<float2*>(workspace->data);
      plan.pulls = plan.shares + shares;
      body(access, plan, block);
    }
  });
}

dim3 block_to_combine(int64_t shares) { return runs::block_of(ceil_div(shares, 2)); }

}  // namespace
}  // namespace apex

int32_t apex_group_norm_forward(ApexQueue queue, const ApexGroupNorm* norm, ApexArray y,
                                ApexWorkspace* workspace) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    with_plan(gpu, *norm, {norm->x, y}, workspace, [&](auto access, const Plan& plan, dim3 block) {
      using Access = decltype(access);
      runs::launch_blocks(gpu, share_moments<Access>, plan.tiles, block, plan);
      runs::launch_jobs(gpu, combine_moments, plan.batch * plan.groups,
                        block_to_combine(plan.group_size * plan.slabs), plan);
      runs::launch_blocks(gpu, write_output<Access>, plan.tiles, block, plan, y);
    });
  });
}

int32_t apex_group_norm_backward(ApexQueue queue, const ApexGroupNorm* norm, ApexArray dy,
                                 ApexArray dx, ApexArray dweight, ApexArray dbias,
                                 ApexWorkspace* workspace) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    const auto launch = [&](auto access, const Plan& plan, dim3 block) {
      using Access = decltype(access);
      runs::launch_blocks(gpu, share_gradients<Access>, plan.tiles, block, plan, dy);
      runs::launch_jobs(gpu, combine_gradients, plan.channels + plan.batch * plan.groups,
                        block_to_combine(std::max(plan.group_size, plan.batch) * plan.slabs), plan,
                        dweight, dbias);
      runs::launch_blocks(gpu, write_gradient<Access>, plan.tiles, block, plan, dy, dx);
    };
    with_plan(gpu, *norm, {norm->x, dy, dx}, workspace, launch);
  });
}
