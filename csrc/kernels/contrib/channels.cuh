// How threads walk [outer, channels, inner] so that each stays with the same channels.
//
// Each of the `outer` rows is cut into strips, and a thread takes runs from one strip only. With
// long planes a strip is a plane, which a whole block walks. Otherwise a strip is one run wide,
// each of its elements may have another channel, and a block takes blockDim.x neighbouring strips.
// Several blocks take shares of the same strips.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "apex/channels.h"
#include "common/typed_runs.cuh"

namespace apex::channels {

constexpr int kThreads = 256, kMostLanes = 16, kLeastPlane = 32;

// Unlike ElementRun, it does not wait for its load until it is unpacked.
struct Single {
  static constexpr int kCount = 1;
  uint32_t bits;
  int dtype;

  APEX_DEVICE static Single at(ApexArray array, int64_t index) {
    if (array.dtype == APEX_F32) return {static_cast<uint32_t*>(array.data)[index], array.dtype};
    return {static_cast<uint16_t*>(array.data)[index], array.dtype};
  }
  APEX_DEVICE void unpack(float* values) const {
    values[0] = dtype == APEX_F32 ? __uint_as_float(bits) : from_pair(bits, dtype).x;
  }
  APEX_DEVICE static void write(ApexArray array, int64_t index, const float* values) {
    ElementRun::write(array, index, values);
  }
};

struct Walk {
  int64_t total, cols, inner;  // in elements
  int64_t strips, width;       // a strip's width is in runs
  // What takes a thread to its next run, if it does not pass the strip's edge.
  int64_t step_elements, step_runs;
  unsigned lanes, strip_blocks, shares;
  bool planes;

  dim3 block() const { return dim3(lanes, kThreads / lanes); }
  unsigned blocks() const { return strip_blocks * shares; }
};

// Calls body(Run(), planes). Planes that are no whole vectors can still move in vectors as narrow
// strips, which pays from `least_rows` rows on.
template <class Body>
void with_run(const ApexChannels& shape, std::initializer_list<ApexArray> arrays, bool aligned,
              int least_rows, Body body) {
  const int dtype = arrays.begin()->dtype, count = kVectorBytes / size_of(dtype);
  for (const ApexArray& array : arrays) {
    aligned &= moves_in_vectors(array, dtype, shape.channels * shape.inner);
  }
  const bool is_long = shape.inner >= kLeastPlane, planes = is_long && shape.inner % count == 0;
  if (!aligned || (is_long && !planes && shape.outer < least_rows)) return body(Single(), is_long);
  with_vector_run(dtype, [&](auto run) { body(run, planes); });
}

// Plans at most about `blocks` blocks, whose threads have about eight runs or more. With few rows,
// a block takes up to `most_lanes` narrow strips, so that its threads still have some.
inline Walk plan(const ApexChannels& shape, int count, bool planes, int blocks,
                 unsigned most_lanes = kMostLanes) {
  Walk walk{};
  walk.planes = planes;
  walk.inner = shape.inner;
  walk.cols = shape.channels * shape.inner;
  walk.total = shape.outer * walk.cols;
  walk.width = planes ? shape.inner / count : 1;
  walk.strips = walk.cols / (walk.width * count);
  walk.lanes = 1;
  while (!planes && walk.lanes < walk.strips && walk.lanes < most_lanes &&
         (walk.lanes < kMostLanes || shape.outer < 16 * kThreads / walk.lanes)) {
    walk.lanes *= 2;
  }
  walk.strip_blocks = blocks_for(walk.strips, walk.lanes);
  const int64_t rows = kThreads / walk.lanes, most = ceil_div(shape.outer * walk.width, 8 * rows);
  walk.shares = std::clamp<int64_t>(blocks / walk.strip_blocks, 1, most);
  const int64_t step = walk.shares * rows;
  walk.step_runs = step % walk.width;
  walk.step_elements = step / walk.width * walk.cols + walk.step_runs * count;
  return walk;
}

template <class Run>
class Walker {
 public:
  static constexpr int kCount = Run::kCount;

  APEX_DEVICE explicit Walker(const Walk& walk) : walk_(walk) {
    int64_t strip = first_strip() + threadIdx.x;
    const bool idle = strip >= walk.strips;
    if (idle) strip = 0;
    const int64_t run = share() * blockDim.y + threadIdx.y;
    place_ = run % walk.width;
    index_ = run / walk.width * walk.cols + (strip * walk.width + place_) * kCount;
    if (idle) index_ = walk.total;
    channel_ = walk.planes ? strip : strip * kCount / walk.inner;
    // How many elements of the run still belong to its first channel.
    const int64_t left = walk.planes ? kCount : (channel_ + 1) * walk.inner - strip * kCount;
    edges_ = 0;
#pragma unroll 1
    for (int64_t j = left; j < kCount; j += walk.inner) edges_ |= 1u << j;
  }

  APEX_DEVICE int64_t first_strip() const {
    return int64_t(blockIdx.x % walk_.strip_blocks) * blockDim.x;
  }
  APEX_DEVICE unsigned share() const { return blockIdx.x / walk_.strip_blocks; }
  APEX_DEVICE bool has_run() const { return index_ < walk_.total; }
  APEX_DEVICE int64_t index() const { return index_; }

  // Reads array[channel * stride] for each element of this thread's runs.
  APEX_DEVICE void gather(ApexArray array, float otherwise, float (&values)[kCount],
                          int64_t stride = 1) const {
#pragma unroll
    for (int j = 0; j < kCount; ++j) values[j] = otherwise;
    if (!array.data) return;
    Single found[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      found[j] = Single::at(array, (channel_ + __popc(edges_ & ((2u << j) - 1))) * stride);
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) found[j].unpack(values + j);
  }

  // Calls visit(index, fetch(index)) for each run, with kAtOnce fetches before their visits.
  template <int kAtOnce, class Fetch, class Visit>
  APEX_DEVICE void each(Fetch fetch, Visit visit) {
#pragma unroll 1
    while (has_run()) {
      int64_t indices[kAtOnce];
      decltype(fetch(index_)) fetched[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        indices[i] = index_;
        // A run past the end reads the first again, which keeps branches from between the loads.
        fetched[i] = fetch(has_run() ? index_ : indices[0]);
        advance();
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (indices[i] < walk_.total) visit(indices[i], fetched[i]);
      }
    }
  }

 private:
  APEX_DEVICE void advance() {
    index_ += walk_.step_elements;
    place_ += walk_.step_runs;
    if (place_ < walk_.width) return;
    place_ -= walk_.width;
    index_ += walk_.cols - walk_.width * kCount;
  }

  const Walk& walk_;
  int64_t index_, place_, channel_;
  unsigned edges_;  // Bit j says that element j begins a channel.
};

}  // namespace apex::channels
