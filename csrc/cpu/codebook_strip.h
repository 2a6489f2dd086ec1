// A worker's view of the input: a few rows of pixels, in float32, channels-last and padded with
// zeros, so that every window is read in the same way. The images lie one below the other.
#pragma once

#include "cpu/codebook.h"

namespace compresslib::codebook {

// Calls body(image, first pixel, samples before, samples) for each image in a run of samples.
template <class Body>
void for_each_image(const Convolution& convolution, int64_t first, int samples, const Body& body) {
  const int area = convolution.output_area();
  for (int done = 0, count; done < samples; done += count) {
    const int pixel = (first + done) % area;
    count = std::min(samples - done, area - pixel);
    body((first + done) / area, pixel, done, count);
  }
}

struct StripLayout {
  // `together` is the most windows that one call of `locate` asks for. A `packed` strip has no gaps
  // between pixels of few channels.
  StripLayout(const Convolution&, int together, bool packed = false);

  int64_t floats() const;
  // Wide images and dilated windows need long strips. Together they may take as much memory as the
  // dense convolution does.
  bool fits(const Product&) const;
  // Of staging what `samples` consecutive windows read.
  double cycles(int64_t samples) const;

  // An axis as the strip holds it. Under a kernel of 1, only the pixels that are read are there.
  struct Staged {
    explicit Staged(const Axis&);
    int step;  // between staged pixels, in the source
    int stride, reach, size;
  };

  // Whether a row of the input is copied as one run.
  bool unbroken() const {
    const int channels = convolution.all_channels();
    return pixel_pitch == channels && x.step == 1 && (convolution.channels_last || channels == 1);
  }

  // Calls body(tap, its offset in a window).
  template <class Body>
  void for_each_tap(const Body& body) const {
    const Axis &y = convolution.y, &x = convolution.x;
    for (int down = 0; down < y.kernel; ++down) {
      for (int across = 0; across < x.kernel; ++across) {
        body(down * x.kernel + across,
             down * y.dilation * row_pitch + across * x.dilation * pixel_pitch);
      }
    }
  }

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
