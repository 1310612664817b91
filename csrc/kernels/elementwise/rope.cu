// (a, b) becomes (a cos - b sin, b cos + a sin), where each channel has an angle of its own.
//
// A thread takes a run of channels and its partner run. It finds their factors once, and applies
// them to several heads. Further threads copy the channels that are not rotated.
#include "apex/rope.h"
#include "common/typed_runs.cuh"

namespace apex {
namespace {

constexpr int kThreads = 128, kHeadsOfThread = 8;

// Not inline: exact range reduction is long.
__device__ __attribute__((noinline)) float2 cosine_and_sine(float angle) {
  float2 result;
  sincosf(angle, &result.y, &result.x);
  return result;
}

APEX_DEVICE int64_t position_of(const ApexRope& rope, int64_t token) {
  if (!rope.starts) return token;
  int64_t low = 0, high = rope.sequences;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (rope.starts[middle] <= token ? low : high) = middle;
  }
  const int64_t position = token - rope.starts[low];
  const bool is_padding = low == rope.sequences - 1;
  return is_padding && position >= rope.table_rows ? rope.table_rows - 1 : position;
}

// The runs that one head gives to threads: one for each pair, then those that are copied.
__host__ __device__ inline int64_t runs_of_head(const ApexRope& rope, int count) {
  return (rope.channels - rope.rotated / 2) / count;
}

template <class Run>
__global__ void __launch_bounds__(kThreads)
    rotate(const ApexRope rope, const ApexRopeTensor x, const ApexRopeTensor y) {
  constexpr int kCount = Run::kCount;
  const int64_t runs = runs_of_head(rope, kCount), groups = ceil_div(rope.heads, kHeadsOfThread);
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t group = thread / runs, token = group / groups, step = token / rope.batch;
  if (step >= rope.positions) return;
  const int64_t sample = token - step * rope.batch, first_head = group - token * groups;
  const int64_t paired = (thread - group * runs) * kCount;
  const auto index = [&](const ApexRopeTensor& tensor, int64_t head) {
    return step * tensor.strides[0] + sample * tensor.strides[1] + head * tensor.strides[2];
  };

  float a[kCount], b[kCount];
  if (paired >= rope.rotated / 2) {
    const int64_t column = paired + rope.rotated / 2;
#pragma unroll 1
    for (int64_t head = first_head; head < rope.heads; head += groups) {
      Run::at(x.array, index(x, head) + column).unpack(a);
      Run::write(y.array, index(y, head) + column, a);
    }
    return;
  }

  const int64_t column = paired + paired / rope.half * rope.half;
  const int64_t position = position_of(rope, step);
  const bool known = position >= 0 && position < rope.table_rows;
  const auto entry = [&](ApexArray table, int64_t channel) {
    return known ? ElementRun::at(table, position * rope.rotated + column + channel).value : NAN;
  };
  // x is the factor of a channel's own value, and y that of its partner's.
  float2 of_a[kCount], of_b[kCount];
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    of_a[j].x = entry(rope.table, j), of_b[j].x = entry(rope.table, j + rope.half);
  }
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    if (rope.sines.data) {
      of_a[j].y = entry(rope.sines, j), of_b[j].y = entry(rope.sines, j + rope.half);
    } else {
      const bool alike = of_a[j].x == of_b[j].x;
      of_a[j] = cosine_and_sine(of_a[j].x);
      of_b[j] = alike ? of_a[j] : cosine_and_sine(of_b[j].x);
    }
    const float onto_a = -of_a[j].y, onto_b = of_b[j].y;
    of_a[j].y = rope.transposed ? onto_b : onto_a;
    of_b[j].y = rope.transposed ? onto_a : onto_b;
  }

#pragma unroll 1
  for (int64_t head = first_head; head < rope.heads; head += 2 * groups) {
    Run held[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (head + i * groups >= rope.heads) continue;
      const int64_t from = index(x, head + i * groups) + column;
      held[i][0] = Run::at(x.array, from), held[i][1] = Run::at(x.array, from + rope.half);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (head + i * groups >= rope.heads) continue;
      held[i][0].unpack(a), held[i][1].unpack(b);
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const float turned = a[j] * of_a[j].x + b[j] * of_a[j].y;
        b[j] = b[j] * of_b[j].x + a[j] * of_b[j].y;
        a[j] = turned;
      }
      const int64_t to = index(y, head + i * groups) + column;
      Run::write(y.array, to, a), Run::write(y.array, to + rope.half, b);
    }
  }
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_rope(ApexQueue queue, const ApexRope* rope, const ApexRopeTensor* x,
                  const ApexRopeTensor* y) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const auto launch = [&](auto run) {
      const int64_t threads = rope->positions * rope->batch *
                              ceil_div(rope->heads, kHeadsOfThread) *
                              runs_of_head(*rope, run.kCount);
      gpu.launch(rotate<decltype(run)>, blocks_for(threads, kThreads), kThreads, *rope, *x, *y);
    };
    // A power of two divides all of these steps if it divides their union of bits.
    const auto in_vectors = [&](const ApexRopeTensor& t) {
      const int64_t steps =
          rope->half | rope->channels | t.strides[0] | t.strides[1] | t.strides[2];
      return moves_in_vectors(t.array, x->array.dtype, steps);
    };
    in_vectors(*x) && in_vectors(*y) ? with_vector_run(x->array.dtype, launch)
                                     : launch(ElementRun());
  });
}
