// The widest vectors of the tier that this file is compiled for. They are the compiler's own
// vector types, so arithmetic, comparison and `mask ? a : b` work as written on every tier.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace compresslib::simd {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

inline Floats splat(float value) { return value - Floats{}; }
inline Ints splat(int32_t value) { return value - Ints{}; }

inline Ints lane_numbers() {
  return []<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Ints{Lane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

inline Floats load(const float* source) {
  Floats values;
  std::memcpy(&values, source, sizeof(values));
  return values;
}

inline void store(float* target, Floats values) { std::memcpy(target, &values, sizeof(values)); }

// The lanes `Picks` of `a` followed by `b`, for any vector of kLanes 32-bit values.
template <int... Picks, class Vector>
Vector shuffle(Vector a, Vector b) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Picks...);
#else  // before GCC 12
  return __builtin_shuffle(a, b, Ints{Picks...});
#endif
}

// Every other lane of `a` and then of `b`.
template <int First, class Vector>
Vector alternate(Vector a, Vector b) {
  return __builtin_shuffle(a, b, 2 * lane_numbers() + First);
}

// Both give `b` where either is NaN. The compiler would not pick the single instruction itself.
#if defined(__AVX512F__)
inline Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
inline Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#elif defined(__SSE2__)
inline Floats min(Floats a, Floats b) { return _mm_min_ps(a, b); }
inline Floats max(Floats a, Floats b) { return _mm_max_ps(a, b); }
#else
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
#endif

// a * b + c, rounded the same way wherever it is called.
inline Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// The sum of the lanes.
template <int Width = kLanes / 2>
[[gnu::always_inline]] inline float total(Floats values) {
  values += __builtin_shuffle(values, lane_numbers() ^ Width);
  if constexpr (Width > 1) return total<Width / 2>(values);
  return values[0];
}

// One bit for each lane in which a equals b.
inline uint32_t equal_lanes(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(a == b));
#elif defined(__SSE2__)
  return _mm_movemask_ps(Floats(a == b));
#else
  const Ints bits = (a == b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

}  // namespace compresslib::simd
