// A master weight rounds to its parameter. Where it does not, someone has written one of them, and
// neither a hook nor a version counter sees a write through `.data`.
//
// A step that holds both lets the parameter win. Where users can reach the masters too, a digest of
// each tensor tells which was written, and costs no second copy of the model.
#pragma once

#include "apex/masters.h"
#include "apex/rules/rounding.h"

namespace apex {

template <class A>
APEX_SHARED A following(A master, A parameter, int dtype) {
  return stored_in(dtype, master) == parameter ? master : parameter;
}

// Base on master weights, with one more list: the model's parameters.
template <class Base>
struct WithModel : Base {
  static constexpr int kModel = Base::kLists, kLists = kModel + 1, kDtypeOf = kModel;
  static constexpr unsigned kReads = Base::kReads | list_bits(kModel);
  static constexpr unsigned kWrites = Base::kWrites | (Base::kWrites >> Base::kP & 1) << kModel;

  template <class A>
  APEX_SHARED auto bind(int64_t slot, int dtype) const {
    return [update = Base::template bind<A>(slot), dtype](A* x, A* terms) {
      x[Base::kP] = following(x[Base::kP], x[kModel], dtype);
      update(x, terms);
      x[kModel] = x[Base::kP];
    };
  }
};

struct MasterLists : Rule {
  enum { kMaster, kModel, kLists };
  enum { kNeither, kModelWins, kMasterWins };
  static constexpr int kDtypeOf = kModel;

  ApexMasters args;

  bool wants_each() const { return true; }
  bool wants_total() const { return false; }

  // Two hashes of 10 bits each, whose sums over a chunk are exact in fp32.
  template <class A>
  APEX_SHARED static void hash(A value, A* terms) {
    uint32_t mixed = bits_of_float(float(value)) * 0x9e3779b1u;
    mixed = (mixed ^ mixed >> 15) * 0x85ebca6bu;
    terms[0] = A(int(mixed >> 22));
    terms[1] = A(int(mixed >> 12 & 1023));
  }

  // Odd, so that 0 stands for a digest that is not known.
  APEX_SHARED static uint32_t digest(const double* sums) {
    return uint32_t(uint64_t(sums[0]) * 0xc2b2ae35u + uint64_t(sums[1])) << 1 | 1;
  }
};

struct CompareMastersRule : MasterLists {
  static constexpr unsigned kReads = list_bits(kMaster, kModel), kWrites = list_bits();
  static constexpr Terms kTerms = Terms::kSum;
  static constexpr int kTermCount = 5;

  template <class A>
  APEX_SHARED auto bind(int64_t, int dtype) const {
    return [dtype](A* x, A* terms) {
      const A rounded = stored_in(dtype, x[kMaster]);
      hash(rounded, terms);
      hash(x[kModel], terms + 2);
      terms[4] = rounded == x[kModel] ? 0 : 1;
    };
  }

  APEX_SHARED void finish(int64_t slot, const double* sums) const {
    const uint32_t master = digest(sums), model = digest(sums + 2), last = args.digests[slot];
    const bool master_wins = model == last && master != last;
    args.winners[slot] = sums[4] == 0 ? kNeither : master_wins ? kMasterWins : kModelWins;
    args.digests[slot] = args.winners[slot] == kMasterWins ? master : model;
  }
};

struct ReconcileMastersRule : MasterLists {
  static constexpr unsigned kReads = list_bits(kMaster, kModel), kWrites = kReads;

  APEX_SHARED bool skips(int64_t slot) const { return args.winners[slot] == kNeither; }

  template <class A>
  APEX_SHARED auto bind(int64_t slot, int dtype) const {
    return [master_wins = args.winners[slot] == kMasterWins, dtype](A* x, A*) {
      x[kModel] = x[kMaster] = master_wins ? x[kMaster] : following(x[kMaster], x[kModel], dtype);
    };
  }
};

struct PublishMastersRule : MasterLists {
  static constexpr unsigned kReads = list_bits(kMaster), kWrites = list_bits(kModel);
  static constexpr Terms kTerms = Terms::kSum;
  static constexpr int kTermCount = 2;

  template <class A>
  APEX_SHARED auto bind(int64_t, int dtype) const {
    return [dtype](A* x, A* terms) { hash(x[kModel] = stored_in(dtype, x[kMaster]), terms); };
  }

  APEX_SHARED void finish(int64_t slot, const double* sums) const {
    args.digests[slot] = digest(sums);
  }
};

}  // namespace apex
