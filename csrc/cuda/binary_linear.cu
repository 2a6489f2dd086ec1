// Binary weights with float activations. Signs become 16-bit floats in registers, two instructions
// a pair, and are the tensor cores' wide operand, so that even one row wastes little.
#include <algorithm>

#include "cuda/binary_values.cuh"

namespace compresslib::binary {
namespace {

constexpr int kWarpOutputs = 64;
constexpr int kTileRows = 8;
// In a step of 128 columns, lane 4 g + t multiplies word t of the weights by its four octets of
// row g. A product does not depend on the order of its terms, so no lane needs another's data.
constexpr int kStepWords = 4, kStepOctets = 4 * kStepWords;
// Three bfloat16 values hold a float32 exactly.
constexpr int kFloatTerms = 3;

// Rows of 16-bit values in whole steps, with strides in octets.
struct Activations {
  const uint4* data;
  int64_t rows;
  int steps;
  int64_t tile_stride;
  int row_stride, step_stride, word_stride, octet_stride;

  __device__ int64_t offset(int64_t tile, int row, int step, int word, int octet) const {
    return tile * tile_stride + int64_t{row} * row_stride + step * step_stride +
           word * word_stride + octet * octet_stride;
  }
};

constexpr int kStageThreads = 256;

// Rewrites rows in the order that warps read them. A tile of float32 becomes one for each term.
template <class T, bool Whole>
__global__ __launch_bounds__(kStageThreads) void stage_kernel(const T* input, int columns,
                                                              Activations staged, uint4* target) {
  const int64_t item = int64_t{blockIdx.x} * kStageThreads + threadIdx.x;

  const int64_t piece = item / (kTileRows * kStepOctets), tile = piece / staged.steps;
  const int step = piece - tile * staged.steps, row = item / kStepOctets % kTileRows;
  const int octet = item % kStepOctets, column = (step * kStepOctets + octet) * 8;
  take_turn();
  if (tile * kTileRows + row >= staged.rows) return;
  Octet<T> values =
      load_octet<Whole>(input + (tile * kTileRows + row) * columns + column, 1, columns - column);
  const auto place = [&](int64_t tile) {
    return target + staged.offset(tile, row, step, octet / 4, octet % 4);
  };
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int term = 0; term < kFloatTerms; ++term) {
      Octet<uint16_t> leading;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // Truncating cannot overflow, and the comparison keeps infinity from leaving a NaN.
        float& value = values.values[i];
        leading.values[i] = __float_as_uint(value) >> 16;
        const float taken = __uint_as_float(uint32_t{leading.values[i]} << 16);
        value = value == taken ? 0 : value - taken;
      }
      *reinterpret_cast<Octet<uint16_t>*>(place(tile * kFloatTerms + term)) = leading;
    }
  } else {
    *reinterpret_cast<Octet<T>*>(place(tile)) = values;
  }
}

// Bits `bit` and `bit` + 16 as a pair of +1 or -1.
template <class Element>
__device__ uint32_t sign_pair(uint32_t word, int bit) {
  constexpr uint32_t kOnes = std::is_same_v<Element, __half> ? 0x3c003c00 : 0x3f803f80;
  return ptx::mask_and_fill(word << (15 - bit), 0x80008000, kOnes);
}

constexpr int kSumsStride = kWarpOutputs + 4;

// A block takes `Tiles` tiles of rows, every `Terms` of which add up to one. Its warps stand
// 2^across_shift side by side, and the rest share out the columns.
template <class Element, int Tiles, int Terms, int Warps>
__global__ __launch_bounds__(Warps* kWarp) void tensor_kernel(Activations input, Weight weight,
                                                              Output output, int across_shift,
                                                              unsigned blocks_across) {
  constexpr int kRows = Tiles / Terms * kTileRows, kThreads = Warps * kWarp;
  const int warp = threadIdx.x / kWarp, group = threadIdx.x % kWarp / 4, in_group = threadIdx.x % 4;
  const int slices = Warps >> across_shift, block_outputs = kWarpOutputs << across_shift;
  const int first_output = blockIdx.x % blocks_across * block_outputs;
  const int own_output =
      first_output + (warp & ((1 << across_shift) - 1)) * kWarpOutputs + 4 * group;
  const int64_t block_down = blockIdx.x / blocks_across;
  const int rows = min(input.rows - block_down * kRows, int64_t{kRows});
  // Past the last row, that one stands in.
  const uint4* own_rows[Tiles];
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const int row = min(tile / Terms * kTileRows + group, rows - 1);
    own_rows[tile] =
        input.data + input.offset(block_down * Tiles + row / kTileRows * Terms + tile % Terms,
                                  row % kTileRows, 0, in_group, 0);
  }
  const FourOutputs own_weights[2] = {{weight, own_output}, {weight, own_output + 32}};

  uint4 octets[Tiles][4], next_weights[2];
  // Octets `half` and `half` + 2 hold the columns that sign_pair puts together.
  const auto load_octets = [&](int step, int half) {
    if (step >= input.steps) return;
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i) {
      const int tile = i / 2, octet = half + i % 2 * 2;
      octets[tile][octet] = own_rows[tile][step * input.step_stride + octet * input.octet_stride];
    }
  };
  const auto load_words = [&](int step) {
    next_weights[0] = own_weights[0][step * kStepWords + in_group];
    next_weights[1] = own_weights[1][step * kStepWords + in_group];
  };
  int step = warp >> across_shift;
  if (block_down == 0) prefetch_weights(weight, first_output, block_outputs);
  take_turn();
  load_words(step);
  load_octets(step, 0);
  load_octets(step, 1);
  const int column = threadIdx.x & (block_outputs - 1);
  const Affine affine = affine_of(weight, first_output + column);

  float sums[4][Tiles][4] = {};
  for (; step < input.steps; step += slices) {
    const uint4 low = next_weights[0], high = next_weights[1];
    const uint32_t words[4][2] = {
        {low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}};
    load_words(step + slices);
    __syncwarp();  // keeps the assembler from putting the loads off to the end of the loop
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const int half = pair / 4;
      uint32_t b[Tiles][2];
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const uint32_t near = (&octets[tile][half].x)[pair % 4];
        const uint32_t far = (&octets[tile][half + 2].x)[pair % 4];
        b[tile][0] = ptx::permute_bytes(near, far, 0x5410);
        b[tile][1] = ptx::permute_bytes(near, far, 0x7632);
      }
      if (pair % 4 == 3) {
        load_octets(step + slices, half);
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t a[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) a[j] = sign_pair<Element>(words[i][j % 2], 2 * pair + j / 2);
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) ptx::mma<Element>(sums[i][tile], a, b[tile]);
      }
    }
  }

  float* partial = shared_memory<float>();  // [warp][row][output]
#pragma unroll
  for (int i = 0; i < 4 * Tiles / Terms; ++i) {
    const int half = i % 2, odd = i / 2 % 2, tile = i / 4;
    float four[4] = {};
#pragma unroll
    for (int j = 0; j < 4 * Terms; ++j) {
      four[j % 4] += sums[2 * half + j % 4 / 2][tile * Terms + j / 4][j % 2 * 2 + odd];
    }
    const int row = tile * kTileRows + 2 * in_group + odd;
    *reinterpret_cast<float4*>(partial + (warp * kRows + row) * kSumsStride + half * 32 +
                               4 * group) = {four[0], four[1], four[2], four[3]};
  }
  __syncthreads();
  if (first_output + column >= weight.outputs) return;
  partial += column / kWarpOutputs * kRows * kSumsStride + column % kWarpOutputs;
  for (int row = threadIdx.x / block_outputs; row < rows; row += kThreads / block_outputs) {
    float sum = 0;
#pragma unroll 4
    for (int slice = 0; slice < slices; ++slice) {
      sum += partial[((slice << across_shift) * kRows + row) * kSumsStride];
    }
    store(output, (block_down * kRows + row) * weight.outputs + first_output + column, affine(sum));
  }
}

template <class Element, int Tiles, int Warps, int Terms = 1>
void launch_tensor(Context& context, const Activations& input, const Weight& weight,
                   Output output) {
  constexpr int kRows = Tiles / Terms * kTileRows;
  const int64_t blocks_down = ceil_div(input.rows, kRows);
  const auto blocks_across = [&](int shift) {
    return ceil_div(weight.outputs, kWarpOutputs << shift);
  };
  // Warps side by side share activations in L1, which pays once there are blocks to spare.
  int shift = 0;
  while (shift < 2 &&
         blocks_down * blocks_across(shift + 1) * 8 >= card(context).multiprocessors * 7)
    ++shift;
  launch(context, tensor_kernel<Element, Tiles, Terms, Warps>,
         {dim3(blocks_down * blocks_across(shift)), Warps * kWarp,
          Warps * kRows * kSumsStride * sizeof(float), true},
         input, weight, output, shift, blocks_across(shift));
}

template <class T>
Activations stage(Context& context, const T* input, int64_t rows, int columns) {
  constexpr int kTerms = std::is_same_v<T, float> ? kFloatTerms : 1;
  constexpr int kPiece = kTileRows * kStepOctets;
  const int64_t steps = ceil_div(columns, kStepOctets * 8), tiles = ceil_div(rows, kTileRows);
  uint4* target = context.scratch<uint4>(tiles * kTerms * steps * kPiece);
  const Activations staged{target, rows, int(steps), steps * kPiece, kStepWords, kPiece, 1, kWarp};
  launch(context, in_octets(input, columns) ? stage_kernel<T, true> : stage_kernel<T, false>,
         {dim3(ceil_div(tiles * steps * kPiece, kStageThreads)), kStageThreads, 0, true}, input,
         columns, staged, target);
  return staged;
}

constexpr int kPlainThreads = 256, kPlainSlices = kPlainThreads / kPanel;

// Before sm_80: a block takes one panel for one row, and flips the activations' sign bits.
template <class T>
__global__ __launch_bounds__(kPlainThreads) void plain_kernel(const T* input, Weight weight,
                                                              T* output) {
  const int64_t row = blockIdx.x / weight.panels();
  const int own_output = blockIdx.x % weight.panels() * kPanel + threadIdx.x % kPanel;
  input += row * weight.columns;
  float sum = 0;
  for (int word = threadIdx.x / kPanel; word < weight.words(); word += kPlainSlices) {
    const uint32_t bits = weight.bits[word_index(own_output, word, weight.words())];
    const int first = word * kWordBits;
#pragma unroll 8
    for (int bit = 0; bit < kWordBits; ++bit) {
      const float value = first + bit < weight.columns ? float(input[first + bit]) : 0;
      sum += __uint_as_float(__float_as_uint(value) ^ bits >> bit << 31);
    }
  }
  float* partial = shared_memory<float>();
  partial[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kPanel || own_output >= weight.outputs) return;
  for (int slice = 1; slice < kPlainSlices; ++slice) sum += partial[slice * kPanel + threadIdx.x];
  output[row * weight.outputs + own_output] = T(affine_of(weight, own_output)(sum));
}

}  // namespace

bool stays_packed(Context& context, Dtype dtype, int64_t rows, const Weight& weight) {
  if (card(context).architecture < 80) return rows <= 4;
  // Three bfloat16 products beat one float32 product, once there is enough to fill the warps.
  const bool beats_float32 =
      dtype == Dtype::float32 && weight.columns >= 512 && weight.outputs >= 256;
  return rows <= 256 || beats_float32;
}

void linear(Context& context, Input input, int64_t rows, const Weight& weight, void* data) {
  const Output output{data, input.dtype};
  with_element(input.dtype, [&]<class T>(T) {
    const T* values = static_cast<const T*>(input.data);
    if (card(context).architecture < 80) {
      launch(context, plain_kernel<T>,
             {dim3(rows * weight.panels()), kPlainThreads, kPlainThreads * sizeof(float)}, values,
             weight, static_cast<T*>(data));
    } else if constexpr (std::is_same_v<T, float>) {
      launch_tensor<__nv_bfloat16, kFloatTerms, 8, kFloatTerms>(
          context, stage(context, values, rows, weight.columns), weight, output);
    } else {
      const int octets = weight.columns / 8;
      const Activations activations =
          rows <= 2 * kTileRows && in_octets(values, weight.columns) && octets % kStepOctets == 0
              ? Activations{reinterpret_cast<const uint4*>(values),
                            rows,
                            octets / kStepOctets,
                            int64_t{octets} * kTileRows,
                            octets,
                            kStepOctets,
                            4,
                            1}
              : stage(context, values, rows, weight.columns);
      const int tiles = ceil_div(rows, kTileRows);
      (tiles <= 1   ? launch_tensor<T, 1, 16>
       : tiles <= 2 ? launch_tensor<T, 2, 16>
                    : launch_tensor<T, 4, 8>)(context, activations, weight, output);
    }
  });
}

}  // namespace compresslib::binary
