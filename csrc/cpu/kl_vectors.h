// Exponentials, logarithms and 16-bit floats on every tier.
#pragma once

#include <utility>

#include "api/context.h"
#include "cpu/simd.h"

namespace compresslib::kl {

using simd::Floats;
using simd::Ints;
using simd::kLanes;
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Vector {
  using Value = Floats;

  static Floats min(Floats a, Floats b) { return simd::min(a, b); }
  static Floats max(Floats a, Floats b) { return simd::max(a, b); }
  static Floats abs(Floats x) { return Floats(Ints(x) & INT32_MAX); }

  // For x below 128. Exactly 1 at 0 and 0 at -inf; NaN stays NaN.
  static Floats exp2(Floats x) {
#ifdef __AVX512F__
    const Floats fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(0xffff, exp2_of_fraction(fraction), x - fraction);
#else
    // Adding this rounds x, and leaves the result's exponent field in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    x = max(simd::splat(-127.f), x);
    const Floats rounded = x + kRounder;
    return exp2_of_fraction(x - (rounded - kRounder)) * Floats(Words(rounded) << 23);
#endif
  }

  // For positive, normal x.
  static Floats log2(Floats x) {
    constexpr uint32_t kRootOfHalf = 0x3f3504f3;
    const Ints exponent = Ints(Words(x) - kRootOfHalf) >> 23;
    const Floats mantissa = Floats(Words(x) - (Words(exponent) << 23));
    const Floats z = (mantissa - 1) / (mantissa + 1), z2 = z * z;
    const Floats atanh = z + z * z2 * (1.f / 3 + z2 * (1.f / 5 + z2 * (1.f / 7 + z2 * (1.f / 9))));
    return __builtin_convertvector(exponent, Floats) + atanh * 2.88539008f;
  }

 private:
  // A minimax fit on [-1/2, 1/2], to 1e-7.
  static Floats exp2_of_fraction(Floats x) {
    return 1 + x * (0.693146978f +
                    x * (0.240222421f +
                         x * (0.0555073373f + x * (0.00967151275f + x * 0.00132647313f))));
  }
};

// The lanes of a vector as a team. Each of them gets the result.
struct Lanes {
  static Floats max(Floats values) { return reduce(values, Vector::max); }
  static Floats sum(Floats values) {
    return reduce(values, [](Floats a, Floats b) { return a + b; });
  }

 private:
  template <int Distance = kLanes / 2, class Combine>
  static Floats reduce(Floats values, Combine combine) {
    const Floats partners = [&]<size_t... Lane>(std::index_sequence<Lane...>) {
      return __builtin_shufflevector(values, values, (Lane ^ Distance)...);
    }(std::make_index_sequence<kLanes>{});
    values = combine(values, partners);
    if constexpr (Distance > 1) return reduce<Distance / 2>(values, combine);
    return values;
  }
};

// A stored type: its Bits, and a vector of them Packed, to and from float32. Rounding is to even.
template <Dtype>
struct Format {
  using Bits = float;
  using Packed = Floats;
  static Floats widen(Floats values) { return values; }
  static Floats narrow(Floats values) { return values; }
};

template <>
struct Format<Dtype::bfloat16> {
  using Bits = uint16_t;
  using Packed = Shorts;

  static Floats widen(Shorts bits) {
    // The compiler would convert half a vector at a time.
#if defined(__AVX512F__)
    return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits))) << 16);
#elif defined(__AVX2__)
    return Floats(Words(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#else
    return Floats(__builtin_convertvector(bits, Words) << 16);
#endif
  }

  static Shorts narrow(Floats values) {
    const Words bits = Words(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((values == values ? rounded : bits) >> 16, Shorts);
  }
};

template <>
struct Format<Dtype::float16> {
  using Bits = uint16_t;
  using Packed = Shorts;

#if defined(__AVX512F__)
  static Floats widen(Shorts bits) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits)); }
  static Shorts narrow(Floats values) { return Shorts(_mm512_maskz_cvtps_ph(0xffff, values, 0)); }
#elif defined(__AVX2__)
  static Floats widen(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
  static Shorts narrow(Floats values) { return Shorts(_mm256_cvtps_ph(values, 0)); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Floats widen(Shorts bits) {
    const Words wide = __builtin_convertvector(bits, Words), size = wide & 0x7fff;
    const Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
    Words result = size < 0x400 ? subnormal : (size << 13) + kRebias;
    result = size >= 0x7c00 ? result + kRebias : result;
    return Floats(result | (wide & 0x8000) << 16);
  }

  static Shorts narrow(Floats values) {
    const Floats size = Vector::abs(values);
    const Words bits = Words(size), normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    // The last place of 0.5 is that of a subnormal.
    Words result = size < 0x1p-14f ? Words(size + 0.5f) & 0x7ff : normal;
    result = size < 65520.f ? result : size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
    return __builtin_convertvector(result | (Words(values) >> 16 & 0x8000), Shorts);
  }
#endif
};

// Calls body with the Format that dtype names.
template <class Body>
auto with_format(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float16) return body(Format<Dtype::float16>{});
  if (dtype == Dtype::bfloat16) return body(Format<Dtype::bfloat16>{});
  return body(Format<Dtype::float32>{});
}

// While it lives, this thread treats subnormal floats as zero. They are common among the masses of
// unlikely classes, and each costs some x86 processors over a hundred cycles.
class NoSubnormals {
#ifdef __SSE2__
 public:
  NoSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~NoSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace compresslib::kl
