// Decodes a few columns of a few rows, with the rows in the lanes of the vectors.
#pragma once

#include <optional>

#include "cpu/codebook.h"

namespace compresslib::codebook {

constexpr int kSlabVectors = 4, kSlabRows = kSlabVectors * kLanes;
using SlabColumn = Floats[kSlabVectors];

class Slabs {
 public:
  Slabs(Context&, const Weight&);

  static double setup_cycles(const Weight&);
  static double unit_cycles(const Weight&, int vectors);

  // Units are decoded this many at a time.
  static int unit_step(const Weight& weight) {
    return weight.rows <= kLanes ? 8 : weight.rows <= 2 * kLanes ? 4 : 2;
  }

  // The columns that `decode` may write, which are more than the units have.
  static int64_t room(const Weight& weight, int units) {
    return round_up(units, 8) * weight.unit_columns + 3;
  }

  // Without the scales. `first_row` is a multiple of kSlabRows.
  void decode(int64_t first_row, int vectors, int first_unit, int units, SlabColumn* slab) const;

  // For bfloat16 with a column to a unit, if `can_pair`: each lane gets two consecutive columns.
  static bool can_pair(const Weight&);
  void decode_pairs(int64_t first_row, int first_unit, int units, SlabColumn* slab) const;

 private:
  const Weight& weight_;
  // One or the other.
  const uint8_t* planes_ = nullptr;
  std::optional<Entries> entries_;
};

}  // namespace compresslib::codebook
