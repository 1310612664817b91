// Runs a rule (apex/rules/rule.h) over lists of CPU tensors.
//
// Threads take chunks, and work through each a run at a time. A run of every list is copied into a
// local buffer, so one vectorised loop serves every mix of dtypes, and a tensor may be in two
// lists. Runs are short enough for the processor to load the next while it computes. With AVX2
// or AVX-512, the usual dtypes are updated in place instead.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "apex/rules/rule.h"
#include "elements.h"
#include "runtime.h"
#include "vectors.h"

namespace apex::cpu {

constexpr int64_t kRun = 32, kChunk = 16384;

template <class Rule>
struct Results {
  double of[Rule::kTermCount] = {};

  void join(const Results& other) {
    for (int t = 0; t < Rule::kTermCount; ++t) of[t] = Combine<Rule::kTerms>()(of[t], other.of[t]);
  }
};

// With kWholeRuns the length is a multiple of kRun, and the caller is compiled for AVX2. kDtype is
// that of the rule's list kDtypeOf, where that is known.
template <class A, bool kWholeRuns, int kDtype = -1, class Rule>
APEX_SHARED Results<Rule> apply_to_range(const Rule& rule, const ApexArray* given, int64_t slot,
                                         int64_t begin, int64_t end) {
  const auto bound =
      bind_rule<A>(rule, slot, [&](int list) { return kDtype < 0 ? given[list].dtype : kDtype; });
  const unsigned reads = Rule::kReads & ~rule.idle(), writes = Rule::kWrites & ~rule.idle();
  ApexArray arrays[Rule::kLists];
  std::copy_n(given, Rule::kLists, arrays);
  alignas(64) A runs[Rule::kLists][kRun] = {}, lanes[Rule::kTermCount][kRun] = {};
  for (int64_t start = begin; start < end; start += kRun) {
    const int count = kWholeRuns ? kRun : std::min(end - start, kRun);
#pragma GCC unroll 8
    for (int list = 0; list < Rule::kLists; ++list) {
      if (!(reads >> list & 1)) continue;
      if constexpr (kWholeRuns) {
        read_vectors(arrays[list], start, count, runs[list]);
      } else {
        read_run(arrays[list], start, count, runs[list]);
      }
    }
    for (int i = 0; i < count; ++i) {
      A x[Rule::kLists], terms[Rule::kTermCount] = {};
      for (int list = 0; list < Rule::kLists; ++list) x[list] = runs[list][i];
      bound(x, terms);
      for (int list = 0; list < Rule::kLists; ++list) {
        if (Rule::kWrites >> list & 1) runs[list][i] = x[list];
      }
      for (int t = 0; Rule::kTerms != Terms::kIgnore && t < Rule::kTermCount; ++t) {
        lanes[t][i] = Combine<Rule::kTerms>()(lanes[t][i], terms[t]);
      }
    }
#pragma GCC unroll 8
    for (int list = 0; list < Rule::kLists; ++list) {
      if (!(writes >> list & 1)) continue;
      if constexpr (kWholeRuns) {
        write_vectors(arrays[list], start, count, runs[list]);
      } else {
        write_run(arrays[list], start, count, runs[list]);
      }
    }
  }
  Results<Rule> results;
  for (int t = 0; Rule::kTerms != Terms::kIgnore && t < Rule::kTermCount; ++t) {
    for (A lane : lanes[t]) results.of[t] = Combine<Rule::kTerms>()(results.of[t], double(lane));
  }
  return results;
}

template <class Rule>
APEX_AVX2 __attribute__((flatten)) Results<Rule> apply_in_vectors(const Rule& rule,
                                                                  const ApexArray* arrays,
                                                                  int64_t slot, int64_t begin,
                                                                  int64_t end) {
  if constexpr (Rule::kDtypeOf >= 0) {
    switch (arrays[Rule::kDtypeOf].dtype) {
      case APEX_F16:
        return apply_to_range<float, true, APEX_F16>(rule, arrays, slot, begin, end);
      case APEX_BF16:
        return apply_to_range<float, true, APEX_BF16>(rule, arrays, slot, begin, end);
    }
  }
  return apply_to_range<float, true, APEX_F32>(rule, arrays, slot, begin, end);
}

// For a rule without terms whose lists are all fp32, or with kPairs all bf16. It works in place on
// whole runs of 32-bit words, which spares it the buffers and all shuffling of halves.
template <bool kPairs, class Rule>
APEX_SHARED void apply_in_words(const Rule& rule, const ApexArray* arrays, int64_t slot,
                                int64_t begin, int64_t end) {
  typedef uint32_t Word __attribute__((aligned(2), may_alias));
  constexpr int kAhead = (kPairs ? kAhead16 : kAhead32) / sizeof(Word);
  const auto bound =
      bind_rule<float>(rule, slot, [](int) { return kPairs ? APEX_BF16 : APEX_F32; });
  const unsigned idle = rule.idle();
  Word unused[kRun] = {};
  for (int64_t start = begin; start < end; start += kRun << kPairs) {
    Word* words[Rule::kLists];
#pragma GCC unroll 8
    for (int list = 0; list < Rule::kLists; ++list) {
      char* data = static_cast<char*>(arrays[list].data);
      words[list] = idle >> list & 1 ? unused : (Word*)(data + (kPairs ? 2 : 4) * start);
      __builtin_prefetch(words[list] + kAhead);
      __builtin_prefetch(words[list] + kAhead + kRun / 2);
    }
#pragma GCC ivdep  // A tensor may be in two lists, but then at the same index.
    for (int i = 0; i < kRun; ++i) {
      float high[Rule::kLists], low[Rule::kLists], terms[Rule::kTermCount];
#pragma GCC unroll 8
      for (int list = 0; list < Rule::kLists; ++list) {
        const uint32_t word = Rule::kReads >> list & 1 ? words[list][i] : 0;
        high[list] = __builtin_bit_cast(float, kPairs ? word & 0xffff0000u : word);
        low[list] = __builtin_bit_cast(float, word << 16);
      }
      bound(high, terms);
      if (kPairs) bound(low, terms);
#pragma GCC unroll 8
      for (int list = 0; list < Rule::kLists; ++list) {
        if (!(Rule::kWrites >> list & 1)) continue;
        words[list][i] =
            kPairs ? bf16_pair(low[list], high[list]) : __builtin_bit_cast(uint32_t, high[list]);
      }
    }
  }
}

// The same for two bf16 lists and then fp32 ones, as Adam and Adagrad have for a bf16 model.
template <class Rule>
APEX_SHARED void apply_beside_fp32(const Rule& rule, const ApexArray* arrays, int64_t slot,
                                   int64_t begin, int64_t end) {
  constexpr int kWide = Rule::kLists - 2;
  const auto bound = rule.template bind<float>(slot);
  uint16_t* narrow[] = {(uint16_t*)arrays[0].data, (uint16_t*)arrays[1].data};
  float* wide[] = {(float*)arrays[2].data, (float*)arrays[1 + kWide].data};
  for (int64_t start = begin; start < end; start += kRun) {
    for (int list = 0; list < 2; ++list) {
      __builtin_prefetch(narrow[list] + start + kAheadMixed);
      if (list >= kWide) continue;
      __builtin_prefetch(wide[list] + start + kAheadMixed);
      __builtin_prefetch(wide[list] + start + kAheadMixed + kRun / 2);
    }
#pragma GCC ivdep
    for (int i = 0; i < kRun; ++i) {
      float x[4], terms[Rule::kTermCount];
#pragma GCC unroll 2
      for (int list = 0; list < 2; ++list) {
        x[list] = __builtin_bit_cast(float, uint32_t(narrow[list][start + i]) << 16);
        if (list < kWide) x[2 + list] = wide[list][start + i];
      }
      bound(x, terms);
#pragma GCC unroll 2
      for (int list = 0; list < 2; ++list) {
        if (Rule::kWrites >> list & 1) narrow[list][start + i] = bf16_pair(x[list], 0);
        if (Rule::kWrites >> (2 + list) & 1) wide[list][start + i] = x[2 + list];
      }
    }
  }
}

template <class Body>
APEX_AVX2 __attribute__((flatten)) void with_avx2(Body body) {
  body();
}

template <class Body>
APEX_AVX512 __attribute__((flatten)) void with_avx512(Body body) {
  body();
}

// Takes what it can of a range without the buffers, and returns where the rest begins.
template <class Rule>
int64_t apply_in_place(const Rule& rule, const ApexArray* arrays, int64_t slot, int64_t begin,
                       int64_t end) {
  const int64_t rest = end - (end - begin) % (2 * kRun);
  const auto run = [&](auto body) {
    has_wide_vectors() ? with_avx512(body) : with_avx2(body);
    return rest;
  };
  const auto are = [&](int first, int last, int dtype) {
    return std::all_of(arrays + first, arrays + last, [&](auto a) { return a.dtype == dtype; });
  };
  if (are(0, Rule::kLists, APEX_F32)) {
    return run([&] { apply_in_words<false>(rule, arrays, slot, begin, rest); });
  }
  if (are(0, Rule::kLists, APEX_BF16)) {
    return run([&] { apply_in_words<true>(rule, arrays, slot, begin, rest); });
  }
  if constexpr (Rule::kDtypeOf < 0 && (Rule::kLists == 3 || Rule::kLists == 4) &&
                Rule::kReads == (1u << Rule::kLists) - 1) {
    if (are(0, 2, APEX_BF16) && are(2, Rule::kLists, APEX_F32) && !rule.idle()) {
      return run([&] { apply_beside_fp32(rule, arrays, slot, begin, rest); });
    }
  }
  return begin;
}

template <class Rule>
Results<Rule> apply_in_float(const Rule& rule, const ApexArray* arrays, int64_t slot, int64_t begin,
                             int64_t end) {
  if constexpr (Rule::kTerms == Terms::kIgnore) {
    if (has_vectors()) begin = apply_in_place(rule, arrays, slot, begin, end);
  }
  Results<Rule> results;
  const int64_t middle = has_vectors() ? end - (end - begin) % kRun : begin;
  if (middle > begin) results = apply_in_vectors(rule, arrays, slot, begin, middle);
  if (middle < end) results.join(apply_to_range<float, false>(rule, arrays, slot, middle, end));
  return results;
}

struct Chunk {
  int64_t slot, begin, end;
};

std::vector<Chunk> chunks_of(const ApexTensorLists& lists);

// Calls work(i) for each chunk, on several threads if there are enough elements.
void for_each_chunk(const Threads& threads, const std::vector<Chunk>& chunks,
                    const std::function<void(int64_t)>& work);

// The results do not depend on the number of threads.
template <class Rule>
void run_rule(const Threads& threads, const ApexTensorLists& lists, const Rule& rule) {
  if (rule.skipped()) return;
  const std::vector<Chunk> chunks = chunks_of(lists);
  std::vector<Results<Rule>> partials(chunks.size());
  for_each_chunk(threads, chunks, [&](int64_t i) {
    const auto [slot, begin, end] = chunks[i];
    if (rule.skips(slot)) return;
    const ApexArray* arrays = lists.arrays + slot * Rule::kLists;
    partials[i] = has_double(arrays, Rule::kLists)
                      ? apply_to_range<double, false>(rule, arrays, slot, begin, end)
                      : apply_in_float(rule, arrays, slot, begin, end);
  });

  Results<Rule> total;
  for (size_t slot = 0, i = 0; Rule::kTerms != Terms::kIgnore && slot < size_t(lists.slots);
       ++slot) {
    Results<Rule> each;
    while (i < chunks.size() && size_t(chunks[i].slot) == slot) each.join(partials[i++]);
    total.join(each);
    if constexpr (kReduces<Rule>) {
      if (rule.wants_each()) rule.finish(slot, each.of);
    }
  }
  if constexpr (Rule::kTerms == Terms::kCheck) {
    if (!std::isfinite(total.of[0])) *rule.flag() = 1;
  } else if constexpr (kReduces<Rule>) {
    if (rule.wants_total()) rule.finish(kAllSlots, total.of);
  }
}

// The whole of an entry point.
template <class Rule>
int32_t run(ApexQueue queue, const ApexTensorLists* lists, const Rule& rule) {
  return entry_point([&] { run_rule(Threads(queue), *lists, rule); });
}

// The same, for a rule that may be given one more list, for a copy of the parameter.
template <class Rule>
int32_t run_and_copy(ApexQueue queue, const ApexTensorLists* lists, const Rule& rule) {
  return lists->lists == Rule::kLists ? run(queue, lists, rule)
                                      : run(queue, lists, WithCopy<Rule>{rule});
}

}  // namespace apex::cpu
