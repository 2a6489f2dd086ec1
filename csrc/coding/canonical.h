// What the encoder and the decoder share: the codes that a list of lengths stands for.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>

#include "coding/huffman.h"

namespace compresslib::huffman {

static_assert(std::endian::native == std::endian::little);

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// The index of the first symbol of a part, or for `kParts` the end.
inline size_t part_start(size_t symbols, int part) {
  return std::min(symbols, (symbols + kParts - 1) / kParts * part);
}

// Codes count up in order of length and then of symbol. Padded with zeros to kLongestCode bits,
// those of one length fill the range from `start[length]` to `start[length + 1]`.
struct CanonicalCode {
  CanonicalCode(Alphabet alphabet, Bytes lengths) {
    require(lengths.size() == alphabet.size(), "the Huffman table has the wrong size");
    std::array<size_t, kLongestCode + 1> counts{};
    for (int length : lengths) {
      require(length <= kLongestCode, "the Huffman table has a code that is too long");
      ++counts[length];
    }
    for (int length = 1; length <= kLongestCode; ++length) {
      start[length + 1] = start[length] + (counts[length] << (kLongestCode - length));
      rank[length + 1] = rank[length] + counts[length];
    }
    require(start.back() == 1 << kLongestCode, "the Huffman table is not a complete prefix code");
    symbols.resize(rank.back());
    auto next = rank;
    for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
      if (lengths[symbol]) symbols[next[lengths[symbol]]++] = symbol;
    }
  }

  std::array<uint64_t, kLongestCode + 2> start{};
  std::array<size_t, kLongestCode + 2> rank{};  // of each length's first symbol in `symbols`
  std::vector<uint16_t> symbols;                // in the order of their codes
};

}  // namespace compresslib::huffman
