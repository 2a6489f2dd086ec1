// What the codebook kernels share. They all work in float32.
#pragma once

#include <algorithm>
#include <cstring>

#include "api/codebook.h"
#include "cpu/formats.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace compresslib::codebook {

using simd::Floats;
using simd::kLanes;

// Between `count` floats and the values from `first` on in an array of any dtype.
void widen(Dtype, const void* array, int64_t first, int64_t count, float* floats);
void narrow(Dtype, const float* floats, int64_t count, void* array, int64_t first);

// A whole array as floats: itself, or a copy. Null stays null.
const float* as_floats(Context&, Dtype, const void* array, int64_t count);

// The values that each possible unit stands for, padded with zeros to a multiple of `width`.
struct Entries {
  Entries(Context&, const Weight&, int width);

  static double cycles(const Weight& weight) {
    const int copies = weight.codes_per_unit > 1 ? 2 : 1;
    return 2. * copies * weight.entries() * ceil_div(weight.unit_columns, kLanes);
  }

  // Always in bounds: there is an entry for every byte, and a power of two of them for wider units.
  int64_t index(uint8_t unit) const { return unit; }
  int64_t index(uint16_t unit) const { return unit & (count - 1); }

  int count, pitch;
  const float* values;
};

// Turns sums into outputs. The scales and the bias are padded with zeros, past the last tile.
struct Finish {
  Finish(Context&, const Product&);

  Floats rows(int64_t first, Floats sums) const {
    return simd::fma(sums, simd::load(scales + first), simd::load(bias + first));
  }
  Floats row(int64_t index, Floats sums) const {
    return simd::fma(sums, simd::splat(scales[index]), simd::splat(bias[index]));
  }

  // Writes the outputs of `count` rows from `first` on. Whole vectors of their sums are read.
  template <class Format>
  void write(int64_t first, int64_t count, const float* sums, Format::Bits* target) const {
    for (int64_t row = 0; row < count; row += kLanes)
      simd::store_as<Format>(target + row, rows(first + row, simd::load(sums + row)), count - row);
  }

  float *scales, *bias;
};

// Calls body(worker, begin, end) in parallel, on even shares of [0, count).
template <class Body>
void share_out(int workers, int64_t count, const Body& body) {
  parallel_for(workers, 1, [&](int64_t first, int64_t last) {
    for (int64_t worker = first; worker < last; ++worker) {
      body(worker, count * worker / workers, count * (worker + 1) / workers);
    }
  });
}

// Of handing work to other threads and waiting for them.
constexpr double kForkCycles = 12000;

// As many as have a task each, and enough work to pay for waking a thread.
inline int worker_count(int64_t tasks, double cycles) {
  const double most = std::min<double>(tasks, cycles / (1.25 * kForkCycles));
  return most < 2 ? 1 : std::min<double>(thread_count(), most);
}

// The time of work that divides evenly.
inline double shared_out(double cycles) {
  const int workers = worker_count(INT32_MAX, cycles);
  return workers > 1 ? kForkCycles + cycles / workers : cycles;
}

// Calls body with a std::integral_constant of `width`, a power of two up to kLanes.
template <int Most = kLanes, class Body>
void with_width(int width, const Body& body) {
  if constexpr (Most > 1) {
    if (width < Most) return with_width<Most / 2>(width, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Calls body with the codes, as an array of units.
template <class Body>
void with_codes(const Weight& weight, const Body& body) {
  if (weight.wide()) return body(static_cast<const uint16_t*>(weight.codes));
  body(static_cast<const uint8_t*>(weight.codes));
}

// Calls take(i, code) with `Count` neighbouring codes, of which wide ones are masked. Up to eight
// bytes of them share a load, as loads are what runs short.
template <int Count, class Code>
[[gnu::always_inline]] inline void for_each_code(const Code* codes, int mask, const auto& take) {
  constexpr int kBits = 8 * sizeof(Code), kAtOnce = std::min(Count, 64 / kBits);
#pragma GCC unroll 2
  for (int first = 0; first < Count; first += kAtOnce) {
    uint64_t word = 0;
    std::memcpy(&word, codes + first, kAtOnce * sizeof(Code));
    if (kBits > 8) word &= mask * 0x0001000100010001ull;
#pragma GCC unroll 8
    for (int i = 0; i < kAtOnce; ++i) {
      // x86 reads either of a register's two lowest bytes, so a shift serves two of them.
      const int bit = i * kBits % 16;
      if (i && !bit) word >>= 16;
      if (!bit) asm("" : "+r"(word));
      take(first + i, Code(word >> bit));
    }
  }
}

// Tables for one sample at a time: the cycles on one core, infinite where they cannot serve.
double table_cycles(const Product&);

// False if a value is not finite, or if the rounding to integers would show in many outputs.
bool multiply_by_table(Context&, const Product&);

// Path::tiled and Path::narrow: the cycles with all threads at work, infinite where they cannot
// serve.
double tiled_cycles(const Product&, const Convolution&);
void multiply_tiled(Context&, const Product&, const Convolution&);
double narrow_cycles(const Product&, const Convolution&);
void multiply_narrow(Context&, const Product&);

// Path::tiled's way for large depthwise convolutions.
double depthwise_cycles(const Product&, const Convolution&);
void multiply_depthwise(Context&, const Product&, const Convolution&);

// Path::narrow's way for a sample or two, which serves any linear layer.
double dots_cycles(const Product&);
void multiply_by_dots(Context&, const Product&);

}  // namespace compresslib::codebook
