#include "apex/rules/lean_adam.h"

#include "launcher.h"

namespace apex::cpu {
namespace {

using L = LeanLayout;

constexpr L kAllBf16 = L::with(APEX_BF16, APEX_BF16, L::kStochastic);

APEX_SHARED uint16_t upper_half(float value) { return bits_of_float(value) >> 16; }

APEX_SHARED void update_in_place(const LeanAdamUpdate update, const ApexArray* arrays,
                                 uint32_t offset, int64_t begin, int count) {
  uint16_t* halves[L::kRest];
  for (int list = 0; list < L::kRest; ++list) halves[list] = (uint16_t*)arrays[list].data + begin;
  const uint32_t first = offset + begin;
#pragma GCC ivdep
  for (int i = 0; i < count; ++i) {
    float x[L::kLists] = {};
#pragma GCC unroll 8
    for (int list = 0; list < L::kRest; ++list) {
      x[list] = float_of_bits(uint32_t(halves[list][i]) << 16);
    }
    update(kAllBf16, first + i, x);
#pragma GCC unroll 8
    for (int list = L::kP; list < L::kRest; ++list) halves[list][i] = upper_half(x[list]);
  }
}

// A loop vectorises only where it is known how the weights are kept.
template <int kWeights, int kDtype>
APEX_SHARED void update_in_buffers(const LeanAdamUpdate update, L layout, const ApexArray* arrays,
                                   uint32_t offset, int64_t begin, int64_t end) {
  constexpr int64_t kLength = 128;
  layout.weights = kWeights, layout.dtype[L::kP] = kDtype;
  alignas(64) float runs[L::kLists][kLength] = {};
  for (int64_t start = begin; start < end; start += kLength) {
    const int count = std::min(end - start, kLength);
    for (int list = 0; list < L::kLists; ++list) {
      if (layout.has(list)) read_run(arrays[list], start, count, runs[list]);
    }
    const uint32_t first = offset + start;
    for (int i = 0; i < kLength; ++i) {
      float x[L::kLists];
#pragma GCC unroll 8
      for (int list = 0; list < L::kLists; ++list) x[list] = runs[list][i];
      update(layout, first + i, x);
#pragma GCC unroll 8
      for (int list = L::kP; list < L::kLists; ++list) runs[list][i] = x[list];
    }
    for (int list = L::kP; list < L::kLists && layout.has(list); ++list) {
      if (arrays[list].dtype != APEX_BF16) {
        write_run(arrays[list], start, count, runs[list]);
        continue;
      }
      uint16_t* halves = (uint16_t*)arrays[list].data + start;
      for (int i = 0; i < count; ++i) halves[i] = upper_half(runs[list][i]);
    }
  }
}

template <int kWeights, class... Arguments>
APEX_SHARED void update_by_dtype(int dtype, const Arguments&... arguments) {
  if (dtype == APEX_F32) return update_in_buffers<kWeights, APEX_F32>(arguments...);
  if (dtype == APEX_F16) return update_in_buffers<kWeights, APEX_F16>(arguments...);
  update_in_buffers<kWeights, APEX_BF16>(arguments...);
}

APEX_VECTORISED void update_chunk(const LeanAdamRule& rule, L layout, const ApexArray* arrays,
                                  Chunk chunk) {
  const auto [slot, begin, end] = chunk;
  const LeanAdamUpdate update = rule.bind(slot);
  const uint32_t offset = rule.offset(slot);
  const int dtype = layout.dtype[L::kP];
  if (layout == kAllBf16) return update_in_place(update, arrays, offset, begin, end - begin);
  switch (layout.weights) {
    case L::kNearest:
      return update_by_dtype<L::kNearest>(dtype, update, layout, arrays, offset, begin, end);
    case L::kStochastic:
      return update_by_dtype<L::kStochastic>(dtype, update, layout, arrays, offset, begin, end);
    case L::kMasters:
      return update_by_dtype<L::kMasters>(dtype, update, layout, arrays, offset, begin, end);
    default:
      update_in_buffers<L::kRemainders, APEX_BF16>(update, layout, arrays, offset, begin, end);
  }
}

}  // namespace
}  // namespace apex::cpu

using namespace apex;
using namespace apex::cpu;

int32_t apex_lean_adam(ApexQueue queue, const ApexTensorLists* lists, const ApexLeanAdam* args) {
  return entry_point([&] {
    L::check(*lists);
    const LeanAdamRule rule(*args);
    if (rule.skipped()) return;
    const std::vector<Chunk> chunks = chunks_of(*lists);
    for_each_chunk(Threads(queue), chunks, [&](int64_t i) {
      const int64_t slot = chunks[i].slot;
      const L layout = L::of(*lists, slot, args->stochastic);
      update_chunk(rule, layout, lists->arrays + slot * lists->lists, chunks[i]);
    });
  });
}
