// Floats and bits on their way into and out of vectors, with outputs in lanes.
#pragma once

#include <algorithm>
#include <utility>

#include "api/binary.h"
#include "cpu/bytes.h"
#include "cpu/formats.h"

namespace compresslib::binary {

using simd::Floats;
using simd::Ints;
using simd::keep_in_register;
using simd::kLanes;
using simd::lane_numbers;
using simd::Words;

// A tile of results fills half the registers: kTileRows rows of a strip of outputs.
constexpr int kTileRows = 4;
constexpr int kStripVectors = kLanes == 16 ? 4 : 2;

// Less work than this many vector instructions is not worth waking another thread for.
constexpr int64_t kGrain = 1 << 16;

// Where a worker's share of the tasks starts, if each is `work`. The calling thread has more, since
// it is at work while the others are still waking.
inline int64_t share_start(int64_t worker, int workers, int64_t tasks, int64_t work) {
  const int64_t lead = std::min(kGrain / 6 / work, tasks / workers);
  return worker ? lead + (tasks - lead) * worker / workers : 0;
}

// At most `count` values from `index` on, and zeros after them.
template <class Format>
[[gnu::always_inline]] inline Floats load(Format, const void* data, int64_t index, int64_t count) {
  const auto* source = static_cast<const typename Format::Bits*>(data) + index;
  return simd::load_as<Format>(source, std::max<int64_t>(count, 0));
}

[[gnu::always_inline]] inline Floats load(Input input, int64_t index, int64_t count) {
  if (input.dtype == Dtype::float32) [[likely]]
    return load(simd::Single{}, input.data, index, count);
  return simd::with_format(input.dtype,
                           [=](auto format) { return load(format, input.data, index, count); });
}

// Writes lanes `begin` to `end` of a vector whose first lane belongs at `index`.
template <class Format>
[[gnu::always_inline]] inline void store(Format, void* data, int64_t index, Floats values,
                                         int begin, int end) {
  using Bits = typename Format::Bits;
  const auto whole = Format::narrow(values);
  if (begin <= 0 && end >= kLanes) [[likely]] {
    std::memcpy(static_cast<Bits*>(data) + index, &whole, sizeof(whole));
    return;
  }
  begin = std::max(begin, 0), end = std::min(end, kLanes);
#ifdef __AVX512F__
  const __mmask16 lanes = (1 << end) - (1 << begin);
  if constexpr (sizeof(Bits) == 4) {
    _mm512_mask_storeu_ps(static_cast<Bits*>(data) + index, lanes, whole);
  } else {
    _mm256_mask_storeu_epi16(static_cast<Bits*>(data) + index, lanes, __m256i(whole));
  }
#else
  for (int lane = begin; lane < end; ++lane) static_cast<Bits*>(data)[index + lane] = whole[lane];
#endif
}

inline Words load_words(const void* source) {
  Words words;
  std::memcpy(&words, source, sizeof(words));
  return words;
}

inline void store_words(void* target, Words words) { std::memcpy(target, &words, sizeof(words)); }

// Up to 32 columns of a vector of outputs, whose first words are at `words`, with zeros after them.
inline Words load_signs(const uint32_t* words, int column, int count) {
  const int shift = column % kWordBits;
  const uint32_t* word = words + column / kWordBits * kPanel;
  Words signs = load_words(word) >> shift;
  if (shift + count > kWordBits) signs |= load_words(word + kPanel) << (kWordBits - shift);
  return signs & low_bits(count);
}

// The scales and biases of a vector of outputs.
struct Affine {
  Floats scale, bias;

  Affine() = default;
  Affine(const Weight& weight, int output)
      : scale(load(weight.scale, output, weight.outputs - output)),
        bias(weight.bias.data ? load(weight.bias, output, weight.outputs - output) : Floats{}) {}

  Floats operator()(Floats sums) const { return simd::fma(sums, scale, bias); }
};

// One bit for each lane that is below zero, in `low` and then in `high`.
inline uint32_t negative_lanes(Floats low, Floats high) {
#if defined(__AVX512F__)
  return _mm512_kunpackw(_mm512_cmp_ps_mask(high, Floats{}, _CMP_LT_OQ),
                         _mm512_cmp_ps_mask(low, Floats{}, _CMP_LT_OQ));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(low < 0)) | _mm256_movemask_ps(Floats(high < 0)) << kLanes;
#else
  const auto lanes = [](Floats values) {
    return simd::equal_lanes(values < 0 ? Floats{} : simd::splat(1.f), Floats{});
  };
  return lanes(low) | lanes(high) << kLanes;
#endif
}

// Sets the lanes of `marks` in which `a` or `b` is NaN.
inline Words mark_nans(Words marks, Floats a, Floats b) {
#if defined(__AVX512F__)
  return Words(_mm512_mask_set1_epi32(__m512i(marks), _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q), -1));
#elif defined(__AVX2__)
  return marks | Words(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
#else
  return marks | Words((a != a) | (b != b));
#endif
}

inline bool has_nan(Words marks) {
  return simd::equal_lanes(Floats(marks), Floats{}) != (1 << kLanes) - 1;
}

// Calls emit(word, bits) for the signs of `count` values. The result is for `has_nan`.
[[gnu::always_inline]] inline Words pack_row(auto format, const void* data, int64_t first,
                                             int count, const auto& emit) {
  Words nans{};
  const auto pack_word = [&](int word, int left) __attribute__((always_inline)) {
    uint32_t bits = 0;
#pragma GCC unroll 4
    for (int bit = 0; bit < kWordBits; bit += 2 * kLanes) {
      const int64_t index = first + word * kWordBits + bit;
      const Floats low = load(format, data, index, left - bit),
                   high = load(format, data, index + kLanes, left - bit - kLanes);
      bits |= negative_lanes(low, high) << bit;
      nans = mark_nans(nans, low, high);
    }
    emit(word, bits);
  };
  for (int word = 0; word < count / kWordBits; ++word) pack_word(word, kWordBits);
  if (count % kWordBits) pack_word(count / kWordBits, count % kWordBits);
  return nans;
}

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void tiles_across(int row, int vector, int vectors,
                                                const auto& tile) {
  for (; vector + Vectors <= vectors; vector += Vectors)
    tile.template operator()<Rows, Vectors>(row, vector);
  if constexpr (Vectors > 1) tiles_across<Rows, Vectors / 2>(row, vector, vectors, tile);
}

// Calls tile<Rows, Vectors>(row, vector) to cover some rows of at most Most vectors of outputs.
template <int Most>
[[gnu::always_inline]] inline void for_tiles(int rows, int vectors, const auto& tile) {
  int row = 0;
  for (; row + kTileRows <= rows; row += kTileRows)
    tiles_across<kTileRows, kStripVectors>(row, 0, vectors, tile);
  // Fewer rows take more vectors, so that additions do not wait for each other.
  constexpr int kWide = std::min(Most, 2 * kStripVectors);
  if (rows & 2) tiles_across<2, kWide>(row, 0, vectors, tile);
  if (rows & 1) tiles_across<1, kWide>(rows - 1, 0, vectors, tile);
}

}  // namespace compresslib::binary
