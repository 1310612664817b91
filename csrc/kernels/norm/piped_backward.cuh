// What norm/backward.cu computes, for a large batch of 16-bit vectors whose input was saved.
//
// On a fast bus that kernel's threads wait for their rows. Here the next rows are on their way to
// shared memory while a thread works on those in its registers. Lanes, packs and arithmetic are the
// same, so a row's result does not depend on which kernel its batch takes.
#pragma once

#include "common/reduce.cuh"
#include "norm/shares.cuh"
#include "norm/terms.cuh"

namespace apex::piped {

constexpr int kMostThreads = 512;

// A thread takes this many rows at once.
template <int kPacks>
constexpr int kRowsOf = 4 / kPacks;

// Shared memory has the weights, the slots of each thread's packs of dy and x, and those of its
// rows' statistics. Were these loaded into registers, the arithmetic would wait for the next rows'.
template <class Access, int kPacks>
__global__ void __launch_bounds__(kMostThreads)
    norm_backward(const ApexNorm norm, const ApexNormGradients gradients, float* shares) {
#ifndef APEX_WITHOUT_CLUSTERS
  using Pack = typename Access::Pack;
  constexpr int kWidth = Access::kWidth, kRows = kRowsOf<kPacks>;
  const int cols = norm.cols, thread = threadIdx.y * blockDim.x + threadIdx.x;
  Pack* weights = dynamic_shared<Pack>() + threadIdx.x;
  uint4* slots = dynamic_shared<uint4>() + kPacks * blockDim.x +
                 thread / 32 * (32 * 2 * kRows * kPacks) + thread % 32;
  const auto slot = [&](int r, int p, int array) {
    return slots + ((r * kPacks + p) * 2 + array) * 32;
  };
  float2* next = reinterpret_cast<float2*>(dynamic_shared<uint4>() + kPacks * blockDim.x +
                                           2 * kRows * kPacks * blockDim.x * blockDim.y) +
                 thread / 32 * (32 * kRows) + thread % 32;

  // From the last row up: those are the ones that the kernel before has left in the cache.
  const int step = kRows * blockDim.y, stride = gridDim.x * step;
  const auto start_rows = [&](int first) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int row = first - r * blockDim.y - threadIdx.y;
      if (row < 0) continue;
      each_pack<Access, kPacks>(cols, [&](int p) {
        const int64_t at = int64_t(row) * cols + Access::column(p, 0);
        start_copy(slot(r, p, 0), reinterpret_cast<uint4*>(Pack::at(gradients.dy.data, at)));
        start_copy(slot(r, p, 1), reinterpret_cast<uint4*>(Pack::at(gradients.saved.data, at)));
      });
      if (!norm.rms) start_copy(&next[r * 32].x, static_cast<const float*>(norm.mean) + row);
      start_copy(&next[r * 32].y, static_cast<const float*>(norm.invvar) + row);
    }
  };
  int first = norm.rows - 1 - blockIdx.x * step;
#pragma unroll
  for (int r = 0; r < kRows && norm.rms; ++r) next[r * 32].x = 0;
  start_rows(first);
  if (threadIdx.y == 0) {
    each_pack<Access, kPacks>(cols, [&](int p) {
      float weight[kWidth];
      read_or<Access>(norm.weight, 0, cols, p, 1.f, weight);
      weights[p * blockDim.x] = Pack::of(weight);
    });
  }
  __syncthreads();

  float dweight[kPacks][kWidth] = {}, dbias[kPacks][kWidth] = {};
  LaneSum<float, 2 * kRows> sum_lanes;
  for (; first >= 0; first -= stride) {
    Pack held[kRows][kPacks][2];
    float2 statistics[kRows];
    finish_copies();
#pragma unroll
    for (int i = 0; i < kRows * kPacks * 2; ++i) {
      held[i / 2 / kPacks][i / 2 % kPacks][i % 2] = *reinterpret_cast<Pack*>(slots + i * 32);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) statistics[r] = next[r * 32];
    // Four packs would put so much in flight that the bus slows, so they start a pass later.
    if (kPacks < 4) start_rows(first - stride);

    // Calls visit(r, row, p, dy, n, g) with the values of each pack.
    const auto each = [&](auto visit) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int row = first - r * blockDim.y - threadIdx.y;
        each_pack<Access, kPacks>(row < 0 ? 0 : cols, [&](int p) {
          float dy[kWidth], n[kWidth], g[kWidth];
          Access::compact(held[r][p][0]);
          Access::compact(held[r][p][1]);
          Access::unpack(held[r][p][0], dy);
          Access::unpack(held[r][p][1], n);
          Access::unpack(Pack(weights[p * blockDim.x]), g);
#pragma unroll
          for (int j = 0; j < kWidth; ++j) {
            n[j] = (n[j] - statistics[r].x) * statistics[r].y;
            g[j] *= dy[j];
          }
          visit(r, row, p, dy, n, g);
        });
      }
    };
    float sums[2 * kRows] = {};
    each([&](int r, int, int p, auto& dy, auto& n, auto& g) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        sums[2 * r] += g[j];
        sums[2 * r + 1] += g[j] * n[j];
        dweight[p][j] += dy[j] * n[j];
        dbias[p][j] += dy[j];
      }
    });
    if (kPacks == 4) start_rows(first - stride);
    sum_lanes(sums);
    each([&](int r, int row, int p, auto&, auto& n, auto& g) {
      const float mean_g = norm.rms ? 0 : divide(sums[2 * r], float(cols));
      const float mean_gn = divide(sums[2 * r + 1], float(cols));
#pragma unroll
      for (int j = 0; j < kWidth; ++j) g[j] = (g[j] - mean_g - n[j] * mean_gn) * statistics[r].y;
      Access::write(gradients.dx, int64_t(row) * cols, cols, p, g);
    });
  }

  shares += blockIdx.x * cols;
  if (gradients.dweight.data) {
    write_shares<Access>(dweight, cols, dynamic_shared<float>(), shares);
    shares += gridDim.x * cols;
  }
  if (gradients.dbias.data) write_shares<Access>(dbias, cols, dynamic_shared<float>(), shares);
#endif
}

// Returns false, having done nothing, for other batches and on a GPU from before clusters.
template <class Access, int kPacks>
bool try_backward(const Gpu& gpu, const ApexNorm& norm, const ApexNormGradients& gradients,
                  dim3 block, ApexWorkspace* workspace) {
  constexpr int64_t kFewestElements = 1 << 23;
  if (gradients.from_output || norm.rows * norm.cols < kFewestElements || norm.rows > INT32_MAX)
    return false;
  const auto kernel = norm_backward<Access, kPacks>;
  const int row_slots = kRowsOf<kPacks> * block.x * block.y;
  const int shared = kPacks * (block.x + 2 * row_slots) * kVectorBytes + row_slots * sizeof(float2);
  if (shared > gpu.most_shared_bytes() || !gpu.runs_in_clusters(kernel)) return false;
  const int walkers = std::min<int64_t>(gpu.resident_blocks(kernel, block, 1, shared),
                                        ceil_div(norm.rows, kRowsOf<kPacks> * block.y));
  if (!reserve(workspace, count_wanted(gradients) * walkers * norm.cols * sizeof(float)))
    return true;
  float* shares = static_cast<float*>(workspace->data);
  gpu.launch(kernel, {walkers, 1, shared}, block, norm, gradients, shares);
  launch_sum(gpu, norm, gradients, shares, walkers);
  return true;
}

}  // namespace apex::piped
