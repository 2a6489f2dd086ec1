// Binary activations: a register tile of xor, popcount and add, with outputs in lanes.
#include <cmath>
#include <utility>

#include "cpu/binary_operands.h"

namespace compresslib::binary {
namespace {

// A block of rows by a strip of outputs is one task. Its rows are whole vectors when transposed.
constexpr int kBlockRows = 16;
using Results = Floats[kStripVectors][kBlockRows];

void transpose(Floats* square) {
  const auto interleave = []<int Half, size_t... Lane>(Floats a, Floats b,
                                                       std::index_sequence<Lane...>) {
    return __builtin_shufflevector(a, b, (Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...);
  };
  constexpr std::make_index_sequence<kLanes> kEach;
  Floats from[kLanes], to[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) from[i] = square[i];
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      to[2 * i] = interleave.operator()<0>(from[i], from[i + kLanes / 2], kEach);
      to[2 * i + 1] = interleave.operator()<1>(from[i], from[i + kLanes / 2], kEach);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) from[i] = to[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = from[i];
}

template <class Counter>
class Product {
 public:
  Product(Context& context, Input input, const Convolution& convolution, const Weight& weight,
          Output output)
      : convolution_(convolution),
        weight_(weight),
        output_(output),
        image_(context, input, convolution),
        filters_(context, convolution, weight),
        area_(convolution.y.outputs * convolution.x.outputs),
        planes_(!convolution.channels_last && area_ > 1),
        offsets_(context.scratch<int64_t>(filters_.words)) {
    int64_t* offset = offsets_;
    for_taps([&](int64_t cell) {
      for (int word = 0; word < image_.words; ++word)
        *offset++ = cell * image_.cell_words() + word * Counter::kParts;
    });
  }

  void run() const {
    const int group_outputs = weight_.outputs / convolution_.groups;
    // A group's strips start at a vector, which may be most of a vector before the group.
    const int lead = convolution_.groups > 1 && group_outputs % kLanes ? kLanes - 1 : 0;
    const int64_t strips = ceil_div(group_outputs + lead, kStrip),
                  across = strips * convolution_.groups;
    // Blocks do not reach across images whose pixels are neighbours in the output.
    const int64_t rows = convolution_.images * area_, sheet = planes_ ? area_ : rows;
    const int64_t down = ceil_div(sheet, kBlockRows);
    const int64_t work =
        std::min<int64_t>(sheet, kBlockRows) * kStripVectors * (3 * filters_.words + 8);
    parallel_for(rows / sheet * down * across, kGrain / work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end;) {
        const int64_t index = task / across, row = index % down * kBlockRows;
        const Block block =
            locate(index / down * sheet + row, std::min<int64_t>(kBlockRows, sheet - row));
        for (int64_t strip = task % across; strip < across && task < end; ++strip, ++task) {
          const int group = strip / strips, group_begin = group * group_outputs;
          const int first = (group_begin & -kLanes) + strip % strips * kStrip;
          multiply(block, group, std::max(first, group_begin),
                   std::min(first + kStrip, group_begin + group_outputs));
        }
      }
    });
  }

 private:
  struct Block {
    int64_t first_row;
    int rows;
    int64_t corners[kBlockRows];  // the first cell of each row's window
    const int32_t* baselines[kBlockRows];
  };

  // Calls body with each tap's distance in cells from the corner of a window.
  void for_taps(const auto& body) const {
    const Axis &y = convolution_.y, &x = convolution_.x;
    for (int tap = 0; tap < y.kernel * x.kernel; ++tap) {
      body(image_.cell(0, tap / x.kernel * y.dilation, tap % x.kernel * x.dilation));
    }
  }

  Block locate(int64_t first_row, int rows) const {
    const Axis &y = convolution_.y, &x = convolution_.x;
    Block block{first_row, rows};
    Cursor at(first_row, y.outputs, x.outputs);
    for (int row = 0; row < rows; ++row, at.advance()) {
      const int kind =
          filters_.y_borders.kind(at.y) * filters_.x_borders.kinds + filters_.x_borders.kind(at.x);
      block.corners[row] = image_.cell(at.image, at.y * y.stride, at.x * x.stride);
      block.baselines[row] = filters_.baselines + int64_t{kind} * filters_.padded_outputs;
    }
    return block;
  }

  template <int Rows, int Vectors>
  [[gnu::noinline]] void dot_tile(const Block& block, int first_row, int group, int output,
                                  Floats* dots) const {
    const uint32_t *rows[Rows], *filters[Vectors];
    for (int row = 0; row < Rows; ++row) {
      rows[row] = image_.bits + (block.corners[first_row + row] + group) * image_.cell_words();
    }
    for (int v = 0; v < Vectors; ++v)
      filters[v] = filters_.bits + word_index(output + v * kLanes, 0, filters_.words);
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
#pragma GCC unroll 16
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int row = i / Vectors, v = i % Vectors;
      const Words baseline = load_words(block.baselines[first_row + row] + output + v * kLanes);
      dots[v * kBlockRows + row] =
          __builtin_convertvector(Ints(baseline - 2 * differences[row][v]), Floats);
    }
  }

  // Computes and writes outputs `begin` to `end` of one strip.
  void multiply(const Block& block, int group, int begin, int end) const {
    if (begin >= end) return;
    const int first = begin & -kLanes, vectors = ceil_div(end - first, kLanes);
    if (planes_) {
      // More streams than the hardware follows: fetch the targets while the tiles are computed.
      const int64_t size = output_.dtype == Dtype::float32 ? 4 : 2;
      const char* target =
          static_cast<char*>(output_.data) + (place(block, begin) + block.rows - 1) * size;
      for (int i = 0; i < end - begin; ++i) __builtin_prefetch(target + i * size * area_, 1);
    }
    Results results;
    for_tiles(block.rows, vectors, [&]<int Rows, int Vectors>(int row, int vector) {
      dot_tile<Rows, Vectors>(block, row, group, first + vector * kLanes, &results[vector][row]);
    });
    if (image_.any_nan.load(std::memory_order_relaxed)) {
      for (int row = 0; row < block.rows; ++row) {
        bool nan = false;
        for_taps([&](int64_t cell) { nan |= image_.nans[block.corners[row] + group + cell]; });
        for (int v = 0; nan && v < vectors; ++v) results[v][row] = simd::splat(NAN);
      }
    }
    Affine affines[kStripVectors];
    for (int v = 0; v < vectors; ++v) affines[v] = Affine(weight_, first + v * kLanes);
    simd::with_format(output_.dtype, [&](auto format) {
      void* const data = output_.data;
      const int64_t stride = planes_ ? area_ : weight_.outputs, corner = place(block, first);
      const int rows = block.rows, from = begin - first, to = end - first;
      for (int row = 0; !planes_ && row < rows; ++row) {
        for (int v = 0, lane = 0; lane < to; ++v, lane += kLanes) {
          store(format, data, corner + row * stride + lane, affines[v](results[v][row]),
                from - lane, to - lane);
        }
      }
      for (int v = 0, lane = 0; planes_ && lane < to; ++v, lane += kLanes) {
        for (int row = 0; row < rows; row += kLanes) {
          Floats* square = results[v] + row;
          for (int i = 0; i < kLanes; ++i)
            square[i] = row + i < rows ? affines[v](square[i]) : Floats{};
          transpose(square);
          for (int i = std::max(from, lane); i < std::min(to, lane + kLanes); ++i) {
            store(format, data, corner + i * stride + row, square[i - lane], 0, rows - row);
          }
        }
      }
    });
  }

  // Where an output of the block's first row goes.
  int64_t place(const Block& block, int output) const {
    if (!planes_) return block.first_row * weight_.outputs + output;
    return (block.first_row / area_ * (weight_.outputs - 1) + output) * area_ + block.first_row;
  }

  const Convolution& convolution_;
  const Weight& weight_;
  const Output output_;
  const PackedImage<Counter> image_;
  const Filters<Counter> filters_;
  const int area_;
  const bool planes_;
  int64_t* const offsets_;  // from a window's corner to each of its words
};

}  // namespace

void xnor(Context& context, Input input, const Convolution& convolution, const Weight& weight,
          Output output) {
  if (convolution.images == 0) return;
#ifdef __AVX512F__
  if (__builtin_cpu_supports("avx512vpopcntdq")) {
    return Product<LaneCounter>(context, input, convolution, weight, output).run();
  }
#endif
  Product<ByteCounter>(context, input, convolution, weight, output).run();
}

}  // namespace compresslib::binary
