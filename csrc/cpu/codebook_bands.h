// Decodes a few rows of the weight at a time, each as a run of floats.
#pragma once

#include "cpu/codebook.h"

namespace compresslib::codebook {

// Rows that are decoded together, so that a line of codes is fetched less often.
constexpr int kBandRows = 4;

template <int Width>
struct VectorOf {
  typedef float Type __attribute__((vector_size(4 * Width), aligned(4), may_alias));
};

template <>
struct VectorOf<1> {
  using Type = float;
};

// A unit moves as whole vectors, which may run past its end and into the next unit.
inline int vector_width(const Weight& weight) {
  return std::min<int>(kLanes, std::bit_ceil<unsigned>(weight.unit_columns));
}

// The distance between the float32 rows of a band, with room for the last unit to run over.
inline int64_t band_pitch(const Weight& weight) {
  return round_up(int64_t{weight.units} * weight.unit_columns + kLanes, 32) + 16;
}

template <int Width, int Rows, class Code>
void decode_rows(const Weight& weight, const Entries entries, const Code* codes,
                 const float* scales, float* band) {
  using Vector = typename VectorOf<Width>::Type;
  const int64_t pitch = band_pitch(weight);
  const int units = weight.units, unit_columns = weight.unit_columns;
  float row_scales[Rows];
  std::copy_n(scales, Rows, row_scales);
  for (int unit = 0; unit < units; ++unit, codes += kTileRows, band += unit_columns) {
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const float* entry = entries.values + entries.index(codes[row]) * entries.pitch;
      for (int column = 0; column < (Width < kLanes ? 1 : unit_columns); column += Width) {
        *reinterpret_cast<Vector*>(band + row * pitch + column) =
            *reinterpret_cast<const Vector*>(entry + column) * row_scales[row];
      }
    }
  }
}

inline int rows_in_band(const Weight& weight, int64_t first_row) {
  return std::min<int64_t>(kBandRows, weight.rows - first_row);
}

// Writes the band's rows, scaled. It may write more of them than the weight has left.
void decode_band(const Weight&, const Entries&, int64_t first_row, float* band);

}  // namespace compresslib::codebook
