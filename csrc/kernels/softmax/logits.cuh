// What the cross entropy's kernels share: how they walk a row of logits, and what they sum.
#pragma once

#include "platform/quick_math.cuh"
#include "softmax/exponentials.cuh"

namespace apex {

// A row's whole vectors, and the few elements at its ends. The vectors are counted from the start
// of a cache line, so that a wave's accesses cover whole lines wherever the row begins.
template <class Run>
struct RowOfLogits {
  static constexpr int kCount = Run::kCount, kLine = 128 / kVectorBytes, kAtOnce = 4;

  // The column of vector 0. Vectors from `begin` up to `end` lie within the row.
  int64_t origin;
  int begin, end, before, after;

  APEX_DEVICE RowOfLogits(int64_t offset, int64_t cols) {
    const int64_t to_boundary = -offset & (kCount - 1);
    before = to_boundary < cols ? to_boundary : cols;
    begin = (offset + before) / kCount % kLine;
    end = begin + (cols - before) / kCount;
    after = (cols - before) % kCount;
    origin = before - begin * kCount;
  }

  // The most that `end` can be in any row.
  static int most_vectors(int64_t cols) {
    if (cols / kCount > INT32_MAX / 2) throw std::length_error("there are too many classes.");
    return cols / kCount + (cols % (kLine * kCount) ? kLine - 1 : 0);
  }

  APEX_DEVICE int64_t column(int vector) const { return origin + int64_t(vector) * kCount; }

  // Calls visit(column) for this lane's single elements.
  template <class Visit>
  APEX_DEVICE void each_end(Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < before + after; i += blockDim.x) {
      visit(i < before ? i : column(end) + i - before);
    }
  }

  // Loads this lane's vectors of batch number `batch` with read(vector), and then calls
  // visit(vector, run) for each.
  template <class Read, class Visit>
  APEX_DEVICE void each_of(int batch, Read read, Visit visit) const {
    const int first = batch * kAtOnce * blockDim.x + threadIdx.x;
    Run runs[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int vector = first + i * blockDim.x;
      if (begin <= vector && vector < end) runs[i] = read(vector);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int vector = first + i * blockDim.x;
      if (begin <= vector && vector < end) visit(vector, runs[i]);
    }
  }

  static int batches(int64_t cols, int lanes) {
    return std::max<int>(ceil_div(most_vectors(cols), kAtOnce * lanes), 1);
  }
};

// A row's largest value, its sum of exp(value - largest), and for label smoothing its plain sum.
struct RowSums {
  const float smoothing;
  RunningExponentials<QuickMath<float>> exponentials = {};
  float total = 0;

  template <int kCount>
  APEX_DEVICE void add(const float (&values)[kCount]) {
    exponentials.add(values);
    if (smoothing == 0) return;
#pragma unroll
    for (float value : values) total += value;
  }

  // Gives each thread the sums of its whole row. All of the block call it.
  APEX_DEVICE void gather() {
    exponentials.raise_to(row_maximum(exponentials.largest));
    float sums[] = {exponentials.sum, total};
    LaneSum<float, 2>()(sums);
    exponentials.sum = sums[0], total = sums[1];
  }

  APEX_DEVICE float lse() const { return exponentials.largest + logf(exponentials.sum); }

  // `hit` is the value at the label.
  APEX_DEVICE float loss(float hit, int64_t cols) const {
    const float largest = exponentials.largest, logarithm = logf(exponentials.sum);
    const float plain = largest - hit + logarithm;
    return smoothing == 0 ? plain
                          : plain + smoothing * (largest - total / cols + logarithm - plain);
  }
};

// Turns logits into dloss * (growth * softmax - smoothed target).
class Slopes {
 public:
  APEX_DEVICE Slopes(int64_t label, int64_t cols, float smoothing, float lse, float dloss,
                     float growth = 1)
      : label_(label),
        lse_(lse),
        factor_(dloss * growth),
        spread_(dloss * (smoothing / cols)),
        at_label_(dloss * (1 - smoothing)) {}

  template <int kCount>
  APEX_DEVICE void operator()(int64_t column, float (&values)[kCount]) const {
#pragma unroll
    for (float& value : values) value = factor_ * QuickMath<float>::exp(value - lse_) - spread_;
    if (uint64_t(label_ - column) >= uint64_t(kCount)) return;
#pragma unroll
    for (int j = 0; j < kCount; ++j) values[j] -= j == int(label_ - column) ? at_label_ : 0;
  }

 private:
  const int64_t label_;
  const float lse_, factor_, spread_, at_label_;
};

}  // namespace apex
