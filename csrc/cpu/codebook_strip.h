// A worker's view of the input: a few rows of pixels, in float32, channels-last and padded with
// zeros, so that every window is read in the same way. The images lie one below the other.
#pragma once

#include "cpu/codebook.h"

namespace compresslib::codebook {

struct StripLayout {
  // `together` is the most windows that one call of `locate` asks for.
  StripLayout(const Convolution&, int together);

  int64_t floats() const;
  // Of staging what `samples` consecutive windows read.
  double cycles(int64_t samples) const;

  // An axis as the strip holds it. Under a kernel of 1, only the pixels that are read are there.
  struct Staged {
    explicit Staged(const Axis&);
    int step;  // between staged pixels, in the source
    int stride, reach, size;
  };

  Convolution convolution;
  Staged y, x;
  int64_t pixel_pitch, row_pitch, rows;
};

class Strip {
 public:
  // No window from `end_sample` on will be asked for.
  Strip(const StripLayout&, const Product&, int64_t end_sample, float* buffer);

  // The first pixels of `count` consecutive windows. They hold until the next call, and may be
  // read past their last channel: to a whole vector, or in a linear layer to a multiple of four.
  void locate(int64_t first_sample, int count, const float** windows);

 private:
  int64_t top_row(int64_t sample) const;
  void locate_rows(int64_t first_sample, int count, const float** windows);
  void stage_row(int64_t row, float* target);
  void stage_planes(int64_t image, int source_y, int first_x, int end_x, float* target);

  const StripLayout& layout_;
  const Product& product_;
  float* buffer_;
  int64_t last_row_, first_row_ = 0, end_row_ = 0;
};

}  // namespace compresslib::codebook
