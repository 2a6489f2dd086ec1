// Tables of floats, read one code at a time, for codebooks too large to shuffle.
//
// Gathers are no faster than these loads, and on many processors far slower. Tables of integers
// take up to twice as long on Zen 3.
#pragma once

#include "cpu/bytes.h"
#include "cpu/codebook_table_products.h"

namespace compresslib::codebook::table {

template <int Size>
class FloatTables {
 public:
  static constexpr int kSize = Size, kChunkUnits = 4096 / Size;  // half of a small L1 cache
  static constexpr bool kInterleaved = false;
  using Code = std::conditional_t<(Size > 256), uint16_t, uint8_t>;

  static constexpr double kTileCycles = (Size > 256 ? 0.65 : 0.6) * kTileRows;
  static constexpr double kRoundingCycles = 0.5 * Size / kLanes;

  // What the tables of one product share.
  struct Source : Fields<Size> {
    using Fields<Size>::Fields;
    float coarse_limit(const float*) const { return INFINITY; }
  };

  FloatTables(const Source& source) : source_(source) {}

  // Never fails, since floats hold any product.
  bool build(const float* input, int /*first_unit*/, int units, float /*coarse_limit*/) {
    units_ = units;
    source_.multiply(input, units, [&](int vector, Floats products) {
      simd::store(entries_ + vector * kLanes, products);
    });
    return true;
  }

  double variance() const { return 0; }

  // Adds the chunk's part to the sums of `tiles` tiles, whose codes lie `stride` apart.
  void add(const Code* codes, int64_t stride, int64_t tiles, Floats* sums) const {
    for (auto* totals = reinterpret_cast<float*>(sums); tiles;
         --tiles, codes += stride, totals += kTileRows) {
      const Code* upcoming = codes + (tiles > 2 ? 2 * stride : 0);
      if (units_ == kChunkUnits) {
        look_up(codes, upcoming, std::integral_constant<int, kChunkUnits>{}, totals);
      } else {
        look_up(codes, upcoming, units_, totals);
      }
    }
  }

 private:
  static constexpr int kRows = 8;  // whose sums stay in registers

  template <class Count>
  [[gnu::noinline]] void look_up(const Code* codes, const Code* upcoming, Count count,
                                 float* totals) const {
    const int units = count;
    for (const Code* end = codes + kTileRows; codes != end; codes += kRows, totals += kRows) {
      for (int line = 0; line < 2; ++line, upcoming += 64 / sizeof(Code))
        __builtin_prefetch(upcoming);
      // Volatile, or the compiler moves the sums as a vector, which is slower.
      volatile float* stored = totals;
      float sums[kRows];
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) sums[row] = stored[row];
#pragma GCC unroll 16
      for (int unit = 0; unit < units; ++unit) {
        for_each_code<kRows>(codes + unit * kTileRows, Size - 1, [&](int row, int64_t code) {
          simd::keep_in_register(sums[row] += entries_[unit * Size + code]);
        });
      }
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) stored[row] = sums[row];
    }
  }

  const Source& source_;
  int units_;
  alignas(64) float entries_[kChunkUnits * Size];
};

}  // namespace compresslib::codebook::table
