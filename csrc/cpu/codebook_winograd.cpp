// Output channels lie in lanes. A few filters at a time are decoded and transformed, and meet a
// block of transformed tiles while they are in the cache.
#include "cpu/codebook_winograd.h"

#include <optional>

#include "cpu/codebook_strip.h"
#include "cpu/codebook_winograd_codewords.h"
#include "cpu/codebook_winograd_guard.h"
#include "cpu/codebook_winograd_transforms.h"
#include "cpu/quads.h"

namespace compresslib::codebook {
namespace {

using namespace winograd;
using Range = Split::Range;

constexpr int kVectors = 2, kRows = kVectors * kLanes;  // output channels at a time
constexpr int kGroupTiles = kLanes == 16 ? 14 : 6;      // in registers at a time
constexpr int kRunTiles = 16;                           // of a row, written at a time

// The convolution whose windows are the patches that the tiles of outputs need.
Convolution tiling(Convolution convolution) {
  for (Axis* axis : {&convolution.y, &convolution.x}) {
    axis->kernel = kPatchSide;
    axis->stride = kTileSide;
    axis->outputs = ceil_div(axis->outputs, kTileSide);
  }
  return convolution;
}

// How a worker goes through its tiles. The filters are decoded again for each block, whose sums
// should stay in L2; with a handful of tiles, the filters had better stay in L1.
struct Blocking {
  Blocking(int64_t all_tiles, int all_channels)
      : blocks(ceil_div(all_tiles, all_channels < 256 ? 56 : 112)),
        tiles(ceil_div(all_tiles, blocks)),
        groups(ceil_div(tiles, kGroupTiles)),
        group_tiles(ceil_div(tiles, groups)),
        channels(tiles <= 6 ? 8 : 32),
        channel_vectors(ceil_div(all_channels, kLanes)) {}

  // Patches are [group][channel vector][place][tile], filters [place][channel][vector] and sums
  // [group][place][tile][vector], all counted in vectors.
  int64_t group_patches() const { return int64_t{channel_vectors} * kPlaces * group_tiles; }
  int group_sums() const { return kPlaces * group_tiles * kVectors; }
  int filter_pitch() const { return channels * kVectors + 16 / kLanes; }

  int64_t blocks;
  int tiles, groups, group_tiles;
  int channels;  // of filters transformed at a time: a multiple or a divisor of kLanes
  int channel_vectors;
};

// Adds to a group's sums at every place, or with `first` sets them.
template <int Tiles>
void multiply_group(const Blocking& blocking, const float* patches, const Floats* filters,
                    int channels, bool first, Floats* sums) {
  const int64_t patch_pitch = blocking.group_tiles * kLanes, filter_pitch = blocking.filter_pitch();
  const int64_t sums_pitch = blocking.group_tiles * kVectors;
  for (int place = 0; place < kPlaces; ++place) {
    Floats totals[Tiles * kVectors];
#pragma GCC unroll 28
    for (int i = 0; i < Tiles * kVectors; ++i) totals[i] = Floats{};
    const Floats* filter = filters;
    const float* lanes = patches;
    for (int left = channels; left > 0; left -= kLanes, lanes += kPlaces * patch_pitch) {
      for (const float *values = lanes, *end = lanes + std::min(left, kLanes); values != end;
           ++values, filter += kVectors) {
#pragma GCC unroll 14
        for (int tile = 0; tile < Tiles; ++tile) {
          const Floats value = simd::splat(values[tile * kLanes]);
#pragma GCC unroll 2
          for (int i = 0; i < kVectors; ++i) {
            totals[tile * kVectors + i] = simd::fma(value, filter[i], totals[tile * kVectors + i]);
          }
        }
      }
    }
    // Short sums, added up afterwards, round less than one long one.
    if (!first) {
#pragma GCC unroll 28
      for (int i = 0; i < Tiles * kVectors; ++i) totals[i] += sums[i];
    }
#pragma GCC unroll 28
    for (int i = 0; i < Tiles * kVectors; ++i) sums[i] = totals[i];
    patches += patch_pitch, filters += filter_pitch, sums += sums_pitch;
  }
}

constexpr auto kKernels = []<int... Fewer>(std::integer_sequence<int, Fewer...>) {
  return std::array{multiply_group<Fewer + 1>...};
}(std::make_integer_sequence<int, kGroupTiles>{});

struct Shared {
  int64_t floats() const {
    const int decoded = blocking.channels * kTaps + 2 * entries.pitch;
    const int64_t filters = codewords ? Codewords::panel_vectors(product.weight, blocking.tiles)
                                      : kPlaces * blocking.filter_pitch() + decoded;
    return strip.floats() +
           kLanes *
               (blocking.groups * (blocking.group_patches() + blocking.group_sums()) + filters);
  }

  const Product& product;
  const Convolution& convolution;
  StripLayout strip;
  Blocking blocking;
  Entries entries;
  Finish finish;
  std::optional<Codewords> codewords;
};

class Worker {
 public:
  Worker(const Shared& shared, Guard& guard, Range tiles, float* buffer)
      : shared_(shared),
        guard_(guard),
        weight_(shared.product.weight),
        blocking_(shared.blocking),
        tiles_(tiles),
        strip_(shared.strip, shared.product, tiles.end, buffer),
        patches_(reinterpret_cast<Floats*>(buffer + shared.strip.floats())),
        sums_(patches_ + blocking_.groups * blocking_.group_patches()),
        filters_(sums_ + blocking_.groups * blocking_.group_sums()),
        decoded_(filters_ + kPlaces * blocking_.filter_pitch()) {}

  void run(Range rows) {
    for (first_tile_ = tiles_.first; first_tile_ < tiles_.end; first_tile_ += count_) {
      count_ = std::min<int64_t>(blocking_.tiles, tiles_.end - first_tile_);
      transform_patches();
      if (guard_.all_marked(first_tile_, count_)) continue;
      const std::optional<Codewords>& codewords = shared_.codewords;
      if (codewords) codewords->arrange(patches_, blocking_.group_tiles, count_, filters_);
      for (int64_t row = rows.first; row < rows.end; row += kRows) {
        if (codewords) {
          codewords->multiply<kVectors>(filters_, blocking_.group_tiles, count_, row, sums_);
        } else {
          multiply(row);
        }
        simd::with_format(weight_.dtype, [&]<class Format>(Format) { write<Format>(row); });
      }
    }
  }

 private:
  void transform_patches() {
    const int64_t row_pitch = shared_.strip.row_pitch, pixel_pitch = shared_.strip.pixel_pitch;
    const int64_t group_tiles = blocking_.group_tiles;
    for (int tile = 0; tile < count_; ++tile) {
      const float* patch;
      strip_.locate(first_tile_ + tile, 1, &patch);
      guard_.inspect(first_tile_ + tile, patch);
      Floats* target =
          patches_ + tile / group_tiles * blocking_.group_patches() + tile % group_tiles;
      for (int left = blocking_.channel_vectors; left; --left, patch += kLanes) {
        transform<6, 6, of_input>(
            [&](int y, int x) { return simd::load(patch + y * row_pitch + x * pixel_pitch); },
            [&](int, const Line<6>& line) {
#pragma GCC unroll 6
              for (int x = 0; x < 6; ++x, target += group_tiles) *target = line[x];
            });
      }
    }
  }

  // Returns the columns from `first` to `end` of a vector of rows.
  template <class Code>
  [[gnu::noinline]] const Floats* decode(const Code* codes, int64_t row, int first, int end) {
    const Entries entries = shared_.entries;
    const int unit_columns = weight_.unit_columns, first_unit = first / unit_columns;
    codes += weight_.offset(row, first_unit);
    Floats* target = decoded_;
    for (int column = first_unit * unit_columns; column < end; column += unit_columns) {
      int64_t offsets[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        offsets[lane] = entries.index(codes[lane]) * entries.pitch;
      }
      for (int done = 0; done < unit_columns; done += 4) {
        const float* values = entries.values + done;
        const auto quads = simd::gather_quads([&](int lane) { return values + offsets[lane]; });
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) target[done + i] = quads[i];
      }
      codes += kTileRows, target += unit_columns;
    }
    return decoded_ + first % unit_columns;
  }

  void transform_filters(int64_t row, int first_channel, int channels) {
    const int64_t pitch = blocking_.filter_pitch();
    for (int vector = 0; vector < kVectors; ++vector) {
      const Floats* taps = nullptr;
      with_codes(weight_, [&](const auto* codes) {
        taps = decode(codes, row + vector * kLanes, first_channel * kTaps,
                      (first_channel + channels) * kTaps);
      });
      for (int channel = 0; channel < channels; ++channel, taps += kTaps) {
        Floats* target = filters_ + channel * kVectors + vector;
        transform<3, 6, of_filter>([&](int y, int x) { return taps[3 * y + x]; },
                                   [&](int, const Line<6>& line) {
#pragma GCC unroll 6
                                     for (int x = 0; x < 6; ++x, target += pitch) *target = line[x];
                                   });
      }
    }
  }

  void multiply(int64_t row) {
    const int all_channels = shared_.convolution.channels, group_tiles = blocking_.group_tiles;
    for (int channel = 0; channel < all_channels; channel += blocking_.channels) {
      const int channels = std::min(blocking_.channels, all_channels - channel);
      transform_filters(row, channel, channels);
      const Floats* patches = patches_ + int64_t{channel / kLanes} * kPlaces * group_tiles;
      Floats* sums = sums_;
      for (int done = 0; done < count_; done += group_tiles) {
        kKernels[std::min(group_tiles, count_ - done) - 1](
            blocking_, reinterpret_cast<const float*>(patches) + channel % kLanes, filters_,
            channels, channel == 0, sums);
        patches += blocking_.group_patches(), sums += blocking_.group_sums();
      }
    }
  }

  // Calls write(y, line) with the finished outputs of a tile, for a vector of rows.
  template <class Write>
  [[gnu::always_inline]] void finish_tile(int tile, int64_t row, const Write& write) {
    const int64_t group_tiles = blocking_.group_tiles, pitch = group_tiles * kVectors;
    const Floats* sums = sums_ + tile / group_tiles * blocking_.group_sums() +
                         tile % group_tiles * kVectors + row % kRows / kLanes;
    const Floats scales = simd::load(shared_.finish.scales + row);
    const Floats bias = simd::load(shared_.finish.bias + row);
    transform<6, 4, of_sums>([&](int y, int x) { return sums[(6 * y + x) * pitch]; },
                             [&](int y, Line<4> line) {
#pragma GCC unroll 4
                               for (Floats& value : line) value = simd::fma(value, scales, bias);
                               write(y, line);
                             });
  }

  template <class Format>
  void write(int64_t first_row) {
    const Convolution &tiled = shared_.strip.convolution, &convolution = shared_.convolution;
    const int64_t width = convolution.x.outputs, area = convolution.output_area();
    const int64_t rows = weight_.rows;
    auto* output = static_cast<Format::Bits*>(shared_.product.output);
    for (int done = 0, count; done < count_; done += count) {
      const int64_t image = (first_tile_ + done) / tiled.output_area();
      const int tile = (first_tile_ + done) % tiled.output_area();
      const int top = tile / tiled.x.outputs * kTileSide, left = tile % tiled.x.outputs * kTileSide;
      count = std::min({kRunTiles, count_ - done, tiled.x.outputs - left / kTileSide});
      const int height = std::min(kTileSide, convolution.y.outputs - top);
      const int pixels = std::min<int64_t>(count * kTileSide, width - left);
      for (int64_t row = first_row; row < std::min(first_row + kRows, rows); row += kLanes) {
        const int lanes = std::min<int64_t>(kLanes, rows - row);
        if (convolution.channels_last) {
          auto* target = output + (image * area + top * width + left) * rows + row;
          for (int i = 0; i < count; ++i, target += kTileSide * rows) {
            finish_tile(done + i, row, [&](int y, const Line<4>& line) {
#pragma GCC unroll 4
              for (int x = 0; x < kTileSide; ++x) {
                if (y >= height || i * kTileSide + x >= pixels) break;
                simd::store_as<Format>(target + (y * width + x) * rows, line[x], lanes);
              }
            });
          }
          continue;
        }
        Line<4> lines[kTileSide][kRunTiles];
        for (int i = 0; i < count; ++i) {
          finish_tile(done + i, row, [&](int y, const Line<4>& line) { lines[y][i] = line; });
        }
        for (int y = 0; y < height; ++y) {
          write_planes<Format>(lines[y]->data(), pixels, lanes,
                               output + (image * rows + row) * area + (top + y) * width + left);
        }
      }
    }
  }

  template <class Format>
  void write_planes(const Floats* values, int pixels, int lanes, Format::Bits* target) const {
    const int64_t area = shared_.convolution.output_area();
    for (int lane = 0; lane < lanes; lane += 4) {
      for (int done = 0; done < pixels; done += kLanes) {
        const auto quads = simd::gather_quads([&](int pixel) {
          return reinterpret_cast<const float*>(values + done + pixel) + lane;
        });
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          if (lane + i >= lanes) break;
          simd::store_as<Format>(target + (lane + i) * area + done, quads[i], pixels - done);
        }
      }
    }
  }

  const Shared& shared_;
  Guard& guard_;
  const Weight& weight_;
  const Blocking blocking_;
  const Range tiles_;
  Strip strip_;
  Floats *patches_, *sums_;
  Floats* filters_;  // or, with codewords, their panel
  Floats* decoded_;
  int64_t first_tile_;
  int count_;
};

}  // namespace

Winograd::Winograd(const Product& product, const Convolution& convolution)
    : product_(product), convolution_(convolution) {
  for (const Axis& axis : {convolution.y, convolution.x}) {
    if (axis.kernel != 3 || axis.stride != 1 || axis.dilation != 1 || convolution.groups > 1)
      return;
  }
  const Weight& weight = product.weight;
  const StripLayout strip(tiling(convolution), 1);
  const auto cycles = [&](int64_t tiles, int64_t rows) {
    const Blocking blocking(tiles, convolution.channels);
    const double decoded_quads = (double(kTaps) / weight.unit_columns + 1. / blocking.channels) *
                                 ceil_div(weight.unit_columns, 4);
    const double vectors = ceil_div(rows, kRows) * kVectors;
    const double filter =
        blocking.blocks * (60 + 18 * decoded_quads) + 20. * std::max(tiles, 4 * blocking.blocks);
    return strip.cycles(tiles) + 150. * tiles * (blocking.channel_vectors + vectors + 2) +
           (Codewords::serves(weight, tiles) ? Codewords::cycles(weight, tiles, vectors * kLanes)
                                             : vectors * convolution.channels * filter);
  };
  split_ = Split({0, strip.convolution.output_pixels()}, 1, weight.rows, kRows, cycles);
}

std::vector<Range> Winograd::multiply(Context& context) const {
  Shared shared{product_,
                convolution_,
                {tiling(convolution_), 1},
                {split_.most_samples(), convolution_.channels},
                {context, product_.weight, 4},
                {context, product_}};
  if (Codewords::serves(product_.weight, split_.most_samples())) {
    shared.codewords.emplace(context, product_.weight, shared.entries);
  }
  Guard guard(convolution_, shared.strip);
  split_.run(context, shared.floats(), [&](Range tiles, Range rows, float* buffer) {
    Worker(shared, guard, tiles, buffer).run(rows);
  });
  return guard.marked_pixels();
}

}  // namespace compresslib::codebook
