// Weights to bits and back.
#include "cpu/binary_vectors.h"
#include "cpu/parallel.h"

namespace compresslib::binary {

void pack(Context&, Input values, int rows, int columns, uint32_t* bits) {
  const int64_t words = ceil_div(columns, kWordBits);
  parallel_for(ceil_div(rows, kPanel), kGrain / columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * kPanel; row < end * kPanel; ++row) {
      uint32_t* target = bits + word_index(row, 0, words);
      if (row < rows) {
        simd::with_format(values.dtype, [=](auto format) {
          pack_row(format, values.data, row * columns, columns,
                   [=](int word, uint32_t signs) { target[word * kPanel] = signs; });
        });
      } else {
        for (int64_t word = 0; word < words; ++word) target[word * kPanel] = 0;
      }
    }
  });
}

void unpack(Context&, const Weight& weight, Output dense) {
  const Words lane_bits = 1 << Words(lane_numbers());
  const int columns = weight.columns;
  parallel_for(weight.outputs, kGrain * kLanes / columns, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Floats scale = simd::splat(load(weight.scale, row, 1)[0]);
      const uint32_t* bits = weight.bits + word_index(row, 0, weight.words());
      simd::with_format(dense.dtype, [=](auto format) {
        for (int column = 0; column < columns; column += kLanes) {
          const uint32_t signs = bits[column / kWordBits * kPanel] >> column % kWordBits;
          store(format, dense.data, row * columns + column,
                (lane_bits & signs) != 0 ? -scale : scale, 0, columns - column);
        }
      });
    }
  });
}

}  // namespace compresslib::binary
