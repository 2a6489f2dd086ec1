// A small codebook cut into four planes of bytes, in which shuffles look its floats up exactly.
#pragma once

#include "cpu/codebook_table_products.h"
#include "cpu/codebook_table_shuffles.h"
#include "cpu/quads.h"

namespace compresslib::codebook::table {

constexpr int kPlanes = sizeof(float);

template <class Method>
double cutting_cycles(const Weight& weight) {
  return 1.5 * Method::kSize * weight.unit_columns;
}

// As [column of a field][plane][entry].
template <class Method>
const uint8_t* cut_planes(Context& context, const Weight& weight) {
  constexpr int kSize = Method::kSize;
  const Fields<kSize> fields(context, weight);
  uint8_t* planes = context.scratch<uint8_t>(fields.columns * kPlanes * kSize);
  for (int column = 0; column < fields.columns; ++column) {
    uint32_t words[kSize];
    std::memcpy(words, fields.values + column * kSize, sizeof(words));
    for (int first = kSize - 16; first > 0; first -= 16) {
      for (int i = 0; i < 16 && first % Method::kChain; ++i)
        words[first + i] ^= words[first + i - 16];
    }
    for (int plane = 0; plane < kPlanes; ++plane) {
      uint8_t* target = planes + (column * kPlanes + plane) * kSize;
      for (int entry = 0; entry < kSize; ++entry) target[entry] = words[entry] >> 8 * plane;
    }
  }
  return planes;
}

// Within each 16 bytes, vector i gets the floats of bytes 4 i to 4 i + 3.
[[gnu::always_inline]] inline Quads join_planes(const Bytes (&planes)[kPlanes]) {
  const auto join = [&]<int Half, int Quarter>() __attribute__((always_inline)) {
    return Floats(interleave<Quarter>(BytePairs(interleave<Half>(planes[0], planes[1])),
                                      BytePairs(interleave<Half>(planes[2], planes[3]))));
  };
  return {join.operator()<0, 0>(), join.operator()<0, 1>(), join.operator()<1, 0>(),
          join.operator()<1, 1>()};
}

}  // namespace compresslib::codebook::table
