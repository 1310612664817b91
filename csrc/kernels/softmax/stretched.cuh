// The softmax of the usual rows: 16-bit, whole vectors, and short enough for one block.
//
// softmax/held.cuh would spend more instructions on finding its elements than on their arithmetic,
// and a fast bus would idle. Here kLanes lanes take one stretch of a row, so that their addresses
// differ by constants. Each stretch is measured against its own largest score, and the stretches of
// a row meet only once.
#pragma once

#include "common/divisor.cuh"
#include "softmax/held.cuh"

namespace apex::stretched {

constexpr int kThreads = 128, kCount = 8, kMostStretches = 16,
              kLongestStretch = 32 * kHeld * kCount;

// The mask of one vector: a byte for each element, not zero where that is hidden.
struct alignas(kCount) MaskBytes {
  uint32_t low, high;

  APEX_DEVICE bool hides(int j) const { return (j < 4 ? low : high) & 0xffu << j % 4 * 8; }

  APEX_DEVICE void hide_from(int j) {
    const uint64_t later = ~uint64_t(0) << 8 * j;
    low |= later, high |= later >> 32;
  }

  // Subtracting 1 from each byte sets a top bit that was clear only if some byte is zero.
  APEX_DEVICE bool shows_any() const {
    return (((low - 0x01010101u) & ~low) | ((high - 0x01010101u) & ~high)) & 0x80808080u;
  }
};

// Given a stretch's largest score and its sum, makes them the row's. Returns the ratio of the
// stretch's weights to those that the row's largest score would give.
APEX_DEVICE float join_stretches(float& largest, float& sum) {
  __shared__ float2 found[kMostStretches];
  const int stretches = blockDim.x / 32, sender = threadIdx.x % kMostStretches;
  float2* of_row = found + threadIdx.y * stretches;
  if (threadIdx.x % 32 == 0) of_row[threadIdx.x / 32] = {largest, sum};
  __syncthreads();
  const float2 sent = sender < stretches ? of_row[sender] : float2{-INFINITY, 0};
  const float own = largest;
  largest = wave_maximum(sent.x, kMostStretches);
  float sums[] = {sent.y * __expf(sent.x - largest)};
  LaneSum<float>::within_wave(sums, kMostStretches);
  sum = sums[0];
  return __expf(own - largest);
}

// The order of the rows. A mask that the heads share may be too large to stay in the cache from one
// head to the next, and then those `sharers` take turns at each query.
struct Order {
  uint32_t queries, sharers, rows_ahead;
  Divisor by_queries, by_sharers, by_heads;

  explicit Order(const ApexSoftmax& args)
      : queries(args.mask ? args.queries : args.cols),
        sharers(shares_large_mask(args) ? args.heads : 1),
        rows_ahead(kBytesAhead / 2 / args.cols / sharers),
        by_queries(queries),
        by_sharers(sharers),
        by_heads(args.mask ? args.heads : 1) {}

  static bool shares_large_mask(const ApexSoftmax& args) {
    return args.mask && !args.mask_strides[1] && args.queries * args.mask_strides[2] >= 1 << 22;
  }
};

template <class Run, int kLanes>
__global__ void __launch_bounds__(32 * kMostStretches)
    softmax_forward(const ApexSoftmax args, const ApexArray x, const ApexArray y,
                    const Order order) {
  constexpr int kStep = kLanes * kCount;
  const uint32_t turn = blockIdx.x * blockDim.y + threadIdx.y;
  const uint32_t round = order.by_sharers.quotient(turn), query = order.by_queries.remainder(round);
  const uint32_t matrix =
      order.by_queries.quotient(round) * order.sharers + order.by_sharers.remainder(turn);
  const uint32_t row = matrix * order.queries + query;
  const int first = threadIdx.x / kLanes * kHeld * kStep + threadIdx.x % kLanes * kCount;
  // Both count from this thread's first column. Threads past the last row take part in the sums.
  const int cols = row < uint32_t(args.rows) ? int(args.cols) - first : 0;
  const int covered = args.causal ? min(int(query) + 1 - first, cols) : cols;
  const int64_t offset = uint64_t(row) * uint32_t(args.cols) + first;

  Run runs[kHeld];
  MaskBytes masks[kHeld] = {};
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    if (p * kStep < covered) runs[p] = {Run::Packed::at(x.data, offset)[p * kLanes]};
  }
  if (args.mask) {
    const auto* mask = reinterpret_cast<const MaskBytes*>(
        args.mask + order.by_heads.quotient(matrix) * args.mask_strides[0] +
        order.by_heads.remainder(matrix) * args.mask_strides[1] + query * args.mask_strides[2] +
        first);
#pragma unroll
    for (int p = 0; p < kHeld; ++p) {
      if (p * kStep < covered) masks[p] = mask[p * kLanes];
    }
  }
  const uint32_t later = row + order.rows_ahead, line = threadIdx.x * (kLineBytes / 2);
  if (later < uint32_t(args.rows) &&
      line < (args.causal ? order.by_queries.remainder(later) + 1 : uint32_t(args.cols))) {
    look_ahead(Run::Packed::at(x.data, uint64_t(later) * uint32_t(args.cols) + line));
  }

  // The largest score is -inf only if everything is hidden.
  float scores[kHeld][kCount], largest = -INFINITY;
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int left = covered - p * kStep;
    if (left <= 0) continue;
    runs[p].unpack(scores[p]);
#pragma unroll
    for (float& score : scores[p]) score = score_of(score, args.scale);
    float least = -FLT_MAX;
    if (args.mask || left < kCount) {
      if (left < kCount) masks[p].hide_from(left);
      if (!masks[p].shows_any()) least = -INFINITY;
#pragma unroll
      for (int j = 0; j < kCount; ++j) scores[p][j] = masks[p].hides(j) ? -INFINITY : scores[p][j];
    }
    largest = fmaxf(largest, least);
#pragma unroll
    for (float score : scores[p]) largest = fmaxf(largest, score);
  }
  largest = wave_maximum(largest, kLanes);

  const float top = fmaxf(largest, -FLT_MAX);
  float sum[1] = {};
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    if (p * kStep >= covered) continue;
#pragma unroll
    for (float& score : scores[p]) sum[0] += score = weight_at<Run>(score - top);
  }
  LaneSum<float>::within_wave(sum, kLanes);
  const float share = kLanes == 32 && blockDim.x > 32 ? join_stretches(largest, sum[0]) : 1;
  const float factor = largest == -INFINITY ? 0 : __fdividef(share, sum[0]);

#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    Run result{};
    if (p * kStep < covered) {
#pragma unroll
      for (float& score : scores[p]) score *= factor;
      result = {Run::Packed::of(scores[p])};
      result.keep_first(covered - p * kStep);
    }
    if (p * kStep < cols) Run::Packed::at(y.data, offset)[p * kLanes] = result.packed;
  }
}

// Returns false, having done nothing, for other rows.
template <class Run>
bool try_forward(const Gpu& gpu, const ApexSoftmax& args, ApexArray x, ApexArray y) {
  // Divisor's limit holds for the rows past the last, too.
  constexpr int kMostRows = 1 << 30;
  if (args.cols % kCount || args.cols > kMostStretches * kLongestStretch || args.rows > kMostRows)
    return false;
  const auto launch = [&](auto kernel, int lanes) {
    const dim3 block = row_block(gpu, lanes, kThreads);
    gpu.launch(kernel, ceil_div(args.rows, block.y), block, args, x, y, Order(args));
    return true;
  };
  if (args.cols <= kLongestStretch / 16) return launch(softmax_forward<Run, 4>, 4);
  if (args.cols <= kLongestStretch / 4) return launch(softmax_forward<Run, 8>, 8);
  if (args.cols <= kLongestStretch / 2) return launch(softmax_forward<Run, 16>, 16);
  return launch(softmax_forward<Run, 32>, 32 * ceil_div(args.cols, kLongestStretch));
}

}  // namespace apex::stretched
