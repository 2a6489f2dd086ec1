// XNOR sums by look-up, for processors that cannot count the bits of a vector.
//
// Each byte of a vector holds four signs of one output. Four signs each of two rows choose one of
// 256 tables, whose entries hold both rows' counts of differences, one in each half of the byte. So
// a single shuffle stands for the xor and the popcount of two rows.
#pragma once

#include <array>
#include <bit>

#include "cpu/binary_operands.h"

namespace compresslib::binary {

class TableSums {
  using Bytes = simd::Bytes;
  using BytePairs = simd::BytePairs;
  static constexpr int kBytes = simd::kBytes;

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
        nibbles_(round_up(2 * row_bytes_, kRun)),
        pitch_(round_up(nibbles_ + kBytes, 64)),
        choices_(context.scratch<uint16_t>(int64_t{workers} * Block::kRows * pitch_)) {
    const int64_t vectors = ceil_div(filters.padded_outputs, kBytes);
    weights_ = context.scratch<Bytes>(vectors * nibbles_);
    parallel_for(vectors, kGrain / (4 * nibbles_), [&](int64_t begin, int64_t end) {
      for (int64_t vector = begin; vector < end; ++vector)
        spread(filters, vector * kBytes, weights_ + vector * nibbles_);
    });
  }

  // Finds the tables that each pair of rows chooses, as their offsets in kTables.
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
    const auto count = vectors > 4 ? &TableSums::count<2> : &TableSums::count<1>;
    const int tile_rows = 2 * kTileVectors / (vectors > 4 ? 2 : 1);
    Totals totals[Block::kRows];
    for (int nibble = 0; nibble < nibbles_; nibble += kMostNibbles) {
      for (int row = 0; row < block.rows; row += tile_rows) {
        (this->*count)(choices + row / 2 * pitch_ + nibble, weights + nibble,
                       std::min(kMostNibbles, nibbles_ - nibble), nibble > 0, totals + row);
      }
    }
    for (int row = 0, rows = block.rows; row < rows; ++row) {
      const int32_t* baselines = block.baselines[row] + output;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        if (v == vectors) break;
        const Words pairs = Words(totals[row][v / 4][v % 2]);
        results.put(row, v, baselines, v % 4 < 2 ? pairs & 0xffff : pairs >> 16);
      }
    }
  }

 private:
  static constexpr int kTileVectors = 4;   // of bytes, each for a pair of rows
  static constexpr int kRun = 3;           // of counts up to 4, that half a byte can add up
  static constexpr int kMostNibbles = 63;  // whose counts a byte can add up

  // A row's differences: [vector of bytes][its even and odd bytes].
  using Totals = BytePairs[kVectors / 4][2];

  alignas(64) static constexpr auto kTables = [] {
    std::array<uint8_t, 16 * 16 * 16> tables;
    for (unsigned i = 0; i < tables.size(); ++i)
      tables[i] = std::popcount((i ^ i >> 4) & 15) + 16 * std::popcount((i ^ i >> 8) & 15);
    return tables;
  }();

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

  template <int Vectors>
  [[gnu::noinline]] void count(const uint16_t* choices, const Bytes* weights, int nibbles,
                               bool adds, Totals* totals) const {
    constexpr int kPairs = kTileVectors / Vectors;
    // Both sums wrap, and each half of a byte carries into the next. They are parted below.
    Bytes plain[kPairs][Vectors] = {}, shifted[kPairs][Vectors] = {};
    for (const uint16_t* end = choices + nibbles; choices != end;
         choices += kRun, weights += kRun) {
      Bytes counts[kPairs][Vectors];
#pragma GCC unroll 3
      for (int step = 0; step < kRun; ++step) {
        Bytes signs[Vectors];
#pragma GCC unroll 2
        for (int v = 0; v < Vectors; ++v) keep_in_register(signs[v] = weights[v * nibbles_ + step]);
#pragma GCC unroll 4
        for (int pair = 0; pair < kPairs; ++pair) {
          const Bytes table = simd::repeat_16(kTables.data() + choices[pair * pitch_ + step]);
#pragma GCC unroll 2
          for (int v = 0; v < Vectors; ++v) {
            const Bytes found = simd::shuffle(table, signs[v]);
            keep_in_register(counts[pair][v] = step ? counts[pair][v] + found : found);
          }
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kPairs * Vectors; ++i) {
        const int pair = i / Vectors, v = i % Vectors;
        keep_in_register(plain[pair][v] += counts[pair][v]);
        keep_in_register(shifted[pair][v] += Bytes(BytePairs(counts[pair][v]) >> 4));
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kPairs * Vectors; ++i) {
      const int pair = i / Vectors, v = i % Vectors;
      const BytePairs low = BytePairs(plain[pair][v]), high = BytePairs(shifted[pair][v]);
      // The top half byte has nothing above it, and each sum then frees the one below.
      const BytePairs fourth = high >> 8, third = ((low >> 8) - (fourth << 4)) & 255;
      const BytePairs second = (high - (third << 4)) & 255, first = (low - (second << 4)) & 255;
      const BytePairs counts[] = {first, second, third, fourth};
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        BytePairs& total = totals[2 * pair + j % 2][v][j / 2];
        total = adds ? total + counts[j] : counts[j];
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
