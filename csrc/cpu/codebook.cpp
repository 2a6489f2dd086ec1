// Decoding and its gradient.
#include "cpu/codebook.h"

#include <numeric>
#include <utility>

#include "cpu/codebook_bands.h"

namespace compresslib::codebook {
namespace {

void deal_in_three(const float* __restrict values, int64_t count, float* __restrict first,
                   float* __restrict second, float* __restrict third) {
  for (int64_t i = 0; i < count; ++i) {
    first[i] = values[3 * i];
    second[i] = values[3 * i + 1];
    third[i] = values[3 * i + 2];
  }
}

// From (channels, taps) to (taps, channels). Returns where the result is: `row` or `spare`.
const float* transpose_row(float* row, int channels, int taps, float* spare) {
  if (taps == 1 || channels == 1) return row;
  if (taps == 9) {
    // The compiler vectorises a stride of 3 but not of 9, so take the window's axes one at a time.
    const int64_t third = 3 * channels;
    deal_in_three(row, third, spare, spare + third, spare + 2 * third);
    for (int x = 0; x < 3; ++x) {
      float* target = row + x * channels;
      deal_in_three(spare + x * third, channels, target, target + third, target + 2 * third);
    }
    return row;
  }
  for (int tap = 0; tap < taps; ++tap) {
    for (int channel = 0; channel < channels; ++channel) {
      spare[tap * channels + channel] = row[channel * taps + tap];
    }
  }
  return spare;
}

// Adds the band's scaled gradient to `sums`, which is laid out like the entries, and finds each
// row's dot product with its entries. What runs past a unit lands in the padding of both.
template <int Width, class Code>
void add_band(const Weight& weight, const Entries entries, const Code* codes, const float* scales,
              const float* band, float* sums, float* dots) {
  using Vector = typename VectorOf<Width>::Type;
  const int64_t pitch = band_pitch(weight);
  const int units = weight.units, unit_columns = weight.unit_columns;
  float row_scales[kBandRows];
  std::copy_n(scales, kBandRows, row_scales);
  Vector products[kBandRows] = {};
  for (int unit = 0; unit < units; ++unit, codes += kTileRows, band += unit_columns) {
#pragma GCC unroll 4
    for (int row = 0; row < kBandRows; ++row) {
      const int64_t entry = entries.index(codes[row]) * entries.pitch;
      for (int column = 0; column < (Width < kLanes ? 1 : unit_columns); column += Width) {
        const Vector gradient = *reinterpret_cast<const Vector*>(band + row * pitch + column);
        products[row] +=
            gradient * *reinterpret_cast<const Vector*>(entries.values + entry + column);
        *reinterpret_cast<Vector*>(sums + entry + column) += gradient * row_scales[row];
      }
    }
  }
  float lanes[kBandRows][Width];
  std::memcpy(lanes, products, sizeof(lanes));
  for (int row = 0; row < kBandRows; ++row)
    dots[row] = std::accumulate(lanes[row], lanes[row] + Width, 0.f);
}

}  // namespace

void widen(Dtype dtype, const void* array, int64_t first, int64_t count, float* floats) {
  simd::with_format(dtype, [&]<class Format>(Format) {
    simd::widen_run<Format>(static_cast<const Format::Bits*>(array) + first, count, floats);
  });
}

void narrow(Dtype dtype, const float* floats, int64_t count, void* array, int64_t first) {
  simd::with_format(dtype, [&]<class Format>(Format) {
    auto* target = static_cast<Format::Bits*>(array) + first;
    for (int64_t done = 0; done < count; done += kLanes) {
      const Floats values = simd::load_as<simd::Single>(floats + done, count - done);
      simd::store_as<Format>(target + done, values, count - done);
    }
  });
}

const float* as_floats(Context& context, Dtype dtype, const void* array, int64_t count) {
  if (dtype == Dtype::float32 || !array) return static_cast<const float*>(array);
  float* floats = context.scratch<float>(count);
  widen(dtype, array, 0, count, floats);
  return floats;
}

Entries::Entries(Context& context, const Weight& weight, int width)
    : count(weight.entries()),
      pitch(round_up(weight.unit_columns, width)),
      values(as_floats(context, weight.dtype, weight.codebook, weight.centroids * weight.block)) {
  const bool aligned = reinterpret_cast<uintptr_t>(values) % 64 == 0;
  if (pitch == weight.block && count == weight.centroids && aligned) return;
  // Each copy runs over with zeros, into the padding and into what the next copy writes.
  const auto copy = simd::widen_vectors<simd::Single>;
  const int64_t block = weight.block, floats = int64_t{count} * pitch;
  float* padded = context.scratch<float>(floats + kLanes);
  if (weight.codes_per_unit > 1) {
    const int64_t half = weight.unit_columns / 2;
    float* halves = context.scratch<float>(16 * half + kLanes);
    for (int entry = 0; entry < 16; ++entry) {
      for (int place = 0; place < weight.codes_per_unit / 2; ++place)
        copy(values + weight.centroid(entry, place) * block, block,
             halves + entry * half + place * block);
    }
    std::fill_n(padded, floats, 0.f);
    for (int64_t entry = 0; entry < 256; ++entry) {
      copy(halves + entry % 16 * half, half, padded + entry * pitch);
      copy(halves + entry / 16 * half, half, padded + entry * pitch + half);
    }
  } else {
    const int64_t period = weight.code_mask + 1, done = pitch == block ? weight.centroids : 0;
    std::copy_n(values, done * block, padded);
    for (int64_t entry = done; entry < period; ++entry)
      copy(values + weight.centroid(entry, 0) * block, block, padded + entry * pitch);
    for (int64_t entry = period; entry < count; entry *= 2)
      std::copy_n(padded, entry * pitch, padded + entry * pitch);
  }
  values = padded;
}

Finish::Finish(Context& context, const Product& product) {
  const Weight& weight = product.weight;
  const int64_t rows = weight.tiles() * kTileRows + kLanes;
  scales = context.scratch<float>(2 * rows);
  bias = scales + rows;
  widen(weight.dtype, weight.scales, 0, weight.rows, scales);
  if (product.bias) widen(weight.dtype, product.bias, 0, weight.rows, bias);
  std::fill(scales + weight.rows, bias, 0.f);
  std::fill(product.bias ? bias + weight.rows : bias, bias + rows, 0.f);
}

void decode_band(const Weight& weight, const Entries& entries, int64_t first_row, float* band) {
  const int rows = rows_in_band(weight, first_row);
  float scales[kBandRows] = {};
  widen(weight.dtype, weight.scales, first_row, rows, scales);
  with_codes(weight, [&](const auto* codes) {
    with_width(vector_width(weight), [&](auto width) {
      with_width<kBandRows>(std::bit_ceil<unsigned>(rows), [&](auto rows) {
        decode_rows<width(), rows()>(weight, entries, codes + weight.offset(first_row, 0), scales,
                                     band);
      });
    });
  });
}

void decode(Context& context, const Weight& weight, int taps, void* dense) {
  const Entries entries(context, weight, vector_width(weight));
  const int64_t bands = ceil_div(weight.rows, kBandRows), pitch = band_pitch(weight);
  const int workers = worker_count(bands, 0.5 * weight.rows * weight.columns);
  float* buffers = context.scratch<float>(workers * (kBandRows + 1) * pitch);
  share_out(workers, bands, [&](int worker, int64_t begin, int64_t end) {
    float* band = buffers + worker * (kBandRows + 1) * pitch;
    float* spare = band + kBandRows * pitch;
    for (int64_t first = begin * kBandRows; first < end * kBandRows; first += kBandRows) {
      decode_band(weight, entries, first, band);
      for (int row = 0; row < rows_in_band(weight, first); ++row) {
        const float* values = transpose_row(band + row * pitch, weight.columns / taps, taps, spare);
        narrow(weight.dtype, values, weight.columns, dense, (first + row) * weight.columns);
      }
    }
  });
}

void gradient(Context& context, const Weight& weight, const void* dense_gradient,
              void* codebook_gradient, void* scales_gradient) {
  const int width = vector_width(weight);
  const Entries entries(context, weight, width);
  const int64_t bands = ceil_div(weight.rows, kBandRows), pitch = band_pitch(weight);
  const int64_t values = round_up(int64_t{entries.count} * entries.pitch, 16);
  const int workers = worker_count(std::min(bands, weight.rows * weight.columns / values),
                                   0.5 * weight.rows * weight.columns);
  // Each worker has its own sums, which it moves to float64 before they grow long.
  const int64_t bands_to_move = ceil_div(64 * entries.count, kBandRows * weight.units + 1);
  const int64_t floats = kBandRows * pitch + values;
  float* buffers = context.scratch<float>(workers * floats);
  double* totals = context.scratch<double>(workers * values);
  share_out(workers, bands, [&](int worker, int64_t begin, int64_t end) {
    float* band = buffers + worker * floats;
    float* sums = band + kBandRows * pitch;
    double* own_totals = totals + worker * values;
    std::fill_n(band, floats, 0.f);
    std::fill_n(own_totals, values, 0.);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = index * kBandRows;
      const int rows = rows_in_band(weight, first);
      float scales[kBandRows] = {}, dots[kBandRows];
      widen(weight.dtype, weight.scales, first, rows, scales);
      for (int row = 0; row < rows; ++row) {
        widen(weight.dtype, dense_gradient, (first + row) * weight.columns, weight.columns,
              band + row * pitch);
      }
      std::fill(band + rows * pitch, sums, 0.f);
      with_codes(weight, [&](const auto* codes) {
        with_width(width, [&](auto width) {
          add_band<width()>(weight, entries, codes + weight.offset(first, 0), scales, band, sums,
                            dots);
        });
      });
      narrow(weight.dtype, dots, rows, scales_gradient, first);
      if ((end - 1 - index) % bands_to_move) continue;
      for (int64_t value = 0; value < values; ++value)
        own_totals[value] += std::exchange(sums[value], 0.f);
    }
  });

  for (int worker = 1; worker < workers; ++worker) {
    for (int64_t value = 0; value < values; ++value)
      totals[value] += totals[worker * values + value];
  }
  float* result = context.scratch<float>(weight.centroids * weight.block);
  std::fill_n(result, weight.centroids * weight.block, 0.f);
  for (int entry = 0; entry < entries.count; ++entry) {
    for (int place = 0; place < weight.codes_per_unit; ++place) {
      float* centroid = result + weight.centroid(entry, place) * weight.block;
      const double* terms = totals + entry * entries.pitch + place * weight.block;
      for (int column = 0; column < weight.block; ++column) centroid[column] += terms[column];
    }
  }
  narrow(weight.dtype, result, weight.centroids * weight.block, codebook_gradient, 0);
}

}  // namespace compresslib::codebook
