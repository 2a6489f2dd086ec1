// The nearest-centroid search on tensor cores, with the result of a float32 search.
//
// Each value is split into two bfloat16 parts, and three products of parts give about 16 bits.
// That only picks a group of centroids; float32 picks within it, and repeats the whole search for
// the rare point whose two best groups are too close to tell apart.
#include "cuda/assign_tables.cuh"
#include "cuda/ptx.cuh"

namespace compresslib::assign {
namespace {

constexpr int kQuad = 4;                // the lanes that share a row of an mma
constexpr int kRows = 8;                // points a quad
constexpr int kStageBytes = 24 << 10;   // of the table in shared memory
constexpr float kTolerance = 0x1p-15f;  // of two scores, relative to their products' magnitudes

// Lane t of a quad has axes t, t + 4 and so on, and each takes three of its four slots a step.
constexpr int axes_per_lane(int steps) { return 4 * steps / 3; }

// 32 centroids, as four tiles of 8 whose results give lane t of each quad the whole of group t.
template <int Steps>
struct alignas(16) Chunk {
  struct alignas(16) TilePair {
    uint32_t words[2][2];
  } slopes[Steps][2][kWarp];
  TableRow norms[kChunkGroups];
};

// Splits a lane's values into its slots: (high, low, high) for points, (high, high, low) for
// slopes.
template <int Steps, int LowSlot>
__device__ void split(const float (&values)[axes_per_lane(Steps)], uint32_t (&words)[2 * Steps]) {
#pragma unroll
  for (int word = 0; word < 2 * Steps; ++word) words[word] = 0;
#pragma unroll
  for (int slot = 0; slot < 3 * axes_per_lane(Steps); ++slot) {
    const float value = values[slot / 3];
    const __nv_bfloat16 high = __float2bfloat16(value);
    const __nv_bfloat16 part =
        slot % 3 == LowSlot ? __float2bfloat16(value - __bfloat162float(high)) : high;
    words[slot / 2] |= uint32_t{__bfloat16_as_ushort(part)} << slot % 2 * 16;
  }
}

// A block for each chunk, and a warp for each of its tiles.
template <int Steps>
__global__ void chunk_kernel(Tables tables, Chunk<Steps>* chunks) {
  const int lane = threadIdx.x % kWarp, tile = threadIdx.x / kWarp, column = lane / kQuad;
  const TableRow* rows = reinterpret_cast<const TableRow*>(tables.values) +
                         (int64_t{blockIdx.x} * kChunkGroups + column / 2) * (tables.width + 1);
  float slopes[axes_per_lane(Steps)];
#pragma unroll
  for (int i = 0; i < axes_per_lane(Steps); ++i) {
    slopes[i] = rows[1 + lane % kQuad + kQuad * i].columns[2 * tile + column % 2];
  }
  uint32_t words[2 * Steps];
  split<Steps, 2>(slopes, words);
  Chunk<Steps>& chunk = chunks[blockIdx.x];
#pragma unroll
  for (int word = 0; word < 2 * Steps; ++word) {
    chunk.slopes[word / 2][tile / 2][lane].words[tile % 2][word % 2] = words[word];
  }
  if (tile == 0 && lane % (2 * kQuad) == 0) chunk.norms[column / 2] = rows[0];
}

// The two lowest minima among the groups that a lane has seen for one point.
struct Lead {
  float best = INFINITY, second = INFINITY;
  int group = 0;

  __device__ void challenge(float score, int index) {
    second = fminf(second, fmaxf(best, score));
    group = score < best ? index : group;
    best = fminf(best, score);
  }

  __device__ void merge_across_quad() {
#pragma unroll
    for (int distance = 1; distance < kQuad; distance *= 2) {
      const float other_best = __shfl_xor_sync(kAllLanes, best, distance);
      const int other_group = __shfl_xor_sync(kAllLanes, group, distance);
      second = fminf(second, __shfl_xor_sync(kAllLanes, second, distance));
      challenge(other_best, other_group);
    }
  }
};

template <int Steps>
__device__ void scan(const Chunk<Steps>& chunk, int index,
                     const uint32_t (&parts)[kRows][2 * Steps], Lead (&leads)[kRows]) {
  const int lane = threadIdx.x % kWarp;
  const TableRow norms = chunk.norms[lane % kQuad];
  typename Chunk<Steps>::TilePair slopes[Steps][2];
#pragma unroll
  for (int i = 0; i < 2 * Steps; ++i) slopes[i / 2][i % 2] = chunk.slopes[i / 2][i % 2][lane];
#pragma unroll
  for (int row = 0; row < kRows; row += 2) {
    float scores[4][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] = norms.columns[i / 4 * 2 + i % 2];
#pragma unroll
    for (int i = 0; i < 4 * Steps; ++i) {
      const int step = i / 4, tile = i % 4;
      const uint32_t points[4] = {parts[row][2 * step], parts[row + 1][2 * step],
                                  parts[row][2 * step + 1], parts[row + 1][2 * step + 1]};
      ptx::mma<__nv_bfloat16>(scores[tile], points, slopes[step][tile / 2].words[tile % 2]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float lowest = scores[0][2 * half];
#pragma unroll
      for (int i = 1; i < kGroup; ++i) lowest = fminf(lowest, scores[i / 2][2 * half + i % 2]);
      leads[row + half].challenge(lowest, index * kChunkGroups + lane % kQuad);
    }
  }
}

// The best column of a group in float32, and how far the tensor cores' scores may be off.
template <int Axes>
__device__ int resolve(const TableRow* rows, const float (&x)[Axes], float& doubt) {
  const int t = threadIdx.x % kQuad;
  float sums[kGroup] = {}, magnitude = 0;
#pragma unroll
  for (int i = 0; i < Axes; ++i) {
    const TableRow slopes = rows[1 + t + kQuad * i];
    float steepest = 0;
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      sums[c] = fmaf(x[i], slopes.columns[c], sums[c]);
      steepest = fmaxf(steepest, fabsf(slopes.columns[c]));
    }
    magnitude = fmaf(fabsf(x[i]), steepest, magnitude);
  }
  doubt = kTolerance * warp_sum(magnitude, kQuad);
  // Each exchange halves the columns that a lane keeps, which leaves lane t with 2 t and 2 t + 1.
#pragma unroll
  for (int kept = 4; kept >= 2; kept /= 2) {
    const bool upper = t & kept / 2;
#pragma unroll
    for (int c = 0; c < kept; ++c) {
      const float given = upper ? sums[c] : sums[c + kept];
      sums[c] = (upper ? sums[c + kept] : sums[c]) + __shfl_xor_sync(kAllLanes, given, kept / 2);
    }
  }
  const float even = fminf(sums[0] + rows[0].columns[2 * t], INFINITY);
  const float odd = sums[1] + rows[0].columns[2 * t + 1];
  return warp_winner(fminf(even, odd), 2 * t + (odd < even), kQuad);
}

template <int Steps>
constexpr int kStageChunks = kStageBytes / sizeof(Chunk<Steps>);

template <int Steps>
__global__ __launch_bounds__(kThreads, Steps == 1 ? 4 : 2) void search_kernel(
    const float* __restrict__ points, int64_t count, int width, Tables tables,
    const Chunk<Steps>* chunks, int64_t* indices) {
  constexpr int kAxes = axes_per_lane(Steps), kQuads = kWarp / kQuad;
  const int lane = threadIdx.x % kWarp;
  const int64_t first = global_thread() / kWarp * kQuads * kRows;
  const auto centred = [&](int64_t point, int axis) {
    return axis < width ? points[min(point, count - 1) * width + axis] - tables.centre[axis] : 0.f;
  };
  const auto load = [&](int row, float (&x)[kAxes]) {
#pragma unroll
    for (int i = 0; i < kAxes; ++i)
      x[i] = centred(first + row * kQuads + lane / kQuad, lane % kQuad + kQuad * i);
  };
  uint32_t parts[kRows][2 * Steps];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    float x[kAxes];
    load(row, x);
    split<Steps, 1>(x, parts[row]);
  }

  Lead leads[kRows];
  const int chunk_count = tables.groups / kChunkGroups;
  for (int start = 0; start < chunk_count; start += kStageChunks<Steps>) {
    const int staged = min(int{kStageChunks<Steps>}, chunk_count - start);
    __syncthreads();
    for (int i = threadIdx.x; i < staged * int{sizeof(Chunk<Steps>) / 16}; i += kThreads) {
      ptx::copy_async(shared_memory<uint4>() + i,
                      reinterpret_cast<const uint4*>(chunks + start) + i);
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < staged; ++i)
      scan(shared_memory<Chunk<Steps>>()[i], start + i, parts, leads);
  }

  const TableRow* table = reinterpret_cast<const TableRow*>(tables.values);
  uint64_t doubtful = 0;  // a bit for each of the warp's points
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    Lead& lead = leads[row];
    lead.merge_across_quad();
    float x[kAxes], doubt;
    load(row, x);
    const int column = resolve(table + int64_t{lead.group} * (tables.width + 1), x, doubt);
    const int64_t point = first + row * kQuads + lane / kQuad;
    const bool mine = point < count && lane % kQuad == row % kQuad;
    const bool sure = lead.second - lead.best > doubt && lead.best > -INFINITY;
    if (mine && sure) indices[point] = lead.group * kGroup + column;
    doubtful |= uint64_t{__ballot_sync(kAllLanes, mine && !sure)} << row / kQuad * kWarp;
  }
  for (; doubtful; doubtful &= doubtful - 1) {
    const unsigned low = doubtful, high = doubtful >> kWarp;
    const int owner = __ffs(low ? low : high) - 1;
    const int64_t point = first + (owner % kQuad + (low ? 0 : kQuad)) * kQuads + owner / kQuad;
    const int index =
        warp_nearest(table, tables, width, [&](int axis) { return centred(point, axis); });
    if (lane == 0) indices[point] = index;
  }
}

template <int Steps>
void search(Context& context, const float* points, int64_t count, Codebook codebook,
            const float* metric, int64_t* indices) {
  const Tables tables = make_tables(context, codebook, {points, count, codebook.width}, metric, 1,
                                    kQuad * axes_per_lane(Steps));
  const int chunk_count = tables.groups / kChunkGroups;
  auto* chunks = context.scratch<Chunk<Steps>>(chunk_count);
  launch(context, chunk_kernel<Steps>, {dim3(chunk_count), 4 * kWarp}, tables, chunks);
  Geometry geometry = one_thread_each(ceil_div(count, kRows) * kQuad);
  geometry.shared_bytes = std::min(chunk_count, int{kStageChunks<Steps>}) * sizeof(Chunk<Steps>);
  launch(context, search_kernel<Steps>, geometry, points, count, codebook.width, tables, chunks,
         indices);
}

}  // namespace

bool nearest_on_tensor_cores(Context& context, const float* points, int64_t count,
                             Codebook codebook, const float* metric, int64_t* indices) {
  const int64_t width = codebook.width;
  if (card(context).architecture < 80 || width < 4 || width > 20 || codebook.count < 64)
    return false;
  const auto run = width <= 4    ? search<1>
                   : width <= 8  ? search<2>
                   : width <= 16 ? search<3>
                                 : search<4>;
  run(context, points, count, codebook, metric, indices);
  return true;
}

}  // namespace compresslib::assign
