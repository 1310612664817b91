// loss = lse - (1 - smoothing) logit[label] - smoothing mean(logits).
//
// The forward reads the logits once, with a running maximum. The backward reads them once more.
#include "apex/softmax.h"
#include "softmax/exponentials.cuh"

namespace apex {
namespace {

APEX_DEVICE bool counts(const ApexCrossEntropy& args, int64_t label) {
  return label >= 0 && label != args.ignored;
}

template <class Run>
__global__ void __launch_bounds__(kMostWalkers)
    cross_entropy_forward(const ApexCrossEntropy args, float* loss) {
  const int64_t row = row_of_thread(), offset = row * args.cols;
  // Threads past the last row still take part in the sums.
  const int64_t cols = row < args.rows ? args.cols : 0;
  RunningExponentials exponentials;
  float total = 0;
  walk_row<Run>({args.logits}, offset, cols, [&](auto, int64_t, auto& values) {
    exponentials.add(values[0]);
#pragma unroll
    for (float value : values[0]) total += value;
  });
  exponentials.raise_to(row_maximum(exponentials.largest));
  float sums[] = {exponentials.sum, total};
  LaneSum<float, 2>()(sums);
  if (threadIdx.x != 0 || cols == 0) return;

  const float largest = exponentials.largest, logarithm = logf(sums[0]);
  const int64_t label = args.labels[row];
  float result = 0;
  if (counts(args, label)) {
    const float hit = label < cols ? ElementRun::at(args.logits, offset + label).value : NAN;
    result = largest - hit + logarithm;
    if (args.smoothing != 0) {
      result += args.smoothing * (largest - sums[1] / cols + logarithm - result);
    }
  }
  args.lse[row] = largest + logarithm;
  loss[row] = result;
}

template <class Run>
__global__ void __launch_bounds__(kMostWalkers)
    cross_entropy_backward(const ApexCrossEntropy args, const float* dloss, const ApexArray dx) {
  const int64_t row = row_of_thread(), offset = row * args.cols;
  if (row >= args.rows) return;
  const int64_t label = args.labels[row];
  const bool counted = counts(args, label);
  const float lse = args.lse[row], factor = dloss[row], spread = args.smoothing / args.cols;
  const float at_label = 1 - args.smoothing + spread;
  walk_row<Run>({args.logits}, offset, args.cols, [&](auto run, int64_t column, auto& values) {
    constexpr int kCount = decltype(run)::kCount;
    const int hit = uint64_t(label - column) < uint64_t(kCount) ? int(label - column) : -1;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const float slope = __expf(values[0][j] - lse) - (j == hit ? at_label : spread);
      values[0][j] = counted ? factor * slope : 0;
    }
    run.write(dx, offset + column, values[0]);
  });
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_cross_entropy_forward(ApexQueue queue, const ApexCrossEntropy* args, float* loss) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(args->logits.dtype, [&](auto run) {
      const dim3 block = walking_block(gpu, args->cols, run.kCount);
      gpu.launch(cross_entropy_forward<decltype(run)>, blocks_for(args->rows, block.y), block,
                 *args, loss);
    });
  });
}

int32_t apex_cross_entropy_backward(ApexQueue queue, const ApexCrossEntropy* args,
                                    const float* dloss, ApexArray dlogits) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(args->logits.dtype, [&](auto run) {
      const dim3 block = walking_block(gpu, args->cols, run.kCount);
      gpu.launch(cross_entropy_backward<decltype(run)>, blocks_for(args->rows, block.y), block,
                 *args, dloss, dlogits);
    });
  });
}
