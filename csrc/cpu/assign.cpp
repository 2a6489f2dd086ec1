#include "api/assign.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "api/assign_table.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace compresslib::assign {
namespace {

using simd::Floats;
using simd::Ints;
using simd::kLanes;
using simd::splat;

// A register tile is kVectors vectors of points by kCentroids centroids.
constexpr int kVectors = kLanes == 16 ? 4 : 2;
constexpr int kCentroids = 4;
constexpr int kTile = kVectors * kLanes;
// Multiply-adds below which a second thread costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 19;

// One coordinate of each point of a tile.
union Axis {
  Floats vectors[kVectors];
  float points[kTile];
};

struct Tables {
  const float* centre;
  const float* values;
  int64_t groups, width;

  int64_t size() const { return groups * (width + 1) * kLanes; }
};

Tables make_tables(Context& context, Codebook codebook, Codebook around, const float* metrics,
                   int64_t count) {
  const int64_t width = codebook.width;
  Tables tables{nullptr, nullptr, ceil_div(codebook.count, kLanes), width};
  float* values = context.scratch<float>(count * tables.size() + width);
  float* centre = values + count * tables.size();
  for (int64_t axis = 0; axis < width; ++axis) centre[axis] = centre_of(around, axis);
  const int64_t columns = tables.groups * kLanes;
  const int64_t grain = ceil_div(kWorkPerThread / kLanes, width * (metrics ? width : 1));
  parallel_for(count * columns, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t table = i / columns;
      fill_column<kLanes>(codebook, centre, metrics ? metrics + table * width * width : nullptr,
                          i % columns, width, values + table * tables.size());
    }
  });
  tables.centre = centre;
  tables.values = values;
  return tables;
}

// The nearest centroid of each centred point of a tile. Width is 0 where only known at run time.
template <int Width>
void search(const Axis* axes, const float* table, int64_t groups, int64_t any_width,
            int32_t* indices) {
  const int64_t width = Width ? Width : any_width;
  const int64_t group_size = (width + 1) * kLanes;

  // Only a minimum per group is kept here: tracking each centroid's index would cost as much as
  // the products do.
  Axis best;
  Ints best_group[kVectors] = {};
  std::fill_n(best.vectors, kVectors, splat(INFINITY));
  for (int32_t group = 0; group < groups; ++group) {
    Floats lowest[kVectors];
    std::copy_n(best.vectors, kVectors, lowest);
#pragma GCC unroll 1
    for (int first = 0; first < kLanes; first += kCentroids) {
      const float* columns = table + group * group_size + first;
      Floats scores[kCentroids][kVectors];
      for (int c = 0; c < kCentroids; ++c) std::fill_n(scores[c], kVectors, splat(columns[c]));
#pragma GCC unroll 4
      for (int64_t axis = 0; axis < width; ++axis) {
        for (int c = 0; c < kCentroids; ++c) {
          const Floats slope = splat(columns[(axis + 1) * kLanes + c]);
          for (int v = 0; v < kVectors; ++v) {
            scores[c][v] = simd::fma(axes[axis].vectors[v], slope, scores[c][v]);
          }
        }
      }
      for (int c = 0; c < kCentroids; ++c) {
        for (int v = 0; v < kVectors; ++v) lowest[v] = simd::min(scores[c][v], lowest[v]);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      best_group[v] = lowest[v] < best.vectors[v] ? splat(group) : best_group[v];
      best.vectors[v] = lowest[v];
    }
  }

  // The same sums again, with the winning group in the lanes, repeat the minimum bit for bit.
  std::memcpy(indices, best_group, sizeof(best_group));
  for (int point = 0; point < kTile; ++point) {
    const float* rows = table + indices[point] * group_size;
    Floats scores = simd::load(rows);
    for (int64_t axis = 0; axis < width; ++axis) {
      scores = simd::fma(splat(axes[axis].points[point]), simd::load(rows + (axis + 1) * kLanes),
                         scores);
    }
    const float score = best.points[point];
    const uint32_t winners = simd::equal_lanes(scores, splat(score));
    indices[point] = score < INFINITY ? indices[point] * kLanes + std::countr_zero(winners) : 0;
  }
}

auto search_for(int64_t width) {
  constexpr decltype(&search<0>) kByWidth[] = {search<0>, search<1>, search<2>, search<3>,
                                               search<4>};
  return kByWidth[width < std::ssize(kByWidth) ? width : 0];
}

// Puts `count` rows into the lanes of `axes`.
void transpose(const float* rows, int64_t count, int64_t columns, Axis* axes) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = 0; row < count; ++row)
      axes[column].points[row] = rows[row * columns + column];
  }
}

void subtract_centre(const Tables& tables, Axis* axes) {
  for (int64_t axis = 0; axis < tables.width; ++axis) {
    for (Floats& values : axes[axis].vectors) values -= tables.centre[axis];
  }
}

// Calls body(first, count, axes) on each tile of points, with a zeroed buffer of `columns` axes
// for each thread.
template <class Body>
void for_each_tile(int64_t points, int64_t columns, int64_t centroids, const Body& body) {
  const int64_t grain = ceil_div(kWorkPerThread, kTile * columns * centroids);
  parallel_for(ceil_div(points, kTile), grain, [&](int64_t begin, int64_t end) {
    std::vector<Axis> axes(columns);
    for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
      body(first, std::min<int64_t>(kTile, points - first), axes.data());
    }
  });
}

// Moves the targets from column `later` on, for the errors of the block that ends there.
void feed_back(const float* feedback, int64_t later, int64_t width, int64_t columns, Axis* axes) {
  for (int64_t column = later; column < columns; ++column) {
    Floats targets[kVectors];
    std::copy_n(axes[column].vectors, kVectors, targets);
    for (int64_t source = later - width; source < later; ++source) {
      const Floats gain = splat(feedback[source * columns + column]);
      for (int v = 0; v < kVectors; ++v) {
        targets[v] = simd::fma(axes[source].vectors[v], gain, targets[v]);
      }
    }
    std::copy_n(targets, kVectors, axes[column].vectors);
  }
}

}  // namespace

void nearest(Context& context, const float* points, int64_t count, Codebook codebook,
             const float* metric, int64_t* indices) {
  const int64_t width = codebook.width;
  const Tables tables = make_tables(context, codebook, {points, count, width}, metric, 1);
  const auto search = search_for(width);
  for_each_tile(count, width, codebook.count, [&](int64_t first, int64_t size, Axis* axes) {
    int32_t found[kTile];
    transpose(points + first * width, size, width, axes);
    subtract_centre(tables, axes);
    search(axes, tables.values, tables.groups, width, found);
    std::copy_n(found, size, indices + first);
  });
}

void sweep(Context& context, Panel panel, Codebook codebook, int64_t* indices, float* errors) {
  const int64_t width = codebook.width, columns = panel.blocks * width;
  const Tables tables = make_tables(context, codebook, codebook, panel.metrics, panel.blocks);
  const auto search = search_for(width);
  for_each_tile(panel.rows, columns, codebook.count, [&](int64_t first, int64_t size, Axis* axes) {
    transpose(panel.targets + first * columns, size, columns, axes);
    for (int64_t block = 0; block < panel.blocks; ++block) {
      Axis* block_axes = axes + block * width;
      int32_t found[kTile];
      subtract_centre(tables, block_axes);
      search(block_axes, tables.values + block * tables.size(), tables.groups, width, found);
      // The block's targets are spent, so its errors take their place.
      for (int64_t row = 0; row < size; ++row) {
        indices[(first + row) * panel.blocks + block] = found[row];
        const int64_t at = (first + row) * columns + block * width;
        for (int64_t axis = 0; axis < width; ++axis) {
          block_axes[axis].points[row] = errors[at + axis] =
              panel.weights[at + axis] - codebook.centroids[found[row] * width + axis];
        }
      }
      feed_back(panel.feedback, (block + 1) * width, width, columns, axes);
    }
  });
}

void cluster_sums(Context& context, Members members, int64_t clusters, float* totals) {
  const int64_t width = members.width, size = clusters * (width + 1);
  // The split depends on the input alone, so the thread count cannot change the rounding.
  const int64_t parts =
      std::clamp<int64_t>(members.count / std::max<int64_t>(8 * clusters, 8192), 1, 32);
  double* partials = context.scratch<double>(parts * size);
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      double* partial = partials + part * size;
      std::fill_n(partial, size, 0.0);
      const int64_t last = members.count * (part + 1) / parts;
      for (int64_t i = members.count * part / parts; i < last; ++i) {
        if (members.indices[i] < 0 || members.indices[i] >= clusters) continue;
        double* sums = partial + members.indices[i] * (width + 1);
        const double weight = members.weights ? members.weights[i] : 1;
        for (int64_t axis = 0; axis < width; ++axis) {
          sums[axis] += weight * members.points[i * width + axis];
        }
        sums[width] += weight;
      }
    }
  });
  for (int64_t i = 0; i < size; ++i) {
    double total = 0;
    for (int64_t part = 0; part < parts; ++part) total += partials[part * size + i];
    totals[i] = total;
  }
}

}  // namespace compresslib::assign
