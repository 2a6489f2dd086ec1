// Exponentials, logarithms and reductions of vectors, on every tier.
#pragma once

#include <utility>

#include "cpu/formats.h"

namespace compresslib::kl {

using simd::Floats;
using simd::Ints;
using simd::kLanes;
using simd::Words;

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
      return simd::shuffle<(Lane ^ Distance)...>(values, values);
    }(std::make_index_sequence<kLanes>{});
    values = combine(values, partners);
    if constexpr (Distance > 1) return reduce<Distance / 2>(values, combine);
    return values;
  }
};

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
