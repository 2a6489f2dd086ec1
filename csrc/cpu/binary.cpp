// Binary activations: shares out the product, and scales and writes its sums.
#include <cmath>
#include <utility>

#include "cpu/binary_counts.h"
#include "cpu/binary_planes.h"
#include "cpu/binary_tables.h"
#include "cpu/local_context.h"
#include "cpu/quads.h"

namespace compresslib::binary {
namespace {

// Of the vector instructions in a product, roughly, for a vector of outputs in each row.
int64_t vector_work(int words) { return 3 * words + 8; }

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

  void run(Context& context, int threads) const {
    const int group_outputs = weight_.outputs / convolution_.groups;
    // A group's strips start at a vector, which may be most of a vector before the group.
    const int lead = convolution_.groups > 1 && group_outputs % kLanes ? kLanes - 1 : 0;
    const int64_t strips = ceil_div(group_outputs + lead, kStrip),
                  across = strips * convolution_.groups;
    // Blocks do not reach across images whose pixels are neighbours in the output.
    const int64_t rows = convolution_.output_pixels(), sheet = planes_ ? area_ : rows;
    // Planes are written in long runs, and a short row does little to pay for a block.
    const int block_rows =
        planes_ || across * filters_.words <= 64 || across == 1 ? Block::kRows : 16;
    const int64_t down = ceil_div(sheet, block_rows), tasks = rows / sheet * down * across;
    const int64_t work = std::min<int64_t>(sheet, block_rows) *
                         std::min<int64_t>(Sums::kVectors, ceil_div(group_outputs + lead, kLanes)) *
                         vector_work(filters_.words);
    const int workers = std::min<int64_t>(threads, ceil_div(tasks, kGrain / work + 1));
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

  // Moves `at` past the block, if it needs it.
  Block locate(Cursor& at, int64_t first_row, int rows) const {
    const Axis &y = convolution_.y, &x = convolution_.x;
    const Borders x_borders = filters_.x_borders;
    const int64_t pitch = filters_.padded_outputs, step = image_.cell(0, 0, x.stride);
    Block block;
    block.rows = rows;
    block.place = planes_ ? at.image * (weight_.outputs - 1) * area_ + first_row
                          : first_row * weight_.outputs;
    if (convolution_.pointwise() && !planes_) {
      for (int row = 0; row < rows; ++row) block.corners[row] = (first_row + row) * step;
      std::fill_n(block.baselines, rows, filters_.baselines);
      return block;
    }
    for (int row = 0; row < rows;) {
      const float* line =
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
    Affine affines[Sums::kVectors];
    for (int v = 0; v < vectors; ++v) affines[v] = Affine(weight_, first + v * kLanes);
    // Whole vectors of float32 pixels go straight to the output.
    const bool in_place =
        output_.dtype == Dtype::float32 && !planes_ && (begin | end) % kLanes == 0;
    alignas(64) float buffer[Block::kRows * kStrip];
    const Results results{
        in_place ? static_cast<float*>(output_.data) + block.place + first : buffer,
        in_place ? weight_.outputs : kStrip, affines};
    if (planes_) prefetch_planes(block, begin, end);
    sums.multiply(worker, block, group, first, vectors, results);
    if (image_.any_nan.load(std::memory_order_relaxed)) {
      for (int row = 0; row < block.rows; ++row) {
        bool nan = false;
        for (int tap = 0; tap < convolution_.taps(); ++tap)
          nan |= image_.nans[block.corners[row] + group + image_.tap_cells[tap]];
        if (nan) std::fill_n(results.data + row * results.pitch, vectors * kLanes, NAN);
      }
    }
    if (in_place) return;
    simd::with_format(output_.dtype, [&](auto format) {
      planes_ ? write_planes(format, block, first, begin - first, end - first, buffer)
              : write_pixels(format, block, first, begin - first, end - first, buffer);
    });
  }

  // There are more planes than the hardware follows.
  void prefetch_planes(const Block& block, int begin, int end) const {
    const int64_t size = size_of(output_.dtype), stride = size * area_, bytes = size * block.rows;
    const char* run = static_cast<const char*>(output_.data) + block.place * size + begin * stride;
    for (int plane = begin; plane < end; ++plane, run += stride) {
      for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(run + byte, 1, 2);
    }
  }

  // Both write lanes `from` to `to` of a strip that starts at output `first`.
  void write_pixels(auto format, const Block& block, int first, int from, int to,
                    const float* results) const {
    void* const data = output_.data;
    const int64_t stride = weight_.outputs, corner = block.place + first;
    const auto write = [&, rows = block.rows](int from, int to) __attribute__((always_inline)) {
      for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 8
        for (int lane = 0; lane < kStrip; lane += kLanes) {
          if (lane >= to) break;
          store(format, data, corner + row * stride + lane,
                simd::load(results + row * kStrip + lane), from - lane, to - lane);
        }
      }
    };
    from == 0 && to == kStrip ? write(0, kStrip) : write(from, to);
  }

  void write_planes(auto format, const Block& block, int first, int from, int to,
                    const float* results) const {
    void* const data = output_.data;
    const int rows = block.rows, skipped = from & -4;
    const int64_t stride = area_, corner = block.place + (first + skipped) * stride;
    if (from == 0 && rows % kLanes == 0) {
      return simd::transpose<kStrip>(results, rows, to, [=](int plane, int row, Floats values) {
        store(format, data, corner + plane * stride + row, values, 0, kLanes);
      });
    }
    simd::transpose<kStrip>(
        results + skipped, rows, to - skipped, [=](int plane, int row, Floats values) {
          if (skipped + plane < from) return;
          store(format, data, corner + plane * stride + row, values, 0, rows - row);
        });
  }

  const Convolution& convolution_;
  const Weight& weight_;
  const Output output_;
  const typename Sums::Image image_;
  const typename Sums::Weights filters_;
  const int area_;
  const bool planes_;
};

void multiply(Context& context, Input input, const Convolution& convolution, const Weight& weight,
              Output output, int threads) {
  const auto run = [&]<class Sums>(std::type_identity<Sums>) {
    Product<Sums>(context, input, convolution, weight, output).run(context, threads);
  };
#ifdef __AVX512F__
  if (__builtin_cpu_supports("avx512vpopcntdq"))
    return run(std::type_identity<CountedSums<LaneCounter>>{});
#endif
  if (TableSums::suit(convolution, weight)) return run(std::type_identity<TableSums>{});
  run(std::type_identity<CountedSums<ByteCounter>>{});
}

int64_t image_work(const Convolution& convolution, const Weight& weight) {
  return convolution.output_area() *
         (ceil_div(weight.outputs, kLanes) * vector_work(weight.words()) +
          convolution.all_channels() / 2);
}

// Into how many parts of whole images to cut a batch. Threads that each do the whole product for a
// part meet once and read nothing that another wrote, but each prepares the weight again.
int count_parts(const Convolution& convolution, const Weight& weight) {
  constexpr int kLeastRows = 32, kMostWeightWords = 1 << 16;
  const int64_t rows = convolution.output_pixels(), images = convolution.images;
  const int parts =
      std::clamp<int64_t>(2 * images * image_work(convolution, weight) / kGrain, 1, thread_count());
  const bool even = round_up(images, parts) <= 1.15 * images;
  const bool cheap =
      rows >= kLeastRows * parts && int64_t{weight.outputs} * weight.words() <= kMostWeightWords;
  return even && cheap ? parts : 1;
}

}  // namespace

void xnor(Context& context, Input input, const Convolution& convolution, const Weight& weight,
          Output output) {
  if (convolution.images == 0) return;
  if (suits_planes(convolution, weight) && xnor_planes(context, input, convolution, weight, output))
    return;
  const int parts = count_parts(convolution, weight);
  if (parts == 1) return multiply(context, input, convolution, weight, output, thread_count());
  const int64_t input_bytes =
      size_of(input.dtype) * convolution.all_channels() * convolution.y.size * convolution.x.size;
  const int64_t output_bytes = size_of(output.dtype) * weight.outputs * convolution.output_area();
  const int64_t work = image_work(convolution, weight);
  parallel_for(parts, 1, [=](int64_t begin, int64_t end) {
    const int64_t first = share_start(begin, parts, convolution.images, work);
    Convolution part = convolution;
    part.images = share_start(end, parts, convolution.images, work) - first;
    if (!part.images) return;
    LocalContext local;
    multiply(local, {static_cast<const char*>(input.data) + first * input_bytes, input.dtype}, part,
             weight, {static_cast<char*>(output.data) + first * output_bytes, output.dtype}, 1);
  });
}

}  // namespace compresslib::binary
