// y = softmax(scale x) over each row, and dx = scale y (dy - sum(dy y)).
//
// Most rows are read once, by the kernels of the headers. Any other is walked twice, the second
// time partly from the cache.
#include "softmax/held.cuh"
#include "softmax/staged.cuh"
#include "softmax/stretched.cuh"

namespace apex {
namespace {

// Unlike QuickMath's, its results reach below 2^-126.
struct SubnormalMath {
  APEX_DEVICE static float exp(float x) { return __expf(x); }
};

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
  RunningExponentials<SubnormalMath> exponentials;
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
            scores[j] = hidden ? -INFINITY : score_of(scores[j], args.scale);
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

// In a short row that is not whole vectors, the lanes for its loose elements would mostly idle.
bool is_short_and_ragged(int64_t cols, int run) { return cols % run && cols < 28 * run; }

// Held rows share a block of `threads`, unless one needs more.
template <class Kernel, class... Arrays>
void launch_softmax(const Gpu& gpu, int run, int threads, int most_lanes, Kernel whole,
                    Kernel ragged, Kernel walked, const ApexSoftmax& args, Arrays... arrays) {
  const int64_t runs = args.cols / run;
  const Kernel held = args.cols % run ? ragged : whole;
  // Narrow rows need the lanes, so that a load covers whole cache lines.
  const int64_t least = args.cols % run ? 2 * run - 2 : std::min<int64_t>(ceil_div(runs, 2), 8);
  const int64_t lanes = std::max(ceil_div(runs, kHeld), least);
  // Alone on its multiprocessor, a larger block would leave the bus idle while it computes.
  if (const int cluster =
          lanes > 512 ? cluster_for(gpu, held, lanes, most_lanes, kSmallBlock) : 0) {
    return gpu.launch(held, {blocks_for(args.rows * cluster, 1), cluster},
                      cluster_block(gpu, lanes, cluster), args, arrays...);
  }
  const bool fits = lanes <= most_lanes && !is_short_and_ragged(args.cols, run);
  const dim3 block = fits ? row_block(gpu, lanes, threads) : walking_block(gpu, args.cols, run);
  gpu.launch(fits ? held : walked, blocks_for(args.rows, block.y), block, args, arrays...);
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_softmax_forward(ApexQueue queue, const ApexSoftmax* args, ApexArray x, ApexArray y) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(x.dtype, [&](auto run) {
      using Run = decltype(run);
      if (is_short_and_ragged(args->cols, Run::kCount) && !args->mask && !args->causal) {
        return staged::launch_softmax(gpu, *args, x, y);
      }
      if constexpr (kIsNarrow<Run>) {
        if (stretched::try_forward<Run>(gpu, *args, x, y)) return;
      }
      launch_softmax(gpu, Run::kCount, 128, kForwardLanes, softmax_forward_held<Run, false>,
                     softmax_forward_held<Run, true>, softmax_forward_walked<Run>, *args, x, y);
    });
  });
}

int32_t apex_softmax_backward(ApexQueue queue, const ApexSoftmax* args, ApexArray dy, ApexArray y,
                              ApexArray dx) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(y.dtype, [&](auto run) {
      using Run = decltype(run);
      launch_softmax(gpu, Run::kCount, 64, kBackwardLanes, softmax_backward_held<Run, false>,
                     softmax_backward_held<Run, true>, softmax_backward_walked<Run>, *args, dy, y,
                     dx);
    });
  });
}
