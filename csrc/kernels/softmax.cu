// y = softmax(scale x) over each row, and dx = scale y (dy - sum(dy y)).
//
// A row of whole vectors that fits a block or a cluster is read once and held in registers. Any
// other is walked twice, the second time partly from the cache. A causal row is not read past its
// diagonal.
#include "apex/softmax.h"
#include "cluster.cuh"
#include "exponentials.cuh"

namespace apex {
namespace {

// The backward holds two arrays, so its threads need more registers.
constexpr int kForwardLanes = 1024, kBackwardLanes = 512, kHeld = 4;

// This thread's row. One past the last has no columns, and still takes part in the sums.
struct SoftmaxRow {
  int64_t offset, cols, covered;
  const uint8_t* mask = nullptr;

  APEX_DEVICE explicit SoftmaxRow(const ApexSoftmax& args) {
    const int64_t row = int64_t(cluster_index()) * blockDim.y + threadIdx.y;
    offset = row * args.cols;
    cols = row < args.rows ? args.cols : 0;
    covered = args.causal && cols ? row % cols + 1 : cols;
    if (!args.mask) return;
    const int64_t matrix = row / args.queries, batch = matrix / args.heads;
    mask = args.mask + batch * args.mask_strides[0] +
           (matrix - batch * args.heads) * args.mask_strides[1] +
           (row - matrix * args.queries) * args.mask_strides[2];
  }
};

template <class Run>
APEX_DEVICE int held_column(int p) {
  return ((cluster_rank() * kHeld + p) * blockDim.x + threadIdx.x) * Run::kCount;
}

template <class Run>
__global__ void __launch_bounds__(kForwardLanes)
    softmax_forward_held(const ApexSoftmax args, const ApexArray x, const ApexArray y) {
  constexpr int kCount = Run::kCount;
  struct alignas(kCount) MaskBytes {
    uint32_t words[kCount / 4];
  };
  const SoftmaxRow row(args);
  const int covered = row.covered;
  Run runs[kHeld] = {};
  MaskBytes masks[kHeld] = {};
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int column = held_column<Run>(p);
    if (column >= covered) continue;
    runs[p] = Run::at(x, row.offset + column);
    if (row.mask) masks[p] = *reinterpret_cast<const MaskBytes*>(row.mask + column);
  }
  ClusterGather<float, 3> gather;

  // Runs past the diagonal cost nothing but their store.
  float scores[kHeld][kCount], largest = -FLT_MAX;
  bool shows = false;
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int left = covered - held_column<Run>(p);
    if (left <= 0) continue;
    runs[p].unpack(scores[p]);
#pragma unroll
    for (float& score : scores[p]) score *= args.scale;
    shows |= !row.mask;
    if (row.mask || left < kCount) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const bool hidden = masks[p].words[j / 4] & 0xffu << j % 4 * 8;
        shows |= j < left && !hidden;
        scores[p][j] = j >= left ? -INFINITY : hidden ? APEX_HIDDEN_SCORE : scores[p][j];
      }
    }
#pragma unroll
    for (float score : scores[p]) largest = fmaxf(largest, score);
  }
  largest = row_maximum(largest);
  float sums[] = {0, float(shows)};
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    if (held_column<Run>(p) >= covered) continue;
#pragma unroll
    for (float& score : scores[p]) sums[0] += score = __expf(score - largest);
  }
  LaneSum<float, 2>()(sums);

  // Each block has measured its scores against its own largest.
  float share = 1;
  if (gather.blocks() > 1) {
    float sent[] = {largest, sums[0], sums[1]};
    gather(sent);
    float overall = gather.sender() < gather.blocks() ? sent[0] : sent[0] = -FLT_MAX;
#pragma unroll
    for (int mask = 1; mask < kLargestCluster; mask *= 2) {
      overall = fmaxf(overall, exchange(overall, mask));
    }
    sums[0] = sent[1] * __expf(sent[0] - overall);
    sums[1] = sent[2];
    gather.add_up(sums);
    share = __expf(largest - overall);
  }

  const float factor = sums[1] ? share / sums[0] : 0;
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

template <class Run>
__global__ void __launch_bounds__(kBackwardLanes)
    softmax_backward_held(const ApexSoftmax args, const ApexArray dy, const ApexArray y,
                          const ApexArray dx) {
  constexpr int kCount = Run::kCount;
  const SoftmaxRow row(args);
  const int covered = row.covered;
  Run slopes[kHeld] = {}, results[kHeld] = {};
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int column = held_column<Run>(p);
    if (column >= covered) continue;
    slopes[p] = Run::at(dy, row.offset + column);
    results[p] = Run::at(y, row.offset + column);
  }
  ClusterSum<float> row_sum;
  float slope[kCount], result[kCount], dot = 0;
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

APEX_DEVICE void clear_past_diagonal(const SoftmaxRow& row, ApexArray array) {
#pragma unroll 1
  for (int64_t column = row.covered + threadIdx.x; column < row.cols; column += blockDim.x) {
    store(array.data, array.dtype, row.offset + column, 0.0f);
  }
}

template <class Run>
__global__ void __launch_bounds__(kMostWalkers)
    softmax_forward_walked(const ApexSoftmax args, const ApexArray x, const ApexArray y) {
  const SoftmaxRow row(args);
  RunningExponentials exponentials;
  bool shows = false;
  float factor = 0;
  // One loop for both passes halves the code.
#pragma unroll 1
  for (int writes = 0; writes < 2; ++writes) {
    walk_row<Run>(
        {x}, row.offset, row.covered,
        [&](auto run, int64_t column, auto& values) {
          auto& scores = values[0];
#pragma unroll
          for (int j = 0; j < run.kCount; ++j) {
            const bool hidden = row.mask && row.mask[column + j];
            shows |= !hidden;
            scores[j] = hidden ? APEX_HIDDEN_SCORE : scores[j] * args.scale;
          }
          if (!writes) return exponentials.add(scores);
#pragma unroll
          for (float& score : scores) score = __expf(score - exponentials.largest) * factor;
          run.write(y, row.offset + column, scores);
        },
        writes);
    if (writes) break;
    exponentials.raise_to(row_maximum(exponentials.largest));
    float sums[] = {exponentials.sum, float(shows)};
    LaneSum<float, 2>()(sums);
    factor = sums[1] ? 1 / sums[0] : 0;
  }
  clear_past_diagonal(row, y);
}

template <class Run>
__global__ void __launch_bounds__(kMostWalkers)
    softmax_backward_walked(const ApexSoftmax args, const ApexArray dy, const ApexArray y,
                            const ApexArray dx) {
  const SoftmaxRow row(args);
  float dot = 0;
  walk_row<Run>({dy, y}, row.offset, row.covered, [&](auto run, int64_t, auto& values) {
#pragma unroll
    for (int j = 0; j < run.kCount; ++j) dot += values[0][j] * values[1][j];
  });
  dot = LaneSum<float>()(dot);
  walk_row<Run>(
      {dy, y}, row.offset, row.covered,
      [&](auto run, int64_t column, auto& values) {
#pragma unroll
        for (int j = 0; j < run.kCount; ++j) {
          values[0][j] = args.scale * values[1][j] * (values[0][j] - dot);
        }
        run.write(dx, row.offset + column, values[0]);
      },
      true);
  clear_past_diagonal(row, dx);
}

template <class Kernel, class... Arrays>
void launch_softmax(const Gpu& gpu, int run, int most_lanes, Kernel held, Kernel walked,
                    const ApexSoftmax& args, Arrays... arrays) {
  const int64_t runs = args.cols / run;
  // Narrow rows need the lanes, so that a load covers whole cache lines.
  const int64_t lanes = std::max(ceil_div(runs, kHeld), std::min<int64_t>(ceil_div(runs, 2), 8));
  const bool whole = args.cols % run == 0;
  if (whole && lanes > kBackwardLanes && fits_cluster(gpu, held, lanes, most_lanes)) {
    const int cluster = cluster_for(gpu, held, lanes, kSmallBlock);
    return gpu.launch(held, {blocks_for(args.rows * cluster, 1), cluster},
                      cluster_block(gpu, lanes, cluster), args, arrays...);
  }
  const bool fits = whole && lanes <= most_lanes;
  const dim3 block = fits ? row_block(gpu, lanes, 128) : walking_block(gpu, args.cols, run);
  gpu.launch(fits ? held : walked, blocks_for(args.rows, block.y), block, args, arrays...);
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_softmax_forward(ApexQueue queue, const ApexSoftmax* args, ApexArray x, ApexArray y) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(x.dtype, [&](auto run) {
      using Run = decltype(run);
      launch_softmax(gpu, Run::kCount, kForwardLanes, softmax_forward_held<Run>,
                     softmax_forward_walked<Run>, *args, x, y);
    });
  });
}

int32_t apex_softmax_backward(ApexQueue queue, const ApexSoftmax* args, ApexArray dy, ApexArray y,
                              ApexArray dx) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(y.dtype, [&](auto run) {
      using Run = decltype(run);
      launch_softmax(gpu, Run::kCount, kBackwardLanes, softmax_backward_held<Run>,
                     softmax_backward_walked<Run>, *args, dy, y, dx);
    });
  });
}
