// A product with the outputs in the lanes: a slab of the weight is decoded into the L1 cache, and
// the input's values are broadcast from where they lie. Nothing is transposed and little is set up,
// which suits small layers and convolutions of few channels.
#include "cpu/codebook_paired.h"
#include "cpu/codebook_slabs.h"
#include "cpu/codebook_strip.h"
#include "cpu/quads.h"

namespace compresslib::codebook {
namespace {

using Range = Split::Range;

constexpr int kBlockSamples = 96;  // that share a slab
constexpr int kSlabColumns = 20 * 1024 / sizeof(SlabColumn);
constexpr int kMostUnitColumns = 256;

enum class Kind {
  plain,
  depthwise,  // each output has a channel of its own, so the input is loaded as vectors
  grouped,    // as that, but a permute gives each output the channel of its group
  separate,   // a vector's outputs are all of one group, whose channels are broadcast
  paired,     // bfloat16, two columns to a lane
};

// Where a slab's vectors of outputs find their groups, from a window's first channel.
struct Groups {
  // Whether one load reaches the groups of any vector.
  static bool serve(const Weight& weight, const Convolution& convolution) {
    const int64_t rows = weight.rows / convolution.groups;
    const int64_t crossings = kLanes % rows == 0 ? (kLanes - 1) / rows : ceil_div(kLanes - 1, rows);
    return kLanes > 4 && crossings * convolution.channels < kLanes;  // four lanes lack the permute
  }

  Groups(const Weight& weight, const Convolution& convolution, int64_t first_row) {
    const int64_t rows = weight.rows / convolution.groups;
    int64_t channel = first_row / rows * convolution.channels, left = rows - first_row % rows;
    for (int v = 0; v < kSlabVectors; ++v) {
      starts[v] = channel;
      for (int lane = 0; lane < kLanes; ++lane) {
        picks[v][lane] = channel - starts[v];
        if (!--left) channel += convolution.channels, left = rows;
      }
    }
  }

  int64_t starts[kSlabVectors];
  simd::Ints picks[kSlabVectors];
};

// The value that column i of the slab multiplies is windows[sample][offsets[i]].
struct Step {
  const float* const* windows;
  const int32_t* offsets;
  int columns;
  const SlabColumn* slab;
  bool fresh;  // the sums are set rather than added to
  SlabColumn* sums;
  // If this is set, the sums are finished and go there instead, as `rows` of each `pitch` floats.
  float* output = nullptr;
  int64_t pitch;
  int rows;
  const float *scales, *bias;
  const Groups* groups = nullptr;
};

template <Kind kKind, int Samples, int Vectors>
[[gnu::always_inline]] inline void multiply_tile(const Step& step, int sample, int vector) {
  // A small tile takes several columns at once, so that additions do not wait for each other.
  constexpr int kSums = Samples * Vectors, kWays = std::clamp(8 / kSums, 1, 4);
  const float* windows[Samples];
#pragma GCC unroll 8
  for (int i = 0; i < Samples; ++i) windows[i] = step.windows[sample + i];
  Floats totals[kWays][kSums] = {};
  const auto add = [&](int64_t column, Floats* totals) __attribute__((always_inline)) {
    const Floats* weights = step.slab[column] + vector;
    int64_t offsets[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      int64_t offset = step.offsets[column];
      if constexpr (kKind == Kind::grouped || kKind == Kind::separate) {
        offset += step.groups->starts[vector + v];
        // Or the compiler keeps a pointer for each sum, and runs out of registers.
        asm("" : "+r"(offset));
      }
      offsets[v] = offset;
    }
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      const float* input = windows[i / Vectors] + offsets[i % Vectors];
      const int v = vector + i % Vectors;
      const Floats values = kKind == Kind::depthwise ? simd::load(input + v * kLanes)
                            : kKind == Kind::grouped
                                ? __builtin_shuffle(simd::load(input), step.groups->picks[v])
                                : simd::splat(*input);
      totals[i] = kKind == Kind::paired
                      ? Paired::multiply_add(values, weights[i % Vectors], totals[i])
                      : simd::fma(values, weights[i % Vectors], totals[i]);
    }
  };
  int64_t column = 0;
  for (; column + kWays <= step.columns; column += kWays) {
#pragma GCC unroll 4
    for (int way = 0; way < kWays; ++way) add(column + way, totals[way]);
  }
  for (; kWays > 1 && column < step.columns; ++column) add(column, totals[0]);
#pragma GCC unroll 24
  for (int i = kSums; i < kWays * kSums; ++i) totals[0][i % kSums] += totals[i / kSums][i % kSums];
  SlabColumn* sums = step.sums + sample;
  if (!step.fresh) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) totals[0][i] += sums[i / Vectors][vector + i % Vectors];
  }
  if (!step.output) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i / Vectors][vector + i % Vectors] = totals[0][i];
    return;
  }
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    const int row = (vector + v) * kLanes, left = v + 1 < Vectors ? kLanes : step.rows - row;
    const Floats scales = simd::load(step.scales + row), bias = simd::load(step.bias + row);
    float* target = step.output + sample * step.pitch + row;
#pragma GCC unroll 8
    for (int i = 0; i < Samples; ++i, target += step.pitch)
      simd::store_as<simd::Single>(target, simd::fma(totals[0][i * Vectors + v], scales, bias),
                                   left);
  }
}

// Covers the samples from `first` to `end`, with ever smaller tiles.
template <Kind kKind, int Samples, int Vectors>
[[gnu::noinline]] void multiply_tiles(const Step& shared, int first, int end) {
  // Sixteen registers hold a tile of two vectors.
  constexpr int kAtOnce = kLanes < 16 && Samples * Vectors > 12 ? Vectors / 2 : Vectors;
  const Step step = shared;
  for (; first + Samples <= end; first += Samples) {
#pragma GCC unroll 1
    for (int vector = 0; vector < Vectors; vector += kAtOnce)
      multiply_tile<kKind, Samples, kAtOnce>(step, first, vector);
  }
  if constexpr (Samples > 1) {
    if (first < end)
      multiply_tiles<kKind, std::bit_floor(Samples - 1u), Vectors>(shared, first, end);
  }
}

template <Kind kKind>
void multiply_block(const Step& step, int samples, int vectors) {
  constexpr bool kRoomy = kLanes == 16;
  if (vectors == 1) return multiply_tiles<kKind, 8, 1>(step, 0, samples);
  if (vectors == 2) return multiply_tiles<kKind, kRoomy ? 8 : 6, 2>(step, 0, samples);
  if (vectors == 3) return multiply_tiles<kKind, kRoomy ? 8 : 4, 3>(step, 0, samples);
  multiply_tiles<kKind, 6, 4>(step, 0, samples);
}

Kind kind_of(const Weight& weight, const Convolution& convolution) {
  if (convolution.groups == 1)
    return convolution.is_linear() && Paired::available(weight.dtype) ? Kind::paired : Kind::plain;
  if (convolution.channels == 1 && weight.rows == convolution.groups) return Kind::depthwise;
  return weight.rows / convolution.groups % kLanes ? Kind::grouped : Kind::separate;
}

double multiply_add_cycles(Kind kind) {
  switch (kind) {
    case Kind::depthwise:
      return 0.9;
    case Kind::grouped:
      return 1.15;
    case Kind::separate:
      return 0.7;
    case Kind::paired:
      return 0.3;
    default:
      return 0.56;
  }
}

// What is known of a product before any work, and the cycles that a share of it would take.
struct Plan {
  Plan(const Product& product, const Convolution& convolution)
      : product(product),
        weight(product.weight),
        kind(kind_of(weight, convolution)),
        decodes_pairs(kind == Kind::paired && Slabs::can_pair(weight)),
        chunk_units(round_up(
            ceil_div(weight.units, ceil_div(weight.columns, kSlabColumns << decodes_pairs)),
            Slabs::unit_step(weight))),
        chunks(ceil_div(weight.units, chunk_units)) {
    if (!convolution.is_linear() || (weight.dtype != Dtype::float32 && kind != Kind::paired))
      strip.emplace(convolution, kBlockSamples, kind == Kind::plain);
  }

  double cycles(int64_t samples, int64_t rows) const {
    const int64_t vectors = ceil_div(rows, kLanes), slabs = ceil_div(vectors, kSlabVectors);
    const int64_t blocks = slabs == 1 && chunks == 1 ? 1 : ceil_div(samples, kBlockSamples);
    const double decoding = (decodes_pairs ? 0.5 : 1) * weight.units *
                            Slabs::unit_cycles(weight, ceil_div(vectors, slabs));
    const double column =
        multiply_add_cycles(kind) * samples * vectors + slabs * (0.04 * samples + 1);
    const double writing = strip && !strip->convolution.channels_last ? 6 : 2;
    // A strip that outgrows L2 is slow to write and to read.
    const double staging = strip ? strip->cycles(samples) * (strip->floats() > 1 << 17 ? 2 : 1) : 0;
    // Each slab reads the whole block of the input again.
    const double rereading =
        weight.columns > 2 * kSlabColumns ? 0.08 * samples * slabs * weight.columns : 0;
    // Threads that write parts of the same pixels prefetch each other's cache lines.
    const double sharing = rows < weight.rows ? 40. * samples : 0;
    return sharing + rereading + blocks * slabs * (decoding + 60 * chunks) +
           weight.columns * column + samples * vectors * (writing + 2. * (chunks - 1)) + staging;
  }

  Split split() const {
    return {{0, product.batch}, 8, weight.rows, kSlabRows, [&](int64_t samples, int64_t rows) {
              return cycles(samples, rows);
            }};
  }

  const Product& product;
  const Weight& weight;
  const Kind kind;
  const bool decodes_pairs;
  const int chunk_units, chunks;
  std::optional<StripLayout> strip;  // none for rows that are read in place
};

class Tiled {
 public:
  Tiled(Context& context, const Plan& plan)
      : plan_(plan),
        weight_(plan.weight),
        slabs_(context, weight_),
        finish_(context, plan.product) {}

  void run(Context& context) const {
    const Split split = plan_.split();
    const int64_t samples = std::min<int64_t>(kBlockSamples, split.most_samples());
    const int64_t slab_floats =
        Slabs::room(weight_, plan_.chunk_units >> plan_.decodes_pairs) * kSlabRows;
    const int64_t sums_floats = (samples + (planes() ? kLanes : 0)) * kSlabRows;
    const int64_t input_floats = plan_.strip                  ? plan_.strip->floats()
                                 : plan_.kind == Kind::paired ? samples * paired_pitch()
                                                              : 0;
    const int64_t offset_floats = round_up(weight_.columns, 16);
    split.run(context, slab_floats + sums_floats + offset_floats + input_floats,
              [&](Range samples, Range rows, float* slab) {
                float *sums = slab + slab_floats, *offsets = sums + sums_floats;
                run_share(samples, rows, reinterpret_cast<SlabColumn*>(slab),
                          reinterpret_cast<SlabColumn*>(sums), reinterpret_cast<int32_t*>(offsets),
                          offsets + offset_floats);
              });
  }

 private:
  bool planes() const { return plan_.strip && !plan_.strip->convolution.channels_last; }
  int64_t paired_pitch() const { return round_up(ceil_div(weight_.columns, 2), 32) + 16; }

  // Of each column, in a window. Finding them takes a thread less time than fetching another's.
  void find_offsets(int32_t* offsets) const {
    int32_t* offset = offsets;
    if (!plan_.strip || plan_.strip->convolution.taps() == 1) {
      for (int column = 0, end = weight_.columns; column < end; ++column) offset[column] = column;
      return;
    }
    const Convolution& convolution = plan_.strip->convolution;
    plan_.strip->for_each_tap([&](int, int64_t tap_offset) { *offset++ = tap_offset; });
    for (const int taps = convolution.taps(); offset != offsets + weight_.columns; ++offset)
      *offset = offset[-taps] + 1;
  }

  void run_share(Range samples, Range rows, SlabColumn* slab, SlabColumn* sums, int32_t* offsets,
                 float* inputs) const {
    find_offsets(offsets);
    std::optional<Strip> strip;
    if (plan_.strip) strip.emplace(*plan_.strip, plan_.product, samples.end, inputs);
    const bool finishes = weight_.dtype == Dtype::float32 && !planes();
    const bool one_slab = rows.size() <= kSlabRows && weight_.units <= plan_.chunk_units;
    for (int64_t first = samples.first; first < samples.end; first += kBlockSamples) {
      const int count = std::min<int64_t>(kBlockSamples, samples.end - first);
      const float* windows[kBlockSamples];
      strip ? strip->locate(first, count, windows) : locate_rows(first, count, inputs, windows);
      for (int64_t row = rows.first, located = 0; row < rows.end; row += kSlabRows) {
        const int height = std::min<int64_t>(kSlabRows, rows.end - row);
        const int vectors = ceil_div(height, kLanes);
        if (plan_.kind == Kind::depthwise) {
          for (int i = 0; i < count; ++i) windows[i] += row - located;
          located = row;
        }
        std::optional<Groups> groups;
        if (plan_.kind == Kind::grouped || plan_.kind == Kind::separate)
          groups.emplace(weight_, plan_.strip->convolution, row);
        for (int unit = 0; unit < weight_.units; unit += plan_.chunk_units) {
          const int units = std::min(plan_.chunk_units, weight_.units - unit);
          const int column = unit * weight_.unit_columns;
          Step step{windows,
                    offsets + column,
                    std::min(units * weight_.unit_columns, weight_.columns - column),
                    slab,
                    unit == 0,
                    sums};
          if (groups) step.groups = &*groups;
          if (plan_.decodes_pairs) {
            slabs_.decode_pairs(row, unit, units, slab);
          } else if (!one_slab || first == samples.first) {
            slabs_.decode(row, vectors, unit, units, slab);
            if (plan_.kind == Kind::paired) pair_up(slab, step.columns, vectors);
          }
          if (finishes && unit + units == weight_.units) {
            step.output = static_cast<float*>(plan_.product.output) + first * weight_.rows + row;
            step.pitch = weight_.rows, step.rows = height;
            step.scales = finish_.scales + row, step.bias = finish_.bias + row;
          }
          multiply(step, column, count, vectors);
        }
        if (finishes) continue;
        simd::with_format(weight_.dtype, [&]<class Format>(Format) {
          planes() ? write_planes<Format>(first, count, row, height, sums)
                   : write_pixels<Format>(first, count, row, height, sums);
        });
      }
    }
  }

  // Pairs are copied, so that a row of odd length ends in a zero.
  void locate_rows(int64_t first, int count, float* buffer, const float** windows) const {
    const int64_t columns = weight_.columns;
    for (int i = 0; i < count; ++i) {
      const int64_t start = (first + i) * columns;
      if (plan_.kind == Kind::plain) {
        windows[i] = static_cast<const float*>(plan_.product.input) + start;
        continue;
      }
      float* row = buffer + i * paired_pitch();
      row[columns / 2] = 0;
      std::memcpy(row, static_cast<const uint16_t*>(plan_.product.input) + start, 2 * columns);
      windows[i] = row;
    }
  }

  static void pair_up(SlabColumn* slab, int columns, int vectors) {
    using simd::Words;
    std::fill_n(slab[columns], vectors, Floats{});
    for (int column = 0; column < columns; column += 2) {
      for (int v = 0; v < vectors; ++v)
        slab[column / 2][v] =
            Floats(Paired::join(Words(slab[column][v]), Words(slab[column + 1][v])));
    }
  }

  void multiply(Step step, int first_column, int samples, int vectors) const {
    if (plan_.kind == Kind::plain) return multiply_block<Kind::plain>(step, samples, vectors);
    if (plan_.kind == Kind::depthwise)
      return multiply_block<Kind::depthwise>(step, samples, vectors);
    if (plan_.kind == Kind::separate) return multiply_block<Kind::separate>(step, samples, vectors);
#ifdef __AVX2__
    if (plan_.kind == Kind::grouped) return multiply_block<Kind::grouped>(step, samples, vectors);
#endif
#ifdef __AVX512F__
    step.offsets -= first_column / 2, step.columns = ceil_div(step.columns, 2);
    multiply_block<Kind::paired>(step, samples, vectors);
#endif
  }

  template <class Format>
  [[gnu::noinline]] void write_pixels(int64_t first, int count, int64_t row, int height,
                                      const SlabColumn* sums) const {
    const Finish finish = finish_;
    const int64_t pitch = weight_.rows;
    auto* target = static_cast<Format::Bits*>(plan_.product.output) + first * pitch + row;
    for (int i = 0; i < count; ++i, target += pitch)
      finish.write<Format>(row, height, reinterpret_cast<const float*>(sums[i]), target);
  }

  template <class Format>
  [[gnu::noinline]] void write_planes(int64_t first, int count, int64_t row, int height,
                                      const SlabColumn* sums) const {
    const Finish finish = finish_;
    const Convolution& convolution = plan_.strip->convolution;
    const int64_t area = convolution.output_area();
    auto* output = static_cast<Format::Bits*>(plan_.product.output);
    for_each_image(convolution, first, count, [&](int64_t image, int pixel, int done, int pixels) {
      auto* target = output + (image * weight_.rows + row) * area + pixel;
      simd::transpose<kSlabRows>(reinterpret_cast<const float*>(sums[done]), pixels, height,
                                 [=](int plane, int at, Floats values) {
                                   simd::store_as<Format>(target + plane * area + at,
                                                          finish.row(row + plane, values),
                                                          pixels - at);
                                 });
    });
  }

  const Plan& plan_;
  const Weight& weight_;
  const Slabs slabs_;
  const Finish finish_;
};

double staged_cycles(const Plan& plan) {
  if (plan.strip && (!plan.strip->fits(plan.product) || plan.strip->floats() > INT32_MAX))
    return INFINITY;
  return Slabs::setup_cycles(plan.weight) + plan.split().cycles();
}

}  // namespace

double tiled_cycles(const Product& product, const Convolution& convolution) {
  const Weight& weight = product.weight;
  if (weight.unit_columns > kMostUnitColumns) return INFINITY;
  const Plan plan(product, convolution);
  if (plan.kind == Kind::grouped && !Groups::serve(weight, convolution)) return INFINITY;
  const double staged = staged_cycles(plan);
  return plan.kind == Kind::depthwise ? std::min(staged, depthwise_cycles(product, convolution))
                                      : staged;
}

void multiply_tiled(Context& context, const Product& product, const Convolution& convolution) {
  const Plan plan(product, convolution);
  if (plan.kind == Kind::depthwise && depthwise_cycles(product, convolution) < staged_cycles(plan))
    return multiply_depthwise(context, product, convolution);
  Tiled(context, plan).run(context);
}

}  // namespace compresslib::codebook
