// Winograd spreads the rounding of a patch's largest values over all the outputs of its tile. This
// finds the rows of tiles in which that would show, so that they can be computed directly.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/codebook_split.h"
#include "cpu/codebook_strip.h"
#include "cpu/codebook_winograd_transforms.h"
#include "cpu/quads.h"

namespace compresslib::codebook::winograd {

class Guard {
 public:
  Guard(const Convolution& convolution, const StripLayout& strip)
      : convolution_(convolution),
        strip_(strip),
        tiled_(strip.convolution),
        marks_(tiled_.images * tiled_.y.outputs) {}

  // Marks the tile's row if one of its windows is far fainter than the patch, as one of zeros is,
  // or if the patch is not finite.
  void inspect(int64_t tile, const float* patch) {
    const int64_t row = tile / tiled_.x.outputs;
    const int top = row % tiled_.y.outputs * kTileSide, left = tile % tiled_.x.outputs * kTileSide;
    float squares[kPaddedPlaces], threes[kPlaces] = {}, windows[kTileSide * kPatchSide];
    const float total = sum_squares(patch, squares);
    for (int i = 0; i < kPlaces - 2; ++i) threes[i] = squares[i] + squares[i + 1] + squares[i + 2];
    for (int i = 0; i < kTileSide * kPatchSide; ++i) {
      windows[i] = threes[i] + threes[i + kPatchSide] + threes[i + 2 * kPatchSide];
    }
    bool risky = !std::isfinite(total);
    for (int y = 0; y < std::min(kTileSide, convolution_.y.outputs - top); ++y) {
      for (int x = 0; x < std::min(kTileSide, convolution_.x.outputs - left); ++x) {
        risky |= windows[y * kPatchSide + x] < total / kMostContrast;
      }
    }
    if (risky) marks_[row].store(true, std::memory_order_relaxed);
  }

  bool all_marked(int64_t first_tile, int count) const {
    const auto row_of = [&](int64_t tile) { return marks_.begin() + tile / tiled_.x.outputs; };
    return std::all_of(row_of(first_tile), row_of(first_tile + count - 1) + 1, std::identity{});
  }

  // The output pixels of the marked rows, and of gaps between them too short to be worth a call.
  std::vector<Split::Range> marked_pixels() const {
    constexpr int kShortestGap = 48;
    const auto start = [&](int64_t row) {
      return row / tiled_.y.outputs * convolution_.output_area() +
             row % tiled_.y.outputs * kTileSide * convolution_.x.outputs;
    };
    std::vector<Split::Range> ranges;
    for (size_t row = 0; row < marks_.size(); ++row) {
      if (!marks_[row]) continue;
      if (ranges.empty() || start(row) >= ranges.back().end + kShortestGap) {
        ranges.push_back({start(row), 0});
      }
      ranges.back().end = start(row + 1);
    }
    return ranges;
  }

 private:
  // Of sums of squares. An output is then right to about 1e-4 of its own window's size.
  static constexpr float kMostContrast = 4096;
  static constexpr int kPaddedPlaces = round_up(kPlaces, kLanes);

  // Over the channels of each pixel. Returns the sum of them all.
  float sum_squares(const float* patch, float* squares) const {
    Floats lanes[kPaddedPlaces];
    std::fill(lanes + kPlaces, lanes + kPaddedPlaces, Floats{});
    for (int y = 0; y < kPatchSide; ++y, patch += strip_.row_pitch) {
      Line<kPatchSide> sums{};
      for (int channel = 0; channel < convolution_.channels; channel += kLanes) {
#pragma GCC unroll 6
        for (int x = 0; x < kPatchSide; ++x) {
          const Floats values = simd::load_as<simd::Single>(
              patch + x * strip_.pixel_pitch + channel, convolution_.channels - channel);
          sums[x] = simd::fma(values, values, sums[x]);
        }
      }
#pragma GCC unroll 6
      for (int x = 0; x < kPatchSide; ++x) lanes[y * kPatchSide + x] = sums[x];
    }
    Floats totals{};
    for (int first = 0; first < kPlaces; first += kLanes) {
      Floats sums{};
      for (int done = 0; done < kLanes; done += 4) {
        const auto quads = simd::gather_quads([&](int place) {
          return reinterpret_cast<const float*>(lanes + first + place) + done;
        });
        sums += (quads[0] + quads[1]) + (quads[2] + quads[3]);
      }
      simd::store(squares + first, sums);
      totals += sums;
    }
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += totals[lane];
    return total;
  }

  const Convolution& convolution_;
  const StripLayout& strip_;
  const Convolution& tiled_;
  std::vector<std::atomic<bool>> marks_;
};

}  // namespace compresslib::codebook::winograd
