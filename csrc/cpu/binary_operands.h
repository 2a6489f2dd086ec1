// What the XNOR product reads: an image of bits, and weights laid out to match it.
//
// Padding is stored as zero bits, which would count as +1. So a dot product is
//   baseline - 2 popcount(image ^ weight),
// where an output's baseline is the number of its real inputs, plus twice the set bits of the
// weight that meet none.
#pragma once

#include <atomic>
#include <utility>

#include "api/binary_borders.h"
#include "cpu/binary_vectors.h"
#include "cpu/parallel.h"

namespace compresslib::binary {

struct WholeWords {
  static constexpr int kParts = 1;
  static auto part(auto word, int) { return word; }
};

// A counter takes each word in kParts parts. Its counts may be added up over kRun words before
// `total` must turn them into one number a lane.
struct ByteCounter {
  static constexpr int kRun = 255 / 8;

#ifdef __AVX2__
  // Both operands are split into nibbles beforehand, which saves two instructions in eight.
  static constexpr int kParts = 2;
  static auto part(auto word, int index) { return word >> 4 * index & 0x0f0f0f0f; }

  static Words count(Words nibbles) {
    alignas(16) static constexpr uint8_t kCounts[] = {0, 1, 1, 2, 1, 2, 2, 3,
                                                      1, 2, 2, 3, 2, 3, 3, 4};
    return Words(simd::shuffle(simd::repeat_16(kCounts), simd::Bytes(nibbles)));
  }
#else
  static constexpr int kParts = 1;
  static auto part(auto word, int) { return word; }

  static Words count(Words bits) {
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    return (bits + (bits >> 4)) & 0x0f0f0f0f;
  }
#endif

  static Words total(Words bytes) {
    const Words pairs = (bytes & 0x00ff00ff) + (bytes >> 8 & 0x00ff00ff);
    return (pairs & 0xffff) + (pairs >> 16);
  }
};

#ifdef __AVX512F__
// For processors with VPOPCNTDQ. Assembly spares every caller a target attribute.
struct LaneCounter : WholeWords {
  static constexpr int kRun = kMostSize;

  static Words count(Words bits) {
    asm("vpopcntd %0, %0" : "+v"(bits));
    return bits;
  }

  static Words total(Words counts) { return counts; }
};
#endif

// Walks over the pixels of a batch of images without dividing.
struct Cursor {
  int64_t image;
  int y, x, height, width;

  Cursor(int64_t pixel, int height, int width)
      : image(pixel / width / height),
        y(pixel / width % height),
        x(pixel % width),
        height(height),
        width(width) {}

  // No further than the end of the line.
  void advance(int64_t count = 1) {
    if (x + count < width) return void(x += count);
    x = 0;
    if (++y == height) y = 0, ++image;
  }
};

// The signs of padded images, as [image][y][x][group][word][part].
template <class Parts>
struct PackedImage {
  int words;  // of one group of a pixel
  int groups;
  int64_t height, width;
  uint32_t* bits;
  bool* nans;          // [image][y][x][group]
  int64_t* tap_cells;  // from the corner of a window
  std::atomic<bool> any_nan = false;

  PackedImage(Context& context, Input input, const Convolution& convolution)
      : words(ceil_div(convolution.channels, kWordBits)),
        groups(convolution.groups),
        height(padded(convolution.y)),
        width(padded(convolution.x)) {
    const Axis &y = convolution.y, &x = convolution.x;
    const int64_t cells = convolution.images * height * width * groups;
    const int64_t bytes = cells * (cell_words() * sizeof(uint32_t) + sizeof(bool));
    const int taps = convolution.taps();
    // A vector may be read from anywhere in the bits.
    tap_cells = context.scratch<int64_t>(taps + ceil_div(bytes + simd::kBytes, sizeof(int64_t)));
    for (int tap = 0; tap < taps; ++tap)
      tap_cells[tap] = cell(0, tap / x.kernel * y.dilation, tap % x.kernel * x.dilation);
    bits = reinterpret_cast<uint32_t*>(tap_cells + taps);
    nans = reinterpret_cast<bool*>(bits + cells * cell_words());
    height > y.size || width > x.size ? std::memset(bits, 0, bytes) : std::memset(nans, 0, cells);

    const int area = y.size * x.size;
    const bool planes = !convolution.channels_last && area > 1;
    // Planes are packed a run of pixels at a time, and these do not reach across images.
    const int64_t runs = planes ? ceil_div(area, kRunPixels) : area;
    const int64_t work = int64_t{groups} * words * (planes ? 4 * kRunVectors * kWordBits : 8);
    parallel_for(convolution.images * runs, kGrain / work, [&](int64_t begin, int64_t end) {
      simd::with_format(input.dtype, [&](auto format) {
        planes ? pack_planes(format, input.data, convolution, begin, end)
               : pack_pixels(format, input.data, convolution, begin, end);
      });
    });
  }

  int cell_words() const { return words * Parts::kParts; }

  // The first group of a pixel, with y and x counted from the corner of the padding.
  int64_t cell(int64_t image, int64_t y, int64_t x) const {
    return ((image * height + y) * width + x) * groups;
  }

 private:
  static constexpr int kRunVectors = 4, kRunPixels = kRunVectors * kLanes;

  static int64_t padded(const Axis& axis) {
    return axis.before + std::max(axis.size, position(axis, axis.outputs - 1, axis.kernel - 1) + 1);
  }

  static void put(uint32_t* target, int word, uint32_t signs) {
    for (int i = 0; i < Parts::kParts; ++i)
      target[word * Parts::kParts + i] = Parts::part(signs, i);
  }

  void pack_pixels(auto format, const void* data, const Convolution& convolution, int64_t begin,
                   int64_t end) {
    const Axis &y = convolution.y, &x = convolution.x;
    const int channels = convolution.channels;
    const int64_t pitch = cell_words();
    // Without padding, all lines follow each other.
    const bool unbroken = height == y.size && width == x.size;
    Cursor at(begin, y.size, x.size);
    for (int64_t pixel = begin, count; pixel < end; pixel += count, at.advance(count)) {
      count = unbroken ? end - pixel : std::min<int64_t>(at.width - at.x, end - pixel);
      const int64_t first = cell(at.image, at.y + y.before, at.x + x.before);
      const int64_t start = pixel * groups * channels, cells = count * groups;
      const auto pack_cells = [&](int channels) __attribute__((always_inline)) {
        Words marks{};
        uint32_t* target = bits + first * pitch;
        for (int64_t i = 0; i < cells; ++i, target += pitch) {
          marks |= pack_row(format, data, start + i * channels, channels,
                            [=](int word, uint32_t signs) { put(target, word, signs); });
        }
        return marks;
      };
      // A single word is less work than the loops around it.
      if (!has_nan(channels == kWordBits ? pack_cells(kWordBits) : pack_cells(channels))) continue;
      any_nan.store(true, std::memory_order_relaxed);
      for (int64_t i = 0; i < cells; ++i)
        nans[first + i] =
            has_nan(pack_row(format, data, start + i * channels, channels, [](int, uint32_t) {}));
    }
  }

  // The signs of a run of pixels in `count` planes. Sets the lanes of `nans` that meet one.
  [[gnu::always_inline]] static void read_planes(auto format, const void* data, int64_t index,
                                                 int area, int count, int pixels, uint32_t* words,
                                                 Ints (&nans)[kRunVectors]) {
    const auto* values = static_cast<const typename decltype(format)::Bits*>(data) + index;
    Words signs[kRunVectors] = {};
    // From the last plane, since each pushes the earlier bits up.
    for (values += int64_t{count - 1} * area; count; --count, values -= area) {
#pragma GCC unroll 4
      for (int v = 0; v < kRunVectors; ++v) {
        // There are more planes than the hardware follows.
        if (v * sizeof(*values) * kLanes % 64 == 0)
          __builtin_prefetch(values + kRunPixels + v * kLanes);
        const Floats floats = load(format, values, v * kLanes, pixels - v * kLanes);
        signs[v] += signs[v] - Words(floats < 0);
        nans[v] |= floats != floats;
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kRunVectors; ++v) store_words(words + v * kLanes, signs[v]);
  }

  void pack_planes(auto format, const void* data, const Convolution& convolution, int64_t begin,
                   int64_t end) {
    const Axis &y = convolution.y, &x = convolution.x;
    const int area = y.size * x.size, runs = ceil_div(area, kRunPixels),
              channels = convolution.channels, groups = this->groups;
    const int64_t pitch = cell_words();
    Cursor at(begin / runs * area + begin % runs * kRunPixels, y.size, x.size);
    for (int64_t run = begin; run < end; ++run) {
      const int pixel = at.y * x.size + at.x, pixels = std::min(kRunPixels, area - pixel);
      int64_t index = at.image * groups * channels * area + pixel;
      // The run, in pieces that each lie within a line.
      struct {
        int64_t cell;
        int first, end;
      } pieces[kRunPixels], *last = pieces;
      for (int done = 0, count; done < pixels; done += count, at.advance(count)) {
        count = std::min(at.width - at.x, pixels - done);
        *last++ = {cell(at.image, at.y + y.before, at.x + x.before), done, done + count};
      }
      for (int group = 0; group < groups; ++group) {
        const auto for_each_cell = [&](const auto& body) __attribute__((always_inline)) {
          for (const auto* piece = pieces; piece != last; ++piece) {
            int64_t place = piece->cell + group;
            for (int i = piece->first, end = piece->end; i < end; ++i, place += groups)
              body(i, place);
          }
        };
        Ints nan[kRunVectors] = {};
        for (int word = 0; word < words; ++word) {
          const int count = std::min(kWordBits, channels - word * kWordBits);
          uint32_t signs[kRunPixels], *target = bits;
          pixels == kRunPixels
              ? read_planes(format, data, index, area, count, kRunPixels, signs, nan)
              : read_planes(format, data, index, area, count, pixels, signs, nan);
          index += int64_t{count} * area;
          if (pitch * groups > 1) {
            for_each_cell(
                [&](int i, int64_t place) { put(target + place * pitch, word, signs[i]); });
            continue;
          }
          for (const auto* piece = pieces; piece != last; ++piece)
            std::copy(signs + piece->first, signs + piece->end, target + piece->cell);
        }
        if (!has_nan(Words(nan[0] | nan[1] | nan[2] | nan[3]))) continue;
        for_each_cell([&](int i, int64_t place) { nans[place] = nan[i / kLanes][i % kLanes]; });
        any_nan.store(true, std::memory_order_relaxed);
      }
    }
  }
};

// The weight's bits with each tap starting a word, and the baselines that go with them.
template <class Counter>
struct Filters {
  const uint32_t* bits;
  int words, padded_outputs;
  Borders y_borders, x_borders;
  float* baselines;  // [kind of y][kind of x][output]

  Filters(Context& context, const Convolution& convolution, const Weight& weight)
      : bits(weight.bits),
        padded_outputs(weight.panels() * kPanel),
        y_borders(convolution.y),
        x_borders(convolution.x) {
    const int taps = convolution.y.kernel * convolution.x.kernel, channels = convolution.channels;
    const int64_t kinds = y_borders.kinds * x_borders.kinds;
    words = taps * ceil_div(channels, kWordBits);
    baselines = context.scratch<float>(kinds * padded_outputs);
    uint32_t* spread = nullptr;
    if (taps > 1 && channels % kWordBits) {
      bits = spread = context.scratch<uint32_t>(int64_t{words} * padded_outputs);
    }
    const int64_t work = 8 * (taps * kinds + (taps > 1 ? words : 0));
    parallel_for(padded_outputs / kLanes, kGrain / work, [&](int64_t begin, int64_t end) {
      for (int output = begin * kLanes; output < end * kLanes; output += kLanes) {
        if (spread) spread_taps(weight, channels, output, spread + word_index(output, 0, words));
        find_baselines(convolution, output);
      }
    });
  }

 private:
  static Words popcount(Words bits) {
    Words counts{};
    for (int i = 0; i < Counter::kParts; ++i) counts += Counter::count(Counter::part(bits, i));
    return Counter::total(counts);
  }

  static void spread_taps(const Weight& weight, int channels, int output, uint32_t* target) {
    const uint32_t* source = weight.bits + word_index(output, 0, weight.words());
    for (int start = 0; start < weight.columns; start += channels) {
      for (int column = start; column < start + channels; column += kWordBits, target += kPanel) {
        store_words(target,
                    load_signs(source, column, std::min(start + channels - column, kWordBits)));
      }
    }
  }

  void find_baselines(const Convolution& convolution, int output) {
    const Axis &y = convolution.y, &x = convolution.x;
    const int channels = convolution.channels, tap_words = ceil_div(channels, kWordBits);
    const uint32_t* source = bits + word_index(output, 0, words);
    const uint32_t unused = ~low_bits(channels - (tap_words - 1) * kWordBits);
    const auto baseline = [&](int kind) {
      return baselines + int64_t{kind} * padded_outputs + output;
    };
    for (int kind = 0; kind < y_borders.kinds * x_borders.kinds; ++kind)
      store_words(baseline(kind), Words{});
    for (int tap = 0; tap < y.kernel * x.kernel; ++tap, source += tap_words * kPanel) {
      Words if_real = Words{} + channels, if_padded{};
      if (unused) if_real += 2 * popcount(load_words(source + (tap_words - 1) * kPanel) & unused);
      bool counted = false;
      for (int kind = 0, row = 0; row < y_borders.kinds; ++row) {
        const bool row_inside = inside(y, position(y, y_borders.example(row), tap / x.kernel));
        for (int column = 0; column < x_borders.kinds; ++column, ++kind) {
          const bool real =
              row_inside && inside(x, position(x, x_borders.example(column), tap % x.kernel));
          if (!real && !std::exchange(counted, true)) {
            for (int word = 0; word < tap_words; ++word)
              if_padded += 2 * popcount(load_words(source + word * kPanel));
          }
          store_words(baseline(kind), load_words(baseline(kind)) + (real ? if_real : if_padded));
        }
      }
    }
    for (int kind = 0; kind < y_borders.kinds * x_borders.kinds; ++kind)
      simd::store(baseline(kind),
                  __builtin_convertvector(Ints(load_words(baseline(kind))), Floats));
  }
};

// Rows of the product that are multiplied together. They are whole vectors when transposed.
struct Block {
  static constexpr int kRows = 64;  // at most

  int rows;
  int64_t place;           // of its first row's first output
  int64_t corners[kRows];  // the first cell of each row's window
  const float* baselines[kRows];
};

// Where the outputs of a block's rows go, for a strip of vectors.
struct Results {
  float* data;
  int64_t pitch;
  const Affine* affines;

  // `baselines` are the row's, from the start of the strip.
  [[gnu::always_inline]] void put(int row, int vector, const float* baselines,
                                  Words differences) const {
    const Floats dots = simd::fma(__builtin_convertvector(Ints(differences), Floats),
                                  simd::splat(-2.f), simd::load(baselines + vector * kLanes));
    simd::store(data + row * pitch + vector * kLanes, affines[vector](dots));
  }
};

}  // namespace compresslib::binary
