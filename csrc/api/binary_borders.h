// Which taps of a convolution fall on padding, for the CPU and CUDA alike.
#pragma once

#include <algorithm>

#include "api/binary.h"

namespace compresslib::binary {

constexpr int position(const Axis& axis, int output, int tap) {
  return output * axis.stride - axis.before + tap * axis.dilation;
}

constexpr bool inside(const Axis& axis, int position) {
  return static_cast<unsigned>(position) < static_cast<unsigned>(axis.size);
}

// The outputs of an axis in kinds, by the taps that they lose to padding: one kind for each output
// near an end, and one for all those between.
struct Borders {
  int leading = 0, between = 1, kinds = 1;

  Borders() = default;
  explicit Borders(const Axis& axis) {
    leading = std::min<int>(ceil_div(axis.before, axis.stride), axis.outputs);
    const int slack = axis.size + axis.before - axis.dilation * (axis.kernel - 1);
    const int unclipped = std::min<int>(ceil_div(std::max(slack, 0), axis.stride), axis.outputs);
    between = std::max(unclipped - leading, 1);
    kinds = axis.outputs - between + 1;
  }

  constexpr int kind(int output) const {
    return output <= leading ? output : std::max(output - between + 1, leading);
  }
  constexpr int example(int kind) const { return kind <= leading ? kind : kind + between - 1; }
};

}  // namespace compresslib::binary
