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
    for_tiles<kVectors>(block.rows, vectors, [&]<int Rows, int Vectors>(int row, int vector) {
      dot_tile<Rows, Vectors>(block, row, group, output, vector, results);
    });
  }

 private:
  template <int Rows, int Vectors>
  [[gnu::noinline]] void dot_tile(const Block& block, int first_row, int group, int output,
                                  int first_vector, const Results& shared) const {
    const uint32_t *rows[Rows], *filters[Vectors];
    for (int row = 0; row < Rows; ++row) {
      rows[row] = image_.bits + (block.corners[first_row + row] + group) * image_.cell_words();
    }
    for (int v = 0; v < Vectors; ++v)
      filters[v] =
          filters_.bits + word_index(output + (first_vector + v) * kLanes, 0, filters_.words);
    Words differences[Rows][Vectors] = {};
    int64_t word = 0;
    do {
      Words counts[Rows][Vectors] = {};
      const int64_t end = std::min<int64_t>(word + Counter::kRun, filters_.words);
      do {
#pragma GCC unroll 2
        for (int part = 0; part < Counter::kParts; ++part) {
          Words bits[Vectors];
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v)
            bits[v] = Counter::part(load_words(filters[v] + word * kPanel), part);
#pragma GCC unroll 16
          for (int i = 0; i < Rows * Vectors; ++i) {
            Words& count = counts[i / Vectors][i % Vectors];
            count += Counter::count(bits[i % Vectors] ^ rows[i / Vectors][offsets_[word] + part]);
            keep_in_register(count);
          }
        }
      } while (++word < end);
#pragma GCC unroll 16
      for (int i = 0; i < Rows * Vectors; ++i) {
        differences[i / Vectors][i % Vectors] += Counter::total(counts[i / Vectors][i % Vectors]);
      }
    } while (Counter::kRun < kMostSize && word < filters_.words);
    // Copies, since the stores could change the originals.
    Affine affines[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) affines[v] = shared.affines[first_vector + v];
    const Results results{shared.data + first_vector * kLanes, shared.pitch, affines};
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const int32_t* baselines = block.baselines[first_row + row] + output + first_vector * kLanes;
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v)
        results.put(first_row + row, v, baselines, differences[row][v]);
    }
  }

  const Image& image_;
  const Weights& filters_;
  int64_t* const offsets_;  // from a window's corner to each of its words
};

}  // namespace compresslib::binary
