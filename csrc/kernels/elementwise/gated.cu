// Each activation is a s(a), where s is a sigmoid or the normal distribution function:
//
//   y = a s b      da = dy b (s + a s')      db = dy a s
#include "apex/gated.h"
#include "common/typed_runs.cuh"

namespace apex {
namespace {

constexpr int kThreads = 256;

APEX_DEVICE float sigmoid(float z) { return __fdividef(1, 1 + __expf(-z)); }

// Gives s and s' of each value.
template <int kCount>
APEX_DEVICE void open_gates(int activation, const float (&a)[kCount], float (&s)[kCount],
                            float (&ds)[kCount]) {
  if (activation == APEX_GELU) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      s[j] = 0.5f + 0.5f * erff(0.70710678f * a[j]);
      ds[j] = 0.39894228f * __expf(-0.5f * a[j] * a[j]);
    }
  } else if (activation == APEX_GELU_TANH) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const float square = a[j] * a[j];
      s[j] = sigmoid(a[j] * (kLinear + kCubic * square));
      ds[j] = s[j] * (1 - s[j]) * (kLinear + 3 * kCubic * square);
    }
  } else {
#pragma unroll
    for (int j = 0; j < kCount; ++j) s[j] = sigmoid(a[j]), ds[j] = s[j] * (1 - s[j]);
  }
}

template <class Run, bool kBackward>
__global__ void __launch_bounds__(kThreads) gated(const ApexGated args) {
  constexpr int kCount = Run::kCount;
  // From the end, which the product before has left in the cache.
  const int64_t index = (int64_t(gridDim.x - 1 - blockIdx.x) * kThreads + threadIdx.x) * kCount;
  if (index >= args.rows * args.cols) return;
  const int64_t row = args.rows > 1 ? index / args.cols : 0, column = index - row * args.cols;
  const auto read = [&](ApexRows m) { return Run::at(m.array, row * m.row_stride + column); };
  const auto write = [&](ApexRows m, const float* values) {
    Run::write(m.array, row * m.row_stride + column, values);
  };
  const Run gate = read(args.gate), up = read(args.up), slope = kBackward ? read(args.dy) : Run{};

  float a[kCount], b[kCount], s[kCount], ds[kCount], result[kCount];
  gate.unpack(a), up.unpack(b);
  open_gates(args.activation, a, s, ds);
  if (args.y.array.data) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) result[j] = a[j] * s[j] * b[j];
    write(args.y, result);
  }
  if constexpr (kBackward) {
    float dy[kCount];
    slope.unpack(dy);
#pragma unroll
    for (int j = 0; j < kCount; ++j) result[j] = dy[j] * b[j] * (s[j] + a[j] * ds[j]);
    write(args.dgate, result);
#pragma unroll
    for (int j = 0; j < kCount; ++j) result[j] = a[j] * s[j] * dy[j];
    write(args.dup, result);
  }
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_gated(ApexQueue queue, const ApexGated* given) {
  return entry_point(queue, [&](const Gpu& gpu) {
    ApexGated args = *given;
    const ApexRows all[] = {args.gate, args.up, args.y, args.dy, args.dgate, args.dup};
    bool is_dense = true, in_vectors = true;
    for (const ApexRows& m : all) is_dense &= !m.array.data || m.row_stride == args.cols;
    if (is_dense) args.cols *= args.rows, args.rows = 1;
    for (const ApexRows& m : all) {
      const int64_t steps = args.cols | (is_dense ? 0 : m.row_stride);
      in_vectors &= moves_in_vectors(m.array, args.gate.array.dtype, steps);
    }
    const auto launch = [&](auto run) {
      using Run = decltype(run);
      gpu.launch(args.dy.array.data ? gated<Run, true> : gated<Run, false>,
                 blocks_for(args.rows * args.cols, kThreads * Run::kCount), kThreads, args);
    };
    in_vectors ? with_vector_run(args.gate.array.dtype, launch) : launch(ElementRun());
  });
}
