// Products with weights of one bit. A set bit is -1; both zeros count as +1.
//
// Bits lie in panels of 16 rows: [panel][word][row], with column 32 w + i at bit i of word w. One
// word of a panel fills a cache line and an AVX-512 register with outputs in lanes, and eight are
// one tensor-core operand. A convolution's columns run over (kernel y, kernel x, channel).
#pragma once

#include "api/convolution.h"

namespace compresslib::binary {

constexpr int kPanel = 16;
constexpr int kWordBits = 32;

constexpr int64_t word_index(int64_t row, int64_t word, int64_t words) {
  return ((row & -kPanel) * words) + word * kPanel + (row & (kPanel - 1));
}

// The lowest `count` bits, or all 32.
constexpr uint32_t low_bits(int count) { return count < kWordBits ? ~(~0u << count) : ~0u; }

// Bits past the last column or output may hold anything.
struct Weight {
  const uint32_t* bits;
  int outputs, columns;
  Input scale;
  Input bias;  // null for none

  constexpr int words() const { return (columns + kWordBits - 1) / kWordBits; }
  constexpr int panels() const { return (outputs + kPanel - 1) / kPanel; }
};

// Writes whole panels, with zeros past the last row and column.
void pack(Context& context, Input values, int rows, int columns, uint32_t* bits);

// The dense (outputs, columns) weight, scaled.
void unpack(Context& context, const Weight& weight, Output dense);

// Whether `linear` is quicker than unpacking and calling the dense library.
bool stays_packed(Context& context, Dtype dtype, int64_t rows, const Weight& weight);

// output = scale * (input . signs) + bias, in the input's type.
void linear(Context& context, Input input, int64_t rows, const Weight& weight, void* output);

// output = scale * (sign(input) . signs) + bias. An output is NaN if any of its inputs is.
void xnor(Context& context, Input input, const Convolution& convolution, const Weight& weight,
          Output output);

}  // namespace compresslib::binary
