// The geometry of a convolution.
#pragma once

#include "api/context.h"

namespace compresslib {

// Kernels index within a row, an axis or a plane in 32 bits, and round such sizes up.
constexpr int kMostSize = 1 << 30;

// One spatial axis. Zeros pad it: `before` in front, and behind as far as needed.
struct Axis {
  int size = 1, kernel = 1, stride = 1, before = 0, dilation = 1, outputs = 1;

  constexpr bool pointwise() const {
    return kernel == 1 && stride == 1 && before == 0 && outputs == size;
  }
};

// With its defaults, a linear layer over `images` rows. Areas and channel counts fit an int.
struct Convolution {
  int64_t images;
  int channels;  // of one group
  int groups = 1;
  Axis y = {}, x = {};
  bool channels_last = true;  // of the input and of the output

  constexpr int all_channels() const { return groups * channels; }
  constexpr int taps() const { return y.kernel * x.kernel; }
  constexpr int output_area() const { return y.outputs * x.outputs; }
  constexpr int64_t output_pixels() const { return images * output_area(); }

  // Each output pixel comes from the input pixel in its place alone.
  constexpr bool pointwise() const { return y.pointwise() && x.pointwise(); }
  // The input and the output are those of a linear layer with a row for each pixel.
  constexpr bool is_linear() const {
    return groups == 1 && pointwise() && (channels_last || output_area() == 1);
  }
};

}  // namespace compresslib
