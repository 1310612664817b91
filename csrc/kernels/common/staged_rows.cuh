// Short rows that are not whole vectors.
//
// In registers they would leave many lanes idle, and move a few bytes at a time. But neighbouring
// rows are one stretch of memory, which a block copies to shared memory in vectors. It then works
// on the copy in two ways: blockDim.x lanes along each row, for the row's sums, and each thread
// down its own columns, for the results.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/elements.cuh"
#include "common/runtime.cuh"

namespace apex::staged {

constexpr int kThreads = 256;

// Whether these matrices have such rows, of at most `most_bytes`, and one dtype. Registers fill up
// at each multiple of 1024 columns, and are the faster just below one.
inline bool suits(int64_t cols, int most_bytes, std::initializer_list<ApexArray> matrices) {
  const int dtype = matrices.begin()->dtype;
  const int64_t bytes = cols * size_of(dtype);
  return dtype != APEX_F64 && bytes % kVectorBytes && bytes <= most_bytes && cols % 1024 <= 832 &&
         std::all_of(matrices.begin(), matrices.end(), [&](auto m) { return m.dtype == dtype; });
}

// A block takes blockDim.y rows at a time. Longer shares spread a thread's fixed costs, but leave
// room for fewer blocks.
inline dim3 block_for(int64_t cols, int dtype, int bytes_a_lane = 72) {
  int lanes = 1;
  while (lanes < 32 && cols * size_of(dtype) > lanes * bytes_a_lane) lanes *= 2;
  return dim3(lanes, kThreads / lanes);
}

// The room for a copy. It keeps its alignment, which takes one more vector.
__host__ __device__ inline int vectors_for(int rows, int cols, int dtype) {
  return rows * cols * size_of(dtype) / kVectorBytes + 1;
}

APEX_DEVICE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

template <int kDtype>
class Rows {
 public:
  static constexpr int kSize = size_of(kDtype);
  using Element = std::conditional_t<kSize == 2, uint16_t, uint32_t>;

  // The copy can be read after finish_copies() and a barrier.
  APEX_DEVICE Rows(ApexArray matrix, int64_t offset, int count, uint4* room) {
    constexpr int kCount = kVectorBytes / kSize;
    const Element* source = static_cast<const Element*>(matrix.data) + offset;
    const int shift = reinterpret_cast<uintptr_t>(source) % kVectorBytes / kSize;
    const int first = min(-shift & (kCount - 1), count), vectors = (count - first) / kCount;
    const int thread = thread_in_block();
    elements_ = reinterpret_cast<Element*>(room) + shift;
#pragma unroll 1
    for (int i = thread; i < vectors; i += kThreads) {
      start_copy(reinterpret_cast<uint4*>(elements_ + first) + i,
                 reinterpret_cast<const uint4*>(source + first) + i);
    }
    const int loose = thread < first ? thread : thread + vectors * kCount;
    if (loose < count) elements_[loose] = source[loose];
  }

  APEX_DEVICE float operator[](int index) const { return load<float>(elements_, kDtype, index); }

  // This thread's row, for the sums. Those of a wave are as far apart as puts them in different
  // banks of shared memory.
  APEX_DEVICE static int own_row(int cols) {
    const int doublings = __ffs(blockDim.x) - 1, together = 32 >> doublings;
    const int apart = max(min((4 / kSize << doublings) >> (__ffs(cols) - 1), kThreads / 32), 1);
    const int wave = thread_in_block() / 32;
    return (threadIdx.y & (together - 1)) * apart + (wave & (apart - 1)) +
           (wave & -apart) * together;
  }

 private:
  Element* elements_;
};

// Calls visit(i) for i = first, first + step and so on below `end`, four at a time. The compiler
// would find the count with a division of integers.
template <class Visit>
APEX_DEVICE void each_step(int first, int end, int step, Visit visit) {
#pragma unroll 1
  for (; first + 3 * step < end; first += 4 * step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(first + i * step);
  }
#pragma unroll 1
  for (; first < end; first += step) visit(first);
}

// The threads cover `layers` whole rows at a time. Thread t has the places t, t + kThreads and so
// on of those, and each place is one column.
struct Columns {
  int cols, layers, first_row;

  APEX_DEVICE explicit Columns(int cols) : cols(cols) {
    // Exact for numbers this small, and far cheaper than a division of integers.
    const float share = __fdividef(1, cols);
    layers = max(int((kThreads + 0.5f) * share), 1);
    first_row = (thread_in_block() + 0.5f) * share;
  }

  // Calls visit(place, column).
  template <class Visit>
  APEX_DEVICE void each(Visit visit) const {
#pragma unroll 1
    for (int place = thread_in_block(); place < layers * cols; place += kThreads) {
      visit(place, place - first_row * cols);
    }
  }

  // Writes result(row, element) down a place's column of the rows that begin at `offset`.
  template <int kDtype, class Result>
  APEX_DEVICE void write(ApexArray matrix, int64_t offset, int rows, int place,
                         Result result) const {
    auto* target = static_cast<typename Rows<kDtype>::Element*>(matrix.data) + offset;
    each_step(first_row, rows, layers, [&](int row) {
      store(target, kDtype, unsigned(place), result(row, place));
      place += layers * cols;
    });
  }
};

}  // namespace apex::staged
