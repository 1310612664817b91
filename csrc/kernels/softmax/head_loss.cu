// A block reads a row of logits for its loss, and then writes their gradient over them.
//
// Meanwhile it keeps as much of the row in shared memory as fits. The rest was read last, and so
// comes from the cache. Each thread sees only its own vectors again.
#include "apex/head_loss.h"
#include "softmax/logits.cuh"

namespace apex {
namespace {

constexpr int kLeastLanes = 128, kMostLanes = 1024;

template <int kCount>
APEX_DEVICE void apply_cap(float cap, float (&values)[kCount]) {
  if (cap == 0) return;
  const float inverse = 1 / cap;
#pragma unroll
  for (float& value : values) value = cap * tanhf(value * inverse);
}

template <class Run>
__global__ void __launch_bounds__(kMostLanes)
    head_loss(const ApexHeadLoss args, const int batches, const int kept) {
  const int64_t row = blockIdx.x, offset = row * args.cols, label = args.labels[row];
  const RowOfLogits<Run> walk(offset, args.cols);
  Run* const stash = dynamic_shared<Run>();
  const auto from_memory = [&](int vector) {
    return Run::at(args.logits, offset + walk.column(vector));
  };
  if (label < 0) {
    if (threadIdx.x == 0) args.loss[row] = 0;
    if (!args.dloss) return;
    for (int vector = walk.begin + threadIdx.x; vector < walk.end; vector += blockDim.x) {
      Run{}.write_to(args.logits, offset + walk.column(vector));
    }
    return walk.each_end([&](int64_t column) { Run::write_one(args.logits, offset + column, 0); });
  }

  // The barriers of gather() come between this and every write.
  float hit[] = {label < args.cols ? Run::one_at(args.logits, offset + label) : NAN};
  const float dloss = args.dloss ? args.dloss[row] : 0;
  RowSums sums{args.smoothing};
#pragma unroll 1
  for (int batch = 0; batch < batches; ++batch) {
    walk.each_of(batch, from_memory, [&](int vector, const Run& run) {
      if (vector < kept) stash[vector] = run;
      float values[Run::kCount];
      run.unpack(values);
      apply_cap(args.softcap, values);
      sums.add(values);
    });
  }
  walk.each_end([&](int64_t column) {
    float values[] = {Run::one_at(args.logits, offset + column)};
    apply_cap(args.softcap, values);
    sums.add(values);
  });
  sums.gather();
  const float lse = sums.lse();
  if (threadIdx.x == 0) {
    apply_cap(args.softcap, hit);
    args.loss[row] = sums.loss(hit[0], args.cols) + args.z_loss * lse * lse;
  }
  if (!args.dloss) return;

  const Slopes slopes(label, args.cols, args.smoothing, lse, dloss, 1 + 2 * args.z_loss * lse);
  const auto convert = [&](int64_t column, auto& values) {
    if (args.softcap == 0) return slopes(column, values);
    constexpr int kCount = sizeof(values) / sizeof(float);
    const float inverse = 1 / args.softcap;
    float squashed[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      squashed[j] = tanhf(values[j] * inverse), values[j] = args.softcap * squashed[j];
    }
    slopes(column, values);
#pragma unroll
    for (int j = 0; j < kCount; ++j) values[j] *= 1 - squashed[j] * squashed[j];
  };
#pragma unroll 1
  for (int batch = batches - 1; batch >= 0; --batch) {
    walk.each_of(
        batch, [&](int vector) { return vector < kept ? stash[vector] : from_memory(vector); },
        [&](int vector, const Run& run) {
          float values[Run::kCount];
          run.unpack(values);
          convert(walk.column(vector), values);
          Run::write(args.logits, offset + walk.column(vector), values);
        });
  }
  walk.each_end([&](int64_t column) {
    float values[] = {Run::one_at(args.logits, offset + column)};
    convert(column, values);
    Run::write_one(args.logits, offset + column, values[0]);
  });
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_head_loss(ApexQueue queue, const ApexHeadLoss* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_vector_run(args->logits.dtype, [&](auto run) {
      using Run = decltype(run);
      const int vectors = RowOfLogits<Run>::most_vectors(args->cols);
      const int lanes = round_lanes(gpu, std::clamp(vectors / 8, kLeastLanes, kMostLanes));
      const int kept = args->dloss ? std::min(vectors, gpu.most_shared_bytes() / kVectorBytes) : 0;
      gpu.launch(head_loss<Run>, {blocks_for(args->rows, 1), 1, kept * kVectorBytes}, lanes, *args,
                 RowOfLogits<Run>::batches(args->cols, lanes), kept);
    });
  });
}
