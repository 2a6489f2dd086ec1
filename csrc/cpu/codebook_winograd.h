// 3x3 convolution by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs, in place of 144.
#pragma once

#include <vector>

#include "cpu/codebook_split.h"

namespace compresslib::codebook {

class Winograd {
 public:
  Winograd(const Product&, const Convolution&);

  double cycles() const { return split_.cycles(); }

  // Returns the pixels that it could not compute accurately.
  std::vector<Split::Range> multiply(Context&) const;

 private:
  const Product& product_;
  const Convolution& convolution_;
  Split split_;
};

}  // namespace compresslib::codebook
