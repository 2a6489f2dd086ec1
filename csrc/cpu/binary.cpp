// Binary activations: shares out the product, and scales and writes its sums.
#include <cmath>
#include <utility>

#include "cpu/binary_counts.h"
#include "cpu/binary_tables.h"

namespace compresslib::binary {
namespace {

[[gnu::always_inline]] inline void transpose(Floats* square) {
  const auto interleave = []<int Half, size_t... Lane>(Floats a, Floats b,
                                                       std::index_sequence<Lane...>) {
    return simd::shuffle<(Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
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

// A block of rows by a strip of outputs is one task.
template <class Sums>
class Product {
 public:
  Product(Context& context, Input input, const Convolution& convolution, const Weight& weight,
          Output output)
      : convolution_(convolution),
        weight_(weight),
        output_(output),
        image_(context, input, convolution),
        filters_(context, convolution, weight),
        area_(convolution.output_area()),
        planes_(!convolution.channels_last && area_ > 1) {}

  void run(Context& context) const {
    const int group_outputs = weight_.outputs / convolution_.groups;
    // A group's strips start at a vector, which may be most of a vector before the group.
    const int lead = convolution_.groups > 1 && group_outputs % kLanes ? kLanes - 1 : 0;
    const int64_t strips = ceil_div(group_outputs + lead, kStrip),
                  across = strips * convolution_.groups;
    // Blocks do not reach across images whose pixels are neighbours in the output.
    const int64_t rows = convolution_.output_pixels(), sheet = planes_ ? area_ : rows;
    // Planes are written in longer runs than pixels, which are close together anyway.
    const int block_rows = planes_ ? Block::kRows : 16;
    const int64_t down = ceil_div(sheet, block_rows), tasks = rows / sheet * down * across;
    const int64_t work =
        std::min<int64_t>(sheet, block_rows) * Sums::kVectors * (3 * filters_.words + 8);
    const int workers = std::min<int64_t>(thread_count(), ceil_div(tasks, kGrain / work + 1));
    const Sums sums(context, convolution_, image_, filters_, workers);
    // Divides only at its start, since a narrow block is no more work than a few divisions.
    const auto run_share = [&](int worker, int64_t task, int64_t end) {
      const int64_t index = task / across;
      int64_t first_row = index / down * sheet + index % down * block_rows;
      int group = task % across / strips, strip = task % strips;
      for (Cursor at(first_row, convolution_.y.outputs, convolution_.x.outputs); task < end;
           group = 0) {
        const int64_t left = planes_ ? area_ - (first_row - at.image * area_) : rows - first_row;
        const Block block = locate(at, first_row, std::min<int64_t>(block_rows, left));
        first_row += block.rows;
        for (; group < convolution_.groups && task < end; ++group, strip = 0) {
          sums.gather(worker, block, group);
          const int group_begin = group * group_outputs;
          for (; strip < strips && task < end; ++strip, ++task) {
            const int first = (group_begin & -kLanes) + strip * kStrip;
            multiply(sums, worker, block, group, std::max(first, group_begin),
                     std::min(first + kStrip, group_begin + group_outputs));
          }
        }
      }
    };
    parallel_for(workers, 1, [&](int64_t first, int64_t last) {
      for (int64_t worker = first; worker < last; ++worker)
        run_share(worker, tasks * worker / workers, tasks * (worker + 1) / workers);
    });
  }

 private:
  static constexpr int kStrip = Sums::kVectors * kLanes;
  using Results = Floats[Sums::kVectors][Block::kRows];

  // Moves `at` past the block.
  Block locate(Cursor& at, int64_t first_row, int rows) const {
    const Axis &y = convolution_.y, &x = convolution_.x;
    const Borders x_borders = filters_.x_borders;
    const int64_t pitch = filters_.padded_outputs, step = image_.cell(0, 0, x.stride);
    Block block;
    block.rows = rows;
    block.place = planes_ ? at.image * (weight_.outputs - 1) * area_ + first_row
                          : first_row * weight_.outputs;
    for (int row = 0; row < rows;) {
      const int32_t* line =
          filters_.baselines + filters_.y_borders.kind(at.y) * x_borders.kinds * pitch;
      int64_t corner = image_.cell(at.image, at.y * y.stride, at.x * x.stride);
      const int count = std::min(at.width - at.x, rows - row), first = at.x;
      for (int i = 0; i < count; ++i, ++row, corner += step) {
        block.corners[row] = corner;
        block.baselines[row] = line + x_borders.kind(first + i) * pitch;
      }
      at.advance(count);
    }
    return block;
  }

  // Computes and writes outputs `begin` to `end` of one strip.
  void multiply(const Sums& sums, int worker, const Block& block, int group, int begin,
                int end) const {
    if (begin >= end) return;
    const int first = begin & -kLanes, vectors = ceil_div(end - first, kLanes);
    Results results;
    sums.multiply(worker, block, group, first, vectors, results);
    if (image_.any_nan.load(std::memory_order_relaxed)) {
      for (int row = 0; row < block.rows; ++row) {
        bool nan = false;
        for (int tap = 0; tap < convolution_.taps(); ++tap)
          nan |= image_.nans[block.corners[row] + group + image_.tap_cells[tap]];
        for (int v = 0; nan && v < vectors; ++v) results[v][row] = simd::splat(NAN);
      }
    }
    simd::with_format(output_.dtype, [&](auto format) {
      planes_ ? write_planes(format, block, first, begin - first, end - first, results)
              : write_pixels(format, block, first, begin - first, end - first, results);
    });
  }

  // Both write lanes `from` to `to` of a strip that starts at output `first`.
  void write_pixels(auto format, const Block& block, int first, int from, int to,
                    const Results& results) const {
    Affine affines[Sums::kVectors];
    for (int v = 0; v * kLanes < to; ++v) affines[v] = Affine(weight_, first + v * kLanes);
    void* const data = output_.data;
    const int64_t stride = weight_.outputs, corner = block.place + first;
    const auto write = [&, rows = block.rows](int from, int to) __attribute__((always_inline)) {
      for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 8
        for (int v = 0; v < Sums::kVectors; ++v) {
          const int lane = v * kLanes;
          if (lane >= to) break;
          store(format, data, corner + row * stride + lane, affines[v](results[v][row]),
                from - lane, to - lane);
        }
      }
    };
    from == 0 && to == kStrip ? write(0, kStrip) : write(from, to);
  }

  void write_planes(auto format, const Block& block, int first, int from, int to,
                    Results& results) const {
    void* const data = output_.data;
    const int rows = block.rows;
    const int64_t stride = area_, corner = block.place + first * stride;
    for (int v = 0, lane = 0; lane < to; ++v, lane += kLanes) {
      const Affine affine(weight_, first + lane);
      for (int row = 0; row < rows; row += kLanes) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          square[i] = affine(results[v][std::min(row + i, rows - 1)]);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) results[v][row + i] = square[i];
      }
      // A plane's whole run at once, since planes often share their sets of the cache.
      for (int i = std::max(from - lane, 0); i < std::min(to - lane, kLanes); ++i) {
        for (int row = 0; row < rows; row += kLanes)
          store(format, data, corner + (lane + i) * stride + row, results[v][row + i], 0,
                rows - row);
      }
    }
  }

  const Convolution& convolution_;
  const Weight& weight_;
  const Output output_;
  const typename Sums::Image image_;
  const typename Sums::Weights filters_;
  const int area_;
  const bool planes_;
};

}  // namespace

void xnor(Context& context, Input input, const Convolution& convolution, const Weight& weight,
          Output output) {
  if (convolution.images == 0) return;
  const auto run = [&]<class Sums>(std::type_identity<Sums>) {
    Product<Sums>(context, input, convolution, weight, output).run(context);
  };
#ifdef __AVX512F__
  if (__builtin_cpu_supports("avx512vpopcntdq"))
    return run(std::type_identity<CountedSums<LaneCounter>>{});
#endif
  if (TableSums::suit(convolution, weight)) return run(std::type_identity<TableSums>{});
  run(std::type_identity<CountedSums<ByteCounter>>{});
}

}  // namespace compresslib::binary
