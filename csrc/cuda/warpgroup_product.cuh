// The product of many 16-bit samples with a compressed weight, on Hopper's warpgroup instructions.
//
// A warpgroup decodes a tile of 64 rows straight into the registers of the A operand, while its
// previous products run. The samples are the B operand, in shared memory, where the block's
// warpgroups share them. The copy engine brings both, and pads them with zeros.
//
// A Source says how a weight is decoded. It is a `packed()` array of 64-byte lines, of which a tile
// takes `stage_box()` for each stage, from `first_line(stage)` on. `decode` turns those into
// operands, with the help of what `fill_table` has put in `table_bytes()` of shared memory.
//
// Lane 4 g + t of warp w decodes rows 16 w + 2 g and the next, whose codes lie together.
#pragma once

#include <cmath>
#include <utility>

#include "cuda/outputs.cuh"

namespace compresslib::warpgroup {

constexpr int kThreads = 4 * kWarp, kMostGroups = 4;
constexpr int kRows = 64;
constexpr int kStageSteps = 4, kStageColumns = 16 * kStageSteps;
constexpr int kSampleBytes = 2 * kStageColumns, kLineBytes = 64;
constexpr int kFewestSlots = 4, kMostSlots = 12;

using Operands = uint32_t[kStageSteps][4];

struct Samples {
  const void* data;
  Dtype dtype;
  int columns;

  bool in_chunks() const {
    return dtype != Dtype::float32 && columns % 8 == 0 && is_aligned(data, 16);
  }
};

struct Plan {
  int groups;   // warpgroups in a block, each with a tile
  int samples;  // in a block
  int stages, split_stages, splits;
  int slots, slot_bytes;  // a slot has a stage's samples, then its tiles
  double cycles = INFINITY;
};

// A stage of one tile in shared memory, where the copy engine has swizzled it.
struct Lines {
  uint32_t start;
  int tile_offset;

  __device__ uint32_t address(int line, int byte) const {
    const int offset = tile_offset + line * kLineBytes + byte;
    return start + (offset ^ (offset >> 3 & 0x30));
  }
};

// A place in the ring of slots. Its barriers change phase with each lap.
struct Cursor {
  int slot = 0, phase = 0;

  __device__ void advance(int slots) {
    if (++slot == slots) slot = 0, phase ^= 1;
  }
};

struct Barriers {
  uint64_t filled[kMostSlots], emptied[kMostSlots];
};

template <class Element, int Sums>
__device__ void write_sums(const float (&sums)[Sums], const Outputs& outputs, int64_t row,
                           int64_t first_sample, float* split_sums) {
  if (row >= outputs.rows) return;
  const int samples = min(outputs.samples - first_sample, int64_t{2 * Sums});
  const auto for_each_sample = [&](const auto& write) {
#pragma unroll
    for (int i = 0; i < Sums / 2; ++i) {
      const int sample = i / 2 * 8 + i % 2, place = i / 2 * 4 + i % 2;
      if (sample < samples) write(sample, sums[place], sums[place + 2]);
    }
  };
  if (split_sums) {
    split_sums += outputs.split_offset(blockIdx.z, first_sample, row);
    return for_each_sample([&](int sample, float even, float odd) {
      *reinterpret_cast<Pack<float, 2>*>(split_sums + sample * outputs.padded_rows()) = {even, odd};
    });
  }
  const Affine first = outputs.affine(row), second = outputs.affine(row + 1);
  Element* target = static_cast<Element*>(outputs.values.data) + first_sample * outputs.rows + row;
  for_each_sample([&](int sample, float even, float odd) {
    const Pack<Element, 2> pair{Element(first(even)), Element(second(odd))};
    Element* place = target + sample * outputs.rows;
    if (outputs.rows % 2 == 0) {
      *reinterpret_cast<Pack<Element, 2>*>(place) = pair;
    } else {
      place[0] = pair[0];
      if (row + 1 < outputs.rows) place[1] = pair[1];
    }
  });
}

// The grid is (groups of tiles, groups of samples, splits of the columns).
template <class Element, class Source, int BlockSamples>
__global__ __launch_bounds__(kMostGroups* kThreads) void product_kernel(
    const __grid_constant__ BoxMap input, const __grid_constant__ BoxMap weight, Source source,
    Outputs outputs, Plan plan, float* split_sums) {
  if (!ptx::has_warpgroups()) return;
  constexpr int kSamplesBytes = BlockSamples * kSampleBytes;
  const int begin = blockIdx.z * plan.split_stages;
  const int end = min(plan.stages, begin + plan.split_stages);
  char* const slots = shared_memory<char>();
  char* const table = slots + plan.slots * plan.slot_bytes;
  Barriers& barriers = *reinterpret_cast<Barriers*>(table + source.table_bytes());
  const Box box = source.stage_box();
  const int first_slab = blockIdx.x * plan.groups * box.slabs;

  const auto load = [&](int stage, int slot) {
    char* target = slots + slot * plan.slot_bytes;
    uint64_t& filled = barriers.filled[slot];
    ptx::expect_bytes(filled, kSamplesBytes + plan.groups * box.size());
    ptx::copy_box(target, input, stage * kSampleBytes, blockIdx.y * BlockSamples, 0, filled);
    ptx::copy_box(target + kSamplesBytes, weight, 0, source.first_line(stage), first_slab, filled);
  };
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < plan.slots; ++slot) {
      ptx::make_barrier(barriers.filled[slot], 1);
      ptx::make_barrier(barriers.emptied[slot], blockDim.x / kWarp);
      if (begin + slot < end)
        ptx::prefetch_box(weight, 0, source.first_line(begin + slot), first_slab);
    }
    ptx::publish_barriers();
  }
  take_turn();
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < min(plan.slots, end - begin); ++slot) load(begin + slot, slot);
  }
  source.template fill_table<Element>(table);
  __syncthreads();

  const int group = threadIdx.x / kThreads;
  float sums[BlockSamples / 2] = {};
  Cursor current, refilled;
  int previous_slot = 0;
  const auto advance = [&](int stage, Operands& operands) {
    const uint32_t address = ptx::shared_address(slots + current.slot * plan.slot_bytes);
    ptx::await_phase(barriers.filled[current.slot], current.phase);
    source.template decode<Element>({address + kSamplesBytes, group * box.size()}, table, stage,
                                    operands);
    ptx::begin_warpgroup_products();
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) {
      ptx::warpgroup_mma<Element>(sums, operands[step], address / 16 + 2 * step);
    }
    ptx::commit_warpgroup_products();
    // Two stages back, so that this warp seldom waits for the others.
    if (stage >= begin + 2 && stage - 2 + plan.slots < end) {
      if (threadIdx.x == 0) {
        ptx::await_phase(barriers.emptied[refilled.slot], refilled.phase);
        load(stage - 2 + plan.slots, refilled.slot);
      }
      refilled.advance(plan.slots);
      __syncwarp();
    }
    ptx::wait_warpgroup_products<1>();
    if (stage > begin && threadIdx.x % kWarp == 0) ptx::arrive(barriers.emptied[previous_slot]);
    previous_slot = current.slot;
    current.advance(plan.slots);
  };
  // Two sets of registers, since the products of one stage read theirs while the next is decoded.
  Operands even, odd;
  int stage = begin;
#pragma unroll 1
  for (; stage + 1 < end; stage += 2) {
    advance(stage, even);
    advance(stage + 1, odd);
  }
  if (stage < end) advance(stage, even);
  ptx::wait_warpgroup_products<0>();
#pragma unroll
  for (float& sum : sums) ptx::pin(sum);

  write_sums<Element>(sums, outputs,
                      int64_t{blockIdx.x} * plan.groups * kRows + threadIdx.x / 4 * 2,
                      int64_t{blockIdx.y} * BlockSamples + threadIdx.x % 4 * 2, split_sums);
}

inline dim3 grid_of(const Outputs& outputs, const Plan& plan) {
  return dim3(ceil_div(outputs.rows, plan.groups * kRows), ceil_div(outputs.samples, plan.samples),
              plan.splits);
}

// The plan with the fewest cycles; they are infinite if there is none.
template <class Source>
Plan best_plan(const Card& card, const Source& source, const Samples& input,
               const Outputs& outputs) {
  Plan best{}, plan{};
  if (!card.warpgroups || !input.in_chunks() || outputs.samples > 1 << 20) return best;
  plan.stages = ceil_div(input.columns, kStageColumns);
  const int64_t room = card.shared_bytes - source.table_bytes() - int{sizeof(Barriers)};
  for (plan.samples = 32; plan.samples <= 128; plan.samples *= 2) {
    for (plan.groups = 1; plan.groups <= kMostGroups; ++plan.groups) {
      plan.slot_bytes =
          round_up(plan.samples * kSampleBytes + plan.groups * source.stage_box().size(), 1024);
      plan.slots = std::min<int64_t>(room / plan.slot_bytes, kMostSlots);
      if (plan.slots < kFewestSlots) continue;
      for (int splits : {1, 2, 3, 4, 6, 8}) {
        plan.split_stages = ceil_div(plan.stages, splits);
        plan.splits = ceil_div(plan.stages, plan.split_stages);
        const dim3 grid = grid_of(outputs, plan);
        const int64_t waves = ceil_div(int64_t{grid.x} * grid.y * grid.z, card.multiprocessors);
        const double stage =
            std::max({200., plan.groups * (90 + 1.4 * plan.samples), plan.samples * 4.});
        plan.cycles = waves * (2 * kLaunchCycles + plan.split_stages * stage) +
                      (plan.splits > 1 ? add_splits_cycles(card, outputs, plan.splits) : 0);
        if (plan.cycles < best.cycles) best = plan;
      }
    }
  }
  return best;
}

template <class Source>
void multiply(Context& context, const Source& source, const Samples& input, const Outputs& outputs,
              const Plan& plan) {
  float* split_sums = plan.splits > 1 ? split_sums_for(context, outputs, plan.splits) : nullptr;
  const auto kernel_of = [&]<class Element>(Element) {
    return plan.samples == 32   ? product_kernel<Element, Source, 32>
           : plan.samples == 64 ? product_kernel<Element, Source, 64>
                                : product_kernel<Element, Source, 128>;
  };
  Box box = source.stage_box();
  box.slabs *= plan.groups;
  const Array samples{input.data, {2 * input.columns, int(outputs.samples), 1}};
  const int64_t shared_bytes =
      plan.slots * plan.slot_bytes + source.table_bytes() + sizeof(Barriers);
  launch(context, input.dtype == Dtype::float16 ? kernel_of(__half{}) : kernel_of(__nv_bfloat16{}),
         {grid_of(outputs, plan), plan.groups * kThreads, shared_bytes, true},
         map_boxes(context, samples, {kSampleBytes, plan.samples, 1}),
         map_boxes(context, source.packed(), box), source, outputs, plan, split_sums);
  if (split_sums) add_splits(context, outputs, split_sums, plan.splits);
}

}  // namespace compresslib::warpgroup
