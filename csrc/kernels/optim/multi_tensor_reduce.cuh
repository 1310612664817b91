// Runs a rule that reduces. Each chunk leaves partial results in the workspace. One more block for
// each wanted result then combines a range of those, in double and without atomics.
#pragma once

#include "optim/multi_tensor.cuh"

namespace apex {
namespace multi_tensor {

// Range i runs from chunk bounds[i] to bounds[i + 1], and belongs to slot first_slot + i.
struct Ranges {
  static constexpr int kCapacity = 400;
  int64_t first_slot, bounds[kCapacity + 1];
};

template <class Rule>
__global__ void __launch_bounds__(1024)
    finish_rule(const Ranges ranges, const Rule rule, const float* partials) {
  if (rule.skipped()) return;
  const int64_t end = ranges.bounds[blockIdx.x + 1];
  double results[Rule::kTermCount] = {};
#pragma unroll 8
  for (int64_t i = ranges.bounds[blockIdx.x] + threadIdx.x; i < end; i += blockDim.x) {
#pragma unroll
    for (int t = 0; t < Rule::kTermCount; ++t) {
      results[t] = Combine<Rule::kTerms>()(results[t], double(partials[i * Rule::kTermCount + t]));
    }
  }
  LaneSum<double, Rule::kTermCount, Rule::kTerms>()(results);
  if (threadIdx.x == 0) rule.finish(ranges.first_slot + blockIdx.x, results);
}

template <class Rule>
void finish_each(const Gpu& gpu, const ApexTensorLists& lists, const Rule& rule,
                 const float* partials) {
  static_assert(sizeof(Ranges) + sizeof(Rule) + sizeof(partials) <= 4096);
  Ranges ranges{};
  for (int64_t& first = ranges.first_slot; first < lists.slots; first += Ranges::kCapacity) {
    const int count = std::min<int64_t>(Ranges::kCapacity, lists.slots - first);
    for (int i = 0; i < count; ++i) {
      ranges.bounds[i + 1] = ranges.bounds[i] + ceil_div(lists.sizes[first + i], kChunkOf<Rule>);
    }
    gpu.launch(finish_rule<Rule>, count, 256, ranges, rule, partials);
    ranges.bounds[0] = ranges.bounds[count];
  }
}

}  // namespace multi_tensor

// As launch_rule. False if it has only asked for a larger workspace.
template <class... Tuned, class Rule>
bool reduce(const Gpu& gpu, const ApexTensorLists& lists, const Rule& rule,
            ApexWorkspace* workspace) {
  using namespace multi_tensor;
  int64_t chunks = 0;
  for (int64_t i = 0; i < lists.slots; ++i) chunks += ceil_div(lists.sizes[i], kChunkOf<Rule>);
  if (!reserve(workspace, chunks * Rule::kTermCount * sizeof(float))) return false;
  float* partials = static_cast<float*>(workspace->data);

  launch_rule<Tuned...>(gpu, lists, rule, partials);
  if (rule.wants_total()) {
    gpu.launch(finish_rule<Rule>, 1, 1024, {kAllSlots, {0, chunks}}, rule, partials);
  }
  if (rule.wants_each()) finish_each(gpu, lists, rule, partials);
  return true;
}

// The whole of an entry point. More are as for launch_uniform.
template <class... More, class Rule>
int32_t reduce_rule(ApexQueue queue, const ApexTensorLists& lists, const Rule& rule,
                    ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    reduce<Uniform<APEX_F32, Rule::kLists>, Uniform<APEX_F16, Rule::kLists>,
           Uniform<APEX_BF16, Rule::kLists>, More...>(gpu, lists, rule, workspace);
  });
}

}  // namespace apex
