// Binary activations: the choice of kernel, and those for products too thin for tiles.
#include "cuda/binary_tiles.cuh"

namespace compresslib::binary {
namespace {

constexpr int kFewRows = 4;
constexpr int kFewThreads = 512, kFewOutputs = 64;
constexpr int kFewSlices = kFewThreads / (kFewOutputs / 4);
constexpr int kFewBatch = 8;

struct FewShared {
  int differences[kFewRows][kFewOutputs];
  int saw_nan[kFewRows];
};

// One launch: each block packs the rows for itself while its first weights are on their way.
template <class T>
__global__ __launch_bounds__(kFewThreads, 1) void few_rows_kernel(const T* input, int rows,
                                                                  Weight weight, Output output) {
  FewShared& shared = *shared_memory<FewShared>();
  uint8_t* signs = reinterpret_cast<uint8_t*>(&shared + 1);
  const int words = weight.words(), slice = threadIdx.x / kPanel;
  const int own_output = threadIdx.x % kPanel * 4, first_output = blockIdx.x * kFewOutputs;
  const FourOutputs weights(weight, first_output + own_output);
  uint4 batch[kFewBatch];
  const auto load_batch = [&](int first_word) {
#pragma unroll
    for (int i = 0; i < kFewBatch; ++i) batch[i] = weights[first_word + i * kFewSlices];
  };
  prefetch_weights(weight, first_output, kFewOutputs);
  take_turn();
  load_batch(slice);
  const Affine affine = affine_of(weight, first_output + threadIdx.x % kFewOutputs);
  if (threadIdx.x < sizeof(shared) / sizeof(int)) shared_memory<int>()[threadIdx.x] = 0;
  __syncthreads();

#pragma unroll 2
  for (int octet = threadIdx.x; octet < 4 * words; octet += kFewThreads) {
    Octet<T> values[kFewRows];
#pragma unroll
    for (int row = 0; row < kFewRows; ++row) {
      values[row] = load_octet<true>(input + row * weight.columns + 8 * octet, 1,
                                     row < rows ? weight.columns - 8 * octet : 0);
    }
#pragma unroll
    for (int row = 0; row < kFewRows; ++row) {
      if (row >= rows) break;
      const OctetSigns found = signs_of(values[row]);
      signs[row * 4 * words + octet] = found;
      if (found & kSawNan) atomicOr(&shared.saw_nan[row], 1);
    }
  }
  __syncthreads();

  int differences[kFewRows][4] = {};
  for (int first_word = slice; first_word < words; first_word += kFewBatch * kFewSlices) {
    if (first_word != slice) load_batch(first_word);
#pragma unroll
    for (int row = 0; row < kFewRows; ++row) {
      if (row >= rows) break;
#pragma unroll
      for (int i = 0; i < kFewBatch; ++i) {
        const int word = first_word + i * kFewSlices;
        if (word >= words) break;
        const uint32_t bits = reinterpret_cast<const uint32_t*>(signs)[row * words + word];
        const uint32_t used = low_bits(weight.columns - word * kWordBits);
        const uint32_t four[4] = {batch[i].x, batch[i].y, batch[i].z, batch[i].w};
#pragma unroll
        for (int j = 0; j < 4; ++j) differences[row][j] += __popc((bits ^ four[j]) & used);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kFewRows * 4; ++i) {
    if (i / 4 >= rows) break;
    int count = differences[i / 4][i % 4];
    count += __shfl_xor_sync(kAllLanes, count, kPanel);
    if (slice % 2 == 0) atomicAdd(&shared.differences[i / 4][own_output + i % 4], count);
  }
  __syncthreads();

  const int row = threadIdx.x / kFewOutputs, column = threadIdx.x % kFewOutputs;
  if (row >= rows || first_output + column >= weight.outputs) return;
  const float dot =
      shared.saw_nan[row] ? NAN : weight.columns - 2 * shared.differences[row][column];
  store(output, int64_t{row} * weight.outputs + first_output + column, affine(dot));
}

constexpr int kDirectThreads = 256;
// Up to this many inputs times outputs in a group, packing costs more than it saves.
constexpr int kDirectGroup = 8;

// For depthwise convolutions and their like: a thread for each output, straight from the floats.
template <class T>
__global__ __launch_bounds__(kDirectThreads) void direct_kernel(const T* input,
                                                                Convolution convolution,
                                                                Weight weight, Output output,
                                                                unsigned image_blocks) {
  const Axis &down = convolution.y, &across = convolution.x;
  const int64_t image = blockIdx.x / image_blocks;
  const unsigned index = blockIdx.x % image_blocks * kDirectThreads + threadIdx.x;
  const unsigned area = down.outputs * across.outputs, outputs = weight.outputs;
  const bool last = convolution.channels_last;
  const unsigned inner = last ? outputs : area, high = index / inner, low = index - high * inner;
  const unsigned own_output = last ? low : high, pixel = last ? high : low;
  const int top = position(down, pixel / across.outputs, 0);
  const int left = position(across, pixel % across.outputs, 0);
  const int group = own_output / (outputs / convolution.groups), channels = convolution.channels;
  const int pixel_stride = last ? channels * convolution.groups : 1;
  const int channel_stride = last ? 1 : down.size * across.size;
  input += image * convolution.groups * channels * down.size * across.size;
  take_turn();
  if (index >= area * outputs) return;

  const uint32_t* bits = weight.bits + word_index(own_output, 0, weight.words());
  float dot = 0;
  for (int channel = 0; channel < channels; ++channel) {
    const T* plane = input + (group * channels + channel) * channel_stride;
    for (int tap_y = 0; tap_y < down.kernel; ++tap_y) {
      const int y = top + tap_y * down.dilation;
      if (!inside(down, y)) continue;
#pragma unroll 3
      for (int tap_x = 0; tap_x < across.kernel; ++tap_x) {
        const int x = left + tap_x * across.dilation;
        if (!inside(across, x)) continue;
        const unsigned column = (tap_y * across.kernel + tap_x) * channels + channel;
        const bool negative = bits[column / kWordBits * kPanel] >> column % kWordBits & 1;
        const float value = plane[(y * across.size + x) * pixel_stride];
        dot += value != value ? value : (value < 0) == negative ? 1 : -1;
      }
    }
  }
  store(output, image * area * outputs + index, affine_of(weight, own_output)(dot));
}

using LargeTile = Tile<4, 2, 2, 16, 3, 2>;
using WideTile = Tile<4, 2, 2, 8, 4, 2>;
using NarrowTile = Tile<2, 4, 1, 8, 4, 4>;
using SmallTile = Tile<1, 4, 1, 32, 3, 4>;

template <class Tile>
int64_t count_tiles(Destination& to, int groups) {
  // A group's tiles start at a panel, which may be most of a panel before the group.
  const int lead = groups > 1 && to.group_outputs % kPanel ? kPanel - 1 : 0;
  to.group_tiles = ceil_div(to.group_outputs + lead, Tile::kOutputs);
  to.tiles_across = to.group_tiles * groups;
  return ceil_div(to.rows, Tile::kRows) * to.tiles_across;
}

template <class Tile, bool Gather>
void launch_tiles(Context& context, const Operands& operands, Destination to) {
  const int64_t tiles = count_tiles<Tile>(to, operands.image.groups);
  launch(context, tile_kernel<Tile, Gather>,
         {dim3(tiles), Tile::kThreads, sizeof(typename Tile::Shared), true}, operands, to);
}

}  // namespace

void xnor(Context& context, Input input, const Convolution& convolution, const Weight& weight,
          Output output) {
  const Axis &y = convolution.y, &x = convolution.x;
  const int area = y.outputs * x.outputs;
  const int64_t rows = convolution.images * area;
  if (rows == 0) return;
  const auto pointwise = [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.outputs == axis.size;
  };
  const bool gather = convolution.groups > 1 || !pointwise(y) || !pointwise(x);
  const bool planes = !convolution.channels_last && area > 1;

  const int64_t few_bytes = sizeof(FewShared) + rows * weight.words() * sizeof(uint32_t);
  if (!gather && !planes && rows <= kFewRows && in_octets(input.data, weight.columns) &&
      few_bytes <= card(context).shared_bytes) {
    return with_element(input.dtype, [&]<class T>(T) {
      launch(context, few_rows_kernel<T>,
             {dim3(ceil_div(weight.outputs, kFewOutputs)), kFewThreads, few_bytes, true},
             static_cast<const T*>(input.data), rows, weight, output);
    });
  }

  const int group_outputs = weight.outputs / convolution.groups;
  const int64_t image_outputs = int64_t{area} * weight.outputs;
  const int64_t image_inputs = int64_t{y.size} * x.size * convolution.channels * convolution.groups;
  if (int64_t{convolution.channels} * group_outputs <= kDirectGroup && gather &&
      std::max(image_inputs, image_outputs) <= INT32_MAX) {
    const int64_t image_blocks = ceil_div(image_outputs, kDirectThreads);
    return with_element(input.dtype, [&]<class T>(T) {
      launch(context, direct_kernel<T>,
             {dim3(convolution.images * image_blocks), kDirectThreads, 0, true},
             static_cast<const T*>(input.data), convolution, weight, output, image_blocks);
    });
  }

  const Operands operands = prepare(context, input, convolution, weight, gather);
  Destination to{output, rows, area, planes, !planes && group_outputs % 8 == 0, group_outputs};
  const int architecture = card(context).architecture;
  const bool fills_card =
      architecture >= 80 && architecture < 100 && group_outputs > kWarpOutputs &&
      count_tiles<LargeTile>(to, convolution.groups) >= card(context).multiprocessors;
  if (gather) {
    (fills_card ? launch_tiles<WideTile, true> : launch_tiles<NarrowTile, true>)(context, operands,
                                                                                 to);
  } else {
    (fills_card ? launch_tiles<LargeTile, false> : launch_tiles<SmallTile, false>)(context,
                                                                                   operands, to);
  }
}

}  // namespace compresslib::binary
