// A tensor-core product that reads the weight from a table of the codebook in shared memory.
//
// The weight is the product's B operand, of which a lane holds four values of one row. The order of
// the columns is free as long as the input follows it, so those four are one piece of a centroid:
// a look-up lands in the operand's registers, and nothing else decodes. Units are padded to whole
// pieces; a step multiplies four pieces, one for each lane of a quad, for a tile of 64 rows.
//
// float32 values are split into two bfloat16 parts, and three products stand in for one.
#pragma once

#include "cuda/codebook.cuh"

namespace compresslib::codebook::fused {

constexpr int kGroupSamples = 16;  // in the A operand
constexpr int kLaneRows = 8;       // one for each product of a step
constexpr int kUnitLoads = kTileRows / kLaneRows;
constexpr int kBankBytes = 128;

template <class Element>
constexpr int kParts = std::is_same_v<Element, float> ? 2 : 1;

template <class Element>
using Operand = std::conditional_t<std::is_same_v<Element, float>, __nv_bfloat16, Element>;

using Fragment = Pack<uint32_t, 4>;

// A warp loads up to this many steps together.
constexpr int kLongestRun = 4;
// It asks L2 for its codes this many runs before it loads them.
constexpr int kRunsAhead = 4;

constexpr int kArrangeThreads = 256;

// More groups of samples, or more parts, need more registers a thread.
constexpr int block_threads(int groups, int parts) { return groups * parts == 1 ? 512 : 256; }

struct Plan {
  // A piece is 4 columns, or 2 for short units, of which a lane then takes two a step. Each unit is
  // shared by 1, 2 or 4 lanes, which take one of its pieces each in every layer of the table.
  int piece_columns, sharing_bits, layers;
  // The table is [layer][entry][slot]. Lanes that are served together get a slot each, if there is
  // room, and then no choice of codes makes them conflict.
  int entries, slots, entry_bytes;
  Divider by_layers{1}, by_block{1};

  int groups;       // of samples, for each warp
  int block_tiles;  // a block's warps share out these tiles, then each tile's steps
  int steps, split_steps, splits;
  bool direct;  // the input is read where it lies

  constexpr int sharing() const { return 1 << sharing_bits; }
  constexpr int step_units() const { return piece_columns == 2 ? 8 : 4 >> sharing_bits; }
  constexpr int64_t table_bytes() const { return int64_t{layers} * entries * entry_bytes; }

  // A run of steps stays in one layer. The next runs visit the same units in the other layers.
  __device__ int layer(unsigned step) const {
    return step / kLongestRun - by_layers.quotient(step / kLongestRun) * layers;
  }
  __device__ int first_unit(unsigned step) const {
    return (by_layers.quotient(step / kLongestRun) * kLongestRun + step % kLongestRun) *
           step_units();
  }
};

// Two values as one operand register for each part. The low part takes infinities and NaN whole, so
// they meet only the weight's high part and come out as in a plain product.
template <class Element>
__device__ Pack<uint32_t, kParts<Element>> to_parts(Element first, Element second) {
  using Pair = Pack<Operand<Element>, 2>;
  const auto bits = [](Pair pair) { return reinterpret_cast<const uint32_t&>(pair); };
  if constexpr (kParts<Element> == 1) {
    return {bits({first, second})};
  } else {
    const auto high = [](float value) {
      return __nv_bfloat16(fabsf(value) < 3.38e38f ? value : 0.f);
    };
    const Pair highs{high(first), high(second)};
    return {bits(highs), bits({first - float(highs[0]), second - float(highs[1])})};
  }
}

// Rewrites the input as A operands: [group of samples][step][part][lane].
template <class Element>
__global__ __launch_bounds__(kArrangeThreads) void arrange_kernel(Product product, Plan plan,
                                                                  Fragment* arranged) {
  const Weight& weight = product.weight;
  const int lane = threadIdx.x % kWarp, step = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp;
  ptx::admit_next_kernel();
  ptx::await_earlier_kernels();
  if (step >= plan.steps) return;
  Fragment parts[kParts<Element>];
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const int64_t sample = blockIdx.y * kGroupSamples + lane / 4 + word % 2 * 8;
    const int quad_lane = lane % 4, pair = word / 2;
    const bool is_short = plan.piece_columns == 2;
    const int unit =
        plan.first_unit(step) + (is_short ? 2 * quad_lane + pair : quad_lane >> plan.sharing_bits);
    const int piece = plan.layer(step) * plan.sharing() + (quad_lane & (plan.sharing() - 1));
    const int within = is_short ? 0 : 4 * piece + 2 * pair;
    const auto value = [&](int offset) {
      const int column = unit * weight.unit_columns + within + offset;
      const bool real = sample < product.batch && within + offset < weight.unit_columns &&
                        column < weight.columns;
      return real ? static_cast<const Element*>(product.input)[sample * weight.columns + column]
                  : Element{};
    };
    const auto words = to_parts(value(0), value(1));
#pragma unroll
    for (int part = 0; part < kParts<Element>; ++part) parts[part][word] = words[part];
  }
#pragma unroll
  for (int part = 0; part < kParts<Element>; ++part) {
    arranged[((int64_t{blockIdx.y} * plan.steps + step) * kParts<Element> + part) * kWarp + lane] =
        parts[part];
  }
}

template <class Element, int PieceColumns>
using Piece = Pack<uint32_t, kParts<Element> * PieceColumns / 2>;  // [part][pair of columns]

template <class Element, int PieceColumns>
__device__ void fill_table(const Weight& weight, const Plan& plan) {
  constexpr int kPairs = PieceColumns / 2;
  const int shift = plan.sharing_bits;
#pragma unroll 2
  for (int index = threadIdx.x; index < plan.layers * plan.entries << shift; index += blockDim.x) {
    const int layer_entry = index >> shift, turn = index & (plan.sharing() - 1);
    const int layer = layer_entry >> (__ffs(plan.entries) - 1),
              entry = layer_entry & (plan.entries - 1);
    // Padding repeats the unit's last value; the input there is zero.
    const auto value = [&](int offset) {
      const int column = ((layer << shift) + turn) * PieceColumns + offset;
      return entry_value<Element>(weight, plan.by_block, entry,
                                  min(column, weight.unit_columns - 1));
    };
    Piece<Element, PieceColumns> piece;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto words = to_parts(value(2 * pair), value(2 * pair + 1));
#pragma unroll
      for (int part = 0; part < kParts<Element>; ++part) piece[part * kPairs + pair] = words[part];
    }
    auto* slots = shared_memory<decltype(piece)>() + layer_entry * plan.slots;
#pragma unroll 4
    for (int slot = 0; slot < plan.slots; slot += plan.sharing()) {
      slots[(slot + index) & (plan.slots - 1)] = piece;
    }
  }
}

// One warp's product of `Groups` groups of samples with a tile.
template <class Element, class Code, int PieceColumns, int Groups, bool Direct>
class TileProduct {
 public:
  static constexpr int kLookups = 4 / PieceColumns;  // for each row, in a step
  static constexpr int kWords = kLaneRows * sizeof(Code) / 4;
  static constexpr int kStepRegisters = kLookups * kWords + 4 * Groups * kParts<Element>;
  // Steps that are loaded together, while the previous run is multiplied.
  static constexpr int kRun =
      kStepRegisters * block_threads(Groups, kParts<Element>) <= 3072 ? kLongestRun : 2;

  using Codes = Pack<uint32_t, kWords>;
  struct Step {
    Codes codes[kLookups];
    Fragment input[Groups][kParts<Element>];
  };

  float sums[Groups][kLaneRows][4] = {};

  __device__ TileProduct(const Product& product, const Plan& plan, int64_t tile,
                         const Fragment* arranged)
      : product_(product),
        plan_(plan),
        codes_(static_cast<const Codes*>(product.weight.codes) +
               tile * product.weight.units * kUnitLoads + lane() / 4),
        lane_unit_(lane() % 4 * kLookups >> plan.sharing_bits),
        samples_left_(product.batch - blockIdx.y * Groups * kGroupSamples - lane() / 4) {
    if constexpr (Direct) {
      input_ = static_cast<const Element*>(product.input) +
               int64_t{lane() / 4} * product.weight.columns + lane() % 4 * 4;
    } else {
      input_ =
          arranged + int64_t{blockIdx.y} * Groups * plan.steps * kParts<Element> * kWarp + lane();
    }
  }

  __device__ void prefetch(int first_step) const {
    if (lane() < kRun * plan_.step_units()) {
      const Codes* codes = unit_codes(plan_.first_unit(first_step) + lane()) - lane() / 4;
      ptx::prefetch_to_l2(codes);
      if (sizeof(Code) == 2) ptx::prefetch_to_l2(codes + kUnitLoads / 2);
    }
  }

  __device__ void load_codes(Step (&run)[kRun], int first_step) const {
    const int first_unit = plan_.first_unit(first_step) + lane_unit_;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
#pragma unroll
      for (int lookup = 0; lookup < kLookups; ++lookup) {
        run[i].codes[lookup] = *unit_codes(first_unit + i * plan_.step_units() + lookup);
      }
    }
  }

  // Lanes without a sample load nothing: their registers feed only sums that nobody reads.
  __device__ void load_input(Step (&run)[kRun], int first_step) const {
    if constexpr (Direct) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* pieces = reinterpret_cast<const Pack<uint32_t, 2>*>(
            input_ + (half * 8 * product_.weight.columns + first_step * 16));
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (8 * half >= samples_left_) continue;
          const auto piece = pieces[4 * i];
          run[i].input[0][0][half] = piece[0];
          run[i].input[0][0][half + 2] = piece[1];
        }
      }
    } else {
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        const Fragment* parts =
            input_ + (group * plan_.steps + first_step) * (kParts<Element> * kWarp);
#pragma unroll
        for (int i = 0; i < kRun * kParts<Element>; ++i) {
          if (group * kGroupSamples >= samples_left_) continue;
          run[i / kParts<Element>].input[group][i % kParts<Element>] = parts[i * kWarp];
        }
      }
    }
  }

  __device__ void multiply(const Step (&run)[kRun], int first_step) {
    const uint32_t base = ptx::shared_address(shared_memory<Piece<Element, PieceColumns>>() +
                                              (lane() & (plan_.slots - 1))) +
                          plan_.layer(first_step) * (plan_.entries * plan_.entry_bytes);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        uint32_t weights[kParts<Element>][2];
#pragma unroll
        for (int lookup = 0; lookup < kLookups; ++lookup) {
          const auto piece = look_up(run[i].codes[lookup], row, base);
#pragma unroll
          for (int word = 0; word < kParts<Element> * 2 / kLookups; ++word) {
            weights[word / (2 / kLookups)][lookup + word % (2 / kLookups)] = piece[word];
          }
        }
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
          const auto& input = run[i].input[group];
          ptx::mma<Operand<Element>>(sums[group][row], input[0].values, weights[0]);
          if constexpr (kParts<Element> == 2) {
            ptx::mma<Operand<Element>>(sums[group][row], input[0].values, weights[1]);
            ptx::mma<Operand<Element>>(sums[group][row], input[1].values, weights[0]);
          }
        }
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }

  // Steps past the last unit repeat it, against an input of zeros.
  __device__ const Codes* unit_codes(int unit) const {
    return codes_ + uint64_t{unsigned(min(unit, product_.weight.units - 1))} * kUnitLoads;
  }

  // A dot product with one non-zero factor extracts, scales and offsets a code in one instruction.
  __device__ Piece<Element, PieceColumns> look_up(const Codes& codes, int row,
                                                  uint32_t base) const {
    const uint32_t address =
        sizeof(Code) == 1 ? ptx::dot_bytes(codes[row / 4], plan_.entry_bytes << row % 4 * 8, base)
                          : ptx::dot_halves(codes[row / 2 % kWords] & (plan_.entries - 1) * 0x10001,
                                            plan_.entry_bytes << row % 2 * 8, base);
    return ptx::at_shared_address<Piece<Element, PieceColumns>>(address);
  }

  const Product& product_;
  const Plan& plan_;
  const Codes* const codes_;
  const int lane_unit_, samples_left_;
  const std::conditional_t<Direct, Element, Fragment>* input_;
};

// Adds up the warps that shared a tile, for one group of samples, and writes the result.
template <class Element>
__device__ void finish_group(const Product& product, const Plan& plan, int first_sample,
                             const float (&sums)[kLaneRows][4], float* split_sums) {
  const Weight& weight = product.weight;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int samples = min(int(product.batch) - first_sample, kGroupSamples);
  float* shared = shared_memory<float>();
  __syncthreads();
  // Product j of a step covers rows j, 8 + j and so on, so a lane holds 16 consecutive rows. Runs
  // of four are swizzled, so that the eight lanes of a store meet different banks.
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const int sample = lane / 4 + word / 2 * 8;
    auto* target =
        reinterpret_cast<Pack<float, 4>*>(shared + (warp * kGroupSamples + sample) * kTileRows);
#pragma unroll
    for (int j = 0; j < kLaneRows; j += 4) {
      if (sample < samples) {
        target[(lane % 4 * 4 + word % 2 * 2 + j / 4) ^ (lane / 2 % 4)] = {
            sums[j][word], sums[j + 1][word], sums[j + 2][word], sums[j + 3][word]};
      }
    }
  }
  __syncthreads();
  const int warps = blockDim.x / kWarp, shift = __ffs(plan.block_tiles) - 1;
  for (int index = threadIdx.x; index < samples * plan.block_tiles * kTileRows;
       index += blockDim.x) {
    const int within = index % kTileRows, tile = index / kTileRows & (plan.block_tiles - 1);
    const int sample = index / kTileRows >> shift;
    const int place = within ^ (sample % 2 * 2 + within / 32) * 4;
    float sum = 0;
#pragma unroll 8
    for (int source = tile; source < warps; source += plan.block_tiles) {
      sum += shared[(source * kGroupSamples + sample) * kTileRows + place];
    }
    const int64_t row = (int64_t{blockIdx.x} * plan.block_tiles + tile) * kTileRows + within;
    if (row >= weight.rows) continue;
    const Outputs outputs = outputs_of(product);
    if (split_sums) {
      split_sums[outputs.split_offset(blockIdx.z, first_sample + sample, row)] = sum;
    } else {
      store(outputs.values, (first_sample + sample) * weight.rows + row, outputs.affine(row)(sum));
    }
  }
}

// The grid is (groups of tiles, groups of samples, splits of the columns).
template <class Element, class Code, int PieceColumns, int Groups, bool Direct>
__global__ __launch_bounds__(block_threads(Groups, kParts<Element>)) void fused_kernel(
    Product product, Plan plan, const Fragment* arranged, float* split_sums) {
  using Warp = TileProduct<Element, Code, PieceColumns, Groups, Direct>;
  const int shift = __ffs(plan.block_tiles) - 1, warp = threadIdx.x / kWarp;
  const int64_t tile = int64_t{blockIdx.x} * plan.block_tiles + (warp & (plan.block_tiles - 1));
  Warp tile_product(product, plan, min(tile, product.weight.tiles() - 1), arranged);
  const int stride = (blockDim.x / kWarp >> shift) * Warp::kRun;
  const int end = min(plan.steps, int(blockIdx.z + 1) * plan.split_steps);
  int step = blockIdx.z * plan.split_steps + (warp >> shift) * Warp::kRun;

  const int ahead = kRunsAhead * stride;
  for (int later = step; later < min(end, step + ahead); later += stride)
    tile_product.prefetch(later);
  ptx::await_earlier_kernels();
  ptx::admit_next_kernel();
  typename Warp::Step even[Warp::kRun] = {}, odd[Warp::kRun] = {};
  const auto load = [&](auto& run, int first_step) {
    if (first_step >= end) return;
    tile_product.load_codes(run, first_step);
    tile_product.load_input(run, first_step);
  };
  load(even, step);
  fill_table<Element, PieceColumns>(product.weight, plan);
  __syncthreads();

  const auto advance = [&](const auto& current, auto& next) {
    if (step + ahead < end) tile_product.prefetch(step + ahead);
    load(next, step + stride);
    tile_product.multiply(current, step);
    step += stride;
  };
  while (step < end) {
    advance(even, odd);
    if (step >= end) break;
    advance(odd, even);
  }
#pragma unroll
  for (int group = 0; group < Groups; ++group) {
    finish_group<Element>(product, plan, (blockIdx.y * Groups + group) * kGroupSamples,
                          tile_product.sums[group], split_sums);
  }
}

}  // namespace compresslib::codebook::fused
