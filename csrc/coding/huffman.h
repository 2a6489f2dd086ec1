// Canonical, length-limited Huffman codes. docs/file-format.md has the layout of the stream.
// Bad arguments and damaged streams throw std::invalid_argument.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace compresslib::huffman {

constexpr int kLongestCode = 24;
constexpr int kWidestSymbol = 15;
// A stream says where each of its parts starts, so that they can be decoded side by side.
constexpr int kParts = 4;
constexpr size_t kOffsetBytes = 8 * (kParts - 1);

// `group` consecutive values of `bits` bits make one symbol, the first in its lowest bits.
struct Alphabet {
  Alphabet(int bits, int group);
  size_t size() const { return size_t{1} << bits * group; }
  size_t symbols(size_t values) const { return (values + group - 1) / group; }

  int bits, group;
};

using Values = std::span<const uint16_t>;
using Bytes = std::span<const uint8_t>;

std::vector<uint64_t> count_symbols(Values values, Alphabet alphabet);

// The lengths of the best complete code within the limit; 0 for a symbol that never occurs.
std::vector<uint8_t> code_lengths(std::span<const uint64_t> counts, int limit = kLongestCode);

std::vector<uint8_t> encode(Values values, Alphabet alphabet, Bytes lengths);

// Accepts only what `encode` writes for these lengths and this many values.
void decode(Bytes stream, Alphabet alphabet, Bytes lengths, std::span<uint16_t> values);

}  // namespace compresslib::huffman
