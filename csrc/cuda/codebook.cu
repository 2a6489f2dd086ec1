// Decoding, and the choice between the ways to multiply.
#include "cuda/codebook.cuh"

namespace compresslib::codebook {
namespace {

constexpr int kDecodeThreads = kWarp * kTileRows / Band::kRows;
constexpr int kAddThreads = 64;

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

template <class Element>
__global__ __launch_bounds__(kAddThreads) void add_splits_kernel(Product product, const float* sums,
                                                                 int splits) {
  constexpr int kInFlight = 16;
  const int64_t padded_rows = product.weight.tiles() * kTileRows;
  const int64_t index = int64_t{blockIdx.x} * kAddThreads + threadIdx.x;
  const int64_t sample = index / padded_rows, row = index % padded_rows;
  ptx::admit_next_kernel();
  ptx::await_earlier_kernels();
  if (row >= product.weight.rows) return;
  float sum = 0;
  for (int first = 0; first < splits; first += kInFlight) {
    float terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      terms[i] = first + i < splits ? sums[(first + i) * product.batch * padded_rows + index] : 0;
    }
#pragma unroll
    for (float term : terms) sum += term;
  }
  write_output<Element>(product, sample, row, sum);
}

}  // namespace

void decode(Context& context, const Weight& weight, int taps, void* dense) {
  with_element(weight.dtype, [&]<class Element>(Element) {
    decode_widest<Element, 4>(context, weight, taps, static_cast<Element*>(dense));
  });
}

float* split_sums_for(Context& context, const Product& product, int splits) {
  return context.scratch<float>(splits * product.batch * product.weight.tiles() * kTileRows);
}

double add_splits_cycles(const Card& card, const Product& product, int splits) {
  return kLaunchCycles + 0.5 * splits * product.batch * product.weight.rows / card.multiprocessors;
}

void add_splits(Context& context, const Product& product, const float* sums, int splits) {
  const int64_t blocks = product.batch * product.weight.tiles() * (kTileRows / kAddThreads);
  with_element(product.weight.dtype, [&]<class Element>(Element) {
    launch(context, add_splits_kernel<Element>, {dim3(blocks), kAddThreads, 0, true}, product, sums,
           splits);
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
  const auto allowed = [&](Path other) { return path == Path::fastest || path == other; };
  const double table = allowed(Path::table) ? table_cycles(card, product) : INFINITY;
  const double fused = allowed(Path::fused) ? fused_cycles(card, product) : INFINITY;
  const double library = allowed(Path::library) ? by_library : INFINITY;
  if (std::min(table, fused) >= library) return Path::library;
  return table < fused ? Path::table : Path::fused;
}

Path choose_path(Context& context, const Product& product, Path path) {
  return quickest_path(card(context), product, path, library_cycles(card(context), product, false));
}

void multiply(Context& context, const Product& product, Path path) {
  path == Path::table ? multiply_by_table(context, product) : multiply_fused(context, product);
}

}  // namespace compresslib::codebook
