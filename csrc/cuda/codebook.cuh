// What the codebook kernels share.
#pragma once

#include <cmath>
#include <utility>

#include "api/codebook.h"
#include "cuda/outputs.cuh"

namespace compresslib::codebook {

// Division by a multiplication and a shift, exact for numbers under 2^31.
class Divider {
 public:
  explicit Divider(unsigned divisor)
      : shift_(31 + std::bit_width(divisor - 1)),
        factor_(((uint64_t{1} << shift_) + divisor - 1) / divisor) {}

  __device__ int quotient(unsigned number) const { return uint64_t{number} * factor_ >> shift_; }

 private:
  int shift_;
  uint32_t factor_;
};

// The kernels treat a byte of several small codes as one code into a larger codebook, whose
// entries are unit_columns long. This is the value of such an entry at `column`.
template <class Element>
__device__ Element entry_value(const Weight& weight, const Divider& by_block, int entry,
                               int column) {
  const int place = by_block.quotient(column);
  const int index = weight.centroid(entry, place) * weight.block + column - place * weight.block;
  return static_cast<const Element*>(weight.codebook)[index];
}

// The centroids of one block in a band of consecutive rows: what a thread of the decode and the
// gradient kernels works on, since those codes lie together.
class Band {
 public:
  static constexpr int kRows = 16;

  __device__ Band(const Weight& weight, int64_t first_row, int block_index) {
    const int place = block_index & (weight.codes_per_unit - 1);
    const int unit = block_index >> (__ffs(weight.codes_per_unit) - 1);
    const int64_t offset = weight.offset(first_row, unit) / kRows;
    if (weight.wide()) {
      const auto words = static_cast<const Pack<uint32_t, kRows / 2>*>(weight.codes)[offset];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        centroids_[row] = weight.centroid(words[row / 2] >> row % 2 * 16, 0);
      }
    } else {
      const auto words = static_cast<const Pack<uint32_t, kRows / 4>*>(weight.codes)[offset];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        centroids_[row] = weight.centroid(words[row / 4] >> row % 4 * 8, place);
      }
    }
  }

  __device__ int centroid(int row) const { return centroids_[row]; }

 private:
  int centroids_[kRows];
};

static_assert(Outputs::kPadding == kTileRows);

constexpr Outputs outputs_of(const Product& product) {
  const Weight& weight = product.weight;
  return {{product.output, weight.dtype},
          product.batch,
          weight.rows,
          {weight.scales, weight.dtype},
          {product.bias, weight.dtype}};
}

double library_cycles(const Card&, const Product&, bool convolution);

// The quickest of the paths that `path` allows, given the library's cycles.
Path quickest_path(const Card&, const Product&, Path, double by_library);

double table_cycles(const Card&, const Product&);
void multiply_by_table(Context&, const Product&);

double fused_cycles(const Card&, const Product&);
void multiply_fused(Context&, const Product&);

double tiled_cycles(const Card&, const Product&);
void multiply_tiled(Context&, const Product&);

}  // namespace compresslib::codebook
