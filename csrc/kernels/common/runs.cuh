// For kernels that read dtypes at run time, and so are compiled only for float and for double.
//
// A thread moves a run of neighbouring elements: as vectors where the run is whole and aligned, and
// otherwise one by one. A job is the work of the threads that share threadIdx.y.
#pragma once

#include <algorithm>

#include "common/elements.cuh"
#include "common/runtime.cuh"

namespace apex::runs {

constexpr int kThreads = 256;

template <class A>
constexpr int kLength = sizeof(A) == 8 ? 1 : 8;

// The length of a run that starts this far from the end.
template <class A>
APEX_DEVICE int length_within(int64_t left) {
  return left < kLength<A> ? int(left) : kLength<A>;
}

APEX_DEVICE bool is_vector(ApexArray array, int64_t index, int count) {
  const char* address = static_cast<const char*>(array.data) + index * size_of(array.dtype);
  return count == kLength<float> && is_aligned(address, kVectorBytes);
}

// The count of a run that the caller knows to be whole and aligned.
struct Whole {
  APEX_DEVICE operator int() const { return kLength<float>; }
};

APEX_DEVICE bool is_vector(ApexArray, int64_t, Whole) { return true; }

// Values past `count` are `otherwise`.
template <class Count>
APEX_DEVICE void read(ApexArray array, int64_t index, Count count, float (&values)[8],
                      float otherwise = 0) {
  if (!is_vector(array, index, count)) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      values[j] = j < count ? load<float>(array.data, array.dtype, index + j) : otherwise;
    }
  } else if (array.dtype == APEX_F32) {
    const auto* vectors = Vector<APEX_F32, 4>::at(array.data, index);
    const auto low = vectors[0], high = vectors[1];
    low.unpack(values);
    high.unpack(values + 4);
  } else if (array.dtype == APEX_F16) {
    const auto vector = *Vector<APEX_F16, 8>::at(array.data, index);
    vector.unpack(values);
  } else {
    const auto vector = *Vector<APEX_BF16, 8>::at(array.data, index);
    vector.unpack(values);
  }
}

template <class Count>
APEX_DEVICE void write(ApexArray array, int64_t index, Count count, const float (&values)[8]) {
  if (!is_vector(array, index, count)) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (j < count) store(array.data, array.dtype, index + j, values[j]);
    }
  } else if (array.dtype == APEX_F32) {
    auto* vectors = Vector<APEX_F32, 4>::at(array.data, index);
    vectors[0] = Vector<APEX_F32, 4>::of(values);
    vectors[1] = Vector<APEX_F32, 4>::of(values + 4);
  } else if (array.dtype == APEX_F16) {
    *Vector<APEX_F16, 8>::at(array.data, index) = Vector<APEX_F16, 8>::of(values);
  } else {
    *Vector<APEX_BF16, 8>::at(array.data, index) = Vector<APEX_BF16, 8>::of(values);
  }
}

APEX_DEVICE void read(ApexArray array, int64_t index, int, double (&values)[1], double = 0) {
  values[0] = static_cast<const double*>(array.data)[index];
}

APEX_DEVICE void write(ApexArray array, int64_t index, int, const double (&values)[1]) {
  static_cast<double*>(array.data)[index] = values[0];
}

// A block whose lanes are the power of two from `wanted` up, but at most `most`.
inline dim3 block_of(int64_t wanted, int most = kThreads) {
  int lanes = 1;
  while (lanes < wanted && lanes < most) lanes *= 2;
  return dim3(lanes, kThreads / lanes);
}

// The kernel's first parameter is the number of its launch's first block: a grid has a limit.
template <class Kernel, class... Arguments>
void launch_blocks(const Gpu& gpu, Kernel kernel, int64_t blocks, dim3 block,
                   const Arguments&... arguments) {
  constexpr int64_t kMostBlocks = 1 << 21;
  for (int64_t first = 0; first < blocks; first += kMostBlocks) {
    gpu.launch(kernel, dim3(std::min(blocks - first, kMostBlocks)), block, first, arguments...);
  }
}

template <class Kernel, class... Arguments>
void launch_jobs(const Gpu& gpu, Kernel kernel, int64_t jobs, dim3 block,
                 const Arguments&... arguments) {
  launch_blocks(gpu, kernel, ceil_div(jobs, block.y), block, arguments...);
}

// In the last block it can be past the last job.
APEX_DEVICE int64_t job_of(int64_t first_block) {
  return (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
}

}  // namespace apex::runs
