// y = (x - mean) * invvar * weight + bias, where RMSNorm takes the mean as zero.
//
// A row is read once and stays in registers for three passes: the mean, the variance about that
// mean, and the output. The blocks of a cluster share a long row. Where that is not enough, or the
// GPU has no clusters, the row is read again in each pass. The launch shape depends on the width
// alone, so a row's result does not depend on its batch. Short rows and long rows have kernels of
// their own, in the headers.
#include <stdexcept>

#include "common/cluster.cuh"
#include "norm/narrow_forward.cuh"
#include "norm/staged_forward.cuh"
#include "norm/terms.cuh"
#include "norm/wide_forward.cuh"

namespace apex {
namespace {

constexpr int kMostLanes = 1024;

template <class Access>
constexpr int kMostPacks = Access::kVectors ? 8 : 4;

// 16-bit rows take long enough to compute that a fast bus would idle. So three of their largest
// blocks share a multiprocessor, and each starts the row `ahead` of its own on its way into L2.
template <class Access, int kPacks, bool kFits>
constexpr bool kIsDense = Access::kVectors && Access::kWidth == 8 && kPacks == 4 && kFits;

#ifdef APEX_WITHOUT_CLUSTERS
constexpr int kDenseBlocks = 0;  // Not every older multiprocessor has the threads.
#else
constexpr int kDenseBlocks = 3;
#endif

template <class Access, int kPacks, bool kFits, bool kDense = kIsDense<Access, kPacks, kFits>>
__global__ void __launch_bounds__(kDense ? kMostLanes / 2 : kMostLanes, kDense ? kDenseBlocks : 0)
    norm_forward(const ApexNorm norm, const ApexArray x, const ApexArray y, int ahead) {
  using A = typename Access::Arithmetic;
  constexpr int kWidth = Access::kWidth;
  ClusterSum<A, 1, kFits && kPacks == kMostPacks<Access>> row_sum;
  const int tile = blockDim.x * kPacks * kWidth, doublings = __ffs(row_sum.blocks()) - 1;
  const int own_start = (blockIdx.x & (row_sum.blocks() - 1)) * tile;
  const int64_t row = int64_t(blockIdx.x >> doublings) * blockDim.y + threadIdx.y;
  const int64_t offset = row * norm.cols;
  // Threads past the last row still take part in the sums.
  const int64_t length = row < norm.rows ? norm.cols : 0;
  const int own_cols = min(int(length) - own_start, tile);

  Held<Access, kPacks> held;
  if constexpr (kFits) {
    held.fetch(x, offset + own_start, own_cols);
    if constexpr (kDense) {
      const int column = threadIdx.x * (kLineBytes / 2);
      if (row + ahead < norm.rows && column < own_cols) {
        look_ahead(static_cast<const uint16_t*>(x.data) + offset +
                   (ahead * int(norm.cols) + column));
      }
    }
    held.settle(x.dtype);
  }
  // Adds up term(values, start, cols, p) over this thread's packs.
  const auto pass = [&](auto term) {
    const auto over_held = [&](int64_t start, int cols) {
      return held.sum(cols, [&](auto& values, int p) { return term(values, start, cols, p); });
    };
    if constexpr (kFits) {
      return over_held(own_start, own_cols);
    } else {
      A sum = 0;
      for (int64_t start = 0; start < length; start += tile) {
        const int cols = min(length - start, int64_t(tile));
        held.fetch(x, offset + start, cols);
        held.settle(x.dtype);
        sum += over_held(start, cols);
      }
      return sum;
    }
  };

  A mean = 0;
  if (!norm.rms) {
    const A total =
        row_sum(pass([](A(&values)[kWidth], int64_t, int, int) { return sum_of(values); }));
    mean = total / A(norm.cols);
  }

  const A squares = row_sum(pass([&](A(&values)[kWidth], int64_t, int cols, int p) {
    return sum_of_squares<Access>(values, mean, cols, p);
  }));
  const A invvar = inverse_sqrt(squares / A(norm.cols) + A(norm.eps));
  if (threadIdx.x == 0 && own_start == 0 && length) keep_statistics(norm, row, mean, invvar);

  pass([&](A(&values)[kWidth], int64_t start, int cols, int p) {
    A weight[kWidth], bias[kWidth];
    read_or<Access>(norm.weight, start, cols, p, A(1), weight);
    read_or<Access>(norm.bias, start, cols, p, A(0), bias);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) values[j] = (values[j] - mean) * invvar * weight[j] + bias[j];
    Access::write(y, offset + start, cols, p, values);
    return A(0);
  });
}

template <class Access>
void launch_forward(const Gpu& gpu, const ApexNorm& norm, ApexArray x, ApexArray y) {
  if constexpr (std::is_same_v<typename Access::Arithmetic, float>) {
    if (wide::try_forward<Access>(gpu, norm, x, y)) return;
  }
  const int64_t packs = ceil_div(norm.cols, Access::kWidth);
  const auto launch = [&](auto kernel, int lanes, int cluster = 1) {
    const dim3 block = row_block(gpu, ceil_div(lanes, cluster), 128);
    const int64_t blocks = ceil_div(norm.rows, block.y) * cluster;
    if (blocks > INT32_MAX)
      throw std::length_error("the input has too many rows. Split the batch.");
    gpu.launch(kernel, {blocks, cluster}, block, norm, x, y, kBytesAhead / 2 / norm.cols);
  };
  if constexpr (Access::kVectors) {
    if (narrow::try_forward<Access>(gpu, norm, x, y)) return;
    // Two smaller blocks on a multiprocessor hide each other's barriers.
    if (packs <= 2 * kMostLanes) return launch(norm_forward<Access, 4, true>, ceil_div(packs, 4));
  }
  const auto kernel = norm_forward<Access, kMostPacks<Access>, true>;
  const int64_t lanes = std::max<int64_t>(ceil_div(packs, kMostPacks<Access>), Access::kLeastLanes);
  if (lanes <= kMostLanes) return launch(kernel, lanes);
  // This kernel takes clusters of a power of two, so only the largest is asked for.
  if (cluster_for(gpu, kernel, lanes, kMostLanes, 0) == kLargestCluster)
    return launch(kernel, lanes, kLargestCluster);
  launch(norm_forward<Access, 2, false>, kMostLanes);
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_norm_forward(ApexQueue queue, const ApexNorm* norm, ApexArray x, ApexArray y) {
  return entry_point(queue, [&](const Gpu& gpu) {
    if (staged::try_forward(gpu, *norm, x, y)) return;
    with_access(norm->cols, {x, y, norm->weight, norm->bias},
                [&](auto access) { launch_forward<decltype(access)>(gpu, *norm, x, y); });
  });
}
