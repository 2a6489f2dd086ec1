// Turns the search for the nearest centroid into a search for the lowest dot product.
//
// With x and c measured from a common centre, (x - c)' G (x - c) is c' G c - 2 x' G c plus a term
// that no centroid changes. A table holds groups of centroids, each as width + 1 rows with one
// column a centroid: first c' G c, then -2 G c.
#pragma once

#include <cmath>

#include "api/assign.h"

#ifdef __CUDACC__
#define COMPRESSLIB_ANY_DEVICE __host__ __device__
#else
#define COMPRESSLIB_ANY_DEVICE
#endif

namespace compresslib::assign {

// The median of a few of some vectors along one axis. Centring stops the two terms from cancelling,
// and a mean would follow a single outlier far from the data.
COMPRESSLIB_ANY_DEVICE inline float centre_of(Codebook vectors, int64_t axis) {
  constexpr int kSamples = 9;
  float values[kSamples];
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    const float value = vectors.centroids[i * vectors.count / kSamples * vectors.width + axis];
    values[i] = fabsf(value) < INFINITY ? value : 0;
  }
  float median = 0;
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    int below = 0;
#pragma unroll
    for (int j = 0; j < kSamples; ++j)
      below += j < i ? values[j] <= values[i] : values[j] < values[i];
    if (below == kSamples / 2) median = values[i];
  }
  return median;
}

// Fills one centroid's column. Columns past the codebook, and axes from its width up to
// `padded_width`, are padding that never wins.
template <int Group>
COMPRESSLIB_ANY_DEVICE void fill_column(Codebook codebook, const float* centre, const float* metric,
                                        int64_t index, int64_t padded_width, float* table) {
  float* column = table + index / Group * (padded_width + 1) * Group + index % Group;
  const int64_t width = index < codebook.count ? codebook.width : 0;
  const float* centroid = codebook.centroids + index * width;
  float norm = index < codebook.count ? 0 : INFINITY;
  for (int64_t i = 0; i < width; ++i) {
    const float offset = centroid[i] - centre[i];
    float twice = metric ? 0 : 2 * offset;
    for (int64_t j = 0; metric && j < width; ++j) {
      twice += (metric[i * width + j] + metric[j * width + i]) * (centroid[j] - centre[j]);
    }
    column[(i + 1) * Group] = -twice;
    norm += 0.5f * twice * offset;
  }
  for (int64_t i = width; i < padded_width; ++i) column[(i + 1) * Group] = 0;
  column[0] = norm;
}

}  // namespace compresslib::assign
