// A matrix product that never decodes: it broadcasts the weight's values straight from the
// codebook.
//
// A vector holds `Width` columns of kLanes / Width samples, and is multiplied by a piece of Width
// values of a centroid, repeated across it. Many samples take a Width of 1, which is a textbook
// product; few take a larger one, so that the lanes stay full.
#include <limits>
#include <numeric>

#include "cpu/codebook.h"

namespace compresslib::codebook {
namespace {

constexpr int kMostVectors = 3;  // of input, in registers at once: a panel of samples
constexpr int kMostTiles = 4;    // that share a panel while it is in L1
constexpr int kPanelBytes = 16 * 1024;

template <int Width>
Floats repeat(const float* piece) {
  if constexpr (Width == 1) {
    return simd::splat(*piece);
  } else if constexpr (Width == kLanes) {
    return simd::load(piece);
  } else if constexpr (Width == 2) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
    uint64_t pair;
    std::memcpy(&pair, piece, sizeof(pair));
    return Floats(pair + Pairs{});
  } else {
#if defined(__AVX512F__)
    return Width == 4 ? _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(piece))
                      : _mm512_maskz_broadcast_f32x8(0xffff, _mm256_loadu_ps(piece));
#elif defined(__AVX2__)
    return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(piece));
#endif
  }
}

// Adds the product of `units` units of a tile with a panel, [unit][piece][vector], to sums, which
// is [row][vector]. With `OnePiece` the loop over pieces is gone.
template <int Width, int Vectors, bool OnePiece, class Code>
void multiply_tile(const Entries entries, const Code* tile, int rows, int units,
                   const Floats* panel, Floats* sums) {
  constexpr int kRows = kLanes == 16 || Vectors == 1 ? 8 : 4;
  const int64_t pitch = OnePiece ? Width : entries.pitch;
  for (int first = 0; first < rows; first += kRows, sums += kRows * Vectors) {
    Floats totals[kRows * Vectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * Vectors; ++i) totals[i] = sums[i];
    const Floats* input = panel;
    const Code* codes = tile + first;
    for (int unit = 0; unit < units; ++unit, codes += kTileRows) {
      int64_t offsets[kRows];
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) offsets[row] = entries.index(codes[row]) * pitch;
      const float* pieces = entries.values;
      do {
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const Floats piece = repeat<Width>(pieces + offsets[row]);
#pragma GCC unroll 3
          for (int i = 0; i < Vectors; ++i) {
            totals[row * Vectors + i] = simd::fma(piece, input[i], totals[row * Vectors + i]);
          }
        }
        input += Vectors;
        pieces += Width;
      } while (!OnePiece && pieces != entries.values + pitch);
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * Vectors; ++i) sums[i] = totals[i];
  }
}

double cycles_at(const Product& product, int width) {
  const double pieces = ceil_div(product.weight.unit_columns, width);
  const int64_t vectors = ceil_div(product.batch * width, kLanes),
                panels = ceil_div(vectors, kMostVectors);
  const double unit_cycles = 0.5 * pieces * vectors + (0.4 + 0.15 * pieces) * panels;
  return product.weight.rows * (product.weight.units * unit_cycles + product.batch * (width + 1));
}

int best_width(const Product& product) {
  int best = 1;
  for (int width = 2; width <= kLanes; width *= 2) {
    if (cycles_at(product, width) < cycles_at(product, best)) best = width;
  }
  return best;
}

// One worker's share: some panels of samples against some tiles.
template <int Width>
class Worker {
 public:
  static constexpr int kPanelSamples = kMostVectors * kLanes / Width;
  static constexpr int kGroupRows = kMostTiles * kTileRows;

  // The panel, the sums of a group of tiles, and a row of input or output for each lane.
  static int64_t buffer_floats(const Weight& weight, const Entries& entries) {
    return (int64_t{weight.units} * entries.pitch + kGroupRows * Width) * kPanelSamples +
           kLanes * row_pitch(weight);
  }

  Worker(const Product& product, const Entries& entries, const float* scales, const float* bias,
         float* buffer)
      : product_(product),
        weight_(product.weight),
        entries_(entries),
        scales_(scales),
        bias_(bias),
        panel_(buffer),
        sums_(panel_ + int64_t{weight_.units} * entries.pitch * kPanelSamples),
        rows_(sums_ + kGroupRows * kMostVectors * kLanes) {}

  void run(int64_t panel, int64_t first_tile, int64_t end_tile) {
    first_sample_ = panel * kPanelSamples;
    samples_ = std::min<int64_t>(kPanelSamples, product_.batch - first_sample_);
    vectors_ = ceil_div(samples_ * Width, kLanes);
    arrange();
    for (int64_t tile = first_tile; tile < end_tile; tile += kMostTiles) {
      const int64_t first_row = tile * kTileRows;
      const int rows =
          std::min(weight_.rows, std::min(end_tile, tile + kMostTiles) * kTileRows) - first_row;
      with_codes(weight_, [&](const auto* codes) { multiply(codes, first_row, rows); });
      write(first_row, rows);
    }
  }

 private:
  static constexpr int kVectorSamples = kLanes / Width;

  static int64_t row_pitch(const Weight& weight) {
    return round_up(
               std::max<int64_t>(int64_t{weight.units} * weight.unit_columns + kLanes, kGroupRows),
               32) +
           16;
  }

  void arrange() {
    const int64_t pitch = row_pitch(weight_);
    const int unit_columns = weight_.unit_columns;
    for (int vector = 0; vector < vectors_; ++vector) {
      for (int lane = 0; lane < kVectorSamples; ++lane) {
        const int sample = vector * kVectorSamples + lane,
                  columns = sample < samples_ ? weight_.columns : 0;
        float* row = rows_ + lane * pitch;
        if (columns)
          widen(weight_.dtype, product_.input, (first_sample_ + sample) * columns, columns, row);
        std::fill(row + columns, row + pitch, 0.f);
      }
      float* target = panel_ + vector * kLanes;
      for (int unit = 0; unit < weight_.units; ++unit) {
        for (int column = 0; column < unit_columns; column += Width, target += vectors_ * kLanes) {
          const float* source = rows_ + unit * unit_columns + column;
          for (int lane = 0; lane < kVectorSamples; ++lane) {
            std::memcpy(target + lane * Width, source + lane * pitch, Width * sizeof(float));
          }
          if (column + Width <= unit_columns) continue;
          simd::store(target,
                      lane_columns() < unit_columns - column ? simd::load(target) : Floats{});
        }
      }
    }
  }

  static simd::Ints lane_columns() {
    simd::Ints columns;
    for (int lane = 0; lane < kLanes; ++lane) columns[lane] = lane % Width;
    return columns;
  }

  template <int Vectors, class Code>
  auto kernel_for() const {
    return entries_.pitch == Width ? multiply_tile<Width, Vectors, true, Code>
                                   : multiply_tile<Width, Vectors, false, Code>;
  }

  template <class Code>
  void multiply(const Code* codes, int64_t first_row, int rows) {
    const auto kernel = vectors_ == 1   ? kernel_for<1, Code>()
                        : vectors_ == 2 ? kernel_for<2, Code>()
                                        : kernel_for<3, Code>();
    const int unit_vectors = entries_.pitch / Width * vectors_;
    const int step =
        std::max<int>(1, kPanelBytes / (unit_vectors * sizeof(Floats) + kTileRows * sizeof(Code)));
    const auto* panel = reinterpret_cast<const Floats*>(panel_);
    auto* sums = reinterpret_cast<Floats*>(sums_);
    std::fill_n(sums, round_up(rows, 8) * vectors_, Floats{});
    for (int unit = 0; unit < weight_.units; unit += step) {
      for (int row = 0; row < rows; row += kTileRows) {
        kernel(entries_, codes + weight_.offset(first_row + row, unit),
               std::min(kTileRows, rows - row), std::min(step, weight_.units - unit),
               panel + int64_t{unit} * unit_vectors, sums + row * vectors_);
      }
    }
  }

  void write(int64_t first_row, int rows) {
    for (int sample = 0; sample < samples_; ++sample) {
      const float* lanes = sums_ + sample * Width;
      for (int row = 0; row < rows; ++row, lanes += vectors_ * kLanes) {
        rows_[row] = std::accumulate(lanes + 1, lanes + Width, lanes[0]);
      }
      write_outputs(product_, scales_, bias_, first_sample_ + sample, first_row, rows, rows_);
    }
  }

  const Product& product_;
  const Weight& weight_;
  const Entries& entries_;
  const float *scales_, *bias_;
  float *panel_, *sums_, *rows_;
  int64_t first_sample_;
  int samples_, vectors_;
};

}  // namespace

double fused_cycles(const Product& product) { return cycles_at(product, best_width(product)); }

void multiply_fused(Context& context, const Product& product) {
  const Weight& weight = product.weight;
  const float* scales = as_floats(context, weight.dtype, weight.scales, weight.rows);
  const float* bias = as_floats(context, weight.dtype, product.bias, weight.rows);
  with_width(best_width(product), [&](auto width) {
    using Share = Worker<width()>;
    const Entries entries(context, weight, width);
    const int64_t panels = ceil_div(product.batch, Share::kPanelSamples), tiles = weight.tiles();
    const int workers = worker_count(panels * tiles, cycles_at(product, width));
    const int64_t floats = round_up(Share::buffer_floats(weight, entries), 16);
    float* buffers = context.scratch<float>(workers * floats);
    // With few panels, of which the last may be short, every worker takes some tiles of each.
    const bool by_tiles = panels < 4 * workers && tiles >= 2 * workers;
    share_out(workers, by_tiles ? tiles : panels * tiles,
              [&](int worker, int64_t begin, int64_t end) {
                Share share(product, entries, scales, bias, buffers + worker * floats);
                for (int64_t panel = 0; panel < panels; ++panel) {
                  const int64_t passed = by_tiles ? 0 : panel * tiles;
                  const int64_t first = std::max<int64_t>(begin - passed, 0),
                                last = std::min(end - passed, tiles);
                  if (first < last) share.run(panel, first, last);
                }
              });
  });
}

}  // namespace compresslib::codebook
