// What the kernels share that hold a row in registers. common/access.cuh explains the terms.
#pragma once

#include <algorithm>

#include "common/access.cuh"
#include "common/runtime.cuh"

namespace apex {

template <class Access>
APEX_DEVICE auto read_pack(ApexArray array, int64_t offset, int cols, int p) {
  return Access::settle(Access::fetch(array, offset, cols, p), array.dtype);
}

// Sets the values of a pack that lie outside the row to zero.
template <class Access, class A>
APEX_DEVICE void clear_outside(int cols, int p, A (&values)[Access::kWidth]) {
  if constexpr (!Access::kVectors) {
    if (Access::has(cols, p, Access::kWidth - 1)) return;
#pragma unroll
    for (int j = 0; j < Access::kWidth; ++j) values[j] = Access::has(cols, p, j) ? values[j] : 0;
  }
}

// The values of one pack of an optional array, or `otherwise` throughout.
template <class Access, class A>
APEX_DEVICE void read_or(ApexArray array, int64_t offset, int cols, int p, A otherwise,
                         A (&values)[Access::kWidth]) {
  if (array.data) {
    Access::unpack(read_pack<Access>(array, offset, cols, p), values);
  } else {
#pragma unroll
    for (A& value : values) value = otherwise;
  }
}

// Calls visit(p) for each of this thread's first kPacks packs that begins within the row.
template <class Access, int kPacks, class Visit>
APEX_DEVICE void each_pack(int cols, Visit visit) {
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (Access::has(cols, p)) visit(p);
  }
}

// A thread's packs of one row, in registers.
template <class Access, int kPacks>
struct Held {
  typename Access::Fetched fetched[kPacks];
  typename Access::Pack packs[kPacks];

  APEX_DEVICE void fetch(ApexArray array, int64_t offset, int cols) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      fetched[p] = {};
      if (Access::has(cols, p)) fetched[p] = Access::fetch(array, offset, cols, p);
    }
  }

  APEX_DEVICE void settle(int dtype) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) packs[p] = Access::settle(fetched[p], dtype);
  }

  APEX_DEVICE void compact() {
#pragma unroll
    for (auto& pack : packs) Access::compact(pack);
  }

  // Adds up term(values, p) over the packs within the row.
  template <class Term>
  APEX_DEVICE auto sum(int cols, Term term) {
    typename Access::Arithmetic total = 0, values[Access::kWidth];
    compact();
    each_pack<Access, kPacks>(cols, [&](int p) {
      Access::unpack(packs[p], values);
      total += term(values, p);
    });
    return total;
  }
};

// The fewest lanes from `wanted` up that LaneSum takes.
inline int round_lanes(const Gpu& gpu, int wanted) {
  const int wave = gpu.wave();
  int lanes = 1;
  while (lanes < wanted) lanes += std::min(lanes, wave);
  return lanes;
}

// A block of as many rows as fit into `threads`, a multiple of the wave, and at least one.
inline dim3 row_block(const Gpu& gpu, int wanted_lanes, int threads) {
  const int lanes = round_lanes(gpu, wanted_lanes);
  return dim3(lanes, std::max(threads / lanes, 1));
}

}  // namespace apex
