// y = a s b with s = sigmoid(a);  da = dy b s (1 + a (1 - s));  db = dy a s.
#include "apex/swiglu.h"
#include "common/typed_runs.cuh"

namespace apex {
namespace {

constexpr int kThreads = 128;

template <class Run>
__global__ void __launch_bounds__(kThreads) swiglu(const ApexSwiglu args, const ApexArray result) {
  constexpr int kCount = Run::kCount;
  const int64_t index = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kCount;
  const int64_t row = index / args.cols, column = index - row * args.cols;
  if (row >= args.rows) return;
  const int64_t wide = index + row * args.cols;
  const Run gate = Run::at(args.x, wide), value = Run::at(args.x, wide + args.cols);
  Run slope{}, gate_bias{}, value_bias{};
  if (args.dy.data) slope = Run::at(args.dy, index);
  if (args.bias.data) {
    gate_bias = Run::at(args.bias, column), value_bias = Run::at(args.bias, column + args.cols);
  }

  float a[kCount], b[kCount], a_bias[kCount], b_bias[kCount], s[kCount];
  gate.unpack(a), value.unpack(b), gate_bias.unpack(a_bias), value_bias.unpack(b_bias);
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    a[j] += a_bias[j], b[j] += b_bias[j];
    s[j] = __fdividef(1, 1 + __expf(-a[j]));
  }
  if (!args.dy.data) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) a[j] *= s[j] * b[j];
    return Run::write(result, index, a);
  }
  float dy[kCount];
  slope.unpack(dy);
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const float da = dy[j] * b[j] * s[j] * (1 + a[j] * (1 - s[j]));
    b[j] = dy[j] * a[j] * s[j];
    a[j] = da;
  }
  Run::write(result, wide, a), Run::write(result, wide + args.cols, b);
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_swiglu(ApexQueue queue, const ApexSwiglu* args, ApexArray result) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const auto launch = [&](auto run) {
      const unsigned blocks = blocks_for(args->rows * args->cols, kThreads * run.kCount);
      gpu.launch(swiglu<decltype(run)>, blocks, kThreads, *args, result);
    };
    for (ApexArray array : {args->x, args->bias, args->dy, result}) {
      if (!moves_in_vectors(array, result.dtype, args->cols)) return launch(ElementRun());
    }
    with_vector_run(result.dtype, launch);
  });
}
