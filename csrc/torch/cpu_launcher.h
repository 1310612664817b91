// Runs a rule (apex/rules/rule.h) over lists of CPU tensors.
//
// Threads take chunks. A chunk goes through small buffers of the arithmetic type, a run at a time,
// so one vectorised loop serves every mix of dtypes, and tensors may be listed twice.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <vector>

#include "apex/rules/rule.h"
#include "tensor_lists.h"

// Compiles a function for AVX2 as well; the loader picks what the processor has.
#if defined(__x86_64__)
#define APEX_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define APEX_VECTORISED
#endif

namespace apex {
namespace cpu {

constexpr int64_t kRun = 256, kChunk = 64 * kRun;

template <class Visit>
APEX_SHARED void with_elements(ApexArray array, Visit visit) {
  switch (array.dtype) {
    case APEX_F32:
      return visit(static_cast<float*>(array.data));
    case APEX_F16:
      return visit(static_cast<c10::Half*>(array.data));
    case APEX_BF16:
      return visit(static_cast<c10::BFloat16*>(array.data));
    default:
      return visit(static_cast<double*>(array.data));
  }
}

template <class A>
APEX_VECTORISED void read_run(ApexArray array, int64_t start, int count, A* buffer) {
  with_elements(array, [&](const auto* data) __attribute__((always_inline)) {
    for (int i = 0; i < count; ++i) buffer[i] = A(data[start + i]);
  });
}

template <class A>
APEX_VECTORISED void write_run(ApexArray array, int64_t start, int count, const A* buffer) {
  with_elements(array, [&](auto* data) __attribute__((always_inline)) {
    for (int i = 0; i < count; ++i) data[start + i] = buffer[i];
  });
}

// Returns the sum of the terms.
template <class A, class Rule>
APEX_VECTORISED double apply_rule(const Rule& rule, const ApexArray* arrays, int64_t begin,
                                  int64_t end) {
  const auto bound = rule.template bind<A>();
  A buffers[Rule::kLists][kRun], terms[kRun];
  double total = 0;
  for (int64_t start = begin; start < end; start += kRun) {
    const int count = std::min(end - start, kRun);
    for (int list = 0; list < Rule::kLists; ++list) {
      if (Rule::kReads >> list & 1) read_run(arrays[list], start, count, buffers[list]);
    }
    for (int i = 0; i < count; ++i) {
      A x[Rule::kLists];
      for (int list = 0; list < Rule::kLists; ++list) {
        x[list] = Rule::kReads >> list & 1 ? buffers[list][i] : A(0);
      }
      terms[i] = bound(x);
      for (int list = 0; list < Rule::kLists; ++list) buffers[list][i] = x[list];
    }
    if constexpr (Rule::kTerms != Terms::kIgnore) {
      A sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int i = 0; i < count; ++i) sum += terms[i];
      total += sum;
    }
    for (int list = 0; list < Rule::kLists; ++list) {
      if (Rule::kWrites >> list & 1) write_run(arrays[list], start, count, buffers[list]);
    }
  }
  return total;
}

}  // namespace cpu

// Returns the sum of the terms of each slot, which does not depend on the number of threads.
template <class Rule>
std::vector<double> run_on_cpu(const ApexTensorLists& lists, const Rule& rule) {
  std::vector<double> sums(lists.slots);
  if (rule.skipped()) return sums;

  struct Chunk {
    int64_t slot, begin, end;
    double sum;
  };
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  for (int64_t slot = 0; slot < lists.slots; ++slot) {
    elements += lists.sizes[slot];
    for (int64_t begin = 0; begin < lists.sizes[slot]; begin += cpu::kChunk) {
      chunks.push_back({slot, begin, std::min(begin + cpu::kChunk, lists.sizes[slot]), 0});
    }
  }
  const int64_t grain = elements > 2 * cpu::kChunk ? 1 : chunks.size();
  at::parallel_for(0, chunks.size(), grain, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      auto& [slot, begin, end, sum] = chunks[i];
      const ApexArray* arrays = lists.arrays + slot * Rule::kLists;
      sum = has_double(arrays, Rule::kLists) ? cpu::apply_rule<double>(rule, arrays, begin, end)
                                             : cpu::apply_rule<float>(rule, arrays, begin, end);
    }
  });

  for (const Chunk& chunk : chunks) sums[chunk.slot] += chunk.sum;
  if constexpr (Rule::kTerms == Terms::kCheck) {
    if (!std::all_of(sums.begin(), sums.end(), [](double sum) { return std::isfinite(sum); })) {
      *rule.flag() = 1;
    }
  }
  return sums;
}

}  // namespace apex
