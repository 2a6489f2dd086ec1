// Adds up the parts of a product whose columns were split.
#include "cuda/outputs.cuh"

namespace compresslib {
namespace {

constexpr int kThreads = 128;

// A thread takes `Width` neighbouring rows.
template <int Width>
__global__ __launch_bounds__(kThreads) void add_splits_kernel(Outputs outputs, const float* sums,
                                                              int splits, unsigned blocks_across) {
  constexpr int kInFlight = 16 / Width;
  using Sums = Pack<float, Width>;
  const int64_t sample = blockIdx.x / blocks_across;
  const int64_t row = (int64_t{blockIdx.x % blocks_across} * kThreads + threadIdx.x) * Width;
  take_turn();
  if (row >= outputs.rows) return;
  float scales[Width], biases[Width];
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const Affine affine = outputs.affine(row + i);
    scales[i] = affine.scale(), biases[i] = affine.bias();
  }
  Sums total{};
  for (int first = 0; first < splits; first += kInFlight) {
    Sums terms[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float* term = sums + outputs.split_offset(first + i, sample, row);
      if (first + i < splits) terms[i] = *reinterpret_cast<const Sums*>(term);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * Width; ++i) total[i % Width] += terms[i / Width][i % Width];
  }
  for_element(outputs.values.dtype, [&]<class T>(T) {
    Pack<T, Width> values;
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = T(fmaf(total[i], scales[i], biases[i]));
    *reinterpret_cast<Pack<T, Width>*>(static_cast<T*>(outputs.values.data) +
                                       sample * outputs.rows + row) = values;
  });
}

}  // namespace

double add_splits_cycles(const Card& card, const Outputs& outputs, int splits) {
  return kLaunchCycles + 0.5 * splits * outputs.samples * outputs.rows / card.multiprocessors;
}

void add_splits(Context& context, const Outputs& outputs, const float* sums, int splits) {
  const bool wide = outputs.rows % 4 == 0 && splits <= 8;
  const int64_t across = ceil_div(outputs.rows, kThreads * (wide ? 4 : 1));
  launch(context, wide ? add_splits_kernel<4> : add_splits_kernel<1>,
         {dim3(outputs.samples * across), kThreads, 0, true}, outputs, sums, splits, across);
}

}  // namespace compresslib
