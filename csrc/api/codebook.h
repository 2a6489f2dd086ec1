// A weight held as scales[row] * codebook[code], with one code per block of a row.
//
// Codes lie as [tile of 64 rows][unit][row of the tile]. A unit is 16 bits for more than 256
// centroids and otherwise a byte, which holds the codes of 1, 2, 4 or 8 consecutive blocks.
#pragma once

#include <algorithm>
#include <bit>

#include "api/convolution.h"

namespace compresslib::codebook {

constexpr int kTileRows = 64;
constexpr int kMostCentroids = 32768;

struct Layout {
  int64_t rows;
  int columns, block, centroids;
  int code_mask;       // the bits that a valid code can have
  int code_bits;       // 1, 2, 4, 8 or 16
  int codes_per_unit;  // the first block's code is in the lowest bits
  int unit_columns, units;

  constexpr Layout(int64_t rows, int columns, int block, int centroids)
      : rows(rows),
        columns(columns),
        block(block),
        centroids(centroids),
        code_mask(std::bit_ceil<unsigned>(centroids) - 1),
        code_bits(std::bit_ceil<unsigned>(std::popcount<unsigned>(code_mask))),
        codes_per_unit(std::max(1, 8 / code_bits)),
        unit_columns(block * codes_per_unit),
        units(ceil_div(columns, unit_columns)) {}

  constexpr bool wide() const { return code_bits > 8; }
  // In a table with an entry for every byte, or for every wide unit after masking.
  constexpr int entries() const { return wide() ? code_mask + 1 : 256; }
  constexpr int64_t tiles() const { return ceil_div(rows, kTileRows); }

  // Where the unit of `row` is, counted in units.
  constexpr int64_t offset(int64_t row, int unit) const {
    return (row / kTileRows * units + unit) * kTileRows + row % kTileRows;
  }

  // The centroid of the block at `place` in a unit. Whatever the unit holds, it is a valid one.
  constexpr int centroid(unsigned unit, int place) const {
    const int code = unit >> place * code_bits & code_mask;
    return code < centroids ? code : centroids - 1;
  }
};

// Every floating-point array that comes with a weight has the weight's dtype.
struct Weight : Layout {
  Dtype dtype;
  const void* codes;     // aligned to 16 bytes
  const void* codebook;  // (centroids, block)
  const void* scales;    // (rows)
};

struct Product {
  Weight weight;
  int64_t batch;
  const void* input;       // (batch, columns)
  const void* bias;        // (rows), or null
  void* output = nullptr;  // (batch, rows)
};

enum class Path {
  fastest,
  table,     // looks up products of the input with the centroids
  fused,     // decodes inside a matrix product
  library,   // decodes, then calls torch's product
  winograd,  // decodes inside a 3x3 convolution that takes fewer multiplications
  tiled,     // decodes a little at a time, for a product with the outputs in the lanes of vectors
  narrow,    // takes dot products of the weight's rows with the input's
};

// Writes the (rows, columns) weight. With `taps` above 1, each row is read as a (channels, taps)
// matrix and written transposed, which makes a convolution's weight channels-last.
void decode(Context&, const Weight&, int taps, void* dense);

// Writes the weight's rows of these numbers, one after another. For a number that no row has, the
// CPU throws, and a GPU, which could not without waiting, writes NaN.
void decode_rows(Context&, const Weight&, const int64_t* rows, int64_t count, void* dense);

// The gradients of the codebook and the scales, from that of the dense weight. The same input
// always gives the same bits.
void gradient(Context&, const Weight&, const void* dense_gradient, void* codebook_gradient,
              void* scales_gradient);

// The quickest path, or else the one asked for, which gives way to another if it cannot serve. The
// product needs no output yet. Path::library is for the caller to take, and `multiply` takes the
// rest.
Path choose_path(Context&, const Product&, Path);
void multiply(Context&, const Product&, Path);

// The same for a convolution. The product's batch is the output's pixels, and a row of the weight
// runs over (channel, kernel y, kernel x).
Path choose_path(Context&, const Product&, const Convolution&, Path);
void convolve(Context&, const Product&, const Convolution&, Path);

}  // namespace compresslib::codebook
