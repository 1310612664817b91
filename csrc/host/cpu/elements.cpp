#include "elements.h"

#include <cmath>

#include "vectors.h"

namespace apex::cpu {
namespace {

float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) : bits(bf16_pair(value, 0)) {}
  operator float() const { return from_bits(uint32_t(bits) << 16); }
};

// gcc has _Float16 on x86 only from release 12.
struct Half {
  // How much larger the bias of fp32's exponent is, at that exponent's place.
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint16_t kInfinity = 0x7c00, kNan = 0x7e00, kLeastNormal = 0x400;

  uint16_t bits;

  // Rounds to nearest even.
  explicit Half(float value) : bits((bits_of(value) >> 16 & 0x8000) | rounded(std::abs(value))) {}

  operator float() const {
    const uint32_t rest = bits & 0x7fff;
    const float size = rest >= kInfinity     ? from_bits(0x7f800000 | rest << 13)
                       : rest < kLeastNormal ? rest * 0x1p-24f
                                             : from_bits((rest << 13) + kRebias);
    return bits & 0x8000 ? -size : size;
  }

  static uint16_t rounded(float size) {
    if (size != size) return kNan;
    if (size >= 65520) return kInfinity;
    // The last place of one half is 2^-24, as that of a subnormal is.
    if (size < 0x1p-14f) return bits_of(size + 0.5f) - bits_of(0.5f);
    return (bits_of(size) - kRebias + 0xfff + (bits_of(size) >> 13 & 1)) >> 13;
  }
};

template <class Visit>
void with_elements(ApexArray array, Visit visit) {
  switch (array.dtype) {
    case APEX_F32:
      return visit(static_cast<float*>(array.data));
    case APEX_F16:
      return visit(static_cast<Half*>(array.data));
    case APEX_BF16:
      return visit(static_cast<BFloat16*>(array.data));
    default:
      return visit(static_cast<double*>(array.data));
  }
}

template <class From, class To>
void convert(const From* from, To* to, int64_t first, int64_t count) {
  for (int64_t i = first; i < count; ++i) to[i] = To(from[i]);
}

int64_t in_vectors(ApexArray array, int64_t count) {
  return array.dtype != APEX_F64 && has_vectors() ? count - count % 16 : 0;
}

}  // namespace

void read_run(ApexArray array, int64_t start, int64_t count, float* buffer) {
  const int64_t done = in_vectors(array, count);
  if (done) read_vectors(array, start, done, buffer);
  with_elements(array, [&](auto* data) { convert(data + start, buffer, done, count); });
}

void read_run(ApexArray array, int64_t start, int64_t count, double* buffer) {
  with_elements(array, [&](auto* data) { convert(data + start, buffer, 0, count); });
}

void write_run(ApexArray array, int64_t start, int64_t count, const float* buffer) {
  const int64_t done = in_vectors(array, count);
  if (done) write_vectors(array, start, done, buffer);
  with_elements(array, [&](auto* data) { convert(buffer, data + start, done, count); });
}

void write_run(ApexArray array, int64_t start, int64_t count, const double* buffer) {
  with_elements(array, [&](auto* data) { convert(buffer, data + start, 0, count); });
}

}  // namespace apex::cpu
