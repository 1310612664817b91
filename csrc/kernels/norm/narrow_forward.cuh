// What norm/forward.cu computes, for rows of whole vectors that 32 lanes can hold.
//
// That kernel would spend more instructions on finding such a row's elements than on their
// arithmetic, and a fast bus would idle. Here the number of lanes is a constant, the values stay
// unpacked, and the weight and bias are fetched with the row.
#pragma once

#include "common/reduce.cuh"
#include "common/typed_runs.cuh"
#include "norm/terms.cuh"

namespace apex::narrow {

constexpr int kThreads = 128;

// Only a thread's last pack can lie outside the row. `per_column` is 1 / cols.
template <class Access, int kLanes, int kPacks>
__global__ void __launch_bounds__(kThreads)
    norm_forward(const ApexNorm norm, const ApexArray x, const ApexArray y, float eps,
                 float per_column, int rows_ahead) {
  using Pack = typename Access::Pack;
  constexpr int kWidth = Access::kWidth;
  const uint32_t cols = norm.cols, first = threadIdx.x * kWidth;
  const int64_t row = uint64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  // Threads past the last row take part in the sums with that one, and write nothing.
  const bool exists = row < norm.rows;
  const int64_t offset = (exists ? row : norm.rows - 1) * cols + first;
  const auto has = [&](int p) { return p < kPacks - 1 || first + p * kLanes * kWidth < cols; };
  const auto fetch = [&](ApexArray array, int64_t at, Pack(&packs)[kPacks]) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (has(p)) packs[p] = Pack::at(array.data, at)[p * kLanes];
    }
  };

  Pack inputs[kPacks] = {}, weights[kPacks], biases[kPacks];
  fetch(x, offset, inputs);
  if (norm.weight.data) fetch(norm.weight, first, weights);
  if (norm.bias.data) fetch(norm.bias, first, biases);
  const uint32_t line = first * (kLineBytes / kVectorBytes);
  if (line < cols && row + rows_ahead < norm.rows)
    look_ahead(Pack::at(x.data, offset + (rows_ahead * cols + line - first)));

  float values[kPacks][kWidth], mean = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) inputs[p].unpack(values[p]);
  if (!norm.rms) {
    float sum[1] = {};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) sum[0] += sum_of(values[p]);
    LaneSum<float>::within_wave(sum, kLanes);
    // Correcting the product makes it as exact as a division, which a constant row needs.
    mean = sum[0] * per_column;
    mean = fmaf(fmaf(-mean, cols, sum[0]), per_column, mean);
#pragma unroll
    for (int i = 0; i < kPacks * kWidth; ++i) values[i / kWidth][i % kWidth] -= mean;
  }
  float squares[1] = {};
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const float of_pack = sum_of_squares<Access>(values[p], 0.f, cols, p);
    if (has(p)) squares[0] += of_pack;
  }
  LaneSum<float>::within_wave(squares, kLanes);
  if (!exists) return;
  const float invvar = inverse_sqrt(squares[0] * per_column + eps);
  if (threadIdx.x == 0) keep_statistics(norm, row, mean, invvar);

  const auto write = [&](bool has_weight, bool has_bias) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!has(p)) break;
      float weight[kWidth], bias[kWidth];
      if (has_weight) weights[p].unpack(weight);
      if (has_bias) biases[p].unpack(bias);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        values[p][j] =
            fmaf(values[p][j] * invvar, has_weight ? weight[j] : 1, has_bias ? bias[j] : 0);
      }
      Pack::at(y.data, offset)[p * kLanes] = Pack::of(values[p]);
    }
  };
  // The usual cases get code of their own, which asks nothing for each element.
  if (norm.weight.data && norm.bias.data) return write(true, true);
  if (norm.weight.data) return write(true, false);
  write(false, norm.bias.data);
}

// Takes the first of the shapes 1 x 2, 2 x 2, 4 x 2, 8 x 2, 8 x 3, 16 x 2 ... 32 x 4, in lanes by
// packs, that holds a row. Returns false, having done nothing, if none does.
template <class Access, int kLanes = 1, int kPacks = 2>
bool try_forward(const Gpu& gpu, const ApexNorm& norm, ApexArray x, ApexArray y) {
  if (norm.cols <= kLanes * kPacks * Access::kWidth) {
    const dim3 block(kLanes, kThreads / kLanes);
    gpu.launch(norm_forward<Access, kLanes, kPacks>, blocks_for(norm.rows, block.y), block, norm, x,
               y, norm.eps, 1.f / norm.cols, kBytesAhead / size_of(x.dtype) / norm.cols);
    return true;
  }
  constexpr int kMostPacks = kLanes < 8 ? 2 : kLanes < 32 ? 3 : 4;
  if constexpr (kPacks < kMostPacks) {
    return try_forward<Access, kLanes, kPacks + 1>(gpu, norm, x, y);
  } else if constexpr (kLanes < 32) {
    return try_forward<Access, 2 * kLanes>(gpu, norm, x, y);
  } else {
    return false;
  }
}

}  // namespace apex::narrow
