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
#include "elements.cuh"
#include "reduce.cuh"
#include "runtime.cuh"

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

template <class A>
struct AnyDtypes {
  using Arithmetic = A;
  static constexpr bool kFixed = false;
};

namespace multi_tensor {

constexpr int kThreads = 256;
// HIP counts the threads of a grid in 32 bits.
constexpr int64_t kMostBlocks = UINT32_MAX / kThreads;

template <class Rule>
struct Tiling {
  // Elements of each list that a thread holds at once: enough loads in flight to fill the bus.
  static constexpr int kHeld = Rule::kLists > 2 ? 8 : 16;
  static constexpr int kRound = kHeld * kThreads;
  // Longer chunks leave fewer partial sums.
  static constexpr int kChunk = Rule::kTerms == Terms::kSum ? 4 * kRound : kRound;
};

template <class Rule>
struct Batch {
  static constexpr bool kSums = Rule::kTerms == Terms::kSum;
  // Every toolkit and GPU takes 4 KiB of kernel arguments.
  static constexpr int kCapacity =
      (4096 - 64 - sizeof(Rule)) / (Rule::kLists * 9 + 12 + (kSums ? 8 : 0));

  void* data[kCapacity][Rule::kLists];
  int64_t size[kCapacity];
  int64_t first_partial[kSums ? kCapacity : 1];
  int32_t first_block[kCapacity];
  int32_t slots;
  uint8_t dtype[kCapacity][Rule::kLists];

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
  static constexpr int kHeld = Tiling<Rule>::kHeld;

  A values[Rule::kLists][kHeld];

  // Moves the lists of kMask between memory and `values`, by whole vectors.
  template <unsigned kMask, bool kStore, int kList = 0>
  APEX_DEVICE void move_vectors(const ApexArray (&arrays)[Rule::kLists], int64_t start) {
    if constexpr (Types::kFixed && kList < Rule::kLists) {
      if constexpr (kMask >> kList & 1) {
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
      if (!(kMask >> list & 1)) continue;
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

  template <class Bound>
  APEX_DEVICE A apply(const Bound& bound) {
    A sum = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      A x[Rule::kLists];
#pragma unroll
      for (int list = 0; list < Rule::kLists; ++list) {
        x[list] = Rule::kReads >> list & 1 ? values[list][i] : A(0);
      }
      sum += bound(x);
#pragma unroll
      for (int list = 0; list < Rule::kLists; ++list) values[list][i] = x[list];
    }
    return sum;
  }
};

template <class Rule, class Types>
__global__ void __launch_bounds__(kThreads)
    apply_rule(const Batch<Rule> batch, const Rule rule, float* partials) {
  using A = typename Types::Arithmetic;
  constexpr int kChunk = Tiling<Rule>::kChunk, kRound = Tiling<Rule>::kRound;
  if (rule.skipped()) return;

  const int slot = batch.slot_of(blockIdx.x);
  const int64_t chunk = blockIdx.x - batch.first_block[slot];
  const int count = min(batch.size[slot] - chunk * kChunk, int64_t(kChunk));
  ApexArray arrays[Rule::kLists];
  bool aligned = Types::kFixed;
#pragma unroll
  for (int list = 0; list < Rule::kLists; ++list) {
    arrays[list] = {batch.data[slot][list], batch.dtype[slot][list]};
    if constexpr (Types::kFixed) {
      arrays[list].dtype = Types::of(list);
      aligned &= is_aligned(arrays[list].data, Types::kVector * size_of(Types::of(list)));
    }
  }

  A sum = 0;
#pragma unroll 1
  for (int done = 0; done < kChunk && done < count; done += kRound) {
    const int64_t start = chunk * kChunk + done;
    const bool whole = aligned && count - done >= kRound;
    Share<Rule, Types> share;
    if (whole) {
      share.template move_vectors<Rule::kReads, false>(arrays, start);
    } else {
      share.template move_elements<Rule::kReads, false>(arrays, start, count - done);
    }
    sum += share.apply(rule.template bind<A>());
    if (whole) {
      share.template move_vectors<Rule::kWrites, true>(arrays, start);
    } else {
      share.template move_elements<Rule::kWrites, true>(arrays, start, count - done);
    }
  }

  if constexpr (Rule::kTerms == Terms::kCheck) {
    if (!std::isfinite(sum)) *rule.flag() = 1;
  } else if constexpr (Rule::kTerms == Terms::kSum) {
    sum = LaneSum<A>()(sum);
    if (threadIdx.x == 0) partials[batch.first_partial[slot] + chunk] = sum;
  }
}

// Launches the kernel for Types over the slots that `wanted` accepts.
template <class Types, class Rule, class Wanted>
void launch_where(const Gpu& gpu, const ApexTensorLists& lists, const Rule& rule, float* partials,
                  Wanted wanted) {
  Batch<Rule> batch;
  static_assert(sizeof(batch) + sizeof(rule) + sizeof(partials) <= 4096);
  batch.slots = 0;
  int64_t blocks = 0, chunks_so_far = 0;
  const auto flush = [&] {
    if (blocks) gpu.launch(apply_rule<Rule, Types>, blocks, kThreads, batch, rule, partials);
    blocks = batch.slots = 0;
  };
  for (int64_t slot = 0; slot < lists.slots; ++slot) {
    const ApexArray* arrays = lists.arrays + slot * Rule::kLists;
    const int64_t chunks = ceil_div(lists.sizes[slot], Tiling<Rule>::kChunk);
    chunks_so_far += chunks;
    if (chunks == 0 || !wanted(arrays)) continue;
    if (batch.slots == batch.kCapacity || blocks + chunks > kMostBlocks) flush();
    const int i = batch.slots++;
    for (int list = 0; list < Rule::kLists; ++list) {
      batch.data[i][list] = arrays[list].data;
      batch.dtype[i][list] = arrays[list].dtype;
    }
    batch.size[i] = lists.sizes[slot];
    batch.first_block[i] = blocks;
    if constexpr (batch.kSums) batch.first_partial[i] = chunks_so_far - chunks;
    blocks += chunks;
  }
  flush();
}

}  // namespace multi_tensor

// How many partial sums a rule with Terms::kSum leaves for a tensor.
template <class Rule>
int64_t partials_of(int64_t size) {
  return ceil_div(size, multi_tensor::Tiling<Rule>::kChunk);
}

// Tuned are the Dtypes that get their own kernel. Partial sums are written in the order of slots.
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

}  // namespace apex
