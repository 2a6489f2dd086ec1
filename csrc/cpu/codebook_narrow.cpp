// A layer with too few outputs to fill a vector: its rows are decoded, and each output is a dot
// product with the columns in the lanes.
#include "cpu/codebook_bands.h"
#include "cpu/codebook_split.h"

namespace compresslib::codebook {
namespace {

using Range = Split::Range;

constexpr int kMostRows = 32;
constexpr int kTileSamples = kLanes == 16 ? 4 : 2;

// Sets sums[sample][row], for rows of the weight that lie `pitch` apart and end in zeros.
template <class Format, int Samples, int Rows>
[[gnu::noinline]] void dot_tile(const typename Format::Bits* input, int64_t columns,
                                const float* band, int64_t pitch, float (*sums)[kMostRows],
                                int row) {
  Floats totals[Samples * Rows] = {};
  const auto add = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    Floats weights[Rows];
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) weights[i] = simd::load(band + i * pitch + column);
#pragma GCC unroll 4
    for (int sample = 0; sample < Samples; ++sample) {
      const Floats values = simd::load_as<Format>(input + sample * columns + column, count);
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i)
        totals[sample * Rows + i] = simd::fma(values, weights[i], totals[sample * Rows + i]);
    }
  };
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) add(column, kLanes);
  if (column < columns) add(column, columns - column);
#pragma GCC unroll 16
  for (int i = 0; i < Samples * Rows; ++i) sums[i / Rows][row + i % Rows] = simd::total(totals[i]);
}

template <class Format>
void multiply_share(const Product& product, const Entries& entries, Range samples, Range rows,
                    float* dense) {
  const Weight& weight = product.weight;
  const int64_t pitch = band_pitch(weight), columns = weight.columns;
  const auto* input = static_cast<const Format::Bits*>(product.input);
  float bias[kMostRows] = {};
  if (product.bias) widen(weight.dtype, product.bias, rows.first, rows.size(), bias);
  for (int64_t sample = samples.first, count; sample < samples.end; sample += count) {
    count = std::bit_floor<uint64_t>(std::min<int64_t>(kTileSamples, samples.end - sample));
    float sums[kTileSamples][kMostRows];
    for (int row = 0; row < rows.size(); row += kBandRows) {
      const int height = std::bit_ceil<unsigned>(rows_in_band(weight, rows.first + row));
      // A band that is used once takes the place of the last, which is still in the cache.
      float* band = dense + (count == samples.size() ? 0 : row * pitch);
      if (sample == samples.first) {
        decode_band(weight, entries, rows.first + row, band);
        for (int i = 0; i < height; ++i) simd::store(band + i * pitch + columns, Floats{});
      }
      with_width<kTileSamples>(count, [&](auto count) {
        with_width<kBandRows>(height, [&](auto height) {
          dot_tile<Format, count(), height()>(input + sample * columns, columns, band, pitch, sums,
                                              row);
        });
      });
    }
    for (int i = 0; i < count; ++i) {
      for (int row = 0; row < rows.size(); ++row) sums[i][row] += bias[row];
      narrow(weight.dtype, sums[i], rows.size(), product.output,
             (sample + i) * weight.rows + rows.first);
    }
  }
}

Split split(const Product& product) {
  const Weight& weight = product.weight;
  return {
      {0, product.batch}, kTileSamples, weight.rows, kBandRows, [&](int64_t samples, int64_t rows) {
        const double bands = ceil_div(rows, kBandRows), vectors = ceil_div(weight.columns, kLanes);
        const double decoding = 1.5 * bands + 0.6 * rows * ceil_div(weight.unit_columns, kLanes);
        return weight.units * decoding + 60 * bands + vectors * rows +
               samples * (vectors * (0.7 * rows + 0.5) + 8 * rows + 30);
      }};
}

double bands_cycles(const Product& product) {
  if (product.weight.rows > kMostRows) return INFINITY;
  return Entries::cycles(product.weight) + split(product).cycles();
}

}  // namespace

double narrow_cycles(const Product& product, const Convolution& convolution) {
  return convolution.is_linear() ? std::min(dots_cycles(product), bands_cycles(product)) : INFINITY;
}

void multiply_narrow(Context& context, const Product& product) {
  if (dots_cycles(product) < bands_cycles(product)) return multiply_by_dots(context, product);
  const Weight& weight = product.weight;
  const Entries entries(context, weight, vector_width(weight));
  const Split shares = split(product);
  const bool once = shares.most_samples() <= 2;
  const int64_t rows = once ? kBandRows : round_up(shares.most_rows(), kBandRows);
  shares.run(context, rows * band_pitch(weight), [&](Range samples, Range rows, float* dense) {
    simd::with_format(weight.dtype, [&]<class Format>(Format) {
      multiply_share<Format>(product, entries, samples, rows, dense);
    });
  });
}

}  // namespace compresslib::codebook
