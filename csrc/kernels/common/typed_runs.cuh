// A run is the neighbouring elements that a thread moves with one instruction. Code that is written
// for a run of any kCount serves aligned vectors and single elements alike.
#pragma once

#include <stdexcept>

#include "common/elements.cuh"
#include "common/runtime.cuh"

namespace apex {

template <int kDtype>
struct VectorRun {
  static constexpr int kCount = kVectorBytes / size_of(kDtype);
  using Packed = Vector<kDtype, kCount>;
  Packed packed;

  APEX_DEVICE static VectorRun at(ApexArray array, int64_t index) {
    return {*Packed::at(array.data, index)};
  }
  APEX_DEVICE void unpack(float* values) const { packed.unpack(values); }

  APEX_DEVICE static float one_at(ApexArray array, int64_t index) {
    return load<float>(array.data, kDtype, index);
  }
  APEX_DEVICE static void write_one(ApexArray array, int64_t index, float value) {
    store(array.data, kDtype, index, value);
  }

  // Sets all but the first `count` elements to zero.
  APEX_DEVICE void keep_first(int count) {
    if (count >= kCount) return;
#pragma unroll
    for (int i = 0; i < Packed::kWords; ++i) {
      const int bytes = count * size_of(kDtype) - 4 * i;
      packed.words[i] &= bytes >= 4 ? ~0u : bytes > 0 ? 0xffffu : 0u;
    }
  }

  APEX_DEVICE void write_to(ApexArray array, int64_t index) const {
    *Packed::at(array.data, index) = packed;
  }
  APEX_DEVICE static void write(ApexArray array, int64_t index, const float* values) {
    *Packed::at(array.data, index) = Packed::of(values);
  }
};

struct ElementRun {
  static constexpr int kCount = 1;
  float value;

  APEX_DEVICE static ElementRun at(ApexArray array, int64_t index) {
    return {load<float>(array.data, array.dtype, index)};
  }
  APEX_DEVICE void unpack(float* values) const { values[0] = value; }
  APEX_DEVICE static void write(ApexArray array, int64_t index, const float* values) {
    store(array.data, array.dtype, index, values[0]);
  }
};

template <class Body>
void with_vector_run(int dtype, Body body) {
  with_dtype(dtype, [&](auto fixed) { body(VectorRun<decltype(fixed)::value>()); });
}

// Whether vectors of `dtype` can move this array, if it is there, in steps of `step` elements.
inline bool moves_in_vectors(ApexArray array, int dtype, int64_t step) {
  return !array.data || (array.dtype == dtype && is_aligned(array.data, kVectorBytes) &&
                         step * size_of(dtype) % kVectorBytes == 0);
}

inline unsigned blocks_for(int64_t items, int64_t per_block) {
  const int64_t blocks = ceil_div(items, per_block);
  if (blocks > INT32_MAX) throw std::length_error("the input is too large. Split the batch.");
  return blocks;
}

// Shares one row of kArrays aligned arrays among blockDim.x threads, wherever the row begins: in
// vectors, but for its ends. Calls visit(Run(), column, values) with values[kArrays][Run::kCount].
// A second walk should go `backwards`, to start with what the first has left in the cache.
template <class Run, int kArrays, class Visit>
APEX_DEVICE void walk_row(const ApexArray (&arrays)[kArrays], int64_t offset, int64_t cols,
                          Visit visit, bool backwards = false) {
  constexpr int kCount = Run::kCount, kAtOnce = 4 / kArrays;
  const int64_t to_boundary = -offset & (kCount - 1);
  const int64_t first = to_boundary < cols ? to_boundary : cols;
  const int64_t last = first + (cols - first) / kCount * kCount;
#pragma unroll 1
  for (int i = threadIdx.x; i < cols - (last - first); i += blockDim.x) {
    const int64_t column = i < first ? i : i - first + last;
    float values[kArrays][1];
#pragma unroll
    for (int a = 0; a < kArrays; ++a) ElementRun::at(arrays[a], offset + column).unpack(values[a]);
    visit(ElementRun(), column, values);
  }
  const int step = blockDim.x * kCount, stride = backwards ? -step : step;
  int64_t left = last - first - threadIdx.x * kCount;
  int64_t start = backwards ? first + left - kCount : last - left;
#pragma unroll 1
  for (; left > 0; left -= kAtOnce * step, start += kAtOnce * stride) {
    Run runs[kAtOnce][kArrays];
#pragma unroll
    for (int i = 0; i < kAtOnce * kArrays; ++i) {
      if (i / kArrays * step >= left) continue;
      runs[i / kArrays][i % kArrays] =
          Run::at(arrays[i % kArrays], offset + start + i / kArrays * stride);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i * step >= left) continue;
      float values[kArrays][kCount];
#pragma unroll
      for (int a = 0; a < kArrays; ++a) runs[i][a].unpack(values[a]);
      visit(Run(), start + i * stride, values);
    }
  }
}

}  // namespace apex
