// The steps of product quantization. All arrays are row-major.
#pragma once

#include "api/context.h"

namespace compresslib::assign {

struct Codebook {
  const float* centroids;  // count x width
  int64_t count;
  int64_t width;
};

// The nearest centroid of each point, under a width x width metric unless that is null.
// Ties go to the lowest index, and a point that is not finite gets some valid index.
void nearest(Context& context, const float* points, int64_t count, Codebook codebook,
             const float* metric, int64_t* indices);

// Consecutive blocks of a weight matrix; it has blocks x codebook.width columns.
struct Panel {
  const float* weights;   // rows x columns
  const float* targets;   // the weights plus feedback from earlier panels
  const float* feedback;  // columns x columns: how far the error at i moves the target at j
  const float* metrics;   // blocks x width x width
  int64_t rows;
  int64_t blocks;
};

// Assigns each row's blocks from left to right, moving later targets to make up for each error.
// indices is rows x blocks, and errors (weights less their centroids) rows x columns.
void sweep(Context& context, Panel panel, Codebook codebook, int64_t* indices, float* errors);

struct Members {
  const float* points;  // count x width
  const int64_t* indices;
  const float* weights;  // null for all ones
  int64_t count;
  int64_t width;
};

// totals is clusters x (width + 1): the weighted sum of each cluster's points, then of its
// weights. Indices out of range are skipped. The result is the same on every run.
void cluster_sums(Context& context, Members members, int64_t clusters, float* totals);

}  // namespace compresslib::assign
