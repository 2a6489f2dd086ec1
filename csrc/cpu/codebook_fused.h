// A product that never decodes: it broadcasts the weight's values straight from the codebook.
//
// A vector holds `Width` columns of kLanes / Width samples, and is multiplied by a piece of Width
// values of a centroid, repeated across it. Many samples take a Width of 1, which is a textbook
// product; few take a larger one, so that the lanes stay full.
#pragma once

#include "cpu/codebook_split.h"

namespace compresslib::codebook {

template <int Width>
Floats repeat(const float* piece) {
  if constexpr (Width == 1) {
    return simd::splat(*piece);
  } else if constexpr (Width == kLanes) {
    return simd::load(piece);
  } else if constexpr (Width == 2) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
    uint64_t pair;
    std::memcpy(&pair, piece, sizeof(pair));
    return Floats(pair + Pairs{});
  } else {
#if defined(__AVX512F__)
    return Width == 4 ? _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(piece))
                      : _mm512_maskz_broadcast_f32x8(0xffff, _mm256_loadu_ps(piece));
#elif defined(__AVX2__)
    return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(piece));
#endif
  }
}

// Adds the product of `units` units of a tile with a panel, [unit][piece][vector], to sums, which
// is [row][vector], or sets them if they are `fresh`. With `OnePiece` the loop over pieces is gone.
template <auto MultiplyAdd, int Width, int Vectors, bool OnePiece, class Code>
void multiply_tile(const Entries entries, const Code* tile, int rows, int units,
                   const Floats* panel, bool fresh, Floats* sums) {
  constexpr int kRows = kLanes == 16 || Vectors == 1 ? 8 : 4;
  const int64_t pitch = OnePiece ? Width : entries.pitch;
  for (int first = 0; first < rows; first += kRows, sums += kRows * Vectors) {
    Floats totals[kRows * Vectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * Vectors; ++i) totals[i] = Floats{};
    const Floats* input = panel;
    const Code* codes = tile + first;
    for (int unit = 0; unit < units; ++unit, codes += kTileRows) {
      int64_t offsets[kRows];
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) offsets[row] = entries.index(codes[row]) * pitch;
      const float* pieces = entries.values;
      do {
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const Floats piece = repeat<Width>(pieces + offsets[row]);
#pragma GCC unroll 3
          for (int i = 0; i < Vectors; ++i) {
            totals[row * Vectors + i] = MultiplyAdd(piece, input[i], totals[row * Vectors + i]);
          }
        }
        input += Vectors;
        pieces += Width;
      } while (!OnePiece && pieces != entries.values + pitch);
    }
    if (!fresh) {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * Vectors; ++i) totals[i] += sums[i];
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * Vectors; ++i) sums[i] = totals[i];
  }
}

template <int PieceWidth>
struct Fused {
  static constexpr int kWidth = PieceWidth;
  static constexpr int kPanelVectors = 3, kStepVectors = 1;
  static constexpr int kMostRows = 4 * kTileRows;  // share a slice of the panel while it is in L1
  static constexpr int kSliceBytes = 16 * 1024;

  static int64_t buffer_floats(const Weight&) { return 0; }

  static Entries entries(Context& context, const Weight& weight) {
    return {context, weight, kWidth};
  }
  static void adapt(const Weight&, Floats*, int) {}

  static double cycles(const Weight& weight, int64_t vectors, int64_t rows) {
    return cycles_of(ceil_div(weight.unit_columns, kWidth), weight.units, vectors, rows);
  }

  static double cycles_of(double pieces, int units, int64_t vectors, int64_t rows) {
    const double panels = ceil_div(vectors, kPanelVectors);
    // With one vector, each multiplication waits for a code and a broadcast of its own.
    const double each_panel = vectors == 1 ? 0.4 + 0.15 * pieces : 0.2 + 0.05 * pieces;
    return double(rows) * units * (0.5 * pieces * vectors + each_panel * panels);
  }

  template <auto MultiplyAdd, int Vectors, class Code>
  static auto kernel_for(const Entries& entries) {
    return entries.pitch == kWidth ? multiply_tile<MultiplyAdd, kWidth, Vectors, true, Code>
                                   : multiply_tile<MultiplyAdd, kWidth, Vectors, false, Code>;
  }

  template <class... Arguments>
  static void multiply(const Arguments&... arguments) {
    multiply_with<simd::fma>(arguments...);
  }

  template <auto MultiplyAdd, class Code>
  static void multiply_with(const Weight& weight, const Entries& entries, const Code* codes,
                            Split::Range rows, const Floats* panel, int vectors, Floats* sums,
                            Floats*) {
    const auto kernel = vectors == 1   ? kernel_for<MultiplyAdd, 1, Code>(entries)
                        : vectors == 2 ? kernel_for<MultiplyAdd, 2, Code>(entries)
                                       : kernel_for<MultiplyAdd, 3, Code>(entries);
    const int unit_vectors = entries.pitch / kWidth * vectors;
    const int step =
        std::max<int>(1, kSliceBytes / (unit_vectors * sizeof(Floats) + kTileRows * sizeof(Code)));
    for (int unit = 0; unit < weight.units; unit += step) {
      for (int64_t row = rows.first, end; row < rows.end; row = end) {
        end = std::min(rows.end, round_up(row + 1, kTileRows));
        kernel(entries, codes + weight.offset(row, unit), end - row,
               std::min(step, weight.units - unit), panel + int64_t{unit} * unit_vectors, unit == 0,
               sums + (row - rows.first) * vectors);
      }
    }
  }
};

}  // namespace compresslib::codebook
