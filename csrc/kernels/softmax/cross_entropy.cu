// loss = lse - (1 - smoothing) logit[label] - smoothing mean(logits).
//
// The forward reads the logits once, with a running maximum. The backward reads them once more, in
// short blocks that start from the end, which the forward has left in the cache.
#include "apex/softmax.h"
#include "softmax/logits.cuh"

namespace apex {
namespace {

constexpr int kMostLanes = 512, kMostBackwardLanes = 128;

APEX_DEVICE bool counts(const ApexCrossEntropy& args, int64_t label) {
  return label >= 0 && label != args.ignored;
}

template <class Run>
__global__ void __launch_bounds__(kMostLanes)
    cross_entropy_forward(const ApexCrossEntropy args, float* loss, const int batches) {
  const int64_t row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y, offset = row * args.cols;
  // Threads past the last row still take part in the sums.
  const int64_t cols = row < args.rows ? args.cols : 0;
  const int64_t label = cols && threadIdx.x == 0 ? args.labels[row] : -1;
  const RowOfLogits<Run> walk(offset, cols);
  RowSums sums{args.smoothing};
#pragma unroll 1
  for (int batch = 0; batch < batches; ++batch) {
    walk.each_of(
        batch, [&](int vector) { return Run::at(args.logits, offset + walk.column(vector)); },
        [&](int, const Run& run) {
          float values[Run::kCount];
          run.unpack(values);
          sums.add(values);
        });
  }
  const float hit = 0 <= label && label < cols ? Run::one_at(args.logits, offset + label) : NAN;
  walk.each_end([&](int64_t column) { sums.add({Run::one_at(args.logits, offset + column)}); });
  sums.gather();
  if (threadIdx.x != 0 || cols == 0) return;
  args.lse[row] = sums.lse();
  loss[row] = counts(args, label) ? sums.loss(hit, cols) : 0;
}

// A block takes one batch of each of its rows.
template <class Run>
__global__ void __launch_bounds__(kMostBackwardLanes)
    cross_entropy_backward(const ApexCrossEntropy args, const float* dloss, const ApexArray dx,
                           const unsigned batches) {
  const unsigned block = gridDim.x - 1 - blockIdx.x, batch = block % batches;
  const int64_t row = int64_t(block / batches) * blockDim.y + threadIdx.y, offset = row * args.cols;
  if (row >= args.rows) return;
  const RowOfLogits<Run> walk(offset, args.cols);
  const int64_t label = args.labels[row];
  const Slopes slopes(label, args.cols, args.smoothing, args.lse[row], dloss[row]);
  const auto convert = [&](int64_t column, auto& values) {
    if (counts(args, label)) return slopes(column, values);
#pragma unroll
    for (float& value : values) value = 0;
  };
  walk.each_of(
      batch, [&](int vector) { return Run::at(args.logits, offset + walk.column(vector)); },
      [&](int vector, const Run& run) {
        float values[Run::kCount];
        run.unpack(values);
        convert(walk.column(vector), values);
        Run::write(dx, offset + walk.column(vector), values);
      });
  if (batch != batches - 1) return;
  walk.each_end([&](int64_t column) {
    float values[] = {Run::one_at(args.logits, offset + column)};
    convert(column, values);
    Run::write_one(dx, offset + column, values[0]);
  });
}

// It depends on the width alone.
template <class Run>
dim3 block_for(const Gpu& gpu, int64_t cols, int vectors_a_lane, int most_lanes) {
  const int64_t vectors = std::max(RowOfLogits<Run>::most_vectors(cols), 1);
  const int64_t lanes = std::max(ceil_div(vectors, vectors_a_lane), std::min<int64_t>(vectors, 8));
  return row_block(gpu, std::min<int64_t>(lanes, most_lanes), 128);
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_cross_entropy_forward(ApexQueue queue, const ApexCrossEntropy* args, float* loss) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(args->logits.dtype, [&](auto run) {
      using Run = decltype(run);
      const dim3 block = block_for<Run>(gpu, args->cols, 24, kMostLanes);
      gpu.launch(cross_entropy_forward<Run>, blocks_for(args->rows, block.y), block, *args, loss,
                 RowOfLogits<Run>::batches(args->cols, block.x));
    });
  });
}

int32_t apex_cross_entropy_backward(ApexQueue queue, const ApexCrossEntropy* args,
                                    const float* dloss, ApexArray dlogits) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(args->logits.dtype, [&](auto run) {
      using Run = decltype(run);
      using Row = RowOfLogits<Run>;
      const dim3 block = block_for<Run>(gpu, args->cols, Row::kAtOnce, kMostBackwardLanes);
      const int batches = Row::batches(args->cols, block.x);
      const unsigned blocks = blocks_for(ceil_div(args->rows, block.y) * batches, 1);
      gpu.launch(cross_entropy_backward<Run>, blocks, block, *args, dloss, dlogits, batches);
    });
  });
}
