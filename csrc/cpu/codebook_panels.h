// Products with the samples, or a convolution's windows, in the lanes of the vectors.
#pragma once

#include "cpu/codebook_split.h"

namespace compresslib::codebook {

class Panels {
 public:
  // Kernels take rows eight at a time, and those must share their input.
  static bool serve(const Weight& weight, const Convolution& convolution) {
    return convolution.groups == 1 || weight.rows / convolution.groups % 8 == 0;
  }

  // `path` is Path::table or Path::fused.
  Panels(const Product&, const Convolution&, Path);

  double cycles() const { return bulk_.split.cycles() + (tail_.width ? tail_.split.cycles() : 0); }
  void multiply(Context&) const;

  // Some of the samples, fused at this width. Negative widths name the other kernels.
  struct Pass {
    int width = 0;
    Split split;
  };

 private:
  const Product& product_;
  const Convolution& convolution_;
  // Samples that would leave the last vector mostly empty get a pass of their own.
  Pass bulk_, tail_;
};

}  // namespace compresslib::codebook
