// The nearest-centroid search in float32 arithmetic, for any card and shape.
#include "cuda/assign_tables.cuh"

namespace compresslib::assign {
namespace {

constexpr int kPoints = 4;  // points a thread, so that each table read feeds four products
constexpr int kTileBytes = 24 << 10;  // of the table in shared memory; small enough for 8 blocks

// A thread's running minima. Only the group is tracked: an index for each centroid would cost as
// much as the products do.
struct Leaders {
  float score[kPoints] = {INFINITY, INFINITY, INFINITY, INFINITY};
  int group[kPoints] = {};

  template <int Width, class Coordinate>
  __device__ void challenge(const TableRow* rows, int width, int index,
                            const Coordinate& coordinate) {
    float scores[kPoints][kGroup];
    score_group<Width>(rows, width, coordinate, scores);
#pragma unroll
    for (int p = 0; p < kPoints; ++p) {
      float lowest = score[p];
#pragma unroll
      for (int c = 0; c < kGroup; ++c) lowest = fminf(lowest, scores[p][c]);
      if (lowest < score[p]) group[p] = index;
      score[p] = lowest;
    }
  }

  // Scoring the winning group again repeats its minimum bit for bit.
  template <int Width, class Coordinate>
  __device__ int winner(int p, const TableRow* table, int width,
                        const Coordinate& coordinate) const {
    float scores[1][kGroup];
    score_group<Width>(
        table + int64_t{group[p]} * (width + 1), width,
        [&](int, int axis) { return coordinate(p, axis); }, scores);
    int column = 0;
#pragma unroll
    for (int c = kGroup - 1; c >= 0; --c) column = scores[0][c] == score[p] ? c : column;
    return score[p] < INFINITY ? group[p] * kGroup + column : 0;
  }
};

constexpr int groups_per_tile(int width) { return kTileBytes / ((width + 1) * sizeof(TableRow)); }

// Points of up to Width coordinates stay in registers while the table passes through shared memory.
template <int Width>
__global__ __launch_bounds__(kThreads) void narrow_kernel(const float* __restrict__ points,
                                                          int64_t count, int width, Tables tables,
                                                          int64_t* indices) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kPoints + threadIdx.x;
  float x[kPoints][Width];
#pragma unroll
  for (int p = 0; p < kPoints; ++p) {
    const float* point = points + min(first + p * kThreads, count - 1) * width;
#pragma unroll
    for (int axis = 0; axis < Width; ++axis) {
      x[p][axis] = axis < width ? point[axis] - tables.centre[axis] : 0;
    }
  }
  const auto coordinate = [&](int p, int axis) { return x[p][axis]; };

  constexpr int kTileGroups = groups_per_tile(Width);
  const TableRow* table = reinterpret_cast<const TableRow*>(tables.values);
  TableRow* tile = shared_memory<TableRow>();
  Leaders leaders;
  for (int start = 0; start < tables.groups; start += kTileGroups) {
    const int groups = min(kTileGroups, tables.groups - start);
    __syncthreads();
    for (int row = threadIdx.x; row < groups * (Width + 1); row += kThreads) {
      tile[row] = table[int64_t{start} * (Width + 1) + row];
    }
    __syncthreads();
#pragma unroll(Width <= 4 ? 2 : 1)
    for (int group = 0; group < groups; ++group) {
      leaders.challenge<Width>(tile + group * (Width + 1), Width, start + group, coordinate);
    }
  }
#pragma unroll
  for (int p = 0; p < kPoints; ++p) {
    const int index = leaders.winner<Width>(p, table, Width, coordinate);
    if (first + p * kThreads < count) indices[first + p * kThreads] = index;
  }
}

struct alignas(16) Axis {
  float points[kPoints];
};

// Wider points are centred and transposed first, so that a warp reads each axis in one piece.
__global__ void transpose_kernel(const float* points, int64_t count, int64_t quads, Tables tables,
                                 Axis* axes) {
  const int64_t quad = global_thread();
  if (quad >= quads) return;
  for (int axis = 0; axis < tables.width; ++axis) {
    Axis values;
#pragma unroll
    for (int p = 0; p < kPoints; ++p) {
      values.points[p] =
          points[min(quad * kPoints + p, count - 1) * tables.width + axis] - tables.centre[axis];
    }
    axes[axis * quads + quad] = values;
  }
}

__global__ __launch_bounds__(kThreads) void wide_kernel(const Axis* __restrict__ axes,
                                                        int64_t count, int64_t quads, Tables tables,
                                                        int64_t* indices) {
  const int64_t quad = global_thread();
  if (quad >= quads) return;
  const auto coordinate = [&](int p, int axis) {
    const Axis values = axes[axis * quads + quad];
    return values.points[p];
  };
  const TableRow* table = reinterpret_cast<const TableRow*>(tables.values);
  Leaders leaders;
  for (int group = 0; group < tables.groups; ++group) {
    leaders.challenge<0>(table + int64_t{group} * (tables.width + 1), tables.width, group,
                         coordinate);
  }
#pragma unroll
  for (int p = 0; p < kPoints; ++p) {
    const int index = leaders.winner<0>(p, table, tables.width, coordinate);
    if (quad * kPoints + p < count) indices[quad * kPoints + p] = index;
  }
}

// Runs the first of the Widths that the points fit; false if they fit none.
template <int Width, int... Wider>
bool nearest_narrow(Context& context, const float* points, int64_t count, Codebook codebook,
                    const float* metric, int64_t* indices) {
  if (codebook.width > Width) {
    if constexpr (sizeof...(Wider) > 0) {
      return nearest_narrow<Wider...>(context, points, count, codebook, metric, indices);
    }
    return false;
  }
  const Tables tables =
      make_tables(context, codebook, {points, count, codebook.width}, metric, 1, Width);
  Geometry geometry = one_thread_each(ceil_div(count, kPoints));
  geometry.shared_bytes =
      std::min(tables.groups, groups_per_tile(Width)) * tables.group_size() * sizeof(float);
  launch(context, narrow_kernel<Width>, geometry, points, count, codebook.width, tables, indices);
  return true;
}

}  // namespace

void nearest(Context& context, const float* points, int64_t count, Codebook codebook,
             const float* metric, int64_t* indices) {
  if (nearest_on_tensor_cores(context, points, count, codebook, metric, indices)) return;
  if (nearest_narrow<1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32>(context, points, count, codebook,
                                                              metric, indices)) {
    return;
  }
  const Tables tables =
      make_tables(context, codebook, {points, count, codebook.width}, metric, 1, codebook.width);
  const int64_t quads = ceil_div(count, kPoints);
  Axis* axes = context.scratch<Axis>(quads * codebook.width);
  launch(context, transpose_kernel, one_thread_each(quads), points, count, quads, tables, axes);
  launch(context, wide_kernel, one_thread_each(quads), axes, count, quads, tables, indices);
}

}  // namespace compresslib::assign
