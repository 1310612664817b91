// Adam's arithmetic in fp32, on state that is stored in 16 bits.
//
// Rounding to nearest drops every change below half a last place, so that with b2 = 0.999 a bf16
// second moment would never decay. Stochastic rounding goes away from zero with the probability
// that makes the mean exact. A bf16 moment always gets it, and a 16-bit parameter if that is asked.
//
// The noise is a hash of the seed, the step and the element's index, and of nothing else. So there
// is no generator to save, and replicas of a parameter stay equal in whichever optimizer they are.
// The launchers of rule.h give a rule no index, so this one has its own.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "apex/lean_adam.h"
#include "apex/rules/adam.h"
#include "apex/rules/masters.h"

namespace apex {

class Noise {
 public:
  // SplitMix64's output function.
  APEX_SHARED static uint64_t mixed(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
  }

  APEX_SHARED Noise(uint64_t mixed_seed, uint64_t step)
      : key_(mixed(mixed_seed + step * 0x9e3779b97f4a7c15u)) {}

  // The key's second half keeps one step's noise from being a shifted copy of another's.
  APEX_SHARED uint32_t at(uint32_t index) const {
    uint32_t x = index * 0x9e3779b1u + uint32_t(key_);
    x = (x ^ x >> 16 ^ uint32_t(key_ >> 32)) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }

 private:
  uint64_t key_;
};

// The noise has 16 bits. It would carry a NaN's bits into the sign.
APEX_SHARED float dithered_to_bf16(float value, uint32_t noise) {
  return float_of_bits((bits_of_float(value) + (value == value ? noise : 0)) & 0xffff0000u);
}

// fp16's subnormal numbers are as far apart as those just above them, so they are rounded there.
APEX_SHARED float dithered_to_f16(float value, uint32_t noise) {
  const float size = std::fabs(value), lift = size < 0x1p-14f ? 0x1p-14f : 0;
  const uint32_t bits = bits_of_float(size + lift) + (value == value ? noise >> 3 : 0);
  const float rounded = float_of_bits(bits & 0xffffe000u) - lift;
  return float_of_bits(bits_of_float(rounded) | (bits_of_float(value) & 0x80000000u));
}

// A remainder is the difference between the bits of an fp32 weight and those of its bf16 parameter,
// as in the sharded optimizers. Ties round away from zero, so that it fits an int16. It is held
// like a bf16, in the upper half of a float.
APEX_SHARED float with_remainder(float parameter, float remainder) {
  // Below the bits of a zero, which someone else may have written, lie those of a NaN.
  const int32_t difference = parameter == 0 ? 0 : int32_t(bits_of_float(remainder)) >> 16;
  return float_of_bits(bits_of_float(parameter) + difference);
}

APEX_SHARED void split_off_remainder(float weight, float& parameter, float& remainder) {
  parameter = dithered_to_bf16(weight, 0x8000);
  remainder = float_of_bits(bits_of_float(weight) << 16);
}

// The dtypes of a slot, and how it keeps its weights. Where these are constants, other code goes.
struct LeanLayout {
  enum { kG, kP, kM, kV, kRest, kLists };
  enum { kNearest, kStochastic, kMasters, kRemainders };

  uint8_t dtype[kLists], weights;

  static void check(const ApexTensorLists& lists) {
    if (lists.lists != kRest && lists.lists != kLists) {
      throw std::invalid_argument("wrong number of tensor lists");
    }
    for (int64_t slot = 0; slot < lists.slots; ++slot) {
      const ApexArray* x = lists.arrays + slot * lists.lists;
      const int rest = lists.lists == kLists ? x[kRest].dtype : APEX_F32;
      if (has_double(x, lists.lists) || x[kM].dtype == APEX_F16 || x[kV].dtype == APEX_F16 ||
          (rest != APEX_F32 && (rest != APEX_BF16 || x[kP].dtype != APEX_BF16))) {
        throw std::invalid_argument(
            "lean_adam: a tensor's dtype is not supported. Use no float64, moments in float32 or "
            "bfloat16, masters in float32, and remainders only for bfloat16 parameters.");
      }
    }
  }

  static LeanLayout of(const ApexTensorLists& lists, int64_t slot, bool stochastic) {
    LeanLayout layout = with(APEX_F32, APEX_F32, kNearest);
    for (int list = 0; list < lists.lists; ++list) {
      layout.dtype[list] = lists.arrays[slot * lists.lists + list].dtype;
    }
    if (lists.lists == kLists) {
      layout.weights = layout.dtype[kRest] == APEX_F32 ? kMasters : kRemainders;
    } else if (stochastic && layout.dtype[kP] != APEX_F32) {
      layout.weights = kStochastic;
    }
    return layout;
  }

  // The gradient and the parameter have one dtype, and so have the moments.
  APEX_SHARED static constexpr LeanLayout with(uint8_t model, uint8_t moments, uint8_t weights) {
    const uint8_t rest = weights == kRemainders ? APEX_BF16 : APEX_F32;
    return {{model, model, moments, moments, rest}, weights};
  }

  bool operator==(const LeanLayout& other) const {
    return weights == other.weights && std::equal(dtype, dtype + kLists, other.dtype);
  }

  APEX_SHARED constexpr bool has(int list) const { return list != kRest || weights >= kMasters; }
};

struct LeanAdamUpdate {
  using L = LeanLayout;

  AdamUpdate<float> update;
  float inv_scale;
  Noise noise;

  // So few bytes move that an exact root and quotient would bound a GPU, above all for zeros. The
  // quick ones are a few of fp32's last places off.
  APEX_SHARED void advance(float g, float& p, float& m, float& v) const {
#ifdef __CUDA_ARCH__
    update.direction(g, p, m, v);  // for the moments
    const float root = __fdividef(1, rsqrtf(v * update.inverse_c2));
    const float quotient = __fdividef(m * update.inverse_c1, root + update.eps);
    p -= update.lr * decayed(quotient, update.update_decay, p);
#else
    update(g, p, m, v);
#endif
  }

  // Whatever goes into a bf16 list is rounded here, so the launcher stores its upper half.
  APEX_SHARED void operator()(const L& layout, uint32_t index, float* x) const {
    const int dtype = layout.dtype[L::kP];
    float weight = x[L::kP];
    if (layout.weights == L::kMasters) weight = following(x[L::kRest], weight, dtype);
    if (layout.weights == L::kRemainders) weight = with_remainder(weight, x[L::kRest]);
    advance(x[L::kG] * inv_scale, weight, x[L::kM], x[L::kV]);

    const uint32_t bits = noise.at(index);
    if (layout.dtype[L::kM] == APEX_BF16) {
      x[L::kM] = dithered_to_bf16(x[L::kM], bits * 0x9e3779b1u >> 16);
    }
    if (layout.dtype[L::kV] == APEX_BF16) x[L::kV] = dithered_to_bf16(x[L::kV], bits & 0xffff);
    x[L::kP] = x[L::kRest] = weight;
    if (layout.weights == L::kRemainders) {
      split_off_remainder(weight, x[L::kP], x[L::kRest]);
    } else if (dtype == APEX_BF16) {
      x[L::kP] = layout.weights == L::kStochastic ? dithered_to_bf16(weight, bits >> 16)
                                                  : stored_in_bf16(weight);
    } else if (dtype == APEX_F16 && layout.weights == L::kStochastic) {
      x[L::kP] = dithered_to_f16(weight, bits >> 16);
    }
  }
};

class LeanAdamRule {
 public:
  explicit LeanAdamRule(const ApexLeanAdam& args)
      : constants_(args.moments), args_(args), mixed_seed_(Noise::mixed(args.seed)) {}

  APEX_SHARED bool skipped() const { return args_.skip && *args_.skip; }

  APEX_SHARED LeanAdamUpdate bind(int64_t slot) const {
    const int64_t step = args_.steps ? args_.steps[slot] : args_.step;
    return {constants_.at(value_of<float>(args_.lr), float(step)), value_of<float>(args_.inv_scale),
            Noise(mixed_seed_, step)};
  }

  // On the host. The noise repeats after 2^32 elements.
  uint32_t offset(int64_t slot) const { return args_.offsets ? args_.offsets[slot] : 0; }

 private:
  AdamConstants constants_;
  ApexLeanAdam args_;
  uint64_t mixed_seed_;
};

}  // namespace apex
