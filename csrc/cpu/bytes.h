// Vectors of bytes, as wide as the tier's floats, and look-ups in tables of 16 of them.
#pragma once

#include "cpu/simd.h"

namespace compresslib::simd {

constexpr int kBytes = sizeof(Floats);
using Bytes = uint8_t __attribute__((vector_size(kBytes)));
using SignedBytes = int8_t __attribute__((vector_size(kBytes)));
using BytePairs = uint16_t __attribute__((vector_size(kBytes)));

inline Bytes load_bytes(const void* source) {
  Bytes bytes;
  std::memcpy(&bytes, source, sizeof(bytes));
  return bytes;
}

inline bool can_shuffle() {
#if defined(__SSE2__) && !defined(__SSSE3__)
  return __builtin_cpu_supports("ssse3");
#else
  return true;
#endif
}

// Within each 16 bytes, picks by the low half of each index. A negative one gives zero.
inline Bytes shuffle(Bytes table, Bytes indices) {
#if defined(__AVX512F__)
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(__AVX2__)
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(__SSE2__)
  // Assembly, so that the compiler uses SSSE3 nowhere else.
  asm("pshufb %1, %0" : "+x"(table) : "x"(indices));
  return table;
#else
  return __builtin_shuffle(table, indices) & Bytes(SignedBytes(indices) >= 0);
#endif
}

// Transposes each 16 bytes, as four rows of four.
inline Bytes transpose_bytes(Bytes bytes) {
  Bytes order;
  for (int byte = 0; byte < kBytes; ++byte) order[byte] = byte % 4 * 4 + byte % 16 / 4;
  return shuffle(bytes, order);
}

// From 16 aligned bytes.
inline Bytes repeat_16(const uint8_t* bytes) {
#if defined(__AVX512F__)
  return Bytes(_mm512_maskz_broadcast_i32x4(0xffff, *reinterpret_cast<const __m128i*>(bytes)));
#elif defined(__AVX2__)
  return Bytes(_mm256_broadcastsi128_si256(*reinterpret_cast<const __m128i*>(bytes)));
#else
  return load_bytes(bytes);
#endif
}

// Within each 16 bytes, the elements of one half of `a` and of `b` in turns.
template <int Half, class Vector>
Vector interleave(Vector a, Vector b) {
  constexpr int kCount = sizeof(a) / sizeof(a[0]), kRun = 16 / sizeof(a[0]);
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shuffle(
        a, b, Vector{(I / kRun * kRun + (Half * kRun + I % kRun) / 2 + I % 2 * kCount)...});
  }(std::make_integer_sequence<int, kCount>{});
}

// Stops the compiler from regrouping sums or repeating loads, until a tile no longer fits.
[[gnu::always_inline]] inline void keep_in_register([[maybe_unused]] auto& vector) {
#ifdef __SSE2__
  asm volatile("" : "+v"(vector));
#endif
}

}  // namespace compresslib::simd
