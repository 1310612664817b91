// A norm between two additions: of the residual before it, and of the residual's gradient after it.
//
// forward.cu and backward.cu give the formulas. Here every row fits one block, in which a thread
// holds 16 elements. The sum is rounded first, so the backward sees what the forward normalised.
#include <stdexcept>

#include "apex/add_norm.h"
#include "common/reduce.cuh"
#include "common/typed_runs.cuh"
#include "norm/shares.cuh"
#include "norm/terms.cuh"

namespace apex {
namespace {

constexpr int kElements = 16, kMostLanes = APEX_ADD_NORM_MOST_COLS / kElements;

template <class Access>
constexpr int kPacksOf = kElements / Access::kWidth;

template <class Access>
APEX_DEVICE typename Access::Pack rounded(const float (&values)[Access::kWidth], int dtype) {
  if constexpr (Access::kVectors) {
    return Access::Pack::of(values);
  } else {
    typename Access::Pack pack;
#pragma unroll
    for (int j = 0; j < Access::kWidth; ++j) {
      const float narrow = from_pair(to_pair(values[j], 0, dtype), dtype).x;
      pack.values[j] = dtype == APEX_F32 ? values[j] : narrow;
    }
    return pack;
  }
}

template <class Access>
APEX_DEVICE void read_weight(const ApexAddNorm& args, int p, float (&weight)[Access::kWidth]) {
  read_or<Access>(args.norm.weight, 0, args.norm.cols, p, 1.f, weight);
  const float offset = args.norm.weight.data ? args.offset : 0;
#pragma unroll
  for (float& value : weight) value += offset;
}

template <class Access>
__global__ void __launch_bounds__(kMostLanes)
    add_norm_forward(const ApexAddNorm args, const ApexArray x, const ApexArray residual,
                     const ApexArray y) {
  constexpr int kWidth = Access::kWidth, kPacks = kPacksOf<Access>;
  const ApexNorm& norm = args.norm;
  const int64_t row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y, offset = row * norm.cols;
  // Threads past the last row still take part in the sums.
  const int cols = row < norm.rows ? norm.cols : 0;
  Held<Access, kPacks> held, other;
  held.fetch(x, offset, cols);
  other.fetch(residual, offset, residual.data ? cols : 0);
  held.settle(x.dtype);
  if (residual.data) {
    other.settle(residual.dtype);
    each_pack<Access, kPacks>(cols, [&](int p) {
      float a[kWidth], b[kWidth];
      Access::unpack(held.packs[p], a), Access::unpack(other.packs[p], b);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) a[j] += b[j];
      Access::write(args.sum, offset, cols, p, a);
      held.packs[p] = rounded<Access>(a, args.sum.dtype);
    });
  }

  LaneSum<float> row_sum;
  float mean = 0;
  if (!norm.rms) {
    mean = row_sum(held.sum(cols, [](auto& values, int) { return sum_of(values); })) / norm.cols;
  }
  const float squares = row_sum(held.sum(
      cols, [&](auto& values, int p) { return sum_of_squares<Access>(values, mean, cols, p); }));
  const float invvar = inverse_sqrt(squares / norm.cols + float(norm.eps));
  if (threadIdx.x == 0 && cols) keep_statistics(norm, row, mean, invvar);

  each_pack<Access, kPacks>(cols, [&](int p) {
    float values[kWidth], weight[kWidth], bias[kWidth];
    Access::unpack(held.packs[p], values);
    read_weight<Access>(args, p, weight);
    read_or<Access>(norm.bias, 0, cols, p, 0.f, bias);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) values[j] = (values[j] - mean) * invvar * weight[j] + bias[j];
    Access::write(y, offset, cols, p, values);
  });
}

// Starts a row on its way into L2, which hides its latency and costs no register.
APEX_DEVICE void prefetch_row(ApexArray array, int64_t offset, int cols) {
  const int size = size_of(array.dtype), at = threadIdx.x * 64;
  if (array.data && at < cols * size) prefetch(static_cast<char*>(array.data) + offset * size + at);
}

// Each block walks up the rows, and leaves its shares of dweight and dbias as norm/shares.cuh says.
template <class Access>
__global__ void __launch_bounds__(kMostLanes)
    add_norm_backward(const ApexAddNorm args, const ApexAddNormGradients gradients, float* shares) {
  constexpr int kWidth = Access::kWidth, kPacks = kPacksOf<Access>;
  const ApexNorm& norm = args.norm;
  float dweight[kPacks][kWidth] = {}, dbias[kPacks][kWidth] = {};
  LaneSum<float, 2> row_sum;
  const float share_of_column = 1.f / norm.cols;

  for (int64_t first = blockIdx.x * blockDim.y; first < norm.rows;
       first += gridDim.x * blockDim.y) {
    const int64_t row = norm.rows - 1 - first - threadIdx.y, offset = row * norm.cols;
    // Threads past the end still take part in the sums.
    const int cols = row >= 0 ? norm.cols : 0;
    Held<Access, kPacks> held_dy, held_sum, held_dsum;
    held_dy.fetch(gradients.dy, offset, cols);
    held_sum.fetch(args.sum, offset, cols);
    held_dsum.fetch(gradients.dsum, offset, gradients.dsum.data ? cols : 0);
    const float mean = cols && !norm.rms ? static_cast<const float*>(norm.mean)[row] : 0;
    const float invvar = cols ? static_cast<const float*>(norm.invvar)[row] : 0;
    if (const int64_t next = offset - gridDim.x * blockDim.y * norm.cols; next >= 0) {
      prefetch_row(gradients.dy, next, cols), prefetch_row(args.sum, next, cols);
      prefetch_row(gradients.dsum, next, cols);
    }
    held_dy.settle(gradients.dy.dtype), held_sum.settle(args.sum.dtype);

    // Calls visit(p, dy, n, g) with the values of each pack.
    const auto each = [&](auto visit) {
      held_dy.compact(), held_sum.compact();
      each_pack<Access, kPacks>(cols, [&](int p) {
        float dy[kWidth], n[kWidth], g[kWidth];
        read_weight<Access>(args, p, g);
        Access::unpack(held_dy.packs[p], dy), Access::unpack(held_sum.packs[p], n);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) n[j] = (n[j] - mean) * invvar, g[j] *= dy[j];
        clear_outside<Access>(cols, p, n);
        visit(p, dy, n, g);
      });
    };

    float sums[2] = {};
    each([&](int p, auto& dy, auto& n, auto& g) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        sums[0] += g[j], sums[1] += g[j] * n[j];
        dweight[p][j] += dy[j] * n[j], dbias[p][j] += dy[j];
      }
    });
    row_sum(sums);

    const float mean_g = norm.rms ? 0 : sums[0] * share_of_column;
    const float mean_gn = sums[1] * share_of_column;
    held_dsum.settle(gradients.dsum.dtype);
    each([&](int p, auto&, auto& n, auto& g) {
      float dx[kWidth];
      Access::unpack(held_dsum.packs[p], dx);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) dx[j] += (g[j] - mean_g - n[j] * mean_gn) * invvar;
      Access::write(gradients.dx, offset, cols, p, dx);
      if (gradients.dresidual.data) Access::write(gradients.dresidual, offset, cols, p, dx);
    });
  }

  __shared__ float buffer[kMostLanes * kWidth];
  shares += blockIdx.x * norm.cols;
  if (gradients.dweight.data) {
    write_shares<Access>(dweight, norm.cols, buffer, shares);
    shares += gridDim.x * norm.cols;
  }
  if (gradients.dbias.data) write_shares<Access>(dbias, norm.cols, buffer, shares);
}

// Calls body(Access(), block) for arrays that are never fp64.
template <class Body>
void with_block(const Gpu& gpu, int64_t cols, int threads, std::initializer_list<ApexArray> arrays,
                Body body) {
  if (cols > APEX_ADD_NORM_MOST_COLS) {
    throw std::length_error("the rows are too long. Add first, and call apex_norm_forward.");
  }
  const dim3 block = row_block(gpu, ceil_div(cols, kElements), threads);
  const int dtype = arrays.begin()->dtype;
  for (const ApexArray& array : arrays) {
    if (!moves_in_vectors(array, dtype, cols)) return body(ElementAccess<float>(), block);
  }
  with_dtype(dtype, [&](auto fixed) { body(VectorAccess<decltype(fixed)::value>(), block); });
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_add_norm_forward(ApexQueue queue, const ApexAddNorm* args, ApexArray x,
                              ApexArray residual, ApexArray y) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const ApexNorm& norm = args->norm;
    const auto arrays = {x, residual, args->sum, y, norm.weight, norm.bias};
    with_block(gpu, norm.cols, 128, arrays, [&](auto access, dim3 block) {
      gpu.launch(add_norm_forward<decltype(access)>, blocks_for(norm.rows, block.y), block, *args,
                 x, residual, y);
    });
  });
}

int32_t apex_add_norm_backward(ApexQueue queue, const ApexAddNorm* args,
                               const ApexAddNormGradients* gradients, ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const ApexNorm& norm = args->norm;
    const ApexAddNormGradients& g = *gradients;
    ApexNormGradients summed{};
    summed.dweight = g.dweight, summed.dbias = g.dbias;
    const auto arrays = {g.dy, g.dsum, args->sum, g.dx, g.dresidual, norm.weight};
    with_block(gpu, norm.cols, 256, arrays, [&](auto access, dim3 block) {
      const auto kernel = add_norm_backward<decltype(access)>;
      const int walkers =
          std::min<int64_t>(gpu.resident_blocks(kernel, block), ceil_div(norm.rows, block.y));
      if (!reserve(workspace, count_wanted(summed) * walkers * norm.cols * sizeof(float))) return;
      float* shares = static_cast<float*>(workspace->data);
      gpu.launch(kernel, walkers, block, *args, g, shares);
      launch_sum(gpu, norm, summed, shares, walkers);
    });
  });
}
