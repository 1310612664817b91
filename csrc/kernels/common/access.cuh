// How the threads of a row kernel move their parts of a row.
//
// blockDim.x threads (the lanes) work on one row, and a block holds blockDim.y rows. A thread
// handles packs of kWidth elements; pack p of all lanes together covers the p-th run of
// lanes * kWidth columns. An access class says how a pack is laid out and moved:
//
//   fetch    starts the loads of a pack, and does not wait for them
//   settle   makes a Pack of what was fetched, given its dtype
//   unpack   gives its values; those outside the row are zero
//
// `offset` is the index of the first element of the row, and `cols` its length. The columns of a
// thread never depend on an address, so neither does the order of a row's sums.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/elements.cuh"

namespace apex {

// One dtype throughout, with aligned rows: a pack is one vector.
template <int kDtype>
struct VectorAccess {
  using Arithmetic = float;
  static constexpr bool kVectors = true;
  static constexpr int kWidth = kVectorBytes / size_of(kDtype), kLeastLanes = 1;
  using Pack = Vector<kDtype, kWidth>;
  using Fetched = Pack;

  APEX_DEVICE static int column(int p, int j) {
    return (p * blockDim.x + threadIdx.x) * kWidth + j;
  }
  APEX_DEVICE static bool has(int cols, int p, int = 0) { return column(p, 0) < cols; }

  APEX_DEVICE static Pack fetch(ApexArray array, int64_t offset, int, int p) {
    return *address(array, offset, p);
  }

  APEX_DEVICE static Pack settle(const Pack& pack, int) { return pack; }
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

// One 16-bit dtype throughout, with any width and alignment. Each 32 lanes share 256 neighbouring
// elements, a pair at a time. A pair moves as one word in the rows where it is aligned.
template <int kDtype>
struct PairAccess : VectorAccess<kDtype> {
  using typename VectorAccess<kDtype>::Pack;
  static constexpr bool kVectors = false;
  static constexpr int kLeastLanes = 32;

  // A pair is halves[2 * i] + (halves[2 * i + 1] << 16).
  struct Fetched {
    uint32_t halves[8];
  };

  APEX_DEVICE static int column(int p, int j) {
    return (p * blockDim.x + threadIdx.x / 32 * 32) * 8 + threadIdx.x % 32 * 2 + step(j);
  }
  APEX_DEVICE static bool has(int cols, int p, int j = 0) { return step(j) < cols - column(p, 0); }

  APEX_DEVICE static Fetched fetch(ApexArray array, int64_t offset, int cols, int p) {
    const uint16_t* first = static_cast<const uint16_t*>(array.data) + offset + column(p, 0);
    Fetched fetched{};
    if (has(cols, p, 7) && is_aligned(first, 4)) {
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        fetched.halves[j] = *reinterpret_cast<const uint32_t*>(first + step(j));
      }
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (has(cols, p, j)) fetched.halves[j] = first[step(j)];
      }
    }
    return fetched;
  }

  APEX_DEVICE static Pack settle(const Fetched& fetched, int) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pack.words[i] = fetched.halves[2 * i] + (fetched.halves[2 * i + 1] << 16);
    }
    return pack;
  }

  APEX_DEVICE static void write(ApexArray array, int64_t offset, int cols, int p,
                                const float (&values)[8]) {
    uint16_t* first = static_cast<uint16_t*>(array.data) + offset + column(p, 0);
    const Pack pack = Pack::of(values);
    if (has(cols, p, 7) && is_aligned(first, 4)) {
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        *reinterpret_cast<uint32_t*>(first + step(j)) = pack.words[j / 2];
      }
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (has(cols, p, j)) first[step(j)] = pack.words[j / 2] >> j % 2 * 16;
      }
    }
  }

 private:
  // From a pack's first element to its j-th. As a constant, it costs an access no instruction.
  APEX_DEVICE static constexpr int step(int j) { return j / 2 * 64 + j % 2; }
};

// Any width, alignment and mix of dtypes: neighbouring lanes take neighbouring elements.
// With A = double, every array is fp64.
template <class A>
struct ElementAccess {
  using Arithmetic = A;
  static constexpr bool kVectors = false;
  static constexpr int kWidth = 32 / sizeof(A), kLeastLanes = 1;

  struct Pack {
    A values[kWidth];
  };
  // Until it is settled, a value holds the bits of a 16-bit element.
  using Fetched = Pack;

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

  APEX_DEVICE static Pack settle(Pack pack, int dtype) {
    if (is_full(dtype)) return pack;
#pragma unroll
    for (A& value : pack.values) value = from_pair(__float_as_uint(value), dtype).x;
    return pack;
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

// Calls body(Access()) with the fastest access class that suits all of these arrays. A kernel
// that seldom meets unaligned rows saves compile time by leaving out PairAccess.
template <bool kWithPairs = true, class Body>
void with_access(int64_t cols, std::initializer_list<ApexArray> arrays, Body body) {
  const int dtype = arrays.begin()->dtype;
  if (dtype == APEX_F64) return body(ElementAccess<double>());
  bool alike = true, aligned = cols * size_of(dtype) % kVectorBytes == 0;
  for (const ApexArray& array : arrays) {
    alike &= !array.data || array.dtype == dtype;
    aligned &= is_aligned(array.data, kVectorBytes);
  }
  if (alike && aligned) {
    return with_dtype(dtype, [&](auto fixed) { body(VectorAccess<decltype(fixed)::value>()); });
  }
  if constexpr (kWithPairs) {
    // A narrower row would leave most of its 32 lanes idle.
    alike &= cols > 128;
    if (alike && dtype == APEX_F16) return body(PairAccess<APEX_F16>());
    if (alike && dtype == APEX_BF16) return body(PairAccess<APEX_BF16>());
  }
  body(ElementAccess<float>());
}

}  // namespace apex
