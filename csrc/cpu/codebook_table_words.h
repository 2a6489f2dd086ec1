// Tables of 32-bit integers, read one code at a time, for codebooks too large to shuffle.
//
// Gathers are no faster than these loads, and on many processors far slower. Integers add in one
// instruction with their load, which floats at an indexed address do not on Intel's.
#pragma once

#include "cpu/codebook_table_products.h"

namespace compresslib::codebook::table {

template <int Size>
class WordTables {
 public:
  static constexpr int kSize = Size, kChunkUnits = 4096 / Size;  // half of a small L1 cache
  static constexpr bool kInterleaved = false;
  using Code = std::conditional_t<(Size > 256), uint16_t, uint8_t>;

  static constexpr double kTileCycles = (Size > 256 ? 0.78 : 0.6) * kTileRows;
  static constexpr double kRoundingCycles = 0.7 * Size / kLanes;

  // What the tables of one product share.
  struct Source : Fields<Size> {
    Source(Context& context, const Weight& weight)
        : Fields<Size>(context, weight),
          units(weight.units),
          peaks(context.scratch<float>(this->columns)) {
      for (int column = 0; column < this->columns; ++column) {
        Words sizes{};
        for (int entry = 0; entry < Size; entry += kLanes)
          sizes = larger_size(sizes, simd::load(this->values + column * Size + entry));
        peaks[column] = largest_lane(sizes);
      }
    }

    // These tables have one precision, which is fine enough for any product.
    float coarse_limit(const float*) const { return INFINITY; }

    int units;     // of a row
    float* peaks;  // of each column
  };

  WordTables(const Source& source) : source_(source) {}

  // False if a product is not finite.
  bool build(const float* input, int /*first_unit*/, int units, float /*coarse_limit*/) {
    // With 30 bits, a bound on the sums serves as well as the largest of them.
    float peak = 0;
    for (int unit = 0; unit < units; ++unit) {
      float bound = 0;
      for (int column = 0; column < source_.columns; ++column)
        bound += std::abs(input[unit * source_.columns + column]) * source_.peaks[column];
      peak += bound;
    }
    if (!std::isfinite(peak)) return false;
    units_ = units;
    step_ = step_for(peak, 0x1p30f);
    const float inverse = 1 / step_;
    if (!peak) step_ = 0;
    source_.multiply(input, units, [&](int vector, Floats products) {
      const auto integers = __builtin_convertvector(products * inverse, simd::Ints);
      std::memcpy(entries_ + vector * kLanes, &integers, sizeof(integers));
    });
    return true;
  }

  // Of the error that truncating adds to a sum. Equal inputs truncate alike, so this is enough for
  // four deviations to cover every unit of a row losing a whole step.
  double variance() const { return double{step_} * step_ * units_ * source_.units / 16; }

  // Adds the chunk's part to the sums of `tiles` tiles, whose codes lie `stride` apart.
  void add(const Code* codes, int64_t stride, int64_t tiles, Floats* sums) const {
    for (; tiles; --tiles, codes += stride) {
      const Code* upcoming = codes + (tiles > 2 ? 2 * stride : 0);
      alignas(64) int32_t totals[kTileRows];
      if (units_ == kChunkUnits) {
        look_up(codes, upcoming, std::integral_constant<int, kChunkUnits>{}, totals);
      } else {
        look_up(codes, upcoming, units_, totals);
      }
      for (int row = 0; row < kTileRows; row += kLanes) {
        simd::Ints integers;
        std::memcpy(&integers, totals + row, sizeof(integers));
        *sums++ += __builtin_convertvector(integers, Floats) * step_;
      }
    }
  }

 private:
  static constexpr int kRows = 8;  // whose sums stay in registers

  template <class Count>
  [[gnu::noinline]] void look_up(const Code* codes, const Code* upcoming, Count count,
                                 int32_t* totals) const {
    const int units = count;
    for (const Code* end = codes + kTileRows; codes != end; codes += kRows, totals += kRows) {
      for (int line = 0; line < 2; ++line, upcoming += 64 / sizeof(Code))
        __builtin_prefetch(upcoming);
      int32_t sums[kRows] = {};
#pragma GCC unroll 16
      for (int unit = 0; unit < units; ++unit) {
#pragma GCC unroll 8
        for (int row = 0; row < kRows; row += 2) {
          uint64_t first, second;
          split(codes + unit * kTileRows + row, first, second);
          sums[row] += entries_[unit * Size + first];
          sums[row + 1] += entries_[unit * Size + second];
          // Or the compiler regroups the additions, and runs out of registers.
          asm("" : "+r"(sums[row]), "+r"(sums[row + 1]));
        }
      }
      // Volatile, or the compiler gathers them into a vector, which is slower.
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) static_cast<volatile int32_t*>(totals)[row] = sums[row];
    }
  }

  // One load for two codes, as loads are what runs short.
  static void split(const Code* codes, uint64_t& first, uint64_t& second) {
    constexpr int kBits = 8 * sizeof(Code);
    std::conditional_t<(kBits > 8), uint32_t, uint16_t> pair;
    std::memcpy(&pair, codes, sizeof(pair));
    uint64_t both = pair & ((Size - 1) << kBits | (Size - 1));
    asm("" : "+r"(both));
    first = Code(both);
    second = both >> kBits;
  }

  const Source& source_;
  int units_;
  float step_;
  alignas(64) int32_t entries_[kChunkUnits * Size];
};

}  // namespace compresslib::codebook::table
