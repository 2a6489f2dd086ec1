// One look-up decodes a symbol, but the next cannot start until its length is known. So the four
// parts of a stream are decoded in turns, and the processor overlaps their waits.
#include <cstring>
#include <utility>

#include "coding/canonical.h"

namespace compresslib::huffman {
namespace {

constexpr int kWindowBits = 57;  // that a load of 8 bytes holds from any bit position
constexpr int kLengthBits = 8;   // an entry is a symbol above its length; 0 if it is not known

// The bits from `position` on, the first in the highest place.
uint64_t window_at(const uint8_t* bytes, uint64_t position) {
  uint64_t word;
  std::memcpy(&word, bytes + position / 8, 8);
  return __builtin_bswap64(word) << position % 8;
}

// The same, with zeros beyond the end.
uint64_t padded_window_at(Bytes bytes, uint64_t position) {
  uint8_t copy[8] = {};
  const Bytes rest = bytes.subspan(std::min<uint64_t>(position / 8, bytes.size()));
  std::copy_n(rest.begin(), std::min(rest.size(), sizeof copy), copy);
  return window_at(copy, position % 8);
}

// The entry of the code that starts the window, which has at least `length` bits.
[[gnu::noinline]] uint32_t search(const CanonicalCode& code, uint64_t window, int length) {
  const uint64_t padded = window >> (64 - kLongestCode);
  while (padded >= code.start[length + 1]) ++length;
  const size_t place = (padded - code.start[length]) >> (kLongestCode - length);
  return code.symbols[code.rank[length] + place] << kLengthBits | length;
}

std::vector<uint32_t> lookup_table(const CanonicalCode& code, int index_bits) {
  std::vector<uint32_t> table(size_t{1} << index_bits);
  auto next = table.begin();
  for (int length = 1; length <= index_bits; ++length) {
    for (size_t rank = code.rank[length]; rank < code.rank[length + 1]; ++rank) {
      next =
          std::fill_n(next, 1 << (index_bits - length), code.symbols[rank] << kLengthBits | length);
    }
  }
  return table;
}

using Positions = std::array<uint64_t, kParts>;

// Decodes the same number of symbols from each part, while no load can pass the end of `bytes`.
// Returns that number.
template <int kIndexBits>
size_t decode_together(const CanonicalCode& code, Bytes bytes, Positions& positions,
                       std::span<uint16_t> symbols) {
  constexpr int kSteps = kWindowBits / kIndexBits;
  constexpr uint64_t kReach = kSteps * kLongestCode + 64;
  const std::vector<uint32_t> entries = lookup_table(code, kIndexBits);
  const uint32_t* const table = entries.data();
  const size_t stride = part_start(symbols.size(), 1);
  const size_t shortest = symbols.size() - part_start(symbols.size(), kParts - 1);
  Positions at = positions;
  size_t done = 0;
  for (; done + kSteps <= shortest && std::ranges::max(at) + kReach <= 8 * bytes.size();
       done += kSteps) {
    uint64_t windows[kParts];
#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part) windows[part] = window_at(bytes.data(), at[part]);
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) {
        uint32_t entry = table[windows[part] >> (64 - kIndexBits)];
        if (entry) [[likely]] {
          at[part] += uint8_t(entry);
          windows[part] <<= entry & 63;
        } else {
          entry = search(code, window_at(bytes.data(), at[part]), kIndexBits + 1);
          at[part] += uint8_t(entry);
          windows[part] = window_at(bytes.data(), at[part]);
        }
        symbols[part * stride + done + step] = entry >> kLengthBits;
      }
    }
  }
  positions = at;
  return done;
}

void decode_symbols(const CanonicalCode& code, Bytes stream, std::span<uint16_t> symbols) {
  require(stream.size() >= kOffsetBytes, "the Huffman stream is cut short");
  const Bytes bytes = stream.subspan(kOffsetBytes);
  Positions starts{};
  std::memcpy(&starts[1], stream.data(), kOffsetBytes);
  require(std::ranges::is_sorted(starts) && starts.back() <= 8 * bytes.size(),
          "a part of the Huffman stream starts outside it");

  // The smallest table that leaves few symbols to search for: about 1 in 128.
  const auto serves = [&](int bits) {
    return code.start[bits + 1] >= code.start.back() / 128 * 127;
  };
  const auto together = serves(11)   ? decode_together<11>
                        : serves(14) ? decode_together<14>
                                     : decode_together<17>;
  Positions positions = starts;
  const size_t done = together(code, bytes, positions, symbols);

  for (int part = 0; part < kParts; ++part) {
    uint64_t& position = positions[part];
    const size_t end = part_start(symbols.size(), part + 1);
    for (size_t i = part_start(symbols.size(), part) + done; i < end; ++i) {
      const uint32_t entry = search(code, padded_window_at(bytes, position), 1);
      symbols[i] = entry >> kLengthBits;
      position += uint8_t(entry);
    }
    require(part + 1 < kParts
                ? position == starts[part + 1]
                : (position + 7) / 8 == bytes.size() && !padded_window_at(bytes, position),
            "the Huffman stream does not end where its symbols do");
  }
}

// With a constant group, the compiler turns this into vector code.
template <int kGroup>
void split(const uint16_t* symbols, size_t count, int bits, uint16_t* values) {
  const uint16_t mask = (1 << bits) - 1;
  for (size_t i = 0; i < count; ++i) {
    uint16_t symbol = symbols[i];
    for (int place = 0; place < kGroup; ++place, symbol >>= bits & 15) {
      values[i * kGroup + place] = symbol & mask;
    }
  }
}

constexpr auto kSplitters = []<int... kLess>(std::integer_sequence<int, kLess...>) {
  return std::array{split<kLess + 1>...};
}(std::make_integer_sequence<int, kWidestSymbol>{});

}  // namespace

void decode(Bytes stream, Alphabet alphabet, Bytes lengths, std::span<uint16_t> values) {
  const CanonicalCode code(alphabet, lengths);
  if (alphabet.group == 1) return decode_symbols(code, stream, values);

  std::vector<uint16_t> symbols(alphabet.symbols(values.size()));
  decode_symbols(code, stream, symbols);
  const size_t whole = values.size() / alphabet.group, rest = values.size() % alphabet.group;
  kSplitters[alphabet.group - 1](symbols.data(), whole, alphabet.bits, values.data());
  if (rest) {
    kSplitters[rest - 1](&symbols.back(), 1, alphabet.bits, values.last(rest).data());
    require(symbols.back() >> rest * alphabet.bits == 0,
            "the Huffman stream holds more values than its tensor");
  }
}

}  // namespace compresslib::huffman
