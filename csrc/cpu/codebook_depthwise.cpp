// A depthwise convolution of channels-last images, read where they lie. On large images a padded
// copy would take as long as the product.
#include <cmath>

#include "cpu/codebook_slabs.h"

namespace compresslib::codebook {
namespace {

constexpr int kTilePixels = kLanes == 16 ? 8 : 6, kTileVectors = 2;

struct Span {
  int first, end;
};

// The taps of an output that meet the image.
Span inside_taps(const Axis& axis, int output) {
  const int64_t start = int64_t{output} * axis.stride - axis.before;
  const auto taps_before = [&](int64_t place) -> int {
    return std::min<int64_t>(axis.kernel,
                             ceil_div(std::max<int64_t>(0, place - start), axis.dilation));
  };
  return {taps_before(0), taps_before(axis.size)};
}

// The outputs whose taps all do.
Span inner_outputs(const Axis& axis) {
  const auto outputs_before = [&](int64_t place) -> int {
    return std::min<int64_t>(axis.outputs,
                             ceil_div(std::max<int64_t>(0, place + axis.before), axis.stride));
  };
  return {outputs_before(0),
          outputs_before(axis.size - int64_t{axis.dilation} * (axis.kernel - 1))};
}

template <class Format>
class Depthwise {
 public:
  Depthwise(Context& context, const Product& product, const Convolution& convolution)
      : product_(product),
        y_(convolution.y),
        x_(convolution.x),
        channels_(convolution.groups),
        finish_(context, product),
        room_(Slabs::room(product.weight, product.weight.units)),
        filters_(context.scratch<SlabColumn>(ceil_div(channels_, kSlabRows) * room_)) {
    const Slabs slabs(context, product.weight);
    for (int64_t row = 0; row < channels_; row += kSlabRows)
      slabs.decode(row, kSlabVectors, 0, product.weight.units, filters_ + row / kSlabRows * room_);
  }

  // Lines are counted through all the images.
  void multiply_line(int64_t line) const {
    const int y = line % y_.outputs;
    const Line place{line, line / y_.outputs * y_.size + int64_t{y} * y_.stride - y_.before,
                     inside_taps(y_, y)};
    Span inner = inner_outputs(x_);
    if (inner.end - inner.first < kTilePixels) inner = {};
    for (int x = 0; x < x_.outputs;) {
      if (x < inner.first || x >= inner.end) {
        multiply_pixels<1>(place, x, inside_taps(x_, x));
        ++x;
        continue;
      }
      // The last tile does some pixels again.
      x = std::min(x, inner.end - kTilePixels);
      multiply_pixels<kTilePixels>(place, x, {0, x_.kernel});
      x += kTilePixels;
    }
  }

 private:
  using Bits = Format::Bits;

  struct Line {
    int64_t output, input;  // the latter under the kernel's first row
    Span taps;
  };

  template <int Pixels>
  [[gnu::noinline]] void multiply_pixels(const Line& line, int x, Span across) const {
    int64_t channel = 0;
    for (; channel + kTileVectors * kLanes <= channels_; channel += kTileVectors * kLanes)
      multiply_tile<Pixels, kTileVectors>(line, x, across, channel, kLanes);
    for (; channel < channels_; channel += kLanes)
      multiply_tile<Pixels, 1>(line, x, across, channel, channels_ - channel);
  }

  template <int Pixels, int Vectors>
  [[gnu::always_inline]] void multiply_tile(const Line& line, int x, Span across, int64_t channel,
                                            int lanes) const {
    const int64_t channels = channels_, step = x_.stride * channels,
                  tap_step = x_.dilation * channels;
    const SlabColumn* filters = filters_ + channel / kSlabRows * room_;
    const int vector = channel % kSlabRows / kLanes;
    const int64_t left = int64_t{x} * x_.stride - x_.before + int64_t{across.first} * x_.dilation;
    Floats totals[Pixels * Vectors] = {};
    for (int64_t down = line.taps.first; down < line.taps.end; ++down) {
      const Bits* input = static_cast<const Bits*>(product_.input) +
                          ((line.input + down * y_.dilation) * x_.size + left) * channels + channel;
      for (int tap = across.first; tap < across.end; ++tap, input += tap_step) {
        const Floats* weights = filters[down * x_.kernel + tap] + vector;
#pragma GCC unroll 16
        for (int i = 0; i < Pixels * Vectors; ++i) {
          const Floats values =
              simd::load_as<Format>(input + i / Vectors * step + i % Vectors * kLanes, lanes);
          totals[i] = simd::fma(values, weights[i % Vectors], totals[i]);
        }
      }
    }
    Bits* output =
        static_cast<Bits*>(product_.output) + (line.output * x_.outputs + x) * channels + channel;
#pragma GCC unroll 16
    for (int i = 0; i < Pixels * Vectors; ++i)
      totals[i] = finish_.rows(channel + i % Vectors * kLanes, totals[i]);
#pragma GCC unroll 16
    for (int i = 0; i < Pixels * Vectors; ++i)
      simd::store_as<Format>(output + i / Vectors * channels + i % Vectors * kLanes, totals[i],
                             lanes);
  }

  const Product& product_;
  const Axis y_, x_;
  const int64_t channels_;
  const Finish finish_;
  const int64_t room_;
  SlabColumn* const filters_;  // [slab][tap], `room_` taps apart
};

double line_cycles(const Convolution& convolution) {
  const Span inner = inner_outputs(convolution.x);
  const int tiled = inner.end - inner.first < kTilePixels ? 0 : inner.end - inner.first;
  const double vectors = ceil_div(convolution.groups, kLanes), taps = convolution.taps();
  return 60 + round_up(tiled, kTilePixels) * vectors * (0.8 * taps + 3) +
         (convolution.x.outputs - tiled) * (40 + vectors * (2 * taps + 10));
}

}  // namespace

double depthwise_cycles(const Product& product, const Convolution& convolution) {
  const Weight& weight = product.weight;
  if (!convolution.channels_last) return INFINITY;
  const double decoding =
      ceil_div(weight.rows, kSlabRows) * weight.units * Slabs::unit_cycles(weight, kSlabVectors);
  return Slabs::setup_cycles(weight) + decoding +
         shared_out(convolution.images * convolution.y.outputs * line_cycles(convolution));
}

void multiply_depthwise(Context& context, const Product& product, const Convolution& convolution) {
  const int64_t lines = convolution.images * convolution.y.outputs;
  const int workers = worker_count(lines, lines * line_cycles(convolution));
  simd::with_format(product.weight.dtype, [&]<class Format>(Format) {
    const Depthwise<Format> depthwise(context, product, convolution);
    share_out(workers, lines, [&](int, int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) depthwise.multiply_line(line);
    });
  });
}

}  // namespace compresslib::codebook
