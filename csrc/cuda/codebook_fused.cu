// Plans and launches the tensor-core product.
#include "cuda/codebook_fused.cuh"

namespace compresslib::codebook {
namespace fused {
namespace {

int parts(const Weight& weight) { return weight.dtype == Dtype::float32 ? 2 : 1; }

// The table's part of a plan; its table_bytes() exceed the card's only if no table would fit.
Plan plan_table(const Card& card, const Weight& weight) {
  Plan plan{};
  plan.piece_columns = weight.unit_columns <= 2 ? 2 : 4;
  const unsigned pieces = ceil_div(weight.unit_columns, plan.piece_columns);
  plan.sharing_bits = std::min(2, std::countr_zero(pieces));
  plan.layers = pieces >> plan.sharing_bits;
  plan.entries = weight.entries();
  const int piece_bytes = 2 * plan.piece_columns * parts(weight);
  plan.entry_bytes = kBankBytes;
  while (plan.table_bytes() > card.shared_bytes &&
         plan.entry_bytes > plan.sharing() * piece_bytes) {
    plan.entry_bytes /= 2;
  }
  plan.slots = plan.entry_bytes / piece_bytes;
  plan.steps = round_up(ceil_div(weight.units, plan.step_units()), kLongestRun) * plan.layers;
  plan.by_layers = Divider(plan.layers);
  plan.by_block = Divider(weight.block);
  return plan;
}

dim3 grid_of(const Product& product, const Plan& plan) {
  return dim3(ceil_div(product.weight.tiles(), plan.block_tiles),
              ceil_div(product.batch, plan.groups * kGroupSamples), plan.splits);
}

double cycles_of(const Card& card, const Product& product, const Plan& plan) {
  const Weight& weight = product.weight;
  const double samples = std::min<int64_t>(product.batch, plan.groups * kGroupSamples);
  const double conflicts = std::min(3, kBankBytes / plan.entry_bytes);
  const double input_bytes = 32 * parts(weight) * samples;
  const double code_bytes = plan.step_units() * kTileRows * (weight.wide() ? 2 : 1);
  // A step is bound by shared memory, the tensor cores or the way from L2.
  const double step = std::max({16 * parts(weight) * conflicts + (input_bytes + code_bytes) / 128,
                                13. * plan.groups * (2 * parts(weight) - 1),
                                (input_bytes / plan.block_tiles + code_bytes / plan.layers) / 24});
  const double ends = kLaunchCycles + plan.table_bytes() / 64. + 40 * samples;
  const dim3 grid = grid_of(product, plan);
  const int64_t waves = ceil_div(int64_t{grid.x} * grid.y * grid.z, card.multiprocessors);
  return waves * (step * plan.split_steps * plan.block_tiles + ends) +
         (plan.direct ? 0 : kLaunchCycles / 2) +
         (plan.splits > 1 ? add_splits_cycles(card, outputs_of(product), plan.splits) : 0);
}

// The plan with the fewest cycles; they are infinite if there is none.
std::pair<Plan, double> best_plan(const Card& card, const Product& product) {
  const Weight& weight = product.weight;
  std::pair<Plan, double> best{{}, INFINITY};
  // The limits keep the grid legal and positions in the arranged input within 32 bits.
  if (card.architecture < 80 || product.batch > 1 << 19 || weight.columns > 1 << 24) return best;
  Plan plan = plan_table(card, weight);
  if (plan.table_bytes() > card.shared_bytes) return best;
  const bool in_order = parts(weight) == 1 && plan.layers == 1 &&
                        weight.unit_columns % plan.piece_columns == 0 &&
                        weight.columns % (16 * kLongestRun) == 0 && is_aligned(product.input, 8);
  plan.direct = in_order && product.batch <= kGroupSamples;
  const int most_groups =
      std::min<int64_t>(4 / parts(weight), 2 * ceil_div(product.batch, kGroupSamples) - 1);
  for (plan.groups = 1; plan.groups <= most_groups; plan.groups *= 2) {
    for (plan.block_tiles = 1; plan.block_tiles <= 8; plan.block_tiles *= 2) {
      for (int splits : {1, 2, 3, 4, 8}) {
        plan.split_steps = round_up(ceil_div(plan.steps, splits), kLongestRun);
        plan.splits = ceil_div(plan.steps, plan.split_steps);
        const double cycles = cycles_of(card, product, plan);
        if (cycles < best.second) best = {plan, cycles};
      }
    }
  }
  return best;
}

template <class Element, class Code, int PieceColumns>
auto kernel_for(const Plan& plan) {
  if constexpr (kParts<Element> == 1) {
    if (plan.direct) return fused_kernel<Element, Code, PieceColumns, 1, true>;
    if (plan.groups == 4) return fused_kernel<Element, Code, PieceColumns, 4, false>;
  }
  if (plan.groups == 2) return fused_kernel<Element, Code, PieceColumns, 2, false>;
  return fused_kernel<Element, Code, PieceColumns, 1, false>;
}

template <class Element, class Code>
auto kernel_for(const Plan& plan) {
  return plan.piece_columns == 2 ? kernel_for<Element, Code, 2>(plan)
                                 : kernel_for<Element, Code, 4>(plan);
}

}  // namespace

}  // namespace fused

double fused_cycles(const Card& card, const Product& product) {
  return fused::best_plan(card, product).second;
}

void multiply_fused(Context& context, const Product& product) {
  using namespace fused;
  const Weight& weight = product.weight;
  const Plan plan = best_plan(card(context), product).first;
  const int threads = block_threads(plan.groups, parts(weight));
  const int64_t sums_bytes = threads / kWarp * kGroupSamples * kTileRows * sizeof(float);
  const Geometry geometry{grid_of(product, plan), threads, std::max(plan.table_bytes(), sums_bytes),
                          true};
  float* split_sums =
      plan.splits > 1 ? split_sums_for(context, outputs_of(product), plan.splits) : nullptr;
  with_element(weight.dtype, [&]<class Element>(Element) {
    Fragment* arranged = nullptr;
    if (!plan.direct) {
      const int64_t groups = ceil_div(product.batch, kGroupSamples);
      arranged = context.scratch<Fragment>(groups * plan.steps * kParts<Element> * kWarp);
      const dim3 grid(ceil_div(plan.steps, kArrangeThreads / kWarp), groups);
      launch(context, arrange_kernel<Element>, {grid, kArrangeThreads, 0, true}, product, plan,
             arranged);
    }
    const auto kernel =
        weight.wide() ? kernel_for<Element, uint16_t>(plan) : kernel_for<Element, uint8_t>(plan);
    launch(context, kernel, geometry, product, plan, arranged, split_sums);
  });
  if (split_sums) add_splits(context, outputs_of(product), split_sums, plan.splits);
}

}  // namespace compresslib::codebook
