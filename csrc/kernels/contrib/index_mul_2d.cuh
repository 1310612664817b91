// The scatter works from a sorted index instead of with atomics, so its sums have a fixed order.
#pragma once

#include "apex/index_mul_2d.h"
#include "common/reduce.cuh"
#include "common/runs.cuh"

namespace apex {
namespace {

using runs::kLength;
using runs::kThreads;

// A job is a row of the result.
template <class A>
__global__ void __launch_bounds__(kThreads) gather_products(int64_t first_block, ApexIndexMul p) {
  const int64_t row = runs::job_of(first_block);
  if (row >= p.rows) return;
  const int64_t index = p.index[row], source = index < 0 ? index + p.table_rows : index;
  const bool found = source >= 0 && source < p.table_rows;
  runs::each_run<A>(p.cols, [&](int64_t column, int count) {
    A a[kLength<A>], b[kLength<A>];
    runs::read(p.a, (found ? source : 0) * p.cols + column, count, a);
    runs::read(p.b, row * p.cols + column, count, b);
#pragma unroll
    for (int j = 0; j < kLength<A>; ++j) a[j] = found ? a[j] * b[j] : A(NAN);
    runs::write(p.out, row * p.cols + column, count, a);
  });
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

// A job is a run of the table. Its lanes share the rows that are summed into it.
template <class A>
__global__ void __launch_bounds__(kThreads)
    scatter_products(int64_t first_block, ApexIndexMul p, const int64_t* order) {
  const int64_t job = runs::job_of(first_block), per_row = ceil_div(p.cols, kLength<A>);
  const int64_t row = job / per_row, column = (job - row * per_row) * kLength<A>;
  const int count = runs::length_within<A>(p.cols - column);
  A sums[kLength<A>] = {};
#pragma unroll 1
  for (int64_t i = count_below(p.index, p.rows, row) + threadIdx.x;
       row < p.table_rows && i < p.rows && p.index[i] == row; i += blockDim.x) {
    const int64_t at = order[i] * p.cols + column;
    A a[kLength<A>], b[kLength<A>];
    runs::read(p.a, at, count, a);
    runs::read(p.b, at, count, b);
#pragma unroll
    for (int j = 0; j < kLength<A>; ++j) sums[j] += a[j] * b[j];
  }
  LaneSum<A, kLength<A>> sum_lanes;
  sum_lanes(sums);
  if (row < p.table_rows && threadIdx.x == 0) {
    runs::write(p.out, row * p.cols + column, count, sums);
  }
}

}  // namespace
}  // namespace apex

int32_t apex_index_mul_gather(ApexQueue queue, const ApexIndexMul* product) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::with_arithmetic(product->out.dtype, [&](auto zero) {
      using A = decltype(zero);
      const dim3 block = runs::block_of(ceil_div(product->cols, kLength<A>));
      runs::launch_jobs(gpu, gather_products<A>, product->rows, block, *product);
    });
  });
}

int32_t apex_index_mul_scatter(ApexQueue queue, const ApexIndexMul* product, const int64_t* order) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::with_arithmetic(product->out.dtype, [&](auto zero) {
      using A = decltype(zero);
      constexpr int kRowsOfALane = 16;
      const dim3 block = runs::block_of(product->rows / product->table_rows / kRowsOfALane);
      const int64_t jobs = product->table_rows * ceil_div(product->cols, kLength<A>);
      runs::launch_jobs(gpu, scatter_products<A>, jobs, block, *product, order);
    });
  });
}
