// (a, b) becomes (a cos - b sin, b cos + a sin), where each channel has factors of its own.
//
// The heads of k follow those of q. A thread takes a run of channels and its partner run, in
// several heads of one token. Further threads copy the channels that are not rotated.
#include "apex/rope_qk.h"
#include "common/typed_runs.cuh"

namespace apex {
namespace {

constexpr int kThreads = 128, kHeadsOfThread = 2;

__host__ __device__ inline int64_t groups_of(const ApexRopeQk& rope) {
  return ceil_div(rope.q.heads + rope.k.heads, kHeadsOfThread);
}

// The runs that one head gives to threads: one for each pair, then those that are copied.
__host__ __device__ inline int64_t runs_of(const ApexRopeQk& rope, int count) {
  return (rope.channels - rope.rotated / 2) / count;
}

template <class Run>
APEX_DEVICE void read_table(ApexArray table, int64_t index, float (&values)[Run::kCount]) {
  if constexpr (Run::kCount == 8) {
    if (table.dtype == APEX_F32) {
      VectorRun<APEX_F32>::at(table, index).unpack(values);
      return VectorRun<APEX_F32>::at(table, index + 4).unpack(values + 4);
    }
  }
  Run::at(table, index).unpack(values);
}

template <class Run>
__global__ void __launch_bounds__(kThreads)
    rotate_qk(const ApexRopeQk rope, const int64_t runs, const int64_t groups) {
  constexpr int kCount = Run::kCount;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t group = thread / runs, token = group / groups, sample = token / rope.positions;
  if (sample >= rope.batch) return;
  const int64_t position = token - sample * rope.positions, half = rope.rotated / 2;
  const int64_t paired = (thread - group * runs) * kCount;
  const bool turns = paired < half;
  const int64_t column = turns ? paired : paired + half;

  // Calls visit(i, x, index in x, y, index in y) for each of this thread's heads.
  const auto each_head = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeadsOfThread; ++i) {
      const int64_t number = group - token * groups + i * groups;
      const bool of_k = number >= rope.q.heads;
      const ApexHeads t = of_k ? rope.k : rope.q;
      const int64_t head = of_k ? number - rope.q.heads : number;
      if (head >= t.heads) continue;
      visit(i, t.x, sample * t.strides[0] + head * t.strides[1] + position * t.strides[2] + column,
            t.y, (token * t.heads + head) * rope.channels + column);
    }
  };

  float a[kCount], b[kCount];
  if (!turns) {
    return each_head([&](int, ApexArray x, int64_t from, ApexArray y, int64_t to) {
      Run::at(x, from).unpack(a);
      Run::write(y, to, a);
    });
  }
  Run held[kHeadsOfThread][2];
  each_head([&](int i, ApexArray x, int64_t from, ApexArray, int64_t) {
    held[i][0] = Run::at(x, from), held[i][1] = Run::at(x, from + half);
  });

  const int64_t entry = sample * rope.table_stride + position * rope.rotated + column;
  const float sign = rope.transposed ? -1 : 1;
  float cos_a[kCount], cos_b[kCount], sin_a[kCount], sin_b[kCount];
  read_table<Run>(rope.cos, entry, cos_a), read_table<Run>(rope.cos, entry + half, cos_b);
  read_table<Run>(rope.sin, entry + (rope.transposed ? half : 0), sin_a);
  read_table<Run>(rope.sin, entry + (rope.transposed ? 0 : half), sin_b);
  each_head([&](int i, ApexArray, int64_t, ApexArray y, int64_t to) {
    held[i][0].unpack(a), held[i][1].unpack(b);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const float turned = a[j] * cos_a[j] - b[j] * (sign * sin_a[j]);
      b[j] = b[j] * cos_b[j] + a[j] * (sign * sin_b[j]);
      a[j] = turned;
    }
    Run::write(y, to, a), Run::write(y, to + half, b);
  });
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_rope_qk(ApexQueue queue, const ApexRopeQk* rope) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const auto launch = [&](auto run) {
      const int64_t runs = runs_of(*rope, run.kCount), groups = groups_of(*rope);
      const unsigned blocks = blocks_for(rope->batch * rope->positions * groups * runs, kThreads);
      gpu.launch(rotate_qk<decltype(run)>, blocks, kThreads, *rope, runs, groups);
    };
    const int dtype = rope->q.x.dtype;
    bool in_vectors = is_aligned(rope->cos.data, kVectorBytes);
    in_vectors &= is_aligned(rope->sin.data, kVectorBytes);
    for (const ApexHeads& t : {rope->q, rope->k}) {
      // A power of two divides all of these steps if it divides their union of bits.
      const int64_t steps = rope->rotated / 2 | rope->channels | rope->table_stride | t.strides[0] |
                            t.strides[1] | t.strides[2];
      in_vectors &= moves_in_vectors(t.x, dtype, steps) && moves_in_vectors(t.y, dtype, steps);
    }
    in_vectors ? with_vector_run(dtype, launch) : launch(ElementRun());
  });
}
