// The codebook's gradient is a sum of each centroid's blocks. It is taken in fixed point: integer
// addition gives the same result in any order, and shared memory has no native float atomic.
//
// One pass finds the scales' gradient and the largest term, which sets the fixed point's unit; a
// second adds the terms; a third converts the sums.
#include "cuda/codebook.cuh"

namespace compresslib::codebook {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kTermBits = 30;
constexpr uint32_t kInfinityBits = 0x7f800000;
using Total = unsigned long long;

// A warp's task is a band of rows and `steps` runs of 32 columns: one chunk of the row.
struct Work {
  Weight weight;
  const void* dense;
  int chunks, steps;
  Divider by_block;
  float* row_sums;    // (chunks, rows)
  uint32_t* largest;  // the bits of the largest term's magnitude; NaN is above infinity
  Total* totals;      // (centroids, block)

  constexpr int64_t tasks() const { return ceil_div(weight.rows, Band::kRows) * chunks; }
  constexpr int values() const { return weight.centroids * weight.block; }
};

template <class Element>
class Task {
 public:
  __device__ Task(const Work& work, int64_t index)
      : chunk(index % work.chunks),
        first_row(index / work.chunks * Band::kRows),
        rows(min(work.weight.rows - first_row, int64_t{Band::kRows})),
        work_(work) {
    const auto* all_scales = static_cast<const Element*>(work.weight.scales);
#pragma unroll
    for (int row = 0; row < Band::kRows; ++row) {
      scales[row] = row < rows ? float(all_scales[first_row + row]) : 0.f;
    }
  }

  // Calls visit(row of the band, gradient, index into the codebook) for this lane's columns. Rows
  // past the weight's last have a gradient of zero.
  template <class Visit>
  __device__ void for_each(const Visit& visit) const {
    const Weight& weight = work_.weight;
    const int end = min(weight.columns, (chunk + 1) * work_.steps * kWarp);
    for (int column = chunk * work_.steps * kWarp + threadIdx.x % kWarp; column < end;
         column += kWarp) {
      const auto* dense =
          static_cast<const Element*>(work_.dense) + first_row * weight.columns + column;
      Element gradients[Band::kRows];
#pragma unroll
      for (int row = 0; row < Band::kRows; ++row, dense += weight.columns) {
        gradients[row] = row < rows ? *dense : Element{};
      }
      const int block_index = work_.by_block.quotient(column);
      const int within = column - block_index * weight.block;
      const Band band(weight, first_row, block_index);
#pragma unroll
      for (int row = 0; row < Band::kRows; ++row) {
        visit(row, float(gradients[row]), band.centroid(row) * weight.block + within);
      }
    }
  }

  const int chunk;
  const int64_t first_row;
  const int rows;
  float scales[Band::kRows];

 private:
  const Work& work_;
};

template <class Element>
__global__ __launch_bounds__(kThreads) void survey_kernel(Work work) {
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  if (index >= work.tasks()) return;
  const Task<Element> task(work, index);
  const auto* codebook = static_cast<const Element*>(work.weight.codebook);
  float sums[Band::kRows] = {};
  uint32_t largest = 0;
  task.for_each([&](int row, float gradient, int value) {
    sums[row] += gradient * float(codebook[value]);
    largest = max(largest, __float_as_uint(gradient * task.scales[row]) & 0x7fffffff);
  });
  const int lane = threadIdx.x % kWarp;
  float own_sum = 0;
#pragma unroll
  for (int row = 0; row < Band::kRows; ++row) {
    const float sum = warp_sum(sums[row]);
    if (lane == row) own_sum = sum;
  }
  if (lane < task.rows)
    work.row_sums[task.chunk * work.weight.rows + task.first_row + lane] = own_sum;
  largest = warp_reduce(largest, [](uint32_t a, uint32_t b) { return max(a, b); });
  if (lane == 0 && largest > __ldcg(work.largest)) atomicMax(work.largest, largest);
}

// Terms times 2^shift stay within kTermBits. The limit keeps 2^shift and its inverse normal floats.
__device__ int fixed_point_shift(uint32_t largest) {
  return min(kTermBits + 126 - int(largest >> 23), 126);
}

__device__ float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// With `copies` of the sums in shared memory, as two 32-bit halves, lanes seldom meet on a small
// codebook. With none, terms go straight to the totals.
template <class Element>
__global__ __launch_bounds__(2 * kThreads) void add_kernel(Work work, int copies) {
  const int slots = work.values() * copies;
  uint32_t* low = shared_memory<uint32_t>();
  uint32_t* high = low + slots;
  for (int slot = threadIdx.x; slot < 2 * slots; slot += blockDim.x) low[slot] = 0;
  __syncthreads();

  const float to_fixed = power_of_two(fixed_point_shift(*work.largest));
  const int warps = blockDim.x / kWarp;
  for (int64_t index = blockIdx.x * warps + threadIdx.x / kWarp; index < work.tasks();
       index += gridDim.x * warps) {
    const Task<Element> task(work, index);
    const auto fixed = [&](int row, float gradient) {
      return int(rintf(gradient * task.scales[row] * to_fixed));
    };
    if (copies == 0) {
      task.for_each([&](int row, float gradient, int value) {
        if (row < task.rows) atomicAdd(work.totals + value, Total(int64_t{fixed(row, gradient)}));
      });
      continue;
    }
    const int copy = threadIdx.x & (copies - 1);
    task.for_each([&](int row, float gradient, int value) {
      // The low half is read as signed, so sums around zero leave the high half alone.
      const int term = fixed(row, gradient), slot = value * copies + copy;
      const int before = atomicAdd(low + slot, uint32_t(term));
      const int after = uint32_t(before) + uint32_t(term);
      if (((before ^ after) & (term ^ after)) < 0) atomicAdd(high + slot, term < 0 ? -1u : 1u);
    });
  }
  if (copies == 0) return;
  __syncthreads();
  for (int value = threadIdx.x; value < work.values(); value += blockDim.x) {
    Total total = 0;
    for (int copy = 0; copy < copies; ++copy) {
      const int slot = value * copies + ((copy + threadIdx.x) & (copies - 1));
      total += (Total{high[slot]} << 32) + Total(int64_t{int(low[slot])});
    }
    if (total) atomicAdd(work.totals + value, total);
  }
}

template <class Element>
__global__ __launch_bounds__(kThreads) void finish_kernel(Work work, Element* codebook_gradient,
                                                          Element* scales_gradient) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < work.values()) {
    const uint32_t largest = *work.largest;
    const float unit = largest < kInfinityBits ? power_of_two(-fixed_point_shift(largest)) : NAN;
    codebook_gradient[index] = float(int64_t(work.totals[index])) * unit;
  }
  if (index < work.weight.rows) {
    float sum = 0;
#pragma unroll 8
    for (int chunk = 0; chunk < work.chunks; ++chunk)
      sum += work.row_sums[chunk * work.weight.rows + index];
    scales_gradient[index] = sum;
  }
}

}  // namespace

void gradient(Context& context, const Weight& weight, const void* dense_gradient,
              void* codebook_gradient, void* scales_gradient) {
  constexpr int kMostChunks = 64;
  const int multiprocessors = card(context).multiprocessors;
  const int64_t runs = ceil_div(weight.columns, kWarp), bands = ceil_div(weight.rows, Band::kRows);
  const int steps = std::max({int64_t{1}, ceil_div(runs, kMostChunks),
                              std::min(runs, runs * bands / (128 * multiprocessors))});
  const int chunks = ceil_div(runs, steps), values = weight.centroids * weight.block;
  Total* totals = context.scratch<Total>(values + 1);
  fill_bytes(context, totals, 0, (values + 1) * sizeof(Total));
  const Work work{weight,
                  dense_gradient,
                  chunks,
                  steps,
                  Divider(weight.block),
                  context.scratch<float>(chunks * weight.rows),
                  reinterpret_cast<uint32_t*>(totals + values),
                  totals};

  const int64_t copy_bytes = int64_t{values} * sizeof(Total);
  const int blocks = std::min<int64_t>(2 * multiprocessors, ceil_div(work.tasks(), 2 * kWarps));
  int copies = kWarp;
  while (copies > 1 && copies * copy_bytes > 32 * 1024) copies /= 2;
  if (copy_bytes > card(context).shared_bytes) copies = 0;

  with_element(weight.dtype, [&]<class Element>(Element) {
    launch(context, survey_kernel<Element>, {dim3(ceil_div(work.tasks(), kWarps)), kThreads}, work);
    launch(context, add_kernel<Element>, {dim3(blocks), 2 * kThreads, copies * copy_bytes}, work,
           copies);
    launch(context, finish_kernel<Element>,
           {dim3(ceil_div(std::max<int64_t>(values, weight.rows), kThreads)), kThreads}, work,
           static_cast<Element*>(codebook_gradient), static_cast<Element*>(scales_gradient));
  });
}

}  // namespace compresslib::codebook
