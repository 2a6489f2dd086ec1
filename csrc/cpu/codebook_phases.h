// A dilated convolution of stride 1, as an undilated one of several smaller images. Each of these
// phases has every `dilation`-th pixel of the padded image, along both axes.
#pragma once

#include "cpu/codebook.h"

namespace compresslib::codebook {

class Phases {
 public:
  static bool serve(const Convolution& convolution) {
    const Axis &y = convolution.y, &x = convolution.x;
    return y.stride == 1 && x.stride == 1 && y.dilation + x.dilation > 2 &&
           y.dilation <= y.outputs && x.dilation <= x.outputs;
  }

  Phases(const Product& whole, const Convolution&);

  // Of copying, on one core.
  double cycles() const;

  // Gives the product an input, which it fills, and an output, which `join` copies to its place.
  void split(Context&);
  void join() const;

  Convolution convolution;
  Product product;

 private:
  template <bool kJoins>
  void copy(char* phases, char* images, int channels) const;

  const Product& whole_;
  const Convolution& dilated_;
};

}  // namespace compresslib::codebook
