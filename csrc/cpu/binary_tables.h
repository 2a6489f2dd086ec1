// XNOR sums by look-up with outputs in lanes, for processors that cannot count the bits of a
// vector.
#pragma once

#include "cpu/binary_nibbles.h"
#include "cpu/binary_operands.h"

namespace compresslib::binary {

class TableSums {
 public:
  using Image = PackedImage<WholeWords>;
  using Weights = Filters<ByteCounter>;
  static constexpr int kVectors = 8;

  // With enough rows to pay for spreading the weight out, and enough outputs to fill its vectors.
  static bool suit(const Convolution& convolution, const Weight& weight) {
    const int outputs = weight.outputs / convolution.groups;
    return simd::can_shuffle() && convolution.output_pixels() > 4 && 2 * outputs > kBytes &&
           (convolution.groups == 1 || outputs % kBytes == 0) &&
           int64_t{convolution.taps()} * round_up(convolution.channels, kWordBits) <= UINT16_MAX;
  }

  TableSums(Context& context, const Convolution& convolution, const Image& image,
            const Weights& filters, int workers)
      : image_(image),
        taps_(convolution.taps()),
        // A lone tap's baselines count on its whole words.
        tap_bytes_(taps_ > 1 ? ceil_div(convolution.channels, 8) : 4 * filters.words),
        run_taps_(convolution.x.dilation == 1 && convolution.groups == 1 &&
                          tap_bytes_ == 4 * image.words
                      ? convolution.x.kernel
                      : 1),
        row_bytes_(taps_ * tap_bytes_),
        nibbles_(round_up(2 * row_bytes_, kNibbleRun)),
        pitch_(round_up(nibbles_ + kBytes, 64)),
        choices_(context.scratch<uint16_t>(int64_t{workers} * Block::kRows * pitch_)) {
    const int64_t vectors = ceil_div(filters.padded_outputs, kBytes);
    weights_ = context.scratch<Bytes>(vectors * nibbles_);
    parallel_for(vectors, kGrain / (4 * nibbles_), [&](int64_t begin, int64_t end) {
      for (int64_t vector = begin; vector < end; ++vector)
        spread(filters, vector * kBytes, weights_ + vector * nibbles_);
    });
  }

  // Finds the tables that each pair of rows chooses, as their offsets in kNibbleTables.
  void gather(int worker, const Block& block, int group) const {
    // Locals, since stores of bytes could change any member.
    const int taps = taps_, tap_bytes = tap_bytes_, row_bytes = row_bytes_, pitch = pitch_;
    const int64_t *tap_cells = image_.tap_cells, cell_words = image_.cell_words();
    uint16_t* choices = choices_ + int64_t{worker} * Block::kRows * pitch;
    auto* windows = reinterpret_cast<uint8_t*>(choices + Block::kRows / 2 * pitch);
    const int rows = round_up(block.rows, 2 * kTileVectors);
    const uint32_t* corners[Block::kRows];
    for (int row = 0; row < rows; ++row) {
      corners[row] =
          image_.bits + (block.corners[std::min(row, block.rows - 1)] + group) * cell_words;
    }
    // What runs past the end of a tap, or of the low nibbles, is overwritten by what follows.
    for (int tap = 0, run = run_taps_; tap < taps; tap += run) {
      for (int byte = 0; byte < run * tap_bytes; byte += 16) {
        const int64_t word = tap_cells[tap] * cell_words + byte / 4;
        uint8_t* target = windows + tap * tap_bytes + byte;
#pragma GCC unroll 4
        for (int row = 0; row < rows; ++row, target += pitch)
          std::memcpy(target, corners[row] + word, 16);
      }
    }
    for (int row = 0; row < rows; row += 2, choices += pitch, windows += 2 * pitch) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        for (int byte = 0; byte < row_bytes; byte += kBytes / 2) {
          const BytePairs first = widen(windows + byte), second = widen(windows + pitch + byte);
          const BytePairs offsets =
              (first << (4 - 4 * half) & 0xf0) | (second << (8 - 4 * half) & 0xf00);
          std::memcpy(choices + half * row_bytes + byte, &offsets, sizeof(offsets));
        }
      }
      choices[2 * row_bytes] = choices[2 * row_bytes + 1] = 0;
    }
  }

  void multiply(int worker, const Block& block, int /*group*/, int output, int vectors,
                const Results results) const {
    const uint16_t* choices = choices_ + int64_t{worker} * Block::kRows * pitch_;
    const Bytes* weights = weights_ + int64_t{output / kBytes} * nibbles_;
    const auto count = vectors > 4 ? count_nibbles<2, 1> : count_nibbles<1, 1>;
    const int tile_rows = 2 * kTileVectors / (vectors > 4 ? 2 : 1);
    Differences totals[Block::kRows];
    for (int nibble = 0; nibble < nibbles_; nibble += kMostNibbles) {
      for (int row = 0; row < block.rows; row += tile_rows) {
        count(choices + row / 2 * pitch_ + nibble, pitch_, weights + nibble, nibbles_,
              std::min(kMostNibbles, nibbles_ - nibble), nibble > 0, totals + row);
      }
    }
    for (int row = 0, rows = block.rows; row < rows; ++row) {
      const float* baselines = block.baselines[row] + output;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        if (v == vectors) break;
        const Words pairs = Words(totals[row][v / 4][v % 2]);
        results.put(row, v, baselines, v % 4 < 2 ? pairs & 0xffff : pairs >> 16);
      }
    }
  }

 private:
  static BytePairs widen(const uint8_t* source) {
#if defined(__AVX512F__)
    return BytePairs(_mm512_cvtepu8_epi16(_mm256_loadu_epi8(source)));
#elif defined(__AVX2__)
    return BytePairs(
        _mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
#else
    uint8_t __attribute__((vector_size(kBytes / 2))) bytes;
    std::memcpy(&bytes, source, sizeof(bytes));
    return __builtin_convertvector(bytes, BytePairs);
#endif
  }

  // Writes the low nibbles of a row's bytes and then the high ones, each in a byte of its own.
  // Byte j of lane i is that of output j * kLanes + i.
  void spread(const Weights& filters, int output, Bytes* target) const {
    const int taps = taps_, tap_bytes = tap_bytes_, row_bytes = row_bytes_;
    std::fill(target + 2 * row_bytes, target + nibbles_, Bytes{});
    const uint32_t* sources[4];
    for (int j = 0; j < 4; ++j) {
      const int row = std::min(output + j * kLanes, filters.padded_outputs - kLanes);
      sources[j] = filters.bits + word_index(row, 0, filters.words);
    }
    for (int tap = 0, word = 0; tap < taps; ++tap) {
      for (int left = tap_bytes; left > 0; left -= 4, ++word) {
        Words bits[4];
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) bits[j] = load_words(sources[j] + word * kPanel);
        const auto exchange = [](Words& first, Words& second, int shift, uint32_t mask) {
          const Words different = (first >> shift ^ second) & mask;
          first ^= different << shift;
          second ^= different;
        };
        exchange(bits[0], bits[2], 16, 0xffff);
        exchange(bits[1], bits[3], 16, 0xffff);
        exchange(bits[0], bits[1], 8, 0x00ff00ff);
        exchange(bits[2], bits[3], 8, 0x00ff00ff);
#pragma GCC unroll 4
        for (int byte = 0; byte < 4; ++byte, ++target) {
          if (byte == left) break;
          target[0] = Bytes(bits[byte]) & 15;
          target[row_bytes] = Bytes(bits[byte] >> 4) & 15;
        }
      }
    }
  }

  const Image& image_;
  const int taps_, tap_bytes_;
  const int run_taps_;  // that follow each other in the image
  const int row_bytes_, nibbles_, pitch_;
  uint16_t* const choices_;  // each worker's [pair][nibble], then the bytes of its windows
  Bytes* weights_;           // [vector of outputs][nibble]
};

}  // namespace compresslib::binary
