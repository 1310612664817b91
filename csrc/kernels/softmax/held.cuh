// The softmax of rows that the registers of a block or a cluster can hold. A causal row is not
// read past its diagonal.
#pragma once

#include "common/cluster.cuh"
#include "platform/quick_math.cuh"
#include "softmax/exponentials.cuh"
#include "softmax/row.cuh"

namespace apex {

// The backward holds two arrays, so its threads need more registers.
constexpr int kForwardLanes = 1024, kBackwardLanes = 512, kHeld = 4;

// The aligned vectors of a row. A ragged one has loose elements before and after those, and the
// first threads take one each.
template <class Run, bool kRagged>
struct HeldRow {
  int64_t offset;
  const uint8_t* mask;
  int cols, covered, loose = 0;
  bool has_loose = false, covers_loose = false;

  APEX_DEVICE explicit HeldRow(const SoftmaxRow& row)
      : offset(row.offset), mask(row.mask), cols(row.cols), covered(row.covered) {
    if (!kRagged) return;
    const int before = min(int(-offset & (Run::kCount - 1)), cols), thread = threadIdx.x;
    const int within = (cols - before) & -Run::kCount;
    loose = thread - before + (thread < before ? 0 : within);
    has_loose = cluster_rank() == 0 && before + loose < cols;
    covers_loose = has_loose && before + loose < covered;
    offset += before;
    if (mask) mask += before;
    cols = within;
    covered = min(covered - before, within);
  }
};

template <class Run>
APEX_DEVICE int held_column(int p) {
  return ((cluster_rank() * kHeld + p) * blockDim.x + threadIdx.x) * Run::kCount;
}

template <class Run>
constexpr bool kIsNarrow = kVectorBytes / Run::kCount == 2;

// A fixed multiple of exp(distance). The quick one is never subnormal, so it is scaled until it
// reaches below the least 16-bit number.
template <class Run>
APEX_DEVICE float weight_at(float distance) {
  using Math = QuickMath<float>;
  return kIsNarrow<Run> ? Math::exp2(fmaf(distance, Math::kLog2E, 8)) : __expf(distance);
}

// 16-bit rows take long enough to compute that a fast bus would idle. So each starts one that is
// some megabytes further on its way into L2.
APEX_DEVICE void prefetch_later_row(const ApexSoftmax& args, const SoftmaxRow& row, ApexArray x) {
  constexpr int kElementsAhead = kBytesAhead / 2, kLine = kLineBytes / 2;
  const uint32_t cols = args.cols, ahead = kElementsAhead >> (32 - __clz(cols - 1));
  const uint32_t covered = args.causal ? (uint32_t(row.covered) + ahead - 1) % cols + 1 : cols;
  const uint32_t column = (cluster_rank() * blockDim.x + threadIdx.x) * kLine;
  const int64_t at = row.offset + (ahead * cols + column);
  if (column < covered && at < args.rows * args.cols)
    look_ahead(static_cast<const uint16_t*>(x.data) + at);
}

template <class Run, bool kRagged>
__global__ void __launch_bounds__(kForwardLanes)
    softmax_forward_held(const ApexSoftmax args, const ApexArray x, const ApexArray y) {
  constexpr int kCount = Run::kCount;
  struct alignas(kCount) MaskBytes {
    uint32_t words[kCount / 4];
  };
  const SoftmaxRow whole(args);
  const HeldRow<Run, kRagged> row(whole);
  const int covered = row.covered;
  Run runs[kHeld] = {};
  MaskBytes masks[kHeld] = {};
  const bool aligned_mask = !kRagged || is_aligned(row.mask, kCount);
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int column = held_column<Run>(p);
    if (column >= covered) continue;
    runs[p] = Run::at(x, row.offset + column);
    if (row.mask && aligned_mask) masks[p] = *reinterpret_cast<const MaskBytes*>(row.mask + column);
  }
  if constexpr (kIsNarrow<Run> && !kRagged) prefetch_later_row(args, whole, x);
  float loose = -INFINITY;
  bool shows = false;
  if (row.covers_loose) {
    loose = score_of(Run::one_at(x, row.offset + row.loose), args.scale);
    shows = !row.mask || !row.mask[row.loose];
    if (!shows) loose = -INFINITY;
  }
  if (row.mask && !aligned_mask) {
#pragma unroll
    for (int p = 0; p < kHeld; ++p) {
      const int column = held_column<Run>(p);
      if (column >= covered) continue;
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        masks[p].words[j / 4] |= uint32_t(row.mask[column + j]) << j % 4 * 8;
    }
  }
  ClusterGather<float, 3> gather;

  // Runs past the diagonal cost nothing but their store.
  float scores[kHeld][kCount], largest = fmaxf(loose, -FLT_MAX);
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int left = covered - held_column<Run>(p);
    if (left <= 0) continue;
    runs[p].unpack(scores[p]);
#pragma unroll
    for (float& score : scores[p]) score = score_of(score, args.scale);
    shows |= !row.mask;
    if (row.mask || left < kCount) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const bool hidden = masks[p].words[j / 4] & 0xffu << j % 4 * 8;
        shows |= j < left && !hidden;
        scores[p][j] = j >= left || hidden ? -INFINITY : scores[p][j];
      }
    }
#pragma unroll
    for (float score : scores[p]) largest = fmaxf(largest, score);
  }
  largest = row_maximum(largest);
  loose = kRagged ? weight_at<Run>(loose - largest) : 0;
  float sums[] = {loose, float(shows)};
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    if (held_column<Run>(p) >= covered) continue;
#pragma unroll
    for (float& score : scores[p]) sums[0] += score = weight_at<Run>(score - largest);
  }
  LaneSum<float, 2>()(sums);

  // Each block has measured its scores against its own largest.
  float share = 1;
  if (gather.blocks() > 1) {
    float sent[] = {largest, sums[0], sums[1]};
    gather(sent);
    if (gather.sender() >= gather.blocks()) sent[0] = -FLT_MAX;
    const float overall = wave_maximum(sent[0], kLargestCluster);
    sums[0] = sent[1] * __expf(sent[0] - overall);
    sums[1] = sent[2];
    gather.add_up(sums);
    share = __expf(largest - overall);
  }

  const float factor = sums[1] ? share / sums[0] : 0;
  if (row.has_loose)
    Run::write_one(y, row.offset + row.loose, row.covers_loose ? loose * factor : 0);
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int column = held_column<Run>(p);
    Run result{};
    if (column < covered) {
#pragma unroll
      for (float& score : scores[p]) score *= factor;
      result = {Run::Packed::of(scores[p])};
      result.keep_first(covered - column);
    }
    if (column < row.cols) result.write_to(y, row.offset + column);
  }
}

template <class Run, bool kRagged>
__global__ void __launch_bounds__(kBackwardLanes)
    softmax_backward_held(const ApexSoftmax args, const ApexArray dy, const ApexArray y,
                          const ApexArray dx) {
  constexpr int kCount = Run::kCount;
  const HeldRow<Run, kRagged> row(SoftmaxRow{args});
  const int covered = row.covered;
  Run slopes[kHeld] = {}, results[kHeld] = {};
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int column = held_column<Run>(p);
    if (column >= covered) continue;
    slopes[p] = Run::at(dy, row.offset + column);
    results[p] = Run::at(y, row.offset + column);
  }
  float loose_slope = 0, loose_result = 0;
  if (row.covers_loose) {
    loose_slope = Run::one_at(dy, row.offset + row.loose);
    loose_result = Run::one_at(y, row.offset + row.loose);
  }
  ClusterSum<float> row_sum;
  float slope[kCount], result[kCount], dot = loose_slope * loose_result;
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    slopes[p].keep_first(covered - held_column<Run>(p));
    results[p].keep_first(covered - held_column<Run>(p));
    slopes[p].unpack(slope);
    results[p].unpack(result);
#pragma unroll
    for (int j = 0; j < kCount; ++j) dot += slope[j] * result[j];
#pragma unroll
    for (int i = 0; i < Run::Packed::kWords; ++i) {
      forget_derived(slopes[p].packed.words[i]);
      forget_derived(results[p].packed.words[i]);
    }
  }
  dot = row_sum(dot);
  if (row.has_loose) {
    const float gradient = args.scale * loose_result * (loose_slope - dot);
    Run::write_one(dx, row.offset + row.loose, row.covers_loose ? gradient : 0);
  }
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int column = held_column<Run>(p);
    slopes[p].unpack(slope);
    results[p].unpack(result);
#pragma unroll
    for (int j = 0; j < kCount; ++j) slope[j] = args.scale * result[j] * (slope[j] - dot);
    Run gradient{Run::Packed::of(slope)};
    gradient.keep_first(covered - column);
    if (column < row.cols) gradient.write_to(dx, row.offset + column);
  }
}

}  // namespace apex
