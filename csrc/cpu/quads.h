// Transposition, four values of each lane at a time.
#pragma once

#include <array>
#include <utility>

#include "cpu/simd.h"

namespace compresslib::simd {

using Quads = std::array<Floats, 4>;

// Picks the same four of the eight values in every 128 bits of `a` and `b`.
template <int... Picks>
Floats pick_in_quads(Floats a, Floats b) {
  constexpr int kPicks[] = {(Picks < 4 ? Picks : Picks - 4 + kLanes)...};
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return shuffle<(kPicks[Lane % 4] + Lane / 4 * 4)...>(a, b);
  }(std::make_integer_sequence<int, kLanes>{});
}

inline Quads transpose_in_quads(const Quads& rows) {
  const Floats low[] = {pick_in_quads<0, 4, 1, 5>(rows[0], rows[1]),
                        pick_in_quads<0, 4, 1, 5>(rows[2], rows[3])};
  const Floats high[] = {pick_in_quads<2, 6, 3, 7>(rows[0], rows[1]),
                         pick_in_quads<2, 6, 3, 7>(rows[2], rows[3])};
  return {pick_in_quads<0, 1, 4, 5>(low[0], low[1]), pick_in_quads<2, 3, 6, 7>(low[0], low[1]),
          pick_in_quads<0, 1, 4, 5>(high[0], high[1]), pick_in_quads<2, 3, 6, 7>(high[0], high[1])};
}

// Vector i of the result has address(lane)[i] in each lane.
template <class Address>
[[gnu::always_inline]] inline Quads gather_quads(const Address& address) {
  Quads rows;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
#if defined(__AVX512F__)
    rows[i] = _mm512_castps128_ps512(_mm_loadu_ps(address(i)));
    rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(address(i + 4)), 1);
    rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(address(i + 8)), 2);
    rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(address(i + 12)), 3);
#elif defined(__AVX2__)
    rows[i] = _mm256_loadu2_m128(address(i + 4), address(i));
#else
    rows[i] = load(address(i));
#endif
  }
  return transpose_in_quads(rows);
}

// Calls take(column, row, values) with a vector of each column from every kLanes-th row on, for a
// matrix whose rows lie `Pitch` apart. It reads whole vectors of rows, and columns in fours.
template <int Pitch, class Take>
[[gnu::always_inline]] inline void transpose(const float* matrix, int rows, int columns,
                                             const Take& take) {
  const auto take_quads = [&](int column, int count) __attribute__((always_inline)) {
    for (int row = 0; row < rows; row += kLanes) {
      const float* corner = matrix + row * Pitch + column;
      const Quads quads = gather_quads([=](int lane) { return corner + lane * Pitch; });
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        if (i < count) take(column + i, row, quads[i]);
      }
    }
  };
  for (int column = 0; column + 4 <= columns; column += 4) take_quads(column, 4);
  if (columns % 4) take_quads(columns & -4, columns % 4);
}

}  // namespace compresslib::simd
