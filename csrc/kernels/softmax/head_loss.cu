// A block reads a row of logits for its loss, and then writes their gradient over them.
//
// Meanwhile it keeps as much of the row in shared memory as fits. The rest was read last, and so
// comes from the cache. Each thread sees only its own vectors again, and as it finishes with some,
// it has those of the block's next row copied into their place.
#include "apex/head_loss.h"
#include "softmax/logits.cuh"

namespace apex {
namespace {

constexpr int kLeastLanes = 128, kMostLanes = 1024;
// So many vectors of the next row keep the memory busy while a block sums this one.
constexpr int kPrefetched = 6144;

template <int kCount>
APEX_DEVICE void apply_cap(float cap, float (&values)[kCount]) {
  if (cap == 0) return;
  const float inverse = 1 / cap;
#pragma unroll
  for (float& value : values) value = cap * tanhf(value * inverse);
}

// Turns logits into their gradient.
template <int kCount>
APEX_DEVICE void differentiate(const Slopes& slopes, float cap, int64_t column,
                               float (&values)[kCount]) {
  if (cap == 0) return slopes(column, values);
  const float inverse = 1 / cap;
  float squashed[kCount];
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    squashed[j] = tanhf(values[j] * inverse), values[j] = cap * squashed[j];
  }
  slopes(column, values);
#pragma unroll
  for (int j = 0; j < kCount; ++j) values[j] *= 1 - squashed[j] * squashed[j];
}

// One row, whose first `kept` vectors have a place in shared memory.
template <class Run>
struct KeptRow : RowOfLogits<Run> {
  using Base = RowOfLogits<Run>;
  const ApexArray logits;
  const int64_t offset;
  const int kept;

  APEX_DEVICE KeptRow(const ApexHeadLoss& args, int64_t row, int kept)
      : Base(row * args.cols, args.cols),
        logits(args.logits),
        offset(row * args.cols),
        kept(kept) {}

  APEX_DEVICE uint4* address(int vector) const {
    return reinterpret_cast<uint4*>(Run::Packed::at(logits.data, offset + Base::column(0))) +
           vector;
  }

  APEX_DEVICE void request(int batch) const {
#pragma unroll
    for (int i = 0; i < Base::kAtOnce; ++i) {
      const int vector = (batch * Base::kAtOnce + i) * blockDim.x + threadIdx.x;
      if (Base::begin <= vector && vector < min(Base::end, kept)) {
        start_copy(dynamic_shared<uint4>() + vector, address(vector));
      }
    }
  }

  // Brings the vectors that are requested first into the cache.
  APEX_DEVICE void announce() const {
    const int last = min(Base::end, kept + kPrefetched / 2);
    for (int vector = max(Base::begin, last - kPrefetched) + 4 * threadIdx.x; vector < last;
         vector += 4 * blockDim.x) {
      prefetch(address(vector));
    }
  }

  // Calls visit(vector, values) for this lane's vectors of a batch.
  template <class Visit>
  APEX_DEVICE void each_vector(int batch, Visit visit) const {
    const auto read = [&](int vector) {
      const uint4 words = vector < kept ? dynamic_shared<uint4>()[vector] : *address(vector);
      return Run{{{words.x, words.y, words.z, words.w}}};
    };
    Base::each_of(batch, read, [&](int vector, const Run& run) {
      float values[Run::kCount];
      run.unpack(values);
      visit(vector, values);
    });
  }

  APEX_DEVICE void clear() const {
    for (int vector = Base::begin + threadIdx.x; vector < Base::end; vector += blockDim.x) {
      *address(vector) = make_uint4(0, 0, 0, 0);
    }
    Base::each_end([&](int64_t column) { Run::write_one(logits, offset + column, 0); });
  }
};

template <class Run>
__global__ void __launch_bounds__(kMostLanes)
    head_loss(const ApexHeadLoss args, const int batches, const int kept) {
  int64_t label = args.labels[blockIdx.x], next_label;
  bool is_requested = false;
  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x, label = next_label) {
    next_label = row + gridDim.x < args.rows ? args.labels[row + gridDim.x] : -1;
    const KeptRow<Run> own(args, row, kept);
    if (label < 0) {
      if (threadIdx.x == 0) args.loss[row] = 0;
      if (args.dloss) own.clear();
      continue;
    }
#pragma unroll 1
    for (int batch = 0; batch < batches && !is_requested; ++batch) own.request(batch);
    // The barriers of gather() come between this and every write.
    float hit[] = {label < args.cols ? Run::one_at(args.logits, own.offset + label) : NAN};
    const float dloss = args.dloss ? args.dloss[row] : 0;
    finish_copies();
    if (next_label >= 0) KeptRow<Run>(args, row + gridDim.x, kept).announce();

    RowSums sums{args.smoothing};
    const auto add = [&](int, auto& values) { apply_cap(args.softcap, values), sums.add(values); };
#pragma unroll 1
    for (int batch = 0; batch < batches; ++batch) own.each_vector(batch, add);
    own.each_end([&](int64_t column) {
      float values[] = {Run::one_at(args.logits, own.offset + column)};
      add(0, values);
    });
    sums.gather();
    const float lse = sums.lse();
    if (threadIdx.x == 0) {
      apply_cap(args.softcap, hit);
      args.loss[row] = sums.loss(hit[0], args.cols) + args.z_loss * lse * lse;
    }
    if (!args.dloss) continue;

    const Slopes slopes(label, args.cols, args.smoothing, lse, dloss, 1 + 2 * args.z_loss * lse);
    is_requested = next_label >= 0;
#pragma unroll 1
    for (int batch = batches - 1; batch >= 0; --batch) {
      own.each_vector(batch, [&](int vector, auto& values) {
        differentiate(slopes, args.softcap, own.column(vector), values);
        Run::write(args.logits, own.offset + own.column(vector), values);
      });
      if (is_requested) KeptRow<Run>(args, row + gridDim.x, kept).request(batch);
    }
    own.each_end([&](int64_t column) {
      float values[] = {Run::one_at(args.logits, own.offset + column)};
      differentiate(slopes, args.softcap, column, values);
      Run::write_one(args.logits, own.offset + column, values[0]);
    });
  }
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
      const int bytes = kept * kVectorBytes;
      const int blocks =
          std::min<int64_t>(args->rows, gpu.resident_blocks(head_loss<Run>, lanes, 1, bytes));
      gpu.launch(head_loss<Run>, {blocks, 1, bytes}, lanes, *args,
                 RowOfLogits<Run>::batches(args->cols, lanes), kept);
    });
  });
}
