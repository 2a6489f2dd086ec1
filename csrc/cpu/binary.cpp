// Binary activations: shares out the product, and scales and writes its sums.
#include <cmath>
#include <utility>

#include "cpu/binary_counts.h"
#include "cpu/binary_tables.h"

namespace compresslib::binary {
namespace {

constexpr int kBlockRows = Block::kRows;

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
    const int64_t down = ceil_div(sheet, kBlockRows), tasks = rows / sheet * down * across;
    const int64_t work =
        std::min<int64_t>(sheet, kBlockRows) * Sums::kVectors * (3 * filters_.words + 8);
    const int workers = std::min<int64_t>(thread_count(), ceil_div(tasks, kGrain / work + 1));
    const Sums sums(context, convolution_, image_, filters_, workers);
    const auto run_share = [&](int worker, int64_t task, int64_t end) {
      while (task < end) {
        const int64_t index = task / across, row = index % down * kBlockRows;
        const Block block =
            locate(index / down * sheet + row, std::min<int64_t>(kBlockRows, sheet - row));
        int gathered = -1;
        for (int64_t strip = task % across; strip < across && task < end; ++strip, ++task) {
          const int group = strip / strips, group_begin = group * group_outputs;
          const int first = (group_begin & -kLanes) + strip % strips * kStrip;
          if (std::exchange(gathered, group) != group) sums.gather(worker, block, group);
          multiply(sums, worker, block, group, std::max(first, group_begin),
                   std::min(first + kStrip, group_begin + group_outputs));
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

  // Computes and writes outputs `begin` to `end` of one strip.
  void multiply(const Sums& sums, int worker, const Block& block, int group, int begin,
                int end) const {
    if (begin >= end) return;
    const int first = begin & -kLanes, vectors = ceil_div(end - first, kLanes);
    if (planes_) {
      // More streams than the hardware follows: fetch the targets while the tiles are computed.
      const int64_t size = output_.dtype == Dtype::float32 ? 4 : 2;
      const char* target =
          static_cast<char*>(output_.data) + (place(block, begin) + block.rows - 1) * size;
      for (int i = 0; i < end - begin; ++i) __builtin_prefetch(target + i * size * area_, 1);
    }
    Floats results[Sums::kVectors][kBlockRows];
    sums.multiply(worker, block, group, first, vectors, results);
    if (image_.any_nan.load(std::memory_order_relaxed)) {
      for (int row = 0; row < block.rows; ++row) {
        bool nan = false;
        for (int tap = 0; tap < convolution_.taps(); ++tap)
          nan |= image_.nans[block.corners[row] + group + image_.tap_cells[tap]];
        for (int v = 0; nan && v < vectors; ++v) results[v][row] = simd::splat(NAN);
      }
    }
    Affine affines[Sums::kVectors];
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
