// One sample at a time, with AVX-512 VBMI: the input's products with every centroid are rounded to
// integers and cut into planes of bytes, and two byte permutes look up a plane for 64 rows.
//
// Each chunk of units has its own scale, so an outlier coarsens only the products beside it.
#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/codebook.h"

namespace compresslib::codebook {

#ifdef __AVX512F__
namespace {

#define WITH_VBMI [[gnu::target("avx512vbmi")]]

using Shorts = uint16_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Bytes = uint8_t __attribute__((vector_size(64)));

constexpr int kChunkUnits = 16;

// Tables of `Size` entries in `Planes` planes, for a chunk of units.
template <int Size, int Planes>
class Tables {
 public:
  // by_column is the entries as [column][entry]. False if a product is not finite.
  WITH_VBMI bool build(const float* by_column, const float* input, int units, int unit_columns) {
    constexpr int kVectors = Size / kLanes;
    Floats products[kChunkUnits][kVectors];
    Words largest{};
    for (int unit = 0; unit < units; ++unit) {
      Floats sums[kVectors] = {};
      for (int column = 0; column < unit_columns; ++column) {
        const float value = *input++;
#pragma GCC unroll 16
        for (int i = 0; i < kVectors; ++i)
          sums[i] += value * simd::load(by_column + column * Size + i * kLanes);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        products[unit][i] = sums[i];
        const Words size = Words(sums[i]) & INT32_MAX;  // as bits, NaN is the largest of all
        largest = size > largest ? size : largest;
      }
    }
    uint32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, largest[lane]);
    const float peak = std::bit_cast<float>(bits);
    if (!std::isfinite(peak)) return false;
    units_ = units;
    step_ = std::max(peak / (kZero - 2), std::numeric_limits<float>::min());

    Bytes by_plane;
    for (int byte = 0; byte < 64; ++byte) by_plane[byte] = byte % 16 * 4 + byte / 16;
    const float inverse = 1 / step_;
    for (int unit = 0; unit < units; ++unit) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        // Adding 2^23 rounds, and leaves the integer in the low bits.
        const Bytes bytes =
            __builtin_shuffle(Bytes(products[unit][i] * inverse + (0x1p23f + kZero)), by_plane);
        for (int plane = 0; plane < Planes; ++plane) {
          std::memcpy(planes_[unit][plane] + i * kLanes,
                      reinterpret_cast<const char*>(&bytes) + plane * kLanes, kLanes);
        }
      }
    }
    return true;
  }

  // Adds the chunk's part of a tile's sums, in which lane i of vector j is row 4 i + j.
  WITH_VBMI void add(const uint8_t* codes, const uint8_t* next_codes, Floats* sums) const {
    Shorts both[Planes] = {}, odd[Planes] = {};
    for (int unit = 0; unit < units_; ++unit) {
      __builtin_prefetch(next_codes + unit * kTileRows);
      const __m512i indices = _mm512_loadu_si512(codes + unit * kTileRows);
      const __mmask64 upper = _mm512_movepi8_mask(indices), lower = _knot_mask64(upper);
#pragma GCC unroll 3
      for (int plane = 0; plane < Planes; ++plane) {
        const auto* table = reinterpret_cast<const __m512i*>(planes_[unit][plane]);
        __m512i bytes;
        if constexpr (Size == 128) {
          bytes = _mm512_permutex2var_epi8(table[0], indices, table[1]);
        } else {
          // Lanes that the first permute skips keep their index for the second.
          bytes = _mm512_mask2_permutex2var_epi8(table[0], indices, lower, table[1]);
          bytes = _mm512_mask2_permutex2var_epi8(table[2], bytes, upper, table[3]);
        }
        both[plane] += Shorts(bytes);
        odd[plane] += Shorts(bytes) >> 8;
      }
    }
    Words totals[4] = {};
#pragma GCC unroll 3
    for (int plane = 0; plane < Planes; ++plane) {
      const Words halves[2] = {Words(both[plane] - (odd[plane] << 8)), Words(odd[plane])};
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j)
        totals[j] += (j < 2 ? halves[j] & 0xffff : halves[j - 2] >> 16) << 8 * plane;
    }
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      sums[j] += __builtin_convertvector(simd::Ints(totals[j]) - units_ * kZero, Floats) * step_;
    }
  }

 private:
  static constexpr int kZero = Planes == 2 ? 1 << 15 : 1 << 22;

  alignas(64) uint8_t planes_[kChunkUnits][Planes][Size];
  int units_;
  float step_;
};

// Adds one sample's products with a range of chunks to its sums.
template <int Size, int Planes>
WITH_VBMI bool add_chunks(const Weight& weight, const float* by_column, const float* input,
                          int64_t first_chunk, int64_t end_chunk, float* sums) {
  Tables<Size, Planes> tables;
  const auto* codes = static_cast<const uint8_t*>(weight.codes);
  const int64_t tiles = weight.tiles(), tile_bytes = int64_t{weight.units} * kTileRows;
  for (int unit = first_chunk * kChunkUnits; unit < end_chunk * kChunkUnits; unit += kChunkUnits) {
    const int units = std::min(kChunkUnits, weight.units - unit);
    if (!tables.build(by_column, input + unit * weight.unit_columns, units, weight.unit_columns))
      return false;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const uint8_t* chunk = codes + unit * kTileRows;
      tables.add(chunk + tile * tile_bytes, chunk + std::min(tile + 2, tiles - 1) * tile_bytes,
                 reinterpret_cast<Floats*>(sums + tile * kTileRows));
    }
  }
  return true;
}

// Two planes keep errors near 5e-5 of the output, unless a few entries are far larger than the
// rest.
bool needs_three_planes(const Weight& weight, const Entries& entries) {
  float squares[256];
  const int count = weight.codes_per_unit == 1 ? weight.centroids : entries.count;
  for (int entry = 0; entry < count; ++entry) {
    const float* values = entries.values + entry * entries.pitch;
    squares[entry] = std::inner_product(values, values + entries.pitch, values, 0.f);
  }
  const float largest = *std::max_element(squares, squares + count);
  return 2 * std::count_if(squares, squares + count,
                           [&](float square) { return 16 * square < largest; }) >
         count;
}

int table_size(const Weight& weight) {
  return weight.codes_per_unit == 1 && weight.centroids <= 128 ? 128 : 256;
}

}  // namespace

double table_cycles(const Product& product) {
  const Weight& weight = product.weight;
  if (weight.wide() || !__builtin_cpu_supports("avx512vbmi")) return INFINITY;
  const double unit_cycles = 9. * weight.tiles() + 8 * weight.unit_columns + 60;
  return product.batch * (weight.units * unit_cycles * table_size(weight) / 256 + 3 * weight.rows);
}

bool multiply_by_table(Context& context, const Product& product) {
  const Weight& weight = product.weight;
  const Entries entries(context, weight, 1);
  const int size = table_size(weight);
  float* by_column = context.scratch<float>(weight.unit_columns * size);
  for (int entry = 0; entry < size; ++entry) {
    for (int column = 0; column < weight.unit_columns; ++column) {
      by_column[column * size + entry] = entries.values[entry * entries.pitch + column];
    }
  }
  const bool three = needs_three_planes(weight, entries);
  const auto add = size == 128 ? (three ? add_chunks<128, 3> : add_chunks<128, 2>)
                               : (three ? add_chunks<256, 3> : add_chunks<256, 2>);
  const float* scales = as_floats(context, weight.dtype, weight.scales, weight.rows);
  const float* bias = as_floats(context, weight.dtype, product.bias, weight.rows);

  // Workers share out the chunks, so that no table is built twice, and take the samples in rounds.
  constexpr int64_t kRoundSamples = 8;
  const int64_t chunks = ceil_div(weight.units, kChunkUnits), rows = weight.tiles() * kTileRows;
  const int64_t columns = int64_t{weight.units} * weight.unit_columns,
                most = std::min(product.batch, kRoundSamples);
  const int workers = worker_count(chunks, table_cycles(product) * most / product.batch);
  float* sums = context.scratch<float>(workers * most * rows);
  float* inputs = context.scratch<float>(most * columns);
  std::fill_n(inputs, most * columns, 0.f);
  std::atomic<bool> finite = true;
  for (int64_t first = 0; first < product.batch; first += kRoundSamples) {
    const int samples = std::min(kRoundSamples, product.batch - first);
    for (int sample = 0; sample < samples; ++sample) {
      widen(weight.dtype, product.input, (first + sample) * weight.columns, weight.columns,
            inputs + sample * columns);
    }
    share_out(workers, chunks, [&](int worker, int64_t begin, int64_t end) {
      for (int sample = 0; sample < samples; ++sample) {
        float* own_sums = sums + (sample * workers + worker) * rows;
        std::fill_n(own_sums, rows, 0.f);
        if (!add(weight, by_column, inputs + sample * columns, begin, end, own_sums))
          finite = false;
      }
    });
    if (!finite) return false;
    share_out(worker_count(samples, double(samples) * workers * rows), samples,
              [&](int, int64_t begin, int64_t end) {
                for (int64_t sample = begin; sample < end; ++sample) {
                  float* totals = sums + sample * workers * rows;
                  for (int64_t row = 0; row < rows; row += kTileRows) {
                    float tile[kTileRows] = {};
                    for (int worker = 0; worker < workers; ++worker) {
                      for (int i = 0; i < kTileRows; ++i)
                        tile[i] += totals[worker * rows + row + i];
                    }
                    for (int i = 0; i < kLanes; ++i) {
                      for (int j = 0; j < 4; ++j) totals[row + 4 * i + j] = tile[j * kLanes + i];
                    }
                  }
                  write_outputs(product, scales, bias, first + sample, 0, weight.rows, totals);
                }
              });
  }
  return true;
}
#else
double table_cycles(const Product&) { return INFINITY; }
bool multiply_by_table(Context&, const Product&) { return false; }
#endif

}  // namespace compresslib::codebook
