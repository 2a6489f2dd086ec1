// Winograd's sums for a handful of tiles, where transforming each filter would take longer than
// using it. If blocks hold whole filters, only the codebook needs transforming: the fused kernel
// then multiplies pieces of its entries with vectors that hold some places of two tiles.
#pragma once

#include "cpu/codebook_fused.h"
#include "cpu/codebook_winograd_transforms.h"
#include "cpu/quads.h"

namespace compresslib::codebook::winograd {

class Codewords {
 public:
  static constexpr int kWidth = kLanes / 2, kPieces = ceil_div(kPlaces, kWidth);
  using Kernel = Fused<kWidth>;

  static bool serves(const Weight& weight, int64_t tiles) {
    return weight.unit_columns % kTaps == 0 && tiles <= 2 * Kernel::kPanelVectors &&
           int64_t{weight.entries()} * weight.unit_columns * 4 < weight.rows * weight.columns;
  }

  static double cycles(const Weight& weight, int tiles, int64_t rows) {
    const int vectors = ceil_div(tiles, 2);
    return kPieces * (Kernel::cycles_of(weight.unit_columns / kTaps, weight.units, vectors, rows) +
                      0.5 * weight.entries() * weight.unit_columns +
                      4. * vectors * (weight.columns / kTaps + rows));
  }

  static int64_t panel_vectors(const Weight& weight, int tiles) {
    return kPieces * padded_channels(weight) * ceil_div(tiles, 2);
  }

  // The result is [piece][entry][filter][place].
  Codewords(Context& context, const Weight& weight, const Entries& plain)
      : weight_(weight), entries_(plain) {
    float of_tap[kTaps][kPieces * kWidth] = {};
    for (int tap = 0; tap < kTaps; ++tap) {
      transform<3, 6, of_filter>([&](int y, int x) { return simd::splat(float(3 * y + x == tap)); },
                                 [&](int y, const Line<6>& line) {
                                   for (int x = 0; x < 6; ++x) of_tap[tap][6 * y + x] = line[x][0];
                                 });
    }
    const int filters = weight.unit_columns / kTaps;
    entries_.pitch = filters * kWidth;
    float* target = context.scratch<float>(kPieces * piece_floats());
    entries_.values = target;
    for (int piece = 0; piece < kPieces; ++piece) {
      Piece factors[kTaps];
      for (int tap = 0; tap < kTaps; ++tap) {
        std::memcpy(&factors[tap], of_tap[tap] + piece * kWidth, sizeof(Piece));
      }
      for (int64_t entry = 0; entry < plain.count; ++entry) {
        const float* taps = plain.values + entry * plain.pitch;
        for (int filter = 0; filter < filters; ++filter, target += kWidth) {
          Piece places{};
#pragma GCC unroll 9
          for (const Piece& factor : factors) places += *taps++ * factor;
          std::memcpy(target, &places, sizeof(places));
        }
      }
    }
  }

  // From `patches`, as [channel vector][place][`pitch` tiles], to [piece][channel][vector].
  void arrange(const Floats* patches, int pitch, int tiles, Floats* panel) const {
    const int channels = weight_.columns / kTaps, vectors = ceil_div(tiles, 2);
    for (int piece = 0; piece < kPieces; ++piece, panel += padded_channels(weight_) * vectors) {
      std::fill(panel + channels * vectors, panel + padded_channels(weight_) * vectors, Floats{});
      for (int vector = 0; vector < vectors; ++vector) {
        const float* lanes[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          const int place = std::min(piece * kWidth + lane % kWidth, kPlaces - 1);
          const int tile = std::min(2 * vector + lane / kWidth, tiles - 1);
          lanes[lane] = reinterpret_cast<const float*>(patches + place * pitch + tile);
        }
        for (int channel = 0; channel < channels; channel += 4) {
          const int64_t offset = int64_t{channel & -kLanes} * kPlaces * pitch + channel % kLanes;
          const auto quads = simd::gather_quads([&](int lane) { return lanes[lane] + offset; });
          for (int i = 0; i < std::min(4, channels - channel); ++i) {
            panel[(channel + i) * vectors + vector] = quads[i];
          }
        }
      }
    }
  }

  // Sets `sums`, which is [place][`pitch` tiles][vector], for `Vectors` vectors of rows.
  template <int Vectors>
  void multiply(const Floats* panel, int pitch, int tiles, int64_t first_row, Floats* sums) const {
    const int vectors = ceil_div(tiles, 2);
    Entries entries = entries_;
    for (int piece = 0; piece < kPieces; ++piece) {
      Floats by_row[Vectors * kLanes * Kernel::kPanelVectors];
      with_codes(weight_, [&](const auto* codes) {
        Kernel::multiply(weight_, entries, codes,
                         Split::Range{first_row, first_row + Vectors * kLanes}, panel, vectors,
                         +by_row, nullptr);
      });
      panel += padded_channels(weight_) * vectors, entries.values += piece_floats();
      for (int row = 0; row < Vectors; ++row) {
        for (int done = 0; done < vectors * kLanes; done += 4) {
          const auto quads = simd::gather_quads([&](int lane) {
            return reinterpret_cast<const float*>(by_row + (row * kLanes + lane) * vectors) + done;
          });
          for (int i = 0; i < 4; ++i) {
            const int place = piece * kWidth + (done + i) % kWidth, tile = (done + i) / kWidth;
            if (place >= kPlaces || tile >= tiles) continue;
            sums[(place * pitch + tile) * Vectors + row] = quads[i];
          }
        }
      }
    }
  }

 private:
  using Piece = float __attribute__((vector_size(4 * kWidth)));

  static int64_t padded_channels(const Weight& weight) {
    return int64_t{weight.units} * (weight.unit_columns / kTaps);
  }

  int64_t piece_floats() const { return int64_t{entries_.count} * entries_.pitch; }

  const Weight& weight_;
  Entries entries_;
};

}  // namespace compresslib::codebook::winograd
