// The scatter works from a sorted index instead of with atomics, so its sums have a fixed order.
#pragma once

#include "apex/index_mul_2d.h"
#include "common/rows.cuh"
#include "common/runs.cuh"

namespace apex {
namespace {

using runs::kThreads;

// A job is a row of the result.
template <class Access>
__global__ void __launch_bounds__(kThreads) gather_products(int64_t first_block, ApexIndexMul p) {
  using A = typename Access::Arithmetic;
  constexpr int kWidth = Access::kWidth;
  const int64_t row = runs::job_of(first_block), tile = blockDim.x * kWidth;
  if (row >= p.rows) return;
  const int64_t index = p.index[row];
#pragma unroll 1
  for (int64_t start = 0; start < p.cols; start += tile) {
    const int cols = min(p.cols - start, tile);
    if (!Access::has(cols, 0)) return;
    const auto fetched = Access::fetch(p.b, row * p.cols + start, cols, 0);
    const int64_t source = index < 0 ? index + p.table_rows : index;
    const bool found = source >= 0 && source < p.table_rows;
    A a[kWidth], b[kWidth];
    Access::unpack(read_pack<Access>(p.a, (found ? source : 0) * p.cols + start, cols, 0), a);
    Access::unpack(Access::settle(fetched, p.b.dtype), b);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) a[j] = found ? a[j] * b[j] : A(NAN);
    Access::write(p.out, row * p.cols + start, cols, 0, a);
  }
}

APEX_DEVICE int64_t count_below(const int64_t* sorted, int64_t size, int64_t value) {
  int64_t low = 0;
  while (low < size) {
    const int64_t middle = (low + size) / 2;
    if (sorted[middle] < value) {
      low = middle + 1;
    } else {
      size = middle;
    }
  }
  return low;
}

// Adds up the sums of each `sharers` threads that are neighbours in y, into the first of them.
template <class A, int kWidth>
APEX_DEVICE void sum_sharers(A (&sums)[kWidth], int sharers) {
  __shared__ A buffer[kWidth][kThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, sharer = threadIdx.y & (sharers - 1);
#pragma unroll 1
  for (int half = sharers / 2; half > 0; half /= 2) {
    if (half <= sharer && sharer < 2 * half) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) buffer[j][thread] = sums[j];
    }
    __syncthreads();
    if (sharer < half) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sums[j] += buffer[j][thread + half * blockDim.x];
    }
  }
}

// A row of the table is cut into `parts`, which take its tiles in turn. The rows that are summed
// into a part are shared by `sharers` jobs, a power of two; if there are several, a part is one
// tile. The rows just outside the table have jobs too, which only gather.
template <class Access>
__global__ void __launch_bounds__(kThreads)
    scatter_products(int64_t first_block, ApexIndexMul p, const int64_t* order, ApexArray table,
                     ApexArray gathered, int64_t parts, int sharers) {
  using A = typename Access::Arithmetic;
  constexpr int kWidth = Access::kWidth;
  const int64_t part = runs::job_of(first_block) >> (__ffs(sharers) - 1), row = part / parts - 1;
  const int sharer = threadIdx.y & (sharers - 1), tile = blockDim.x * kWidth;
  const bool found = row >= 0 && row < p.table_rows;
  const int64_t first =
      found || gathered.data ? count_below(p.index, p.rows, row) + sharer : p.rows;
  const auto source_of = [&](int64_t i) {
    if (i >= p.rows) return int64_t(-1);
    const int64_t source = order[i];
    return p.index[i] == row ? source : -1;
  };
  int64_t start = (part - (row + 1) * parts) * tile;
#pragma unroll 1
  do {
    const int cols = min(p.cols - start, int64_t(tile));
    A factors[kWidth], sums[kWidth] = {};
    int64_t i = first, source = Access::has(cols, 0) ? source_of(i) : -1;
    if (source >= 0)
      read_or<Access>(found ? table : ApexArray{}, row * p.cols + start, cols, 0, A(NAN), factors);
#pragma unroll 1
    while (source >= 0) {
      const int64_t offset = source * p.cols + start;
      const auto of_a = Access::fetch(p.a, offset, cols, 0),
                 of_b = Access::fetch(p.b, offset, cols, 0);
      source = source_of(i += sharers);
      A a[kWidth], b[kWidth];
      Access::unpack(Access::settle(of_a, p.a.dtype), a);
      Access::unpack(Access::settle(of_b, p.b.dtype), b);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        sums[j] += a[j] * b[j];
        a[j] *= factors[j];
      }
      if (gathered.data) Access::write(gathered, offset, cols, 0, a);
    }
    sum_sharers(sums, sharers);
    if (found && sharer == 0 && Access::has(cols, 0))
      Access::write(p.out, row * p.cols + start, cols, 0, sums);
  } while ((start += parts * tile) < p.cols);
}

}  // namespace
}  // namespace apex

int32_t apex_index_mul_gather(ApexQueue queue, const ApexIndexMul* product) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    const ApexIndexMul& p = *product;
    with_access<false>(p.cols, {p.out, p.a, p.b}, [&](auto access) {
      constexpr int kColumnsOfALane = 8;
      const dim3 block = runs::block_of(ceil_div(p.cols, kColumnsOfALane));
      runs::launch_jobs(gpu, gather_products<decltype(access)>, p.rows, block, p);
    });
  });
}

int32_t apex_index_mul_backward(ApexQueue queue, const ApexIndexMul* product, const int64_t* order,
                                ApexArray table, ApexArray gathered) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    const ApexIndexMul& p = *product;
    with_access<false>(p.cols, {p.out, p.a, p.b, table, gathered}, [&](auto access) {
      constexpr int kRowsOfAThread = 16;
      const int64_t uses = p.rows / p.table_rows;
      const int sharers = runs::block_of(uses / kRowsOfAThread).x;
      // For a row that is seldom used the search is most of the work, so fewer threads make it.
      const int width = access.kWidth * (uses < 4 ? 2 : 1);
      const dim3 block = runs::block_of(ceil_div(p.cols, width), kThreads / sharers);
      const int64_t parts = ceil_div(p.cols, block.x * width);
      runs::launch_jobs(gpu, scatter_products<decltype(access)>,
                        (p.table_rows + 2) * parts * sharers, block, p, order, table, gathered,
                        parts, sharers);
    });
  });
}

int32_t apex_index_mul_scatter(ApexQueue queue, const ApexIndexMul* product, const int64_t* order) {
  return apex_index_mul_backward(queue, product, order, {}, {});
}
