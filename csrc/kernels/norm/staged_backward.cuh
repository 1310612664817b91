// What norm/backward.cu computes, for the rows of common/staged_rows.cuh. A block keeps its shares
// of dweight and dbias in shared memory.
#pragma once

#include "common/reduce.cuh"
#include "common/staged_rows.cuh"
#include "norm/shares.cuh"
#include "norm/terms.cuh"

namespace apex::staged {

// Where a block's arrays begin in its shared memory, and where they end, in vectors.
struct BackwardRoom {
  int saved, of_rows, shares, weights, end;

  __host__ __device__ BackwardRoom(int rows, int cols, int dtype) {
    saved = vectors_for(rows, cols, dtype);
    of_rows = 2 * saved;
    shares = of_rows + rows;
    weights = shares + ((cols > kThreads ? cols : kThreads) + 1) / 2;
    end = weights + (cols + 3) / 4;
  }
};

template <int kDtype>
__global__ void __launch_bounds__(kThreads, 5)
    norm_backward(const ApexNorm norm, const ApexNormGradients gradients, float* all_shares) {
  const int cols = norm.cols;
  const BackwardRoom room(blockDim.y, cols, kDtype);
  uint4* memory = dynamic_shared<uint4>();
  auto* of_rows = reinterpret_cast<float4*>(memory + room.of_rows);
  auto* shares = reinterpret_cast<float2*>(memory + room.shares);
  auto* weights = reinterpret_cast<float*>(memory + room.weights);
  const Columns columns(cols);
  columns.each([&](int place, int column) {
    shares[place] = {0, 0};
    if (place == column) weights[column] = parameter(norm.weight, column, 1);
  });
  const int own = Rows<kDtype>::own_row(cols);

  // From the last row up: those are the ones that the kernel before has left in the cache.
  for (int64_t end = norm.rows - blockIdx.x * blockDim.y; end > 0; end -= gridDim.x * blockDim.y) {
    const int rows = min(end, int64_t(blockDim.y));
    const int64_t first = end - rows, offset = first * cols;
    const Rows<kDtype> dy(gradients.dy, offset, rows * cols, memory);
    const Rows<kDtype> saved(gradients.saved, offset, rows * cols, memory + room.saved);
    // Threads past the last row still take part in the sums.
    const int length = own < rows ? cols : 0;
    float mean = 0, invvar = 0, sums[2] = {};
    if (length) {
      if (!norm.rms) mean = static_cast<const float*>(norm.mean)[first + own];
      invvar = static_cast<const float*>(norm.invvar)[first + own];
    }
    finish_copies();
    __syncthreads();

    each_step(threadIdx.x, length, blockDim.x, [&](int column) {
      const float g = dy[own * cols + column] * weights[column];
      sums[0] += g;
      sums[1] += g * ((saved[own * cols + column] - mean) * invvar);
    });
    LaneSum<float, 2>::within_wave(sums, blockDim.x);
    if (threadIdx.x == 0) {
      const float mean_g = norm.rms ? 0 : divide(sums[0], float(cols));
      of_rows[own] = {mean, invvar, mean_g, divide(sums[1], float(cols))};
    }
    __syncthreads();

    columns.each([&](int place, int column) {
      const float weight = weights[column];
      float2 share = shares[place];
      columns.write<kDtype>(gradients.dx, offset, rows, place, [&](int row, int element) {
        const float4 of_row = of_rows[row];
        const float slope = dy[element], n = (saved[element] - of_row.x) * of_row.y;
        share.x += slope * n;
        share.y += slope;
        return (slope * weight - of_row.z - n * of_row.w) * of_row.y;
      });
      shares[place] = share;
    });
    __syncthreads();
  }

  float* dweight = all_shares + blockIdx.x * cols;
  float* dbias = dweight + (gradients.dweight.data ? gridDim.x * cols : 0);
#pragma unroll 1
  for (int column = thread_in_block(); column < cols; column += kThreads) {
    float2 sum = {0, 0};
#pragma unroll 1
    for (int layer = 0; layer < columns.layers; ++layer) {
      sum.x += shares[layer * cols + column].x;
      sum.y += shares[layer * cols + column].y;
    }
    if (gradients.dweight.data) dweight[column] = sum.x;
    if (gradients.dbias.data) dbias[column] = sum.y;
  }
}

// Returns false, having done nothing, for other rows and for a backward from the output.
inline bool try_backward(const Gpu& gpu, const ApexNorm& norm, const ApexNormGradients& gradients,
                         ApexWorkspace* workspace) {
  if (gradients.from_output ||
      !suits(norm.cols, 4608, {gradients.saved, gradients.dy, gradients.dx}))
    return false;
  const dim3 block = block_for(norm.cols, gradients.dx.dtype);
  const int shared = BackwardRoom(block.y, norm.cols, gradients.dx.dtype).end * kVectorBytes;
  if (shared > gpu.most_shared_bytes()) return false;
  with_dtype(gradients.dx.dtype, [&](auto dtype) {
    const auto kernel = norm_backward<decltype(dtype)::value>;
    const int walkers = std::min<int64_t>(gpu.resident_blocks(kernel, block, 1, shared),
                                          ceil_div(norm.rows, block.y));
    if (!reserve(workspace, count_wanted(gradients) * walkers * norm.cols * sizeof(float))) return;
    float* shares = static_cast<float*>(workspace->data);
    gpu.launch(kernel, {walkers, 1, shared}, block, norm, gradients, shares);
    launch_sum(gpu, norm, gradients, shares, walkers);
  });
  return true;
}

}  // namespace apex::staged
