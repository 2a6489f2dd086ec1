// One sample at a time: a table of the input's products with every centroid turns a unit of codes
// into one look-up and one float32 addition.
//
// A table covers a slice of 32 units, one in each bank of shared memory. A warp's lanes always look
// up 32 different units, so no choice of codes makes them conflict.
#include "cuda/codebook.cuh"

namespace compresslib::codebook {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kEntries = 256;
constexpr int kEntryBytes = kWarp * sizeof(float);
constexpr int kTableBytes = kEntries * kEntryBytes;
constexpr int kLaneRows = 16;  // in one 16-byte load
constexpr int kLoads = kTileRows / kLaneRows;
constexpr int kLoadUnits = kWarp / kLoads;

struct Plan {
  int slices;  // for each block of threads
  int tiles;   // the same
  Divider by_block;
  dim3 grid;  // groups of slices, groups of tiles, samples
};

int64_t shared_bytes(const Weight& weight, int slices) {
  return int64_t{slices} * kTableBytes + int64_t{weight.unit_columns} * kEntries * sizeof(float);
}

template <class Element>
__device__ void build_tables(const Product& product, const Plan& plan, int first_unit,
                             float* tables) {
  constexpr int kWarpEntries = kEntries / kWarps;
  const Weight& weight = product.weight;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const Element* input =
      static_cast<const Element*>(product.input) + int64_t{blockIdx.z} * weight.columns;
  const auto input_at = [&](int slice, int column) {
    const int index = (first_unit + slice * kWarp + lane) * weight.unit_columns + column;
    return index < weight.columns ? float(input[index]) : 0.f;
  };
  if (warp < plan.slices) {
    const int index = (first_unit + warp * kWarp + lane) * weight.unit_columns;
    if (index < weight.columns) ptx::prefetch_to_l2(input + index);
  }

  float* by_column = tables + plan.slices * kEntries * kWarp;
#pragma unroll 4
  for (int index = threadIdx.x; index < weight.unit_columns * kEntries; index += kThreads) {
    by_column[index] =
        entry_value<Element>(weight, plan.by_block, index % kEntries, index / kEntries);
  }
  __syncthreads();
  for (int slice = 0; slice < plan.slices; ++slice) {
    float products[kWarpEntries] = {};
#pragma unroll 4
    for (int column = 0; column < weight.unit_columns; ++column) {
      const float value = input_at(slice, column);
      const auto entries =
          reinterpret_cast<const Pack<float, kWarpEntries>*>(by_column)[column * kWarps + warp];
#pragma unroll
      for (int i = 0; i < kWarpEntries; ++i) products[i] += value * entries[i];
    }
#pragma unroll
    for (int i = 0; i < kWarpEntries; ++i) {
      tables[(slice * kEntries + warp * kWarpEntries + i) * kWarp + lane] = products[i];
    }
  }
  __syncthreads();
}

// A tile's codes for one slice. Load i of lane 4 u + q has rows 16 q to 16 q + 15 of unit 8 i + u.
struct SliceCodes {
  Pack<uint32_t, 4> loads[kLoads];

  __device__ void load(const Weight& weight, int64_t tile, int first_unit) {
    const int lane = threadIdx.x % kWarp;
    const auto* codes =
        static_cast<const Pack<uint32_t, 4>*>(weight.codes) + tile * weight.units * kLoads;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int unit = min(first_unit + i * kLoadUnits + lane / kLoads, weight.units - 1);
      loads[i] = codes[unit * kLoads + lane % kLoads];
    }
  }

  // Moves load i to i ^ q, so that the four lanes that loaded one unit visit it at different times.
  __device__ void stagger() {
#pragma unroll
    for (int bit = 1; bit < kLoads; bit *= 2) {
      const SliceCodes before = *this;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          loads[i][word] = threadIdx.x & bit ? before.loads[i ^ bit][word] : before.loads[i][word];
        }
      }
    }
  }
};

// Adds up the eight lanes that hold the same rows. Each round halves the rows that a lane keeps,
// and leaves lane 4 u + q with rows 16 q + 2 u and the next in sums[0] and sums[1].
__device__ void add_across_units(float (&sums)[kLaneRows]) {
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int kept = kLaneRows / 2 >> round, distance = kWarp / 2 >> round;
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float low = sums[i], high = sums[i + kept];
      sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    }
  }
}

template <class Element>
__global__ __launch_bounds__(kThreads) void table_kernel(Product product, Plan plan,
                                                         float* split_sums) {
  const Weight& weight = product.weight;
  const int lane = threadIdx.x % kWarp;
  const int first_unit = blockIdx.x * plan.slices * kWarp;
  const int64_t end_tile = min(weight.tiles(), (blockIdx.y + int64_t{1}) * plan.tiles);
  int64_t tile = int64_t{blockIdx.y} * plan.tiles + threadIdx.x / kWarp;

  const auto prefetch = [&](int64_t later_tile) {
    if (later_tile >= end_tile) return;
    for (int slice = 0; slice < plan.slices; ++slice) {
      const int unit = min(first_unit + slice * kWarp + lane, weight.units - 1);
      ptx::prefetch_to_l2(static_cast<const char*>(weight.codes) +
                          weight.offset(later_tile * kTileRows, unit));
    }
  };
  prefetch(tile);
  ptx::admit_next_kernel();
  ptx::await_earlier_kernels();

  SliceCodes next;
  next.load(weight, min(tile, end_tile - 1), first_unit);
  build_tables<Element>(product, plan, first_unit, shared_memory<float>());

  for (; tile < end_tile; tile += kWarps) {
    prefetch(tile + kWarps);
    float sums[kLaneRows] = {};
    for (int slice = 0; slice < plan.slices; ++slice) {
      SliceCodes codes = next;
      codes.stagger();
      const bool last = slice + 1 == plan.slices;
      if (!last || tile + kWarps < end_tile) {
        next.load(weight, last ? tile + kWarps : tile, first_unit + (last ? 0 : slice + 1) * kWarp);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int bank = (i ^ lane % kLoads) * kLoadUnits + lane / kLoads;
        const uint32_t base =
            ptx::shared_address(shared_memory<char>()) + slice * kTableBytes + bank * sizeof(float);
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row) {
          const uint32_t address =
              ptx::dot_bytes(codes.loads[i][row / 4], kEntryBytes << row % 4 * 8, base);
          sums[row] += ptx::at_shared_address<float>(address);
        }
      }
    }
    add_across_units(sums);
    float* target = split_sums +
                    ((blockIdx.x * product.batch + blockIdx.z) * weight.tiles() + tile) * kTileRows;
    *reinterpret_cast<Pack<float, 2>*>(target + lane % kLoads * kLaneRows + lane / kLoads * 2) = {
        sums[0], sums[1]};
  }
}

Plan plan_product(const Card& card, const Product& product) {
  const Weight& weight = product.weight;
  // Two slices halve the partial sums but double the tables, and each warp should have a tile.
  const int all_slices = ceil_div(weight.units, kWarp);
  const bool plenty =
      all_slices * weight.tiles() * product.batch >= 3 * card.multiprocessors * kWarps;
  const int slices =
      plenty && all_slices > 1 && shared_bytes(weight, 2) <= card.shared_bytes ? 2 : 1;
  const int splits = ceil_div(all_slices, slices);
  const int64_t groups = std::max<int64_t>(1, card.multiprocessors / (splits * product.batch));
  const int tiles = ceil_div(weight.tiles(), groups);
  return {slices, tiles, Divider(weight.block),
          dim3(splits, ceil_div(weight.tiles(), tiles), product.batch)};
}

}  // namespace

double table_cycles(const Card& card, const Product& product) {
  const Weight& weight = product.weight;
  if (weight.wide() || product.batch > 65535 || shared_bytes(weight, 1) > card.shared_bytes)
    return INFINITY;
  const Plan plan = plan_product(card, product);
  const int64_t waves =
      ceil_div(int64_t{plan.grid.x} * plan.grid.y * plan.grid.z, card.multiprocessors);
  const double slice = 300 + 120. * weight.unit_columns + 100. * plan.tiles;
  return waves * (kLaunchCycles + plan.slices * slice) +
         add_splits_cycles(card, outputs_of(product), plan.grid.x);
}

void multiply_by_table(Context& context, const Product& product) {
  const Weight& weight = product.weight;
  const Plan plan = plan_product(card(context), product);
  float* sums = split_sums_for(context, outputs_of(product), plan.grid.x);
  const Geometry geometry{plan.grid, kThreads, shared_bytes(weight, plan.slices), true};
  with_element(weight.dtype, [&]<class Element>(Element) {
    launch(context, table_kernel<Element>, geometry, product, plan, sums);
  });
  add_splits(context, outputs_of(product), sums, plan.grid.x);
}

}  // namespace compresslib::codebook
