// How the threads of a row kernel share a row.
//
// blockDim.x threads (the lanes) work on one row, and a block holds blockDim.y rows. A thread
// handles packs of kWidth elements; pack p of all lanes together covers the p-th run of
// lanes * kWidth columns. An access class says how a pack is laid out and moved:
//
//   fetch    starts the loads of a pack, and does not wait for them
//   settle   is called once on a fetched pack, before it is unpacked
//   unpack   gives its values; those outside the row are zero
//
// `offset` is the index of the first element of the row, and `cols` its length.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "elements.cuh"
#include "runtime.cuh"

namespace apex {

// One dtype throughout, with aligned rows: a pack is one vector.
template <int kDtype>
struct VectorAccess {
  using Arithmetic = float;
  static constexpr bool kVectors = true;
  static constexpr int kWidth = kVectorBytes / size_of(kDtype);
  using Pack = Vector<kDtype, kWidth>;

  APEX_DEVICE static int column(int p, int j) {
    return (p * blockDim.x + threadIdx.x) * kWidth + j;
  }
  APEX_DEVICE static bool has(int cols, int p, int = 0) { return column(p, 0) < cols; }

  APEX_DEVICE static Pack fetch(ApexArray array, int64_t offset, int, int p) {
    return *address(array, offset, p);
  }

  APEX_DEVICE static void settle(Pack&, int) {}
  APEX_DEVICE static void unpack(const Pack& pack, float (&values)[kWidth]) { pack.unpack(values); }

  // Keeps only the packed form in registers from here on.
  APEX_DEVICE static void compact(Pack& pack) {
#pragma unroll
    for (uint32_t& word : pack.words) forget_derived(word);
  }

  APEX_DEVICE static void write(ApexArray array, int64_t offset, int, int p,
                                const float (&values)[kWidth]) {
    *address(array, offset, p) = Pack::of(values);
  }

 private:
  APEX_DEVICE static Pack* address(ApexArray array, int64_t offset, int p) {
    return Pack::at(array.data, offset) + (p * blockDim.x + threadIdx.x);
  }
};

// Any width, alignment and mix of dtypes: neighbouring lanes take neighbouring elements.
// With A = double, every array is fp64.
template <class A>
struct ElementAccess {
  using Arithmetic = A;
  static constexpr bool kVectors = false;
  static constexpr int kWidth = 32 / sizeof(A);

  // Until the pack is settled, a value holds the bits of a 16-bit element.
  struct Pack {
    A values[kWidth];
  };

  APEX_DEVICE static int column(int p, int j) {
    return (p * kWidth + j) * blockDim.x + threadIdx.x;
  }
  APEX_DEVICE static bool has(int cols, int p, int j = 0) { return column(p, j) < cols; }

  APEX_DEVICE static Pack fetch(ApexArray array, int64_t offset, int cols, int p) {
    Pack pack{};
    if (is_full(array.dtype)) {
      const A* row = static_cast<const A*>(array.data) + offset;
      each(cols, p, [&](int j, int at) { pack.values[j] = row[at]; });
    } else {
      const uint16_t* row = static_cast<const uint16_t*>(array.data) + offset;
      each(cols, p, [&](int j, int at) { pack.values[j] = __uint_as_float(row[at]); });
    }
    return pack;
  }

  APEX_DEVICE static void settle(Pack& pack, int dtype) {
    if (is_full(dtype)) return;
#pragma unroll
    for (A& value : pack.values) value = from_pair(__float_as_uint(value), dtype).x;
  }

  APEX_DEVICE static void unpack(const Pack& pack, A (&values)[kWidth]) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) values[j] = pack.values[j];
  }

  APEX_DEVICE static void compact(Pack&) {}

  APEX_DEVICE static void write(ApexArray array, int64_t offset, int cols, int p,
                                const A (&values)[kWidth]) {
    if (is_full(array.dtype)) {
      A* row = static_cast<A*>(array.data) + offset;
      each(cols, p, [&](int j, int at) { row[at] = values[j]; });
    } else {
      uint16_t* row = static_cast<uint16_t*>(array.data) + offset;
      each(cols, p, [&](int j, int at) { row[at] = to_pair(values[j], 0, array.dtype); });
    }
  }

 private:
  APEX_DEVICE static bool is_full(int dtype) { return sizeof(A) == 8 || dtype == APEX_F32; }

  template <class Visit>
  APEX_DEVICE static void each(int cols, int p, Visit visit) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      if (has(cols, p, j)) visit(j, column(p, j));
    }
  }
};

// The values of one pack of an optional array, or `otherwise` throughout.
template <class Access, class A>
APEX_DEVICE void read_or(ApexArray array, int64_t offset, int cols, int p, A otherwise,
                         A (&values)[Access::kWidth]) {
  if (array.data) {
    auto pack = Access::fetch(array, offset, cols, p);
    Access::settle(pack, array.dtype);
    Access::unpack(pack, values);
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
  typename Access::Pack packs[kPacks];

  APEX_DEVICE void fetch(ApexArray array, int64_t offset, int cols) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      packs[p] = {};
      if (Access::has(cols, p)) packs[p] = Access::fetch(array, offset, cols, p);
    }
  }

  APEX_DEVICE void settle(int dtype) {
#pragma unroll
    for (auto& pack : packs) Access::settle(pack, dtype);
  }

  APEX_DEVICE void compact() {
#pragma unroll
    for (auto& pack : packs) Access::compact(pack);
  }
};

// Calls body(Access()) with the fastest access class that suits all of these arrays.
template <class Body>
void with_access(int64_t cols, std::initializer_list<ApexArray> arrays, Body body) {
  const int dtype = arrays.begin()->dtype;
  if (dtype == APEX_F64) return body(ElementAccess<double>());
  const bool vectors = cols * size_of(dtype) % kVectorBytes == 0 &&
                       std::all_of(arrays.begin(), arrays.end(), [&](ApexArray a) {
                         return !a.data || (a.dtype == dtype && is_aligned(a.data, kVectorBytes));
                       });
  if (!vectors) return body(ElementAccess<float>());
  if (dtype == APEX_F32) return body(VectorAccess<APEX_F32>());
  if (dtype == APEX_F16) return body(VectorAccess<APEX_F16>());
  return body(VectorAccess<APEX_BF16>());
}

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
