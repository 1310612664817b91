// Runs a rule (apex/rules/rule.h) over lists of tensors.
//
// Tensors are cut into chunks, one for each block. The addresses of a batch of tensors travel as
// the kernel's argument, so nothing is copied to the device and a graph can capture the launch.
// A block finds its tensor by bisection. Slots are grouped by dtypes: the combinations that an
// operator names get a kernel with vector loads, and all others one that reads dtypes at run time.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "apex/rules/rule.h"
#include "common/elements.cuh"
#include "common/reduce.cuh"
#include "common/runtime.cuh"

namespace apex {

// The dtype of each list.
template <int... kDtypes>
struct Dtypes {
  using Arithmetic = float;
  static constexpr bool kFixed = true;
  static constexpr int kVector = kVectorBytes / std::max({size_of(kDtypes)...});

  __host__ __device__ static constexpr int of(int list) {
    constexpr int dtypes[] = {kDtypes...};
    return dtypes[list];
  }

  static bool match(const ApexArray* arrays) { return (((arrays++)->dtype == kDtypes) && ...); }
};

template <int kDtype, size_t... kList>
Dtypes<(int(kList) * 0 + kDtype)...> repeated(std::index_sequence<kList...>);

template <int kDtype, int kLists>
using Uniform = decltype(repeated<kDtype>(std::make_index_sequence<kLists>()));

template <class A>
struct AnyDtypes {
  using Arithmetic = A;
  static constexpr bool kFixed = false;
};

namespace multi_tensor {

// Small blocks keep the bus busier, but would leave more partial results.
template <class Rule>
constexpr int kThreadsOf = kReduces<Rule> ? 256 : 128;

// Elements of each list that a thread holds at once: enough loads in flight to fill the bus.
template <class Rule>
constexpr int kMostHeld = Rule::kLists > 2 ? 8 : 16;

// Longer chunks leave fewer partial results.
template <class Rule>
constexpr int kChunkOf = (kReduces<Rule> ? 4 : 1) * kMostHeld<Rule> * kThreadsOf<Rule>;

template <class Rule, bool kFixedDtypes>
struct Batch {
  static_assert(kChunkOf<Rule> <= UINT16_MAX);
  static constexpr int kSlotBytes =
      Rule::kLists * (kFixedDtypes ? 8 : 9) + 10 + (kReduces<Rule> ? 8 : 0);
  // Every toolkit and GPU takes 4 KiB of kernel arguments.
  static constexpr int kCapacity = (4096 - 64 - sizeof(Rule)) / kSlotBytes;

  void* data[kCapacity][Rule::kLists];
  int64_t first_partial[kReduces<Rule> ? kCapacity : 1];
  // The entry after the last slot's is the number of blocks.
  int32_t first_block[kCapacity + 1];
  int32_t slot_in_lists[kCapacity];
  int32_t slots;
  uint16_t in_last_chunk[kCapacity];
  uint8_t dtype[kFixedDtypes ? 1 : kCapacity][Rule::kLists];

  APEX_DEVICE int slot_of(int block) const {
    int low = 0, high = slots;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_block[middle] <= block ? low : high) = middle;
    }
    return low;
  }
};

// A thread's share of one round of a chunk.
template <class Rule, class Types>
struct Share {
  using A = typename Types::Arithmetic;
  // Code for every dtype is long, so less of it is unrolled.
  static constexpr int kHeld = Types::kFixed ? kMostHeld<Rule> : sizeof(A) == 4 ? 4 : 1;
  static constexpr int kThreads = kThreadsOf<Rule>, kRound = kHeld * kThreads;

  unsigned idle;
  A values[Rule::kLists][kHeld] = {};

  // Moves the lists of kMask between memory and `values`, by whole vectors.
  template <unsigned kMask, bool kStore, int kList = 0>
  APEX_DEVICE void move_vectors(const ApexArray (&arrays)[Rule::kLists], int64_t start) {
    if constexpr (Types::kFixed && kList < Rule::kLists) {
      if ((kMask & ~idle) >> kList & 1) {
        using V = Vector<Types::of(kList), Types::kVector>;
        V* vectors = V::at(arrays[kList].data, start) + threadIdx.x;
#pragma unroll
        for (int i = 0; i < kHeld; i += Types::kVector) {
          V& vector = vectors[i / Types::kVector * kThreads];
          if constexpr (kStore) {
            vector = V::of(values[kList] + i);
          } else {
            V(vector).unpack(values[kList] + i);
          }
        }
      }
      move_vectors<kMask, kStore, kList + 1>(arrays, start);
    }
  }

  // The same by single elements, of which `count` exist.
  template <unsigned kMask, bool kStore>
  APEX_DEVICE void move_elements(const ApexArray (&arrays)[Rule::kLists], int64_t start,
                                 int count) {
#pragma unroll
    for (int list = 0; list < Rule::kLists; ++list) {
      if (!((kMask & ~idle) >> list & 1)) continue;
      const auto [data, dtype] = arrays[list];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int index = i * kThreads + threadIdx.x;
        if constexpr (kStore) {
          if (index < count) store(data, dtype, start + index, values[list][i]);
        } else {
          values[list][i] = index < count ? load<A>(data, dtype, start + index) : A(0);
        }
      }
    }
  }

  // Updates the values, and joins the terms of those that exist to `results`.
  template <class Bound>
  APEX_DEVICE void apply(const Bound& bound, int count, A* results) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      A x[Rule::kLists], terms[Rule::kTermCount] = {};
#pragma unroll
      for (int list = 0; list < Rule::kLists; ++list) x[list] = values[list][i];
      bound(x, terms);
#pragma unroll
      for (int list = 0; list < Rule::kLists; ++list) values[list][i] = x[list];
      if (int(i * kThreads + threadIdx.x) >= count) continue;
#pragma unroll
      for (int t = 0; t < Rule::kTermCount; ++t) {
        results[t] = Combine<Rule::kTerms>()(results[t], terms[t]);
      }
    }
  }
};

template <class Rule, class Types>
__global__ void __launch_bounds__(kThreadsOf<Rule>)
    apply_rule(const Batch<Rule, Types::kFixed> batch, const Rule rule, float* partials) {
  using A = typename Types::Arithmetic;
  constexpr int kChunk = kChunkOf<Rule>, kRound = Share<Rule, Types>::kRound;
  if (rule.skipped()) return;

  const int slot = batch.slot_of(blockIdx.x);
  const int64_t chunk = blockIdx.x - batch.first_block[slot];
  const bool is_last = blockIdx.x + 1 == batch.first_block[slot + 1];
  const int count = rule.skips(batch.slot_in_lists[slot]) ? 0
                    : is_last                             ? batch.in_last_chunk[slot]
                                                          : kChunk;
  ApexArray arrays[Rule::kLists];
  bool aligned = Types::kFixed;
#pragma unroll
  for (int list = 0; list < Rule::kLists; ++list) {
    arrays[list].data = batch.data[slot][list];
    if constexpr (Types::kFixed) {
      arrays[list].dtype = Types::of(list);
      aligned &= is_aligned(arrays[list].data, Types::kVector * size_of(Types::of(list)));
    } else {
      arrays[list].dtype = batch.dtype[slot][list];
    }
  }

  A results[Rule::kTermCount] = {};
#pragma unroll 1
  for (int done = 0; done < kChunk && done < count; done += kRound) {
    const int64_t start = chunk * kChunk + done;
    const bool whole = aligned && count - done >= kRound;
    Share<Rule, Types> share{rule.idle()};
    if (whole) {
      share.template move_vectors<Rule::kReads, false>(arrays, start);
    } else {
      share.template move_elements<Rule::kReads, false>(arrays, start, count - done);
    }
    const auto dtype_of = [&](int list) { return arrays[list].dtype; };
    share.apply(bind_rule<A>(rule, batch.slot_in_lists[slot], dtype_of), count - done, results);
    if (whole) {
      share.template move_vectors<Rule::kWrites, true>(arrays, start);
    } else {
      share.template move_elements<Rule::kWrites, true>(arrays, start, count - done);
    }
  }

  if constexpr (Rule::kTerms == Terms::kCheck) {
    if (!std::isfinite(results[0])) *rule.flag() = 1;
  } else if constexpr (kReduces<Rule>) {
    LaneSum<A, Rule::kTermCount, Rule::kTerms>()(results);
    if (threadIdx.x != 0) return;
#pragma unroll
    for (int t = 0; t < Rule::kTermCount; ++t) {
      partials[(batch.first_partial[slot] + chunk) * Rule::kTermCount + t] = results[t];
    }
  }
}

// Launches the kernel for Types over the slots that `wanted` accepts.
template <class Types, class Rule, class Wanted>
void launch_where(const Gpu& gpu, const ApexTensorLists& lists, const Rule& rule, float* partials,
                  Wanted wanted) {
  constexpr int kThreads = kThreadsOf<Rule>;
  // HIP counts the threads of a grid in 32 bits.
  constexpr int64_t kMostBlocks = UINT32_MAX / kThreads;
  Batch<Rule, Types::kFixed> batch;
  static_assert(sizeof(batch) + sizeof(rule) + sizeof(partials) <= 4096);
  batch.slots = 0;
  int64_t blocks = 0, chunks_so_far = 0;
  const auto flush = [&] {
    if (blocks) gpu.launch(apply_rule<Rule, Types>, blocks, kThreads, batch, rule, partials);
    blocks = batch.slots = 0;
  };
  for (int64_t slot = 0; slot < lists.slots; ++slot) {
    const ApexArray* arrays = lists.arrays + slot * Rule::kLists;
    const int64_t chunks = ceil_div(lists.sizes[slot], kChunkOf<Rule>);
    chunks_so_far += chunks;
    if (chunks == 0 || !wanted(arrays)) continue;
    if (batch.slots == batch.kCapacity || blocks + chunks > kMostBlocks) flush();
    const int i = batch.slots++;
    for (int list = 0; list < Rule::kLists; ++list) {
      batch.data[i][list] = arrays[list].data;
      if constexpr (!Types::kFixed) batch.dtype[i][list] = arrays[list].dtype;
    }
    batch.in_last_chunk[i] = lists.sizes[slot] - (chunks - 1) * kChunkOf<Rule>;
    batch.first_block[i] = blocks;
    batch.slot_in_lists[i] = slot;
    if constexpr (kReduces<Rule>) batch.first_partial[i] = chunks_so_far - chunks;
    blocks += chunks;
    batch.first_block[i + 1] = blocks;
  }
  flush();
}

}  // namespace multi_tensor

// Tuned are the Dtypes that get their own kernel. A rule that reduces goes through reduce.
template <class... Tuned, class Rule>
void launch_rule(const Gpu& gpu, const ApexTensorLists& lists, const Rule& rule,
                 float* partials = nullptr) {
  using multi_tensor::launch_where;
  if (lists.lists != Rule::kLists) throw std::invalid_argument("wrong number of tensor lists");
  (launch_where<Tuned>(gpu, lists, rule, partials, Tuned::match), ...);
  launch_where<AnyDtypes<float>>(gpu, lists, rule, partials, [](const ApexArray* arrays) {
    return !(Tuned::match(arrays) || ...) && !has_double(arrays, Rule::kLists);
  });
  launch_where<AnyDtypes<double>>(gpu, lists, rule, partials, [](const ApexArray* arrays) {
    return has_double(arrays, Rule::kLists);
  });
}

// Tuned for lists that all have one dtype, and for those of More.
template <class... More, class Rule>
void launch_uniform(const Gpu& gpu, const ApexTensorLists& lists, const Rule& rule) {
  launch_rule<Uniform<APEX_F32, Rule::kLists>, Uniform<APEX_F16, Rule::kLists>,
              Uniform<APEX_BF16, Rule::kLists>, More...>(gpu, lists, rule);
}

}  // namespace apex
