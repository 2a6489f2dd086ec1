// Decodes chosen rows, for an embedding.
#include <stdexcept>

#include "cpu/codebook_bands.h"
#include "cpu/local_context.h"
#include "cpu/parallel.h"

namespace compresslib::codebook {
namespace {

constexpr int kWidth = 4;  // floats that are copied at once
constexpr int kChunkColumns = 4096;

// Each entry's copy runs over into the next one's place, and the last into `values`' padding.
template <class Code>
void decode_units(const Weight& weight, const Entries& entries, int64_t row, int first, int end,
                  float scale, float* values) {
  using Vector = VectorOf<kWidth>::Type;
  const Code* code = static_cast<const Code*>(weight.codes) + weight.offset(row, first);
  const int unit_columns = weight.unit_columns;
  for (int unit = first; unit < end; ++unit, code += kTileRows, values += unit_columns) {
    const float* entry = entries.values + entries.index(*code) * entries.pitch;
    for (int column = 0; column < unit_columns; column += kWidth) {
      *reinterpret_cast<Vector*>(values + column) =
          *reinterpret_cast<const Vector*>(entry + column) * scale;
    }
  }
}

}  // namespace

void decode_rows(Context& context, const Weight& weight, const int64_t* rows, int64_t count,
                 void* dense) {
  if (std::any_of(rows, rows + count, [&](int64_t row) { return row < 0 || row >= weight.rows; }))
    throw std::out_of_range("index out of range in the embedding");
  const Entries entries(context, weight, kWidth);
  const int units = std::max(1, kChunkColumns / weight.unit_columns);
  parallel_for(count, ceil_div(1 << 14, weight.units), [&](int64_t begin, int64_t end) {
    LocalContext local;
    float* values = local.scratch<float>(int64_t{units} * weight.unit_columns + kWidth);
    for (int64_t i = begin; i < end; ++i) {
      float scale;
      widen(weight.dtype, weight.scales, rows[i], 1, &scale);
      for (int first = 0; first < weight.units; first += units) {
        const int last = std::min(weight.units, first + units), start = first * weight.unit_columns;
        (weight.wide() ? decode_units<uint16_t> : decode_units<uint8_t>)(weight, entries, rows[i],
                                                                         first, last, scale,
                                                                         values);
        narrow(weight.dtype, values, std::min(weight.columns, last * weight.unit_columns) - start,
               dense, i * weight.columns + start);
      }
    }
  });
}

}  // namespace compresslib::codebook
