// Tables for many samples: an entry holds one centroid's products with 16 samples, which fill a
// cache line. A code then costs one load and one addition, however long its block is.
#pragma once

#include "cpu/codebook_split.h"

namespace compresslib::codebook {

struct Lookup {
  static constexpr int kWidth = 1;
  static constexpr int kPanelVectors = 16 / kLanes, kStepVectors = kPanelVectors;
  static constexpr int kMostRows = 4096;           // share the tables
  static constexpr int kBand = 8 / kPanelVectors;  // rows or entries in registers at once

  static int table_entries(const Weight& weight) {
    return weight.codes_per_unit == 1 ? weight.code_mask + 1 : weight.entries();
  }

  static int units_at_once(const Weight& weight) {
    return std::clamp(2048 / table_entries(weight), 1, 8);
  }

  // As [column][entry].
  static Entries entries(Context& context, const Weight& weight) {
    Entries entries(context, weight, 1);
    const int64_t count = table_entries(weight), columns = weight.unit_columns;
    float* by_column = context.scratch<float>(count * columns);
    for (int64_t entry = 0; entry < count; ++entry) {
      for (int64_t column = 0; column < columns; ++column) {
        by_column[column * count + entry] = entries.values[entry * columns + column];
      }
    }
    entries.values = by_column;
    return entries;
  }

  static void adapt(const Weight&, Floats*, int) {}

  // The tables, and where a tile's codes point in the tables.
  static int64_t buffer_floats(const Weight& weight) {
    const int64_t units = units_at_once(weight), count = table_entries(weight);
    return units * count * 16 + units * kTileRows;
  }

  static double cycles(const Weight& weight, int64_t vectors, int64_t rows) {
    const int count = table_entries(weight);
    // Tables of more than 64 entries lie in L2, which gives about half a line a cycle.
    const double line = count <= 64 ? 1.2 : 1.5;
    const double building = count * (0.6 * kPanelVectors * weight.unit_columns + line);
    const double adding = std::max(line, 0.65 * kPanelVectors) + 2. / units_at_once(weight) - 0.25;
    return double(vectors) / kPanelVectors * weight.units *
           (building * ceil_div(rows, kMostRows) + adding * rows);
  }

  [[gnu::noinline]] static void build(const float* by_column, int count, int unit_columns,
                                      const Floats* columns, Floats* table) {
    for (int first = 0; first < count; first += kBand, table += 8) {
      Floats products[8] = {};
      const float* values = by_column + first;
      for (int column = 0; column < unit_columns; ++column, values += count) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          products[i] = simd::fma(simd::splat(values[i / kPanelVectors]),
                                  columns[column * kPanelVectors + i % kPanelVectors], products[i]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) table[i] = products[i];
    }
  }

  // Places are counted in 8 bytes, which the addressing mode multiplies for free.
  template <class Code>
  [[gnu::noinline]] static void locate(const Code* __restrict codes, const Code* next_codes,
                                       int units, uint32_t count, uint32_t* __restrict places) {
    for (int unit = 0; unit < units; ++unit, codes += kTileRows, places += kTileRows) {
      __builtin_prefetch(next_codes + unit * kTileRows);
      for (int row = 0; row < kTileRows; ++row) {
        places[row] = ((codes[row] & (count - 1)) + unit * count) * 8;
      }
    }
  }

  [[gnu::noinline]] static void add_tile(const uint32_t* places, int units, int rows,
                                         const Floats* tables, Floats* sums) {
    for (int row = 0; row < rows; row += kBand, places += kBand, sums += 8) {
      Floats totals[8];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) totals[i] = sums[i];
      for (const uint32_t* band = places; band != places + units * kTileRows; band += kTileRows) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          const auto* entry = reinterpret_cast<const uint64_t*>(tables) + band[i / kPanelVectors];
          totals[i] += reinterpret_cast<const Floats*>(entry)[i % kPanelVectors];
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) sums[i] = totals[i];
    }
  }

  template <class Code>
  static void multiply(const Weight& weight, const Entries& entries, const Code* codes,
                       Split::Range rows, const Floats* panel, int, Floats* sums, Floats* tables) {
    const int count = table_entries(weight), step = units_at_once(weight);
    const int64_t columns = weight.unit_columns, table_vectors = count * kPanelVectors;
    auto* places = reinterpret_cast<uint32_t*>(tables + step * table_vectors);
    std::fill_n(sums, round_up(rows.size(), kBand) * kPanelVectors, Floats{});
    for (int unit = 0; unit < weight.units; unit += step) {
      const int units = std::min(step, weight.units - unit);
      for (int i = 0; i < units; ++i) {
        build(entries.values, count, columns, panel + (unit + i) * columns * kPanelVectors,
              tables + i * table_vectors);
      }
      for (int64_t row = rows.first, end; row < rows.end; row = end) {
        end = std::min(rows.end, round_up(row + 1, kTileRows));
        const int64_t skipped = row % kTileRows;
        const int64_t next =
            end < rows.end ? weight.offset(end, unit) : weight.offset(rows.first, unit + units);
        locate(codes + weight.offset(row - skipped, unit), codes + next, units, count, places);
        add_tile(places + skipped, units, end - row, tables,
                 sums + (row - rows.first) * kPanelVectors);
      }
    }
  }
};

}  // namespace compresslib::codebook
