// Counts differences between signs with shuffles.
//
// Each byte of a vector holds four signs of one operand. Four signs each of two rows of the other
// choose one of 256 tables, whose entries hold both rows' counts of differences, one in each half
// of the byte. So a single shuffle stands for the xor and the popcount of two rows.
#pragma once

#include <array>
#include <bit>

#include "cpu/bytes.h"

namespace compresslib::binary {

using simd::BytePairs;
using simd::Bytes;
using simd::kBytes;

constexpr int kTileVectors = 4;   // of bytes, each for a pair of rows
constexpr int kNibbleRun = 3;     // of counts up to 4, that half a byte can add up
constexpr int kMostNibbles = 63;  // whose counts a byte can add up

// Of one row: [vector of bytes][its even and odd bytes].
using Differences = BytePairs[2][2];

// A choice is the offset of a table: 16 times the first row's signs and 256 times the second's.
alignas(64) inline constexpr auto kNibbleTables = [] {
  std::array<uint8_t, 16 * 16 * 16> tables;
  for (unsigned i = 0; i < tables.size(); ++i)
    tables[i] = std::popcount((i ^ i >> 4) & 15) + 16 * std::popcount((i ^ i >> 8) & 15);
  return tables;
}();

// Sets or adds to the totals of a tile's rows. A pair's choices lie `Step` apart, and a byte with
// its top bit set counts nothing.
template <int Vectors, int Step>
[[gnu::noinline]] void count_nibbles(const uint16_t* choices, int64_t pair_pitch,
                                     const Bytes* vectors, int64_t vector_pitch, int nibbles,
                                     bool adds, Differences* totals) {
  using simd::keep_in_register;
  constexpr int kPairs = kTileVectors / Vectors;
  // Both sums wrap, and each half of a byte carries into the next. They are parted below.
  Bytes plain[kPairs][Vectors] = {}, shifted[kPairs][Vectors] = {};
  for (const uint16_t* end = choices + nibbles * Step; choices != end;
       choices += kNibbleRun * Step, vectors += kNibbleRun) {
    Bytes counts[kPairs][Vectors];
#pragma GCC unroll 3
    for (int step = 0; step < kNibbleRun; ++step) {
      Bytes signs[Vectors];
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v)
        keep_in_register(signs[v] = vectors[v * vector_pitch + step]);
#pragma GCC unroll 4
      for (int pair = 0; pair < kPairs; ++pair) {
        const Bytes table =
            simd::repeat_16(kNibbleTables.data() + choices[pair * pair_pitch + step * Step]);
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

}  // namespace compresslib::binary
