// XNOR sums by a register tile of xor, popcount and add, with outputs in lanes.
#pragma once

#include "cpu/binary_operands.h"

namespace compresslib::binary {

template <class Counter>
class CountedSums {
 public:
  using Image = PackedImage<Counter>;
  using Weights = Filters<Counter>;
  static constexpr int kVectors = kStripVectors;

  CountedSums(Context& context, const Convolution& convolution, const Image& image,
              const Weights& filters, int /*workers*/)
      : image_(image), filters_(filters), offsets_(context.scratch<int64_t>(filters.words)) {
    int64_t* offset = offsets_;
    for (int tap = 0; tap < convolution.taps(); ++tap) {
      for (int word = 0; word < image.words; ++word)
        *offset++ = image.tap_cells[tap] * image.cell_words() + word * Counter::kParts;
    }
  }

  // The image is read in place.
  void gather(int /*worker*/, const Block&, int /*group*/) const {}

  void multiply(int /*worker*/, const Block& block, int group, int output, int vectors,
                const Results& results) const {
    const int whole = block.rows & -kTileRows;
    tiles_across<kTileRows, kVectors>(0, 0, vectors, [&]<int Rows, int Vectors>(int, int vector) {
      // Half a strip leaves registers for twice the rows.
      constexpr int kTall = Vectors < kVectors ? 2 * Rows : Rows;
      const int tall = whole & -kTall;
      dot_tiles<kTall, Vectors>(block, 0, tall, group, output, vector, results);
      if (tall < whole)
        dot_tiles<Rows, Vectors>(block, tall, whole, group, output, vector, results);
    });
    for_tiles<kVectors>(block.rows % kTileRows, vectors,
                        [&]<int Rows, int Vectors>(int row, int vector) {
                          dot_tiles<Rows, Vectors>(block, whole + row, whole + row + Rows, group,
                                                   output, vector, results);
                        });
  }

 private:
  template <int Rows, int Vectors>
  [[gnu::noinline]] void dot_tiles(const Block& block, int first_row, int end_row, int group,
                                   int output, int first_vector, const Results& shared) const {
    // Copies, since the stores could change the originals.
    const int64_t words = filters_.words, cell_words = image_.cell_words(), *offsets = offsets_;
    const uint32_t *image = image_.bits + group * cell_words, *filters[Vectors];
    Affine affines[Vectors];
    output += first_vector * kLanes;
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      filters[v] = filters_.bits + word_index(output + v * kLanes, 0, words);
      affines[v] = shared.affines[first_vector + v];
    }
    const Results results{shared.data + first_vector * kLanes, shared.pitch, affines};
    for (; first_row < end_row; first_row += Rows) {
      const uint32_t* rows[Rows];
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row)
        rows[row] = image + block.corners[first_row + row] * cell_words;
      Words differences[Rows * Vectors] = {};
      int64_t word = 0;
      do {
        Words counts[Rows * Vectors];
        const int64_t end = std::min<int64_t>(word + Counter::kRun, words);
        const auto count_word = [&](bool first) __attribute__((always_inline)) {
#pragma GCC unroll 2
          for (int part = 0; part < Counter::kParts; ++part) {
            Words bits[Vectors];
#pragma GCC unroll 4
            for (int v = 0; v < Vectors; ++v)
              bits[v] = Counter::part(load_words(filters[v] + word * kPanel), part);
#pragma GCC unroll 16
            for (int i = 0; i < Rows * Vectors; ++i) {
              Words count =
                  Counter::count(bits[i % Vectors] ^ rows[i / Vectors][offsets[word] + part]);
              if (!first || part) count += counts[i];
              keep_in_register(count);
              counts[i] = count;
            }
          }
        };
        count_word(true);
        while (++word < end) count_word(false);
#pragma GCC unroll 16
        for (int i = 0; i < Rows * Vectors; ++i) differences[i] += Counter::total(counts[i]);
      } while (Counter::kRun < kMostSize && word < words);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const float* baselines = block.baselines[first_row + row] + output;
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v)
          results.put(first_row + row, v, baselines, differences[row * Vectors + v]);
      }
    }
  }

  const Image& image_;
  const Weights& filters_;
  int64_t* const offsets_;  // from a window's corner to each of its words
};

}  // namespace compresslib::binary
