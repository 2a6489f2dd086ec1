// What the XNOR product reads, and how one launch makes it from floats.
//
// With bits a and w (set for -1), the dot product of the signs is
//   4 popcount(a & w) - 2 popcount(a) + (the sum of w's signs).
// A padded position has a = 0 and is left out of that sum, so it adds exactly nothing.
#pragma once

#include "api/binary_borders.h"
#include "cuda/binary_values.cuh"

namespace compresslib::binary {

// An image's signs, as a matrix with a row for each pixel. Groups start on whole words.
struct PackedImage {
  int64_t pixels;
  int channels, groups;
  int channel_stride;  // in the floats; above 1, also the pixels of an image
  int words;           // of one group
  int segment_shift;   // a block packs a segment of 2^segment_shift words
  int segments;        // of one group
  // In panels like a weight; or, to be gathered from, each word a plane of all the pixels.
  int64_t panel_stride, word_stride;
  uint32_t* bits;
  float* negatives;  // [group][segment][pixel]: set bits, or NaN after a NaN; null to skip
};

struct Operands {
  PackedImage image;
  Axis y, x;
  Borders y_borders, x_borders;
  Weight weight;
  // If a tap's channels are not whole words, a copy of the bits in which each tap starts a word.
  uint32_t* spread_bits;
  float* sign_sums;  // [kind of y][kind of x][output], for whole panels

  constexpr int taps() const { return y.kernel * x.kernel; }
  constexpr int words() const { return taps() * image.words; }
  constexpr int padded_outputs() const { return weight.panels() * kPanel; }
};

Operands prepare(Context& context, Input input, const Convolution& convolution,
                 const Weight& weight, bool gather);

}  // namespace compresslib::binary
