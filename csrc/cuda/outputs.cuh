// The end of a product with a compressed weight: a scale and a bias for each of its rows.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/ptx.cuh"

namespace compresslib {

// Kernels and plans are chosen by estimates of their time, in cycles of an H100's multiprocessor.
// An estimate is infinite where the kernel cannot serve the product.
constexpr double kLaunchCycles = 2500;

// A kernel that starts early calls this before it touches global memory. It must not use __ldg,
// which the compiler may move above the wait.
__device__ inline void take_turn() {
  ptx::admit_next_kernel();
  ptx::await_earlier_kernels();
}

// with_element for device code, where it saves compiling a whole kernel for each type.
template <class Body>
__device__ __forceinline__ void for_element(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float16) return body(__half{});
  if (dtype == Dtype::bfloat16) return body(__nv_bfloat16{});
  body(float{});
}

__device__ inline void store(Output output, int64_t index, float value) {
  for_element(output.dtype, [&]<class T>(T) { static_cast<T*>(output.data)[index] = T(value); });
}

// A row's scale and bias. They become floats only when asked for, so that nothing waits for the
// loads until then.
class Affine {
 public:
  __device__ Affine(Input scales, Input biases, int64_t rows, int64_t row)
      : scale_(fetch(scales, row, row < rows)),
        bias_(fetch(biases, row, row < rows && biases.data)) {}

  __device__ float scale() const { return to_float(scale_); }
  __device__ float bias() const { return to_float(bias_); }
  __device__ float operator()(float sum) const { return fmaf(sum, scale(), bias()); }

 private:
  struct Raw {
    uint32_t bits;
    Dtype dtype;
  };

  __device__ static Raw fetch(Input input, int64_t index, bool present) {
    Raw raw{0, input.dtype};
    const bool wide = input.dtype == Dtype::float32;
    if (present && wide) raw.bits = static_cast<const uint32_t*>(input.data)[index];
    if (present && !wide) raw.bits = static_cast<const uint16_t*>(input.data)[index];
    return raw;
  }

  __device__ static float to_float(Raw raw) {
    if (raw.dtype == Dtype::float16) return __ushort_as_half(raw.bits);
    return __uint_as_float(raw.dtype == Dtype::bfloat16 ? raw.bits << 16 : raw.bits);
  }

  Raw scale_, bias_;
};

struct Outputs {
  static constexpr int kPadding = 64;

  Output values;  // (samples, rows)
  int64_t samples, rows;
  Input scales, biases;  // the biases may be null

  // A product whose columns are split leaves sums of shape (splits, samples, padded rows).
  constexpr int64_t padded_rows() const { return round_up(rows, kPadding); }
  constexpr int64_t split_offset(int split, int64_t sample, int64_t row) const {
    return (split * samples + sample) * padded_rows() + row;
  }

  __device__ Affine affine(int64_t row) const { return {scales, biases, rows, row}; }
};

inline float* split_sums_for(Context& context, const Outputs& outputs, int splits) {
  return context.scratch<float>(outputs.split_offset(splits, 0, 0));
}

double add_splits_cycles(const Card&, const Outputs&, int splits);
void add_splits(Context&, const Outputs&, const float* sums, int splits);

}  // namespace compresslib
