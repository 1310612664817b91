// What GroupNorm's kernels share. A block takes a tile of one sample: a strip of channels by a slab
// of positions. A thread keeps to one pack of channels.
#pragma once

#include "apex/group_norm.h"
#include "common/rows.cuh"
#include "platform/quick_math.cuh"

namespace apex {
namespace {

constexpr int kMostChannels = 128;

struct Plan : ApexGroupNorm {
  int64_t group_size, strips, slabs, tiles;
  int strip_cols, slab_rows;
  float2* shares;  // [batch, channels, slabs]
  float2* pulls;   // [batch, groups], in the backward: the means of dnormal and dnormal * normal

  APEX_DEVICE int rows_of(int64_t slab) const {
    return slab + 1 < slabs ? slab_rows : int(positions - slab * slab_rows);
  }

  APEX_DEVICE float weight_of(int64_t channel) const {
    return weight.data ? load<float>(weight.data, weight.dtype, channel) : 1.f;
  }
};

struct Tile {
  int64_t sample, slab, channel, offset;
  int rows, cols;

  APEX_DEVICE Tile(const Plan& plan, int64_t sample, int64_t slab, int64_t strip)
      : sample(sample), slab(slab), channel(strip * plan.strip_cols) {
    offset = (sample * plan.positions + slab * plan.slab_rows) * plan.channels + channel;
    rows = plan.rows_of(slab);
    const int64_t left = plan.channels - channel;
    cols = left < plan.strip_cols ? int(left) : plan.strip_cols;
  }
};

APEX_DEVICE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

APEX_DEVICE float sigmoid(float z) {
  return QuickMath<float>::inverse(1.f + QuickMath<float>::exp(-z));
}

// The pulls are the means of dnormal and of dnormal * normal over a group.
enum Fact { kMean, kInvstd, kWeight, kBias, kPull, kNormalPull, kFacts };

// One fact about each channel of the tile, in shared memory.
APEX_DEVICE float* table_of(int fact) {
  __shared__ __align__(16) float table[kFacts][kMostChannels];
  return table[fact];
}

// An fp32 or 16-bit element, if its array is there. Nothing waits for it until its value is used.
struct Pending {
  uint32_t bits;
  int dtype;

  APEX_DEVICE Pending(ApexArray array, int64_t index, float otherwise) : dtype(APEX_F32) {
    bits = __float_as_uint(otherwise);
    if (array.data) dtype = array.dtype;
    if (array.data && dtype == APEX_F32) bits = static_cast<const uint32_t*>(array.data)[index];
    if (dtype != APEX_F32) bits = static_cast<const uint16_t*>(array.data)[index];
  }

  APEX_DEVICE float value() const {
    return dtype == APEX_F32 ? __uint_as_float(bits) : from_pair(bits, dtype).x;
  }
};

// The facts of one channel on their way to the table: its parameters, and the statistics and pulls
// that are given. Each thread of the block makes one.
class Lookup {
 public:
  APEX_DEVICE Lookup(const Plan& plan, const Tile& tile, const float* statistics,
                     const float2* pulls)
      : wanted_(thread_in_block() < plan.strip_cols),
        channel_(tile.channel + (thread_in_block() < tile.cols ? thread_in_block() : 0)),
        weight_(wanted_ ? plan.weight : ApexArray{}, channel_, 1),
        bias_(wanted_ ? plan.bias : ApexArray{}, channel_, 0) {
    if (!wanted_ || !statistics) return;
    const int64_t group = tile.sample * plan.groups + channel_ / plan.group_size;
    moments_ = {statistics[2 * group], statistics[2 * group + 1]};
    if (pulls) pulls_ = pulls[group];
  }

  APEX_DEVICE void finish() const {
    if (!wanted_) return;
    const float facts[kFacts] = {moments_.x,    moments_.y, weight_.value(),
                                 bias_.value(), pulls_.x,   pulls_.y};
#pragma unroll
    for (int fact = 0; fact < kFacts; ++fact) table_of(fact)[thread_in_block()] = facts[fact];
  }

 private:
  const bool wanted_;
  const int64_t channel_;
  const Pending weight_, bias_;
  float2 moments_{0, 0}, pulls_{0, 0};
};

// What a thread knows of each of its channels.
template <class Access>
struct Channels {
  static constexpr int kWidth = Access::kWidth;
  float facts[kFacts][kWidth];

  // Reads the table, once every thread of the block has come here.
  APEX_DEVICE Channels() {
    __syncthreads();
#pragma unroll
    for (int fact = 0; fact < kFacts; ++fact) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) facts[fact][j] = table_of(fact)[Access::column(0, j)];
    }
  }

  // Turns x into y.
  APEX_DEVICE void step(bool silu, float (&x)[kWidth]) const {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) x[j] = affine(j, normal(j, x[j]));
    if (!silu) return;
#pragma unroll
    for (float& z : x) z *= sigmoid(z);
  }

  // Adds to the gradients of the bias and the weight.
  APEX_DEVICE void add_gradients(bool silu, float* x, float* dy, float (&sums)[2][kWidth]) const {
    undo_activation(silu, x, dy);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      sums[0][j] += dy[j];
      sums[1][j] += dy[j] * x[j];
    }
  }

  // Turns x into its gradient.
  APEX_DEVICE void step_back(bool silu, float* x, float* dy) const {
    undo_activation(silu, x, dy);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      x[j] = facts[kInvstd][j] *
             (dy[j] * facts[kWeight][j] - facts[kPull][j] - x[j] * facts[kNormalPull][j]);
    }
  }

 private:
  APEX_DEVICE float normal(int j, float x) const {
    return (x - facts[kMean][j]) * facts[kInvstd][j];
  }

  APEX_DEVICE float affine(int j, float normal) const {
    return normal * facts[kWeight][j] + facts[kBias][j];
  }

  // Turns x into its normalised value, and dy into the gradient before the activation.
  APEX_DEVICE void undo_activation(bool silu, float* x, float* dy) const {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) x[j] = normal(j, x[j]);
    if (!silu) return;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const float z = affine(j, x[j]), gate = sigmoid(z);
      dy[j] *= gate * (1.f + z * (1.f - gate));
    }
  }
};

}  // namespace
}  // namespace apex
