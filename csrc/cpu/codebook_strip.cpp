#include "cpu/codebook_strip.h"

#include "cpu/quads.h"

namespace compresslib::codebook {
namespace {

constexpr int64_t kStripFloats = 32 * 1024;
constexpr int kRunPixels = 64;  // of a row, transposed at a time

}  // namespace

StripLayout::Staged::Staged(const Axis& axis)
    : step(axis.kernel == 1 ? axis.stride : 1),
      stride(axis.stride / step),
      reach((axis.kernel - 1) * axis.dilation + 1),
      size((axis.outputs - 1) * stride + reach) {}

StripLayout::StripLayout(const Convolution& convolution, int together, bool packed)
    : convolution(convolution), y(convolution.y), x(convolution.x) {
  const int channels = convolution.all_channels();
  pixel_pitch = round_up(channels, channels >= kLanes ? kLanes : packed ? 1 : 4);
  // Keeps the windows of one vector out of each other's cache sets.
  if (pixel_pitch % 128 == 0) pixel_pitch += 16;
  row_pitch = pixel_pitch * x.size;
  const int64_t steps = ceil_div(together - 1, convolution.x.outputs);
  const int64_t crossings = ceil_div(steps, convolution.y.outputs);
  rows = steps * y.stride + crossings * std::max(0, y.reach - y.stride) + y.reach;
  // Rows that two strips share are staged twice, so a strip is longer than it has to be.
  if (convolution.output_area() > 1) rows = std::max(rows + y.reach, kStripFloats / row_pitch);
  rows = std::min(rows, convolution.images * y.size);
}

int64_t StripLayout::floats() const { return round_up(rows * row_pitch + kLanes, 16); }

bool StripLayout::fits(const Product& product) const {
  const double dense = double(product.weight.rows) * (product.batch + product.weight.columns) +
                       double(convolution.images) * convolution.all_channels() *
                           convolution.y.size * convolution.x.size;
  return double(rows) * row_pitch <= std::max<double>(1 << 20, dense / thread_count());
}

double StripLayout::cycles(int64_t samples) const {
  const double staged_rows = double(samples) / convolution.output_area() * y.size;
  const double vectors = x.size * ceil_div(pixel_pitch, kLanes);
  if (convolution.is_linear()) return samples * (10 + 2 * vectors);
  if (unbroken()) return 6. * samples + staged_rows * (80 + 3. * row_pitch / kLanes);
  return 10. * samples +
         staged_rows * (convolution.channels_last ? 80 + 4 * vectors : 200 + 8 * vectors);
}

Strip::Strip(const StripLayout& layout, const Product& product, int64_t end_sample, float* buffer)
    : layout_(layout),
      product_(product),
      buffer_(buffer),
      last_row_(top_row(end_sample - 1) + layout.y.reach - 1) {}

int64_t Strip::top_row(int64_t sample) const {
  const Convolution& convolution = layout_.convolution;
  const int64_t output_row = sample / convolution.x.outputs;
  return output_row / convolution.y.outputs * layout_.y.size +
         output_row % convolution.y.outputs * layout_.y.stride;
}

void Strip::locate(int64_t first_sample, int count, const float** windows) {
  if (layout_.convolution.is_linear()) return locate_rows(first_sample, count, windows);
  int64_t top = top_row(first_sample);
  if (top < first_row_ || top_row(first_sample + count - 1) + layout_.y.reach > end_row_) {
    first_row_ = top;
    end_row_ = std::min(top + layout_.rows, last_row_ + 1);
    for (int64_t row = top; row < end_row_; ++row) {
      stage_row(row, buffer_ + (row - top) * layout_.row_pitch);
    }
  }
  const int width = layout_.convolution.x.outputs;
  const int64_t step = layout_.x.stride * layout_.pixel_pitch;
  for (int done = 0, x = first_sample % width;; x = 0, top = top_row(first_sample + done)) {
    const float* window = buffer_ + (top - first_row_) * layout_.row_pitch + x * step;
    for (const int end = std::min(count, done + width - x); done < end; ++done, window += step)
      windows[done] = window;
    if (done == count) return;
  }
}

void Strip::locate_rows(int64_t first_sample, int count, const float** windows) {
  const int64_t columns = layout_.convolution.all_channels();
  // Rows that are 2 KiB apart would crowd each other out of L1.
  const bool in_place = columns % 4 == 0 && (count == 1 || columns % 512);
  simd::with_format(product_.weight.dtype, [&]<class Format>(Format) {
    const auto* row = static_cast<const Format::Bits*>(product_.input) + first_sample * columns;
    for (int i = 0; i < count; ++i, row += columns) {
      if constexpr (std::is_same_v<Format, simd::Single>) {
        windows[i] = row;
        if (in_place) continue;
      }
      windows[i] = buffer_ + i * layout_.pixel_pitch;
      simd::widen_run<Format>(row, columns, buffer_ + i * layout_.pixel_pitch);
    }
  });
}

void Strip::stage_row(int64_t row, float* target) {
  const Convolution& convolution = layout_.convolution;
  const Axis &y = convolution.y, &x = convolution.x;
  const int64_t image = row / layout_.y.size, pitch = layout_.pixel_pitch;
  const int source_y = row % layout_.y.size * layout_.y.step - y.before, step = layout_.x.step;
  const int end_x = std::min<int64_t>(layout_.x.size, ceil_div(x.before + x.size, step));
  const int first_x = 0 <= source_y && source_y < y.size
                          ? std::min<int64_t>(end_x, ceil_div(x.before, step))
                          : end_x;
  std::fill(target, target + first_x * pitch, 0.f);
  std::fill(target + end_x * pitch, target + layout_.row_pitch, 0.f);
  if (first_x == end_x) return;
  const bool unbroken = layout_.unbroken();
  if (!convolution.channels_last && !unbroken)
    return stage_planes(image, source_y, first_x, end_x, target);
  const int64_t channels = convolution.all_channels();
  const int64_t first_pixel = (image * y.size + source_y) * x.size + first_x * step - x.before;
  simd::with_format(product_.weight.dtype, [&]<class Format>(Format) {
    const auto* source = static_cast<const Format::Bits*>(product_.input) + first_pixel * channels;
    if (unbroken)
      return simd::widen_run<Format>(source, (end_x - first_x) * pitch, target + first_x * pitch);
    for (int place = first_x; place < end_x; ++place, source += step * channels) {
      simd::widen_run<Format>(source, channels, target + place * pitch);
    }
  });
}

void Strip::stage_planes(int64_t image, int source_y, int first_x, int end_x, float* target) {
  const Convolution& convolution = layout_.convolution;
  const Axis &y = convolution.y, &x = convolution.x;
  const int64_t plane = int64_t{y.size} * x.size, pitch = layout_.pixel_pitch;
  const int channels = convolution.all_channels(), step = layout_.x.step;
  const int run_places = (kRunPixels - 1) / step + 1;
  alignas(64) float runs[kLanes][kRunPixels] = {};
  simd::with_format(product_.weight.dtype, [&]<class Format>(Format) {
    const auto* row = static_cast<const Format::Bits*>(product_.input) + image * channels * plane +
                      int64_t{source_y} * x.size;
    for (int channel = 0; channel < channels; channel += kLanes) {
      const int lanes = std::min(kLanes, channels - channel);
      for (int first = first_x; first < end_x; first += run_places) {
        const int pixels = (std::min(run_places, end_x - first) - 1) * step + 1;
        for (int lane = 0; lane < lanes; ++lane) {
          const auto* source = row + (channel + lane) * plane + (first * step - x.before);
          for (int done = 0; done < pixels; done += kLanes) {
            simd::store(runs[lane] + done, simd::load_as<Format>(source + done, pixels - done));
          }
        }
        float* place = target + first * pitch + channel;
        for (int done = 0, wanted = 0; done < pixels; done += 4) {
          const auto quads = simd::gather_quads([&](int lane) { return runs[lane] + done; });
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) {
            if (done + i != wanted || wanted >= pixels) continue;
            simd::store_as<simd::Single>(place, quads[i], lanes);
            place += pitch, wanted += step;
          }
        }
      }
    }
  });
}

}  // namespace compresslib::codebook
