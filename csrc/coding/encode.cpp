#include <cstring>

#include "coding/canonical.h"

namespace compresslib::huffman {
namespace {

void check_values(Values values, Alphabet alphabet) {
  uint16_t all = 0;
  for (uint16_t value : values) all |= value;
  require(all >> alphabet.bits == 0, "a value has more bits than the alphabet allows");
}

// A last group that is cut short is filled with zeros.
uint32_t symbol_at(Values values, Alphabet alphabet, size_t index) {
  if (alphabet.group == 1) return values[index];
  const size_t first = index * alphabet.group;
  uint32_t symbol = 0;
  for (size_t i = std::min(first + alphabet.group, values.size()); i-- > first;) {
    symbol = symbol << alphabet.bits | values[i];
  }
  return symbol;
}

}  // namespace

Alphabet::Alphabet(int bits, int group) : bits(bits), group(group) {
  require(bits >= 1 && group >= 1 && bits <= kWidestSymbol / group,
          "a Huffman symbol must have 1 to 15 bits");
}

std::vector<uint64_t> count_symbols(Values values, Alphabet alphabet) {
  check_values(values, alphabet);
  std::vector<uint64_t> counts(alphabet.size());
  const size_t symbols = alphabet.symbols(values.size());
  for (size_t i = 0; i < symbols; ++i) ++counts[symbol_at(values, alphabet, i)];
  return counts;
}

// Package-merge, from Larmore and Hirschberg (1990).
std::vector<uint8_t> code_lengths(std::span<const uint64_t> counts, int limit) {
  require(counts.size() >= 2, "a code needs two symbols or more");
  std::vector<size_t> used;
  for (size_t symbol = 0; symbol < counts.size(); ++symbol) {
    if (counts[symbol]) used.push_back(symbol);
  }
  // A complete code has at least two words, so that a decoder meets no gaps.
  for (size_t symbol = 0; used.size() < 2; ++symbol) {
    if (!counts[symbol]) used.push_back(symbol);
  }
  require(limit >= 1 && limit <= kLongestCode && used.size() <= size_t{1} << limit,
          "no code fits that limit on its lengths");
  std::ranges::stable_sort(used, {}, [&](size_t symbol) { return counts[symbol]; });

  // Each level's list holds the symbols and the pairs of the level below, lightest first.
  std::vector<std::vector<bool>> is_symbol(limit);
  std::vector<uint64_t> below, list;
  for (auto& kinds : is_symbol) {
    list.clear();
    for (size_t leaf = 0, pair = 0; leaf < used.size() || pair + 1 < below.size();) {
      const bool paired = pair + 1 < below.size();
      const uint64_t package = paired ? below[pair] + below[pair + 1] : 0;
      const bool symbol = leaf < used.size() && (!paired || counts[used[leaf]] <= package);
      kinds.push_back(symbol);
      list.push_back(symbol ? counts[used[leaf++]] : package);
      if (!symbol) pair += 2;
    }
    below.swap(list);
  }

  std::vector<uint8_t> lengths(counts.size());
  size_t taken = 2 * used.size() - 2;
  for (auto kinds = is_symbol.rbegin(); kinds != is_symbol.rend(); ++kinds) {
    const size_t leaves = std::count(kinds->begin(), kinds->begin() + taken, true);
    for (size_t leaf = 0; leaf < leaves; ++leaf) ++lengths[used[leaf]];
    taken = 2 * (taken - leaves);
  }
  return lengths;
}

std::vector<uint8_t> encode(Values values, Alphabet alphabet, Bytes lengths) {
  const CanonicalCode code(alphabet, lengths);
  std::vector<uint32_t> words(lengths.size());
  for (size_t rank = 0; rank < code.symbols.size(); ++rank) {
    const int length = lengths[code.symbols[rank]];
    words[code.symbols[rank]] =
        (code.start[length] >> (kLongestCode - length)) + (rank - code.rank[length]);
  }
  const std::vector<uint64_t> counts = count_symbols(values, alphabet);
  uint64_t total = 0;
  for (size_t symbol = 0; symbol < counts.size(); ++symbol) {
    require(lengths[symbol] || !counts[symbol], "the Huffman table has no code for a symbol");
    total += counts[symbol] * lengths[symbol];
  }

  const size_t size = kOffsetBytes + (total + 7) / 8, symbols = alphabet.symbols(values.size());
  std::vector<uint8_t> stream(size + sizeof(uint64_t));  // every write is of a whole word
  uint8_t* const bytes = stream.data() + kOffsetBytes;
  uint64_t position = 0, recent = 0;
  for (int part = 0; part < kParts; ++part) {
    if (part) std::memcpy(stream.data() + 8 * (part - 1), &position, 8);
    for (size_t i = part_start(symbols, part), end = part_start(symbols, part + 1); i < end; ++i) {
      const uint32_t symbol = symbol_at(values, alphabet, i);
      const int length = lengths[symbol];
      recent = recent << length | words[symbol];
      const uint64_t word = __builtin_bswap64(recent << (64 - position % 8 - length));
      std::memcpy(bytes + position / 8, &word, 8);
      position += length;
    }
  }
  stream.resize(size);
  return stream;
}

}  // namespace compresslib::huffman
