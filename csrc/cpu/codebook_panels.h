// Products with the samples, or a convolution's windows, in the lanes of the vectors.
#pragma once

#include <optional>

#include "cpu/codebook_split.h"

namespace compresslib::codebook {

class Panels {
 public:
  // Kernels take rows eight at a time, and those must share their input.
  static bool serve(const Weight& weight, const Convolution& convolution) {
    return convolution.groups == 1 || weight.rows / convolution.groups % 8 == 0;
  }

  // `path` is Path::table or Path::fused.
  Panels(const Product&, const Convolution&, Path, Split::Range samples);
  Panels(const Product& product, const Convolution& convolution, Path path)
      : Panels(product, convolution, path, {0, product.batch}) {}

  double cycles() const { return bulk_.split.cycles() + (tail_ ? tail_->split.cycles() : 0); }
  void multiply(Context&) const;

  struct Method {
    enum { fused, paired, lookup } kernel;
    int width = 1;
  };

  struct Pass {
    Method method;
    Split split;
  };

 private:
  void run(Context&, const Pass&) const;

  const Product& product_;
  const Convolution& convolution_;
  Pass bulk_;
  // Samples that would leave the last vector mostly empty get a pass of their own.
  std::optional<Pass> tail_;
};

}  // namespace compresslib::codebook
