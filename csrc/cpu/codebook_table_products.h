// What every kind of table is made from: the products of a sample with each entry of the codebook.
//
// A field is the part of a unit that one look-up takes: all of it, or half of a byte.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/codebook.h"

namespace compresslib::codebook::table {

using simd::Words;

// Fields are multiplied this many at a time, so the input is padded to a multiple of it.
constexpr int kFieldStep = 4;

// As bits, sizes keep their order, and NaN is the largest of all.
inline Words larger_size(Words size, Floats values) {
  const Words other = Words(values) & INT32_MAX;
  return other > size ? other : size;
}

inline float largest_lane(Words sizes) {
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, sizes[lane]);
  return std::bit_cast<float>(bits);
}

// How many times float32's error a dtype may have: the 16-bit ones round away far more themselves.
inline float slack(Dtype dtype) { return dtype == Dtype::float32 ? 1 : 4; }

// What 1 stands for among integers that reach `most` at `peak`.
inline float step_for(float peak, float most) {
  return std::max(peak / most, std::numeric_limits<float>::min());
}

// The values that each possible field stands for.
template <int Size>
struct Fields {
  static constexpr int kPerUnit = Size == 16 ? 2 : 1;

  Fields(Context& context, const Weight& weight)
      : columns(weight.unit_columns / kPerUnit), values(context.scratch<float>(columns * Size)) {
    const int block = weight.block;
    const float* codebook =
        as_floats(context, weight.dtype, weight.codebook, weight.centroids * block);
    for (int place = 0; place < columns / block; ++place) {
      int starts[Size];
      for (int entry = 0; entry < Size; ++entry)
        starts[entry] = weight.centroid(entry, place) * block;
      for (int column = 0; column < block; ++column) {
        float* target = values + (place * block + column) * Size;
        for (int entry = 0; entry < Size; ++entry) target[entry] = codebook[starts[entry] + column];
      }
    }
  }

  // Calls take(i, products) with each vector of the products, which lie as [field][entry].
  template <class Take>
  [[gnu::always_inline]] void multiply(const float* input, int count, const Take& take) const {
    constexpr int kVectors = Size / kLanes, kAtOnce = std::min(kVectors, kLanes == 16 ? 4 : 2);
    const int columns = this->columns;
    const float* values = this->values;
    for (int vector = 0; vector < kVectors; vector += kAtOnce) {
      for (int field = 0; field < count; field += kFieldStep) {
        Floats sums[kFieldStep * kAtOnce] = {};
        int column = 0;
        do {
#pragma GCC unroll 16
          for (int i = 0; i < kFieldStep * kAtOnce; ++i) {
            sums[i] += input[(field + i / kAtOnce) * columns + column] *
                       simd::load(values + column * Size + (vector + i % kAtOnce) * kLanes);
          }
        } while (++column < columns);
#pragma GCC unroll 16
        for (int i = 0; i < kFieldStep * kAtOnce; ++i)
          take((field + i / kAtOnce) * kVectors + vector + i % kAtOnce, sums[i]);
      }
    }
  }

  // A row's sum without tables.
  template <class Code>
  float dot(const Weight& weight, int64_t row, const float* input) const {
    const Code* codes = static_cast<const Code*>(weight.codes) + weight.offset(row, 0);
    double sum = 0;
    for (int field = 0; field < weight.units * kPerUnit; ++field, input += columns) {
      const int entry =
          (codes[int64_t{field / kPerUnit} * kTileRows] >> field % kPerUnit * 4) % Size;
      for (int column = 0; column < columns; ++column)
        sum += double{input[column]} * values[column * Size + entry];
    }
    return sum;
  }

  int columns;
  float* values;  // [column][entry]
};

}  // namespace compresslib::codebook::table
