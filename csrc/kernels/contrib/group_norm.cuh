// Channels-last GroupNorm. Where a sample is too large for contrib/group_norm_held.cuh, either pass
// is three kernels:
//
//   1. A block leaves two numbers for each channel of its tile: its share.
//   2. A small kernel combines the shares of each group, in a fixed order.
//   3. The tiles are read again and the result is written. Tiles and rows are taken last first,
//      since the last may still be in the cache.
//
// Tiles ignore the borders of groups, so every group size gets the same loads.
#pragma once

#include <type_traits>

#include "common/reduce.cuh"
#include "common/runs.cuh"
#include "contrib/group_norm_held.cuh"
#include "contrib/group_norm_rows.cuh"

namespace apex {
namespace {

using runs::kThreads;
constexpr int kMostLanes = 8;

APEX_DEVICE Tile tile_of(const Plan& plan, int64_t number) {
  const int64_t band = number / plan.strips, sample = band / plan.slabs;
  return Tile(plan, sample, band - sample * plan.slabs, number - band * plan.strips);
}

// Sums over the threads that share threadIdx.x, and gives each of them the totals.
template <int kWidth>
APEX_DEVICE void sum_rows(float (&values)[kWidth]) {
  __shared__ float waves[kThreads / 32][kWidth * kMostLanes], totals[kWidth * kMostLanes];
  const int thread = thread_in_block();
#pragma unroll 1
  for (int mask = blockDim.x; mask < wave_width(); mask *= 2) {
#pragma unroll
    for (float& value : values) value += exchange(value, mask);
  }
  if (thread % wave_width() < int(blockDim.x)) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      waves[thread / wave_width()][threadIdx.x * kWidth + j] = values[j];
  }
  __syncthreads();
  if (thread < int(blockDim.x) * kWidth) {
    float total = 0;
    for (int wave = 0; wave < kThreads / wave_width(); ++wave) total += waves[wave][thread];
    totals[thread] = total;
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kWidth; ++j) values[j] = totals[threadIdx.x * kWidth + j];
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

// A share is a mean and the sum of squared distances from it, by Welford's method. Means are
// averaged as distances from a pivot, which is exact for constant input.
template <class Access>
__global__ void __launch_bounds__(kThreads) share_moments(int64_t first_block, Plan plan) {
  constexpr int kWidth = Access::kWidth;
  const Tile tile = tile_of(plan, first_block + blockIdx.x);
  Rows<Access, 1> rows(plan, tile, {}, false);
  float count = 0, mean[kWidth] = {}, squares[kWidth] = {}, pivot[kWidth] = {}, centre[kWidth];
  if (Access::has(tile.cols, 0)) read_or<Access>(plan.x, tile.offset, tile.cols, 0, 0.f, pivot);
  rows.each([&](int64_t, float (&x)[kWidth], float*) {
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
  const Tile tile = tile_of(plan, plan.tiles - 1 - first_block - blockIdx.x);
  const Lookup lookup(plan, tile, plan.statistics, nullptr);
  Rows<Access, 1> rows(plan, tile, {}, true);
  lookup.finish();
  const Channels<Access> channels;
  rows.each([&](int64_t offset, float (&x)[kWidth], float*) {
    channels.step(plan.silu, x);
    Access::write(y, offset, tile.cols, 0, x);
  });
}

// A share is the tile's part of the gradients of the bias and the weight.
template <class Access>
__global__ void __launch_bounds__(kThreads, 2)
    share_gradients(int64_t first_block, Plan plan, ApexArray dy) {
  constexpr int kWidth = Access::kWidth;
  const Tile tile = tile_of(plan, first_block + blockIdx.x);
  const Lookup lookup(plan, tile, plan.statistics, nullptr);
  Rows<Access, 2> rows(plan, tile, dy, false);
  lookup.finish();
  const Channels<Access> channels;
  float sums[2][kWidth] = {};
  rows.each([&](int64_t, float* x, float* dz) { channels.add_gradients(plan.silu, x, dz, sums); });
  sum_rows(sums[0]);
  sum_rows(sums[1]);
  write_shares<Access>(plan, tile, sums[0], sums[1]);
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
  const Tile tile = tile_of(plan, plan.tiles - 1 - first_block - blockIdx.x);
  const Lookup lookup(plan, tile, plan.statistics, plan.pulls);
  Rows<Access, 2> rows(plan, tile, dy, true);
  lookup.finish();
  const Channels<Access> channels;
  rows.each([&](int64_t offset, float (&x)[kWidth], float* dz) {
    channels.step_back(plan.silu, x, dz);
    Access::write(dx, offset, tile.cols, 0, x);
  });
}

// A multiprocessor runs two tiles at a time, and each takes a while to start and to end. So this is
// the fewest slabs with which the tiles nearly fill their rounds.
int64_t slabs_to_fill(const Gpu& gpu, int64_t strips) {
  constexpr int kMostRounds = 4;
  const int at_once = 2 * gpu.multiprocessors();
  int room = at_once;
  while (room < kMostRounds * at_once && 7 * (room % strips) > room) room += at_once;
  return std::max<int64_t>(room / strips, 1);
}

// Slabs give a thread from 4 to 256 rows.
Plan plan_for(const Gpu& gpu, const ApexGroupNorm& norm, dim3 block, int width) {
  constexpr int kFewestRows = 4, kMostRows = 256;
  Plan plan{norm};
  plan.group_size = norm.channels / norm.groups;
  plan.strip_cols = block.x * width;
  plan.strips = ceil_div(norm.channels, plan.strip_cols);
  const int64_t wanted_slabs = slabs_to_fill(gpu, norm.batch * plan.strips);
  const int64_t rows = ceil_div(norm.positions, wanted_slabs * block.y);
  plan.slab_rows = block.y * std::clamp<int64_t>(rows, kFewestRows, kMostRows);
  plan.slabs = ceil_div(norm.positions, plan.slab_rows);
  plan.tiles = norm.batch * plan.slabs * plan.strips;
  return plan;
}

// Gives the plan its part of the workspace, if that is large enough.
bool provide(Plan& plan, ApexWorkspace* workspace) {
  const int64_t shares = plan.batch * plan.channels * plan.slabs;
  if (!reserve(workspace, (shares + plan.batch * plan.groups) * sizeof(float2))) return false;
  plan.shares = static_cast<float2*>(workspace->data);
  plan.pulls = plan.shares + shares;
  return true;
}

template <class Access>
dim3 block_for(const ApexGroupNorm& norm) {
  return runs::block_of(ceil_div(norm.channels, Access::kWidth), kMostLanes);
}

dim3 block_to_combine(int64_t shares) { return runs::block_of(ceil_div(shares, 2)); }

template <class Access>
void normalise_groups(const Gpu& gpu, const ApexGroupNorm& norm, ApexArray y,
                      ApexWorkspace* workspace) {
  if constexpr (Access::kVectors) {
    const Holding<Access, 1> held(gpu, norm, normalise_held<Access>);
    if (held.fits) return gpu.launch(normalise_held<Access>, held.grid(), held.block, held.plan, y);
  }
  const dim3 block = block_for<Access>(norm);
  Plan plan = plan_for(gpu, norm, block, Access::kWidth);
  if (!provide(plan, workspace)) return;
  runs::launch_blocks(gpu, share_moments<Access>, plan.tiles, block, plan);
  runs::launch_jobs(gpu, combine_moments, plan.batch * plan.groups,
                    block_to_combine(plan.group_size * plan.slabs), plan);
  runs::launch_blocks(gpu, write_output<Access>, plan.tiles, block, plan, y);
}

template <class Access>
void differentiate_groups(const Gpu& gpu, const ApexGroupNorm& norm, ApexArray dy, ApexArray dx,
                          ApexArray dweight, ApexArray dbias, ApexWorkspace* workspace) {
  if constexpr (Access::kVectors) {
    Holding<Access, 2> held(gpu, norm, differentiate_held<Access>);
    if (held.fits) {
      if (!provide(held.plan, workspace)) return;
      gpu.launch(differentiate_held<Access>, held.grid(), held.block, held.plan, dy, dx);
      if (!dweight.data && !dbias.data) return;
      return runs::launch_jobs(gpu, combine_gradients, norm.channels,
                               block_to_combine(2 * norm.batch * held.plan.slabs), held.plan,
                               dweight, dbias);
    }
  }
  const dim3 block = block_for<Access>(norm);
  Plan plan = plan_for(gpu, norm, block, Access::kWidth);
  if (!provide(plan, workspace)) return;
  runs::launch_blocks(gpu, share_gradients<Access>, plan.tiles, block, plan, dy);
  runs::launch_jobs(gpu, combine_gradients, plan.channels + plan.batch * plan.groups,
                    block_to_combine(std::max(plan.group_size, plan.batch) * plan.slabs), plan,
                    dweight, dbias);
  runs::launch_blocks(gpu, write_gradient<Access>, plan.tiles, block, plan, dy, dx);
}

// As with_access, without fp64.
template <class Body>
void with_float_access(int64_t cols, std::initializer_list<ApexArray> arrays, Body body) {
  with_access<false>(cols, arrays, [&](auto access) {
    if constexpr (std::is_same_v<typename decltype(access)::Arithmetic, float>) body(access);
  });
}

}  // namespace
}  // namespace apex

int32_t apex_group_norm_forward(ApexQueue queue, const ApexGroupNorm* norm, ApexArray y,
                                ApexWorkspace* workspace) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    with_float_access(norm->channels, {norm->x, y}, [&](auto access) {
      normalise_groups<decltype(access)>(gpu, *norm, y, workspace);
    });
  });
}

int32_t apex_group_norm_backward(ApexQueue queue, const ApexGroupNorm* norm, ApexArray dy,
                                 ApexArray dx, ApexArray dweight, ApexArray dbias,
                                 ApexWorkspace* workspace) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    with_float_access(norm->channels, {norm->x, dy, dx}, [&](auto access) {
      differentiate_groups<decltype(access)>(gpu, *norm, dy, dx, dweight, dbias, workspace);
    });
  });
}
