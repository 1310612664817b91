// As in multi_tensor.cuh, a block takes a chunk of a tensor, and the addresses travel in the
// kernel's argument. The usual layouts have a kernel each, and one more reads its layout at run
// time. All move vectors. A thread takes several, which spreads the cost of the bias corrections.
#include "apex/rules/lean_adam.h"
#include "common/elements.cuh"
#include "common/runtime.cuh"

namespace apex {
namespace {

using L = LeanLayout;

constexpr int kThreads = 256, kChunk = 8192;
// HIP counts the threads of a grid in 32 bits.
constexpr int64_t kMostBlocks = UINT32_MAX / kThreads;

template <int kModel, int kMoments, int kWeights>
struct Tuned {
  static constexpr int kLists = kWeights == L::kRemainders ? L::kLists : L::kRest;
  static constexpr int kWidth = kModel == APEX_F32 || kMoments == APEX_F32 ? 4 : 8;

  APEX_DEVICE static L layout(const L&) { return L::with(kModel, kMoments, kWeights); }
  static bool serves(const L& given) { return given == L::with(kModel, kMoments, kWeights); }
};

struct Untuned {
  static constexpr int kLists = L::kLists, kWidth = 4;

  APEX_DEVICE static L layout(const L& given) { return given; }
};

template <int kLists>
struct Batch {
  struct Slot {
    void* data[kLists];
    int32_t in_lists;
    uint32_t offset;
    uint16_t in_last_chunk;
    L layout;
  };

  // Every toolkit and GPU takes 4 KiB of kernel arguments.
  static constexpr int kCapacity = (4096 - 16 - sizeof(LeanAdamRule)) / (sizeof(Slot) + 4);

  Slot slots[kCapacity];
  // The entry after the last slot's is the number of blocks.
  int32_t first_block[kCapacity + 1];
  int32_t count;

  APEX_DEVICE int slot_of(int block) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_block[middle] <= block ? low : high) = middle;
    }
    return low;
  }
};

// kWidth neighbouring elements as they lie in memory, so that no load waits for another's dtype.
// Unless they are one whole vector, the first `count` move singly.
template <int kWidth>
struct Pack {
  using Narrow = Vector<APEX_BF16, kWidth>;
  using Wide = Vector<APEX_F32, 4>;

  uint32_t words[4] = {};

  template <bool kStore, class V>
  APEX_DEVICE void move_vector(V* address) {
    V vector;
    if constexpr (!kStore) vector = *address;
#pragma unroll
    for (int i = 0; i < V::kWords; ++i) {
      if constexpr (kStore) {
        vector.words[i] = words[i];
      } else {
        words[i] = vector.words[i];
      }
    }
    if constexpr (kStore) *address = vector;
  }

  template <bool kStore>
  APEX_DEVICE void move_whole(void* data, int dtype, int64_t at) {
    if (dtype == APEX_F32) return move_vector<kStore>(Wide::at(data, at));
    move_vector<kStore>(Narrow::at(data, at));
  }

  template <bool kStore>
  APEX_DEVICE void move_singly(void* data, int dtype, int64_t at, int count) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i >= count) continue;
      uint32_t* wide = static_cast<uint32_t*>(data) + at + i;
      uint16_t* narrow = static_cast<uint16_t*>(data) + at + i;
      if (dtype == APEX_F32) {
        if (kStore) *wide = words[i % 4];
        if (!kStore) words[i % 4] = *wide;
      } else {
        if (kStore) *narrow = words[i / 2] >> i % 2 * 16;
        if (!kStore) words[i / 2] |= uint32_t(*narrow) << i % 2 * 16;
      }
    }
  }

  APEX_DEVICE void unpack(int dtype, float* values) const {
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      const float2 pair = dtype == APEX_F32 ? float2{__uint_as_float(words[i % 4]),
                                                     __uint_as_float(words[i % 4 + 1])}
                                            : from_pair(words[i / 2], dtype);
      values[i] = pair.x, values[i + 1] = pair.y;
    }
  }

  APEX_DEVICE void pack(int dtype, const float* values) {
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      const uint32_t low = __float_as_uint(values[i]), high = __float_as_uint(values[i + 1]);
      if (dtype == APEX_F32) {
        words[i % 4] = low, words[i % 4 + 1] = high;
      } else {
        words[i / 2] = dtype == APEX_F16 ? to_f16_pair(values[i], values[i + 1])
                                         : __byte_perm(low, high, 0x7632);
      }
    }
  }
};

template <class Kind>
__global__ void __launch_bounds__(kThreads)
    lean_adam(const Batch<Kind::kLists> batch, const LeanAdamRule rule) {
  constexpr int kLists = Kind::kLists, kWidth = Kind::kWidth, kRound = kThreads * kWidth;
  if (rule.skipped()) return;

  const int place = batch.slot_of(blockIdx.x);
  const auto slot = batch.slots[place];
  const L layout = Kind::layout(slot.layout);
  const int64_t start = int64_t(blockIdx.x - batch.first_block[place]) * kChunk;
  const int count = blockIdx.x + 1 == batch.first_block[place + 1] ? slot.in_last_chunk : kChunk;
  bool aligned = true;
#pragma unroll
  for (int list = 0; list < kLists; ++list) {
    const int bytes = kWidth * size_of(layout.dtype[list]);
    aligned &= (reinterpret_cast<uintptr_t>(slot.data[list]) & (bytes - 1)) == 0;
  }
  const LeanAdamUpdate update = rule.bind(slot.in_lists);

#pragma unroll 1
  for (int done = threadIdx.x * kWidth; done < count; done += kRound) {
    const int64_t at = start + done;
    Pack<kWidth> packs[kLists];
    const auto move = [&](auto stores) {
      constexpr bool kStore = decltype(stores)::value;
      if (aligned && count - done >= kWidth) {
#pragma unroll
        for (int list = kStore ? L::kP : L::kG; list < kLists; ++list) {
          if (!layout.has(list)) continue;
          packs[list].template move_whole<kStore>(slot.data[list], layout.dtype[list], at);
        }
        return;
      }
#pragma unroll
      for (int list = kStore ? L::kP : L::kG; list < kLists; ++list) {
        if (!layout.has(list)) continue;
        packs[list].template move_singly<kStore>(slot.data[list], layout.dtype[list], at,
                                                 count - done);
      }
    };

    move(std::false_type());
#pragma unroll
    for (int list = 0; list < kLists; ++list) {
      if (!layout.has(list) || done + kRound >= count) continue;
      prefetch(static_cast<char*>(slot.data[list]) + (at + kRound) * size_of(layout.dtype[list]));
    }
    float values[L::kLists][kWidth] = {};
#pragma unroll
    for (int list = 0; list < kLists; ++list) packs[list].unpack(layout.dtype[list], values[list]);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      float x[L::kLists];
#pragma unroll
      for (int list = 0; list < L::kLists; ++list) x[list] = values[list][i];
      update(layout, slot.offset + uint32_t(at) + i, x);
#pragma unroll
      for (int list = 0; list < L::kLists; ++list) values[list][i] = x[list];
    }
#pragma unroll
    for (int list = L::kP; list < kLists; ++list)
      packs[list].pack(layout.dtype[list], values[list]);
    move(std::true_type());
  }
}

// Launches the kernel for Kind over the slots whose layout `wanted` accepts.
template <class Kind, class Wanted>
void launch_where(const Gpu& gpu, const ApexTensorLists& lists, const ApexLeanAdam& args,
                  Wanted wanted) {
  const LeanAdamRule rule(args);
  Batch<Kind::kLists> batch;
  static_assert(sizeof(batch) + sizeof(rule) <= 4096);
  batch.count = 0;
  int64_t blocks = 0;
  const auto flush = [&] {
    if (blocks) gpu.launch(lean_adam<Kind>, blocks, kThreads, batch, rule);
    blocks = batch.count = 0;
  };
  for (int64_t index = 0; index < lists.slots; ++index) {
    const L layout = L::of(lists, index, args.stochastic);
    const int64_t chunks = ceil_div(lists.sizes[index], kChunk);
    if (chunks == 0 || !wanted(layout)) continue;
    if (batch.count == batch.kCapacity || blocks + chunks > kMostBlocks) flush();
    auto& slot = batch.slots[batch.count];
    slot = {{}, int32_t(index), rule.offset(index), 0, layout};
    slot.in_last_chunk = lists.sizes[index] - (chunks - 1) * kChunk;
    for (int list = 0; list < lists.lists && list < Kind::kLists; ++list) {
      slot.data[list] = lists.arrays[index * lists.lists + list].data;
    }
    batch.first_block[batch.count] = blocks;
    batch.first_block[++batch.count] = blocks += chunks;
  }
  flush();
}

template <class... Kinds>
void launch(const Gpu& gpu, const ApexTensorLists& lists, const ApexLeanAdam& args) {
  (launch_where<Kinds>(gpu, lists, args, Kinds::serves), ...);
  launch_where<Untuned>(gpu, lists, args,
                        [](const L& layout) { return !(Kinds::serves(layout) || ...); });
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_lean_adam(ApexQueue queue, const ApexTensorLists* lists, const ApexLeanAdam* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    L::check(*lists);
    launch<Tuned<APEX_BF16, APEX_BF16, L::kStochastic>, Tuned<APEX_BF16, APEX_F32, L::kStochastic>,
           Tuned<APEX_BF16, APEX_BF16, L::kRemainders>, Tuned<APEX_BF16, APEX_F32, L::kRemainders>,
           Tuned<APEX_F32, APEX_BF16, L::kNearest>>(gpu, *lists, *args);
  });
}
