// The tables of api/assign_table.h on a GPU, and the ways to score points against them.
#pragma once

#include "api/assign.h"
#include "cuda/elements.cuh"

namespace compresslib::assign {

constexpr int kThreads = 128;
constexpr int kGroup = 8;        // centroids whose scores a thread holds at once
constexpr int kChunkGroups = 4;  // a table holds a multiple of this many groups

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

inline Geometry one_thread_each(int64_t count) {
  return {dim3(ceil_div(count, kThreads)), kThreads};
}

struct Tables {
  float* centre;
  float* values;
  int groups, width;

  constexpr int group_size() const { return (width + 1) * kGroup; }
  constexpr int64_t size() const { return int64_t{groups} * group_size(); }
};

// One table for each of `count` metrics, centred among the vectors of `around`.
Tables make_tables(Context& context, Codebook codebook, Codebook around, const float* metrics,
                   int64_t count, int padded_width);

// False, having done nothing, where the card or the shape is not suited.
bool nearest_on_tensor_cores(Context& context, const float* points, int64_t count,
                             Codebook codebook, const float* metric, int64_t* indices);

struct alignas(16) TableRow {
  float columns[kGroup];
};

// Scores `Points` points against one group. coordinate(p, axis) gives a centred coordinate.
template <int Width, int Points, class Coordinate>
__device__ void score_group(const TableRow* rows, int width, const Coordinate& coordinate,
                            float (&scores)[Points][kGroup]) {
  const TableRow norms = rows[0];
#pragma unroll
  for (int i = 0; i < Points * kGroup; ++i)
    scores[i / kGroup][i % kGroup] = norms.columns[i % kGroup];
#pragma unroll(Width ? Width : 4)
  for (int axis = 0; axis < (Width ? Width : width); ++axis) {
    const TableRow slopes = rows[axis + 1];
#pragma unroll
    for (int p = 0; p < Points; ++p) {
      const float x = coordinate(p, axis);
#pragma unroll
      for (int c = 0; c < kGroup; ++c) scores[p][c] = fmaf(x, slopes.columns[c], scores[p][c]);
    }
  }
}

// The lowest index among the lanes that hold the lowest score, in each run of `lanes` lanes.
__device__ inline int warp_winner(float score, int index, int lanes = kWarp) {
  const float lowest = warp_reduce(score, [](float a, float b) { return fminf(a, b); }, lanes);
  return warp_reduce(
      score == lowest ? index : INT32_MAX, [](int a, int b) { return min(a, b); }, lanes);
}

// A whole warp finds the nearest centroid of one point. coordinate(axis) is centred.
template <class Coordinate>
__device__ int warp_nearest(const TableRow* table, const Tables& tables, int width,
                            const Coordinate& coordinate) {
  float best = INFINITY;
  int index = 0;
  for (int group = threadIdx.x % kWarp; group < tables.groups; group += kWarp) {
    float scores[1][kGroup];
    score_group<0>(
        table + int64_t{group} * (tables.width + 1), width,
        [&](int, int axis) { return coordinate(axis); }, scores);
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      if (scores[0][c] < best) best = scores[0][c], index = group * kGroup + c;
    }
  }
  return warp_winner(best, index);
}

}  // namespace compresslib::assign
