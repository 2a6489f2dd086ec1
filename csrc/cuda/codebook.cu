// Decoding, and the choice between the ways to multiply.
#include "cuda/codebook.cuh"

namespace compresslib::codebook {
namespace {

constexpr int kDecodeThreads = kWarp * kTileRows / Band::kRows;

// A thread writes `Width` columns of a band and a warp writes adjacent columns, so the
// transposition of the codes needs no shared memory. The codebook is read through L1.
template <class Element, int Width>
__global__ __launch_bounds__(kDecodeThreads) void decode_kernel(Weight weight, int chunks, int taps,
                                                                Element* dense) {
  using Values = Pack<Element, Width>;
  const int64_t first_row =
      int64_t{blockIdx.x / chunks} * kTileRows + threadIdx.x / kWarp * Band::kRows;
  const int column = (blockIdx.x % chunks * kWarp + threadIdx.x % kWarp) * Width;
  if (column >= weight.columns || first_row >= weight.rows) return;
  const int channels = weight.columns / taps;
  const int source = taps == 1 ? column : column % channels * taps + column / channels;
  const Band band(weight, first_row, source / weight.block);
  const Element* codebook = static_cast<const Element*>(weight.codebook) + source % weight.block;
  const Element* scales = static_cast<const Element*>(weight.scales) + first_row;
  const int rows = min(weight.rows - first_row, int64_t{Band::kRows});

  Values values[Band::kRows];
  float row_scales[Band::kRows];
#pragma unroll
  for (int row = 0; row < Band::kRows; ++row) {
    values[row] = *reinterpret_cast<const Values*>(codebook + band.centroid(row) * weight.block);
    row_scales[row] = scales[min(row, rows - 1)];
  }
  dense += first_row * weight.columns + column;
#pragma unroll
  for (int row = 0; row < Band::kRows; ++row, dense += weight.columns) {
    Values scaled;
#pragma unroll
    for (int i = 0; i < Width; ++i) scaled[i] = float(values[row][i]) * row_scales[row];
    if (row < rows) *reinterpret_cast<Values*>(dense) = scaled;
  }
}

template <class Element, int Width>
void decode_widest(Context& context, const Weight& weight, int taps, Element* dense) {
  if constexpr (Width > 1) {
    if (taps > 1 || weight.block % Width || weight.columns % Width ||
        !is_aligned(weight.codebook, Width * sizeof(Element))) {
      return decode_widest<Element, Width / 2>(context, weight, taps, dense);
    }
  }
  const int chunks = ceil_div(weight.columns, kWarp * Width);
  launch(context, decode_kernel<Element, Width>, {dim3(weight.tiles() * chunks), kDecodeThreads},
         weight, chunks, taps, dense);
}

// A thread writes one value.
template <class Element>
__global__ __launch_bounds__(kDecodeThreads) void rows_kernel(Weight weight, const int64_t* rows,
                                                              unsigned chunks, Divider by_block,
                                                              Divider by_unit, Element* dense) {
  const int64_t place = blockIdx.x / chunks, row = rows[place];
  const int column = blockIdx.x % chunks * kDecodeThreads + threadIdx.x;
  if (column >= weight.columns) return;
  float value = NAN;
  if (0 <= row && row < weight.rows) {
    const int unit = by_unit.quotient(column);
    const int64_t offset = weight.offset(row, unit);
    const int entry = weight.wide() ? static_cast<const uint16_t*>(weight.codes)[offset]
                                    : static_cast<const uint8_t*>(weight.codes)[offset];
    value =
        float(entry_value<Element>(weight, by_block, entry, column - unit * weight.unit_columns)) *
        float(static_cast<const Element*>(weight.scales)[row]);
  }
  dense[place * weight.columns + column] = value;
}

}  // namespace

void decode_rows(Context& context, const Weight& weight, const int64_t* rows, int64_t count,
                 void* dense) {
  const int64_t chunks = ceil_div(weight.columns, kDecodeThreads);
  with_element(weight.dtype, [&]<class Element>(Element) {
    launch(context, rows_kernel<Element>, {dim3(count * chunks), kDecodeThreads}, weight, rows,
           chunks, Divider(weight.block), Divider(weight.unit_columns),
           static_cast<Element*>(dense));
  });
}

void decode(Context& context, const Weight& weight, int taps, void* dense) {
  with_element(weight.dtype, [&]<class Element>(Element) {
    decode_widest<Element, 4>(context, weight, taps, static_cast<Element*>(dense));
  });
}

double library_cycles(const Card& card, const Product& product, bool convolution) {
  const Weight& weight = product.weight;
  const bool exact = weight.dtype == Dtype::float32;
  const double values = double(weight.rows) * weight.columns / card.multiprocessors;
  const double pass = values * (exact ? 4 : 2) / 12;
  // By default torch runs float32 convolutions on the tensor cores, but not float32 products.
  const double rate = !exact ? 1600 : convolution ? 800 : 105;
  return 3 * kLaunchCycles + 1.2 * pass + std::max(pass, values * product.batch / rate);
}

Path quickest_path(const Card& card, const Product& product, Path path, double by_library) {
  std::pair best{Path::library, path == Path::fastest ? by_library : INFINITY};
  const auto consider = [&](Path other, double (*estimate)(const Card&, const Product&)) {
    const double cycles =
        path == Path::fastest || path == other ? estimate(card, product) : INFINITY;
    if (cycles < best.second) best = {other, cycles};
  };
  consider(Path::table, table_cycles);
  consider(Path::fused, fused_cycles);
  // Only on request, until it has been seen to work on a card.
  if (path == Path::tiled) consider(Path::tiled, tiled_cycles);
  return best.first;
}

Path choose_path(Context& context, const Product& product, Path path) {
  return quickest_path(card(context), product, path, library_cycles(card(context), product, false));
}

void multiply(Context& context, const Product& product, Path path) {
  if (path == Path::table) return multiply_by_table(context, product);
  if (path == Path::tiled) return multiply_tiled(context, product);
  multiply_fused(context, product);
}

}  // namespace compresslib::codebook
