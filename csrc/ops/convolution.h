// Reads a convolution's geometry from the arguments of an op.
#pragma once

#include "api/convolution.h"
#include "ops/backend.h"

namespace compresslib {

using Integers = std::vector<int64_t>;

inline int checked_size(int64_t value, const char* name, int least = 1) {
  STD_TORCH_CHECK(least <= value && value <= kMostSize, name, " must be from ", least, " to ",
                  kMostSize, ", not ", value);
  return value;
}

// `shape` is the input's, as (N, C, H, W). `padding` is (top, left, bottom, right).
inline Convolution checked_convolution(Shape shape, int64_t output_channels, const Integers& kernel,
                                       const Integers& stride, const Integers& padding,
                                       const Integers& dilation, int64_t groups,
                                       bool channels_last) {
  STD_TORCH_CHECK(shape.size() == 4, "input must have 4 dimensions, not ", shape.size());
  STD_TORCH_CHECK(
      kernel.size() == 2 && stride.size() == 2 && dilation.size() == 2 && padding.size() == 4,
      "a window has two kernel sizes, strides and dilations, and four paddings");
  const int64_t* sizes = shape.begin();
  const auto read_axis = [&](int index) {
    Axis axis{checked_size(sizes[2 + index], "the image size"),
              checked_size(kernel.at(index), "the kernel size"),
              checked_size(stride.at(index), "stride"),
              checked_size(padding.at(index), "padding", 0),
              checked_size(dilation.at(index), "dilation")};
    const int padded = checked_size(
        int64_t{axis.size} + axis.before + checked_size(padding.at(index + 2), "padding", 0),
        "the padded size");
    const int64_t reach = int64_t{axis.dilation} * (axis.kernel - 1) + 1;
    STD_TORCH_CHECK(reach <= padded, "the kernel is larger than the padded image");
    axis.outputs = (padded - reach) / axis.stride + 1;
    return axis;
  };
  const Axis y = read_axis(0), x = read_axis(1);
  const int channels = checked_size(sizes[1], "the number of channels");
  checked_size(int64_t{y.kernel} * x.kernel, "the kernel's area");
  checked_size(int64_t{y.size} * x.size, "the image's area");
  checked_size(int64_t{y.outputs} * x.outputs, "the output's area");
  checked_size(groups, "groups");
  STD_TORCH_CHECK(channels % groups == 0 && output_channels % groups == 0,
                  "groups must divide the input and output channels");
  return {sizes[0], int(channels / groups), int(groups), y, x, channels_last};
}

}  // namespace compresslib
