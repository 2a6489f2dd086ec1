// The three transforms of F(4x4, 3x3), which evaluates polynomials at 0, ±a, ±b and infinity.
#pragma once

#include <array>

#include "cpu/simd.h"

namespace compresslib::codebook::winograd {

using simd::Floats;

constexpr int kTaps = 9, kTileSide = 4, kPatchSide = 6, kPlaces = kPatchSide * kPatchSide;

// Points that are nearly each other's inverse round several times less than the usual 1 and 2.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;

template <int Size>
using Line = std::array<Floats, Size>;

inline Line<6> of_input(const Line<6>& d) {
  const Floats even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
  const Floats even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
  return {even_a - aa * (d[2] - bb * d[0]),
          even_a + a * odd_a,
          even_a - a * odd_a,
          even_b + b * odd_b,
          even_b - b * odd_b,
          d[5] - aa * d[3] - bb * odd_b};
}

// Filters are transformed far more often than outputs, so the divisors are left to `of_sums`.
inline Line<6> of_filter(const Line<3>& g) {
  const Floats even_a = g[0] + aa * g[2], even_b = g[0] + bb * g[2];
  return {g[0], even_a + a * g[1], even_a - a * g[1], even_b + b * g[1], even_b - b * g[1], g[2]};
}

inline Line<4> of_sums(const Line<6>& m) {
  constexpr float at_0 = 1 / (aa * bb), at_a = 0.5f / (aa * (aa - bb)),
                  at_b = 0.5f / (bb * (bb - aa));
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {at_0 * m[0] + at_a * even_a + at_b * even_b, a * at_a * odd_a + b * at_b * odd_b,
          aa * at_a * even_a + bb * at_b * even_b,
          m[5] + a * aa * at_a * odd_a + b * bb * at_b * odd_b};
}

// Transforms the square of read(y, x) along both axes, and calls write(y, line) for each row.
template <int From, int To, Line<To> Transform(const Line<From>&), class Read, class Write>
[[gnu::always_inline]] inline void transform(const Read& read, const Write& write) {
  Line<From> rows[To];
#pragma GCC unroll 6
  for (int x = 0; x < From; ++x) {
    Line<From> column;
#pragma GCC unroll 6
    for (int y = 0; y < From; ++y) column[y] = read(y, x);
    const Line<To> result = Transform(column);
#pragma GCC unroll 6
    for (int y = 0; y < To; ++y) rows[y][x] = result[y];
  }
#pragma GCC unroll 6
  for (int y = 0; y < To; ++y) write(y, Transform(rows[y]));
}

}  // namespace compresslib::codebook::winograd
