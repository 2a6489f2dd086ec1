// Codes as a source for the warpgroup product.
//
// In each chunk of 8 columns, lane t of a quad decodes columns 2 t and 2 t + 1. The table holds
// such pairs as [layer][entry][lane], so no choice of codes conflicts. Where a pair lies in its
// unit comes round every few chunks, and there is a layer for each of those.
#include <numeric>

#include "cuda/codebook.cuh"
#include "cuda/warpgroup_product.cuh"

namespace compresslib::codebook {
namespace {

constexpr int kEntries = 256, kEntryBytes = kWarp * 4, kLayerBytes = kEntries * kEntryBytes;
constexpr int kChunks = warpgroup::kStageColumns / 8;

// In units of odd length a pair may straddle two, so each half has a look-up of its own. Without
// `Layered`, a chunk is whole units, and every stage is like the first.
template <bool Odd, bool Layered>
class CodeSource {
 public:
  explicit CodeSource(const Weight& weight)
      : weight_(weight),
        by_block_(weight.block),
        by_unit_(weight.unit_columns),
        layers_(weight.unit_columns / std::gcd(weight.unit_columns, 8)),
        by_layers_(layers_),
        stage_units_(ceil_div(warpgroup::kStageColumns, weight.unit_columns) +
                     (warpgroup::kStageColumns % weight.unit_columns != 0)) {}

  Array packed() const { return {weight_.codes, {kTileRows, weight_.units, int(weight_.tiles())}}; }
  constexpr Box stage_box() const { return {kTileRows, stage_units_, 1}; }
  __device__ int first_line(int stage) const {
    return by_unit_.quotient(stage * warpgroup::kStageColumns);
  }
  constexpr int64_t table_bytes() const { return int64_t{layers_} * kLayerBytes; }

  template <class Element>
  __device__ void fill_table(char* table) const {
    using Pair = Pack<Element, 2>;
    for (int index = threadIdx.x; index < layers_ * kEntries; index += blockDim.x) {
      const int layer = index / kEntries, entry = index % kEntries;
      Pack<Pair, 4> quad;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int column = 8 * layer + i;
        quad[i / 2][i % 2] = entry_value<Element>(
            weight_, by_block_, entry, column - by_unit_.quotient(column) * weight_.unit_columns);
      }
#pragma unroll
      for (int copy = 0; copy < 8; ++copy) {
        reinterpret_cast<Pack<Pair, 4>*>(table)[index * 8 + (copy + index) % 8] = quad;
      }
    }
  }

  template <class Element>
  __device__ void decode(warpgroup::Lines lines, const char* table, int stage,
                         warpgroup::Operands& operands) const {
    if (!Layered) stage = 0;
    // A transposing load gives lane 4 g + t two rows of what lanes 2 t and 2 t + 1 of each eight
    // point to: here, its units in the two chunks of a step.
    const int lane = threadIdx.x % kWarp;
    const int column = stage * warpgroup::kStageColumns + lane / 8 * 16 + lane % 2 * 8 + (lane & 6);
    uint32_t codes[1 + Odd][warpgroup::kStageSteps];
#pragma unroll
    for (int half = 0; half <= Odd; ++half) {
      const int unit = by_unit_.quotient(column + half) - first_line(stage);
      const uint32_t address = lines.address(unit, threadIdx.x / kWarp % 4 * 16);
      ptx::load_matrices<true>(codes[half], &ptx::at_shared_address<char>(address));
    }
    const int first_chunk = stage * kChunks;
    int layer = first_chunk - by_layers_.quotient(first_chunk) * layers_;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t base = ptx::shared_address(table) + lane * 4 + layer * kLayerBytes;
      layer = Layered && layer + 1 < layers_ ? layer + 1 : 0;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int step = chunk / 2, word = chunk % 2 * 2 + row;
        const auto look_up = [&](int half) {
          return ptx::at_shared_address<uint32_t>(
              ptx::dot_bytes(codes[half][step], uint32_t{kEntryBytes} << word * 8, base));
        };
        operands[step][word] =
            Odd ? ptx::permute_bytes(look_up(0), look_up(Odd), 0x7610) : look_up(0);
      }
    }
  }

 private:
  Weight weight_;
  Divider by_block_, by_unit_;
  int layers_;
  Divider by_layers_;
  int stage_units_;
};

template <class Body>
auto with_plan(const Card& card, const Product& product, const Body& body) {
  const Weight& weight = product.weight;
  const warpgroup::Samples input{product.input, weight.dtype, weight.columns};
  const auto run = [&](const auto& source) {
    return body(source, input, warpgroup::best_plan(card, source, input, outputs_of(product)));
  };
  if (weight.unit_columns == 1) return run(CodeSource<true, false>(weight));
  if (weight.unit_columns % 2) return run(CodeSource<true, true>(weight));
  if (8 % weight.unit_columns) return run(CodeSource<false, true>(weight));
  return run(CodeSource<false, false>(weight));
}

}  // namespace

double tiled_cycles(const Card& card, const Product& product) {
  if (product.weight.wide()) return INFINITY;
  return with_plan(card, product, [](auto&, auto&, const auto& plan) { return plan.cycles; });
}

void multiply_tiled(Context& context, const Product& product) {
  with_plan(card(context), product, [&](const auto& source, const auto& input, const auto& plan) {
    warpgroup::multiply(context, source, input, outputs_of(product), plan);
  });
}

}  // namespace compresslib::codebook
