// Cluster sums in 64-bit fixed point. Integer atomics give the same total in any order, which
// float ones do not, and the same seed must give the same codes.
#include <bit>

#include "api/assign.h"
#include "cuda/elements.cuh"

namespace compresslib::assign {
namespace {

using Fixed = unsigned long long;
constexpr int kThreads = 256;
constexpr int kSharedBytes = 48 << 10;

// Calls body(member, axis, value) on this thread's share of the terms; axis `width` is the weight.
template <class Body>
__device__ void for_each_term(Members members, const Body& body) {
  const int64_t span = members.width + 1, step = int64_t{gridDim.x} * kThreads;
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t member_step = step / span, axis_step = step % span;
  for (int64_t member = first / span, axis = first % span; member < members.count;) {
    const float weight = members.weights ? members.weights[member] : 1;
    body(member, axis,
         axis < members.width ? weight * members.points[member * members.width + axis] : weight);
    member += member_step, axis += axis_step;
    if (axis >= span) ++member, axis -= span;
  }
}

// bounds holds the bits of the largest point term and of the largest weight. As integers they
// order like the magnitudes, with NaN on top.
__global__ __launch_bounds__(kThreads) void bound_kernel(Members members, unsigned* bounds) {
  unsigned point = 0, weight = 0;
  for_each_term(members, [&](int64_t, int64_t axis, float value) {
    const unsigned bits = __float_as_uint(value) & 0x7fffffff;
    if (axis < members.width)
      point = max(point, bits);
    else
      weight = max(weight, bits);
  });
  const auto larger = [](unsigned a, unsigned b) { return max(a, b); };
  point = warp_reduce(point, larger), weight = warp_reduce(weight, larger);
  if (threadIdx.x % kWarp == 0) atomicMax(bounds, point), atomicMax(bounds + 1, weight);
}

// The power of two that takes a term under `bound` to an integer of at most `bits` bits.
__device__ int shift_for(unsigned bound, int bits) {
  return bits - (static_cast<int>(bound >> 23) - 126);
}

__global__ __launch_bounds__(kThreads) void sum_kernel(Members members, int64_t clusters,
                                                       const unsigned* bounds, int bits,
                                                       bool in_shared, Fixed* sums) {
  const int64_t size = clusters * (members.width + 1);
  Fixed* partial = in_shared ? shared_memory<Fixed>() : sums;
  for (int i = threadIdx.x; in_shared && i < size; i += kThreads) partial[i] = 0;
  __syncthreads();
  const int point_shift = shift_for(bounds[0], bits), weight_shift = shift_for(bounds[1], bits);
  for_each_term(members, [&](int64_t member, int64_t axis, float value) {
    const int64_t cluster = members.indices[member];
    if (cluster < 0 || cluster >= clusters) return;
    atomicAdd(partial + cluster * (members.width + 1) + axis,
              static_cast<Fixed>(
                  llrintf(ldexpf(value, axis < members.width ? point_shift : weight_shift))));
  });
  __syncthreads();
  for (int i = threadIdx.x; in_shared && i < size; i += kThreads) atomicAdd(sums + i, partial[i]);
}

__global__ void finish_kernel(const Fixed* sums, int64_t size, int64_t width,
                              const unsigned* bounds, int bits, float* totals) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= size) return;
  const unsigned bound = bounds[i % (width + 1) == width];
  totals[i] = __uint_as_float(bound) < INFINITY
                  ? ldexpf(static_cast<long long>(sums[i]), -shift_for(bound, bits))
                  : NAN;
}

}  // namespace

void cluster_sums(Context& context, Members members, int64_t clusters, float* totals) {
  const int64_t size = clusters * (members.width + 1), bytes = size * sizeof(Fixed);
  Fixed* sums = context.scratch<Fixed>(size + 1);
  unsigned* bounds = reinterpret_cast<unsigned*>(sums + size);
  fill_bytes(context, sums, 0, bytes + sizeof(Fixed));

  const int bits = 62 - std::bit_width(static_cast<uint64_t>(members.count));
  const int64_t terms = members.count * (members.width + 1);
  const dim3 grid(
      std::min<int64_t>(ceil_div(terms, 8 * kThreads), 4 * card(context).multiprocessors));
  const bool in_shared = bytes <= kSharedBytes && terms > 2 * size * grid.x;
  launch(context, bound_kernel, {grid, kThreads}, members, bounds);
  launch(context, sum_kernel, {grid, kThreads, in_shared ? bytes : 0}, members, clusters, bounds,
         bits, in_shared, sums);
  launch(context, finish_kernel, {dim3(ceil_div(size, kThreads)), kThreads}, sums, size,
         members.width, bounds, bits, totals);
}

}  // namespace compresslib::assign
