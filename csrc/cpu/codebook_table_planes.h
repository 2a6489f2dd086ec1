// Tables of 16-bit or 24-bit integers, cut into planes of bytes so that shuffles can look them up
// for a whole vector of rows.
#pragma once

#include "cpu/codebook_table_products.h"
#include "cpu/codebook_table_shuffles.h"

namespace compresslib::codebook::table {

// Byte `plane` of each word of four vectors, in order.
[[gnu::always_inline]] inline Words plane_of(const Words* words, int plane) {
  const auto halve = [](Words a, Words b, bool odd) {
    return odd ? alternate<1>(a, b) : alternate<0>(a, b);
  };
  const auto grouped = [&](int i) { return Words(transpose_bytes(Bytes(words[i]))); };
  return halve(halve(grouped(0), grouped(1), plane & 1), halve(grouped(2), grouped(3), plane & 1),
               plane & 2);
}

template <class Method>
class PlaneTables {
 public:
  static constexpr int kSize = Method::kSize, kChunkUnits = kSize > 256 ? 16 : 32;
  // Lane i of the j-th of four vectors of sums is row 4 i + j.
  static constexpr bool kInterleaved = true;
  using Code = typename Method::Code;

  static constexpr int kUnitFields = Fields<kSize>::kPerUnit;
  // With a third plane now and then.
  static constexpr double kTileCycles = 1.1 * Method::kCycles * kUnitFields * kTileRows / kBytes;
  static constexpr double kRoundingCycles = 2.5 * kUnitFields * kSize / kLanes;

  // What the tables of one product share.
  struct Source : Fields<kSize> {
    Source(Context& context, const Weight& weight)
        : Fields<kSize>(context, weight),
          sample_columns(weight.columns),
          gain(kMostPeak * slack(weight.dtype) * typical_norm(weight) / weight.columns) {}

    // From a sample of the codes, since a codebook's large entries are mostly its rare ones.
    float typical_norm(const Weight& weight) const {
      float squares[kSize] = {};
      for (int column = 0; column < this->columns; ++column) {
        const float* values = this->values + column * kSize;
        for (int entry = 0; entry < kSize; ++entry) squares[entry] += values[entry] * values[entry];
      }
      constexpr int kProbes = 4, kProbeRows = 32;
      const int rows = std::min<int64_t>(weight.rows, kProbeRows);
      float total = 0;
      for (int probe = 0; probe < kProbes; ++probe) {
        const Code* codes =
            static_cast<const Code*>(weight.codes) +
            weight.offset((weight.rows - rows) * probe / kProbes / kProbeRows * kProbeRows,
                          weight.units * probe / kProbes);
        for (int row = 0; row < rows; ++row) total += std::sqrt(squares[codes[row] % kSize]);
      }
      return total / (kProbes * rows);
    }

    // The largest product for which two planes are enough, given a sample padded with zeros.
    float coarse_limit(const float* sample) const {
      Floats sizes{};
      for (int column = 0; column < sample_columns; column += kLanes)
        sizes += Floats(Words(simd::load(sample + column)) & INT32_MAX);
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += sizes[lane];
      return gain * total;
    }

    int sample_columns;
    float gain;  // from a sample's total size to its coarse limit
  };

  PlaneTables(const Source& source) : source_(source) {}

  // False if a product is not finite.
  bool build(const float* input, int first_unit, int units, float coarse_limit) {
    const int fields = units * kUnitFields;
    Floats products[kChunkEntries / kLanes];
    Words sizes{};
    source_.multiply(input, fields, [&](int vector, Floats values) {
      products[vector] = values;
      sizes = larger_size(sizes, values);
    });
    const float peak = largest_lane(sizes);
    if (!std::isfinite(peak)) return false;
    units_ = units;
    fine_ = peak > coarse_limit;
    float dithers[kChunkUnits * kUnitFields];
    dither(first_unit * kUnitFields, fields, dithers);
    fine_ ? round<3>(products, dithers, fields, peak) : round<2>(products, dithers, fields, peak);
    if (!peak) step_ = 0;
    return true;
  }

  // Of the error that rounding adds to a sum.
  double variance() const { return double{step_} * step_ * units_ * kUnitFields / 12; }

  // Adds the chunk's part to the sums of `tiles` tiles, whose codes lie `stride` apart.
  void add(const Code* codes, int64_t stride, int64_t tiles, Floats* sums) const {
    fine_ ? add_tiles<3>(codes, stride, tiles, sums) : add_tiles<2>(codes, stride, tiles, sums);
  }

 private:
  static constexpr int kChunkEntries = kChunkUnits * kUnitFields * kSize;

  // Two planes round a product by 1e-5 of the chunk's largest, so outputs stay within about 1e-4
  // while that is at most this many times a typical one.
  static constexpr float kMostPeak = 20;

  static constexpr int zero(int planes) { return planes == 2 ? 1 << 15 : 1 << 22; }

  // Equal inputs would round alike, and their errors add up instead of averaging out. So each field
  // is shifted by its own fraction of a step, and the sums are shifted back.
  void dither(uint32_t first_field, int fields, float* dithers) {
    constexpr uint32_t kGoldenRatio = 0x9e3779b9;
    int32_t total = 0;
    for (int field = 0; field < kChunkUnits * kUnitFields; ++field) {
      const int32_t fraction = int32_t((first_field + field) * kGoldenRatio) >> 16;
      dithers[field] = fraction * 0x1p-16f;
      total += field < fields ? fraction : 0;
    }
    total_dither_ = total * 0x1p-16f;
  }

  template <int Planes>
  void round(const Floats* products, const float* dithers, int fields, float peak) {
    constexpr int kAtOnce = std::max(Method::kChain, kBytes) / kLanes;
    step_ = step_for(peak, zero(Planes) - 2);
    const float inverse = 1 / step_;
    for (int vector = 0; vector < fields * kSize / kLanes; vector += kAtOnce) {
      Words words[kAtOnce];
      // Adding 2^23 rounds, and leaves the integer in the low bits.
#pragma GCC unroll 32
      for (int i = 0; i < kAtOnce; ++i) {
        const float dither = dithers[unsigned(vector + i) * kLanes / kSize];
        words[i] = Words(products[vector + i] * inverse + dither + (0x1p23f + zero(Planes)));
      }
#pragma GCC unroll 32
      for (int i = kAtOnce - 1; i >= 0; --i) {
        if (i * kLanes % Method::kChain >= 16) words[i] ^= words[i - 16 / kLanes];
      }
#pragma GCC unroll 24
      for (int i = 0; i < kAtOnce / 4 * Planes; ++i) {
        const int first = i / Planes * 4, plane = i % Planes;
        const Words bytes = plane_of(words + first, plane);
        std::memcpy(planes_ + plane * kPitch + (vector + first) * kLanes, &bytes, sizeof(bytes));
      }
    }
  }

  template <int Planes>
  void add_tiles(const Code* codes, int64_t stride, int64_t tiles, Floats* sums) const {
    constexpr int kWays = kBytes == kTileRows || Planes == 2 ? 2 : 1;  // as the registers allow
    if constexpr (kBytes == kTileRows) {
      for (; tiles >= kWays; tiles -= kWays, codes += kWays * stride, sums += 4 * kWays)
        add_rows<kWays, Planes>(codes, stride, tiles > kWays ? kWays * stride : 0, sums);
      if (tiles) add_rows<1, Planes>(codes, 0, 0, sums);
    } else {
      for (; tiles; --tiles, codes += stride) {
        for (int row = 0; row < kTileRows; row += kWays * kBytes, sums += 4 * kWays)
          add_rows<kWays, Planes>(codes + row, kBytes, tiles > 2 ? 2 * stride : 0, sums);
      }
    }
  }

  // Takes vectors of codes that lie `stride` apart, and prefetches those `ahead` of them.
  template <int Ways, int Planes>
  [[gnu::always_inline]] void add_rows(const Code* codes, int64_t stride, int64_t ahead,
                                       Floats* sums) const {
    // Even bytes carry into odd ones, which is undone below: cheaper than masking each time.
    BytePairs both[Ways][Planes] = {}, odd[Ways][Planes] = {};
    const uint8_t* tables = planes_;
    for (const Code* end = codes + units_ * kTileRows; codes != end; codes += kTileRows) {
#pragma GCC unroll 8
      for (int line = 0; line < (kBytes == kTileRows ? Ways : 1) * int{sizeof(Code)}; ++line) {
        __builtin_prefetch(codes + ahead + line / sizeof(Code) * stride + line % sizeof(Code) * 32);
      }
#pragma GCC unroll 8
      for (int field = 0; field < kUnitFields; ++field) {
        Bytes found[Ways][Planes];
        Method::look_up(codes, stride, field, tables, kPitch, found);
        tables += kSize;
#pragma GCC unroll 8
        for (int i = 0; i < Ways * Planes; ++i) {
          const int way = i / Planes, plane = i % Planes;
          keep_in_register(both[way][plane] += BytePairs(found[way][plane]));
          keep_in_register(odd[way][plane] += BytePairs(found[way][plane]) >> 8);
        }
      }
    }
    const int offset = units_ * kUnitFields * zero(Planes);
#pragma GCC unroll 8
    for (int i = 0; i < Ways * 4; ++i) {
      const int way = i / 4, j = i % 4;
      Words total{};
#pragma GCC unroll 8
      for (int plane = 0; plane < Planes; ++plane) {
        const Words pairs =
            Words(j % 2 ? odd[way][plane] : both[way][plane] - (odd[way][plane] << 8));
        total += (j < 2 ? pairs & 0xffff : pairs >> 16) << 8 * plane;
      }
      sums[i] +=
          (__builtin_convertvector(simd::Ints(total) - offset, Floats) - total_dither_) * step_;
    }
  }

  // Not a multiple of the page size, at which planes would compete for the same sets of the cache.
  static constexpr int kPitch = kChunkEntries + 320;

  const Source& source_;
  int units_;
  bool fine_;  // with three planes
  float step_, total_dither_;
  alignas(64) uint8_t planes_[3 * kPitch];
};

}  // namespace compresslib::codebook::table
