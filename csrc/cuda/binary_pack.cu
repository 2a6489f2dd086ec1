// Floats to bits and back.
#include <algorithm>
#include <bit>

#include "cuda/binary_operands.cuh"

namespace compresslib::binary {
namespace {

constexpr int kThreads = 256;
constexpr int kSlices = kThreads / kPanel;
// Each row of a block's words is padded by one against bank conflicts.
constexpr int kSharedBytes = 2 * kThreads * sizeof(WordSigns);

enum class Reading { octets, rows, planes };

// Packs kThreads words: one segment of several pixels.
template <class T, Reading reading>
__device__ void pack_block(const T* values, const PackedImage& image, unsigned block) {
  const int shift = image.segment_shift, words = 1 << shift, pixels = kThreads >> shift;
  const unsigned parts = image.groups * image.segments, part = block % parts;
  const int group = part / image.segments, first_word = part % image.segments << shift;
  const int64_t first_pixel = int64_t{block / parts} * pixels;
  const int all_channels = image.groups * image.channels;
  const int own_row = threadIdx.x & (pixels - 1), own_word = threadIdx.x >> (8 - shift);
  static_assert(kThreads == 1 << 8);

  // Neighbouring threads read neighbouring memory, and shared memory puts the signs in order.
  // A thread takes four octets: those of its own word, or the same one of four rows.
  constexpr bool kPlanes = reading == Reading::planes;
  const int stride = kPlanes ? image.channel_stride : 1;
  const int first_row = kPlanes ? own_row : threadIdx.x >> (shift + 2);
  const int first_octet = kPlanes ? 4 * own_word : threadIdx.x & (4 * words - 1);
  const int row_step = kPlanes ? 0 : pixels / 4, octet_step = kPlanes ? 1 : 0;
  const int channel = first_word * kWordBits + 8 * first_octet;
  const int rows_left = min(image.pixels - first_pixel, int64_t{pixels}) - first_row;
  const int64_t plane = (first_pixel + first_row) / stride;
  values += (plane * (all_channels - 1) + group * image.channels + channel) * stride + first_pixel +
            first_row;
  Octet<T> octets[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int count = i * row_step < rows_left ? image.channels - channel - 8 * i * octet_step : 0;
    octets[i] = load_octet<reading == Reading::octets>(values, stride, count);
    values += kPlanes ? int64_t{8} * stride : int64_t{row_step} * all_channels;
  }
  OctetSigns* place = shared_memory<OctetSigns>() + first_row * (words + 1) * 4 + first_octet;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    place[i * (row_step * (words + 1) * 4 + octet_step)] = signs_of(octets[i]);
  __syncthreads();

  const WordSigns* row = shared_memory<WordSigns>() + own_row * (words + 1);
  const int64_t pixel = first_pixel + own_row;
  if ((pixel & -kPanel) < image.pixels && first_word + own_word < image.words) {
    image.bits[(pixel & -kPanel) / kPanel * image.panel_stride + (pixel & (kPanel - 1)) +
               (group * image.words + first_word + own_word) * image.word_stride] =
        row[own_word].bits();
  }
  if (image.negatives && own_word == 0 && pixel < image.pixels) {
    int count = 0;
    bool nan = false;
#pragma unroll 4
    for (int word = 0; word < words; ++word) {
      count += __popc(row[word].bits());
      nan |= row[word].saw_nan();
    }
    image.negatives[part * image.pixels + pixel] = nan ? NAN : count;
  }
}

// Sums one panel's signs over the taps that one kind of output keeps.
__device__ void sum_block(const Operands& operands, unsigned block) {
  const Weight& weight = operands.weight;
  const int kind = block / weight.panels(), words = operands.words();
  const int output = block % weight.panels() * kPanel + threadIdx.x % kPanel;
  const int channels = operands.image.channels, tap_words = operands.image.words;
  const uint32_t* bits = weight.bits + word_index(output, 0, weight.words());
  int sum = 0;
  if (operands.taps() == 1 && operands.y.before == 0 && operands.x.before == 0 && kind == 0) {
#pragma unroll 8
    for (int word = threadIdx.x / kPanel; word < words; word += kSlices) {
      const int count = min(channels - word * kWordBits, kWordBits);
      sum += count - 2 * __popc(bits[word * kPanel] & low_bits(count));
    }
  } else {
    const int y = operands.y_borders.example(kind / operands.x_borders.kinds);
    const int x = operands.x_borders.example(kind % operands.x_borders.kinds);
    for (int word = threadIdx.x / kPanel; word < words; word += kSlices) {
      const int tap = word / tap_words, channel = word % tap_words * kWordBits;
      const int column = tap * channels + channel, count = min(channels - channel, kWordBits);
      const uint32_t signs =
          __funnelshift_r(bits[column / kWordBits * kPanel],
                          bits[(column + count - 1) / kWordBits * kPanel], column) &
          low_bits(count);
      if (operands.spread_bits && kind == 0) {
        operands.spread_bits[word_index(output, word, words)] = signs;
      }
      if (inside(operands.y, position(operands.y, y, tap / operands.x.kernel)) &&
          inside(operands.x, position(operands.x, x, tap % operands.x.kernel))) {
        sum += count - 2 * __popc(signs);
      }
    }
  }
  int* sums = shared_memory<int>();
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kPanel) return;
  for (int slice = 1; slice < kSlices; ++slice) sum += sums[slice * kPanel + threadIdx.x];
  operands.sign_sums[int64_t{kind} * operands.padded_outputs() + output] = sum;
}

template <class T, Reading reading>
__global__ __launch_bounds__(kThreads, 4) void prepare_kernel(const T* values, Operands operands,
                                                              unsigned sum_blocks) {
  take_turn();
  if (blockIdx.x < sum_blocks) return sum_block(operands, blockIdx.x);
  pack_block<T, reading>(values, operands.image, blockIdx.x - sum_blocks);
}

PackedImage plan_image(int64_t pixels, int channels, int groups, int channel_stride) {
  const int words = ceil_div(channels, kWordBits);
  // A block has at least a panel of pixels, or a warp of them where they are neighbours in memory.
  const int shift = std::min<int>(std::bit_width(words - 1u), channel_stride == 1 ? 4 : 3);
  return {pixels,
          channels,
          groups,
          channel_stride,
          words,
          shift,
          int(ceil_div(words, 1 << shift)),
          int64_t{groups} * words * kPanel,
          kPanel};
}

void launch_prepare(Context& context, Input input, const Operands& operands, int64_t sum_blocks) {
  const PackedImage& image = operands.image;
  const int64_t pack_blocks =
      ceil_div(image.pixels, kThreads >> image.segment_shift) * image.groups * image.segments;
  with_element(input.dtype, [&]<class T>(T) {
    launch(context,
           image.channel_stride > 1                ? prepare_kernel<T, Reading::planes>
           : in_octets(input.data, image.channels) ? prepare_kernel<T, Reading::octets>
                                                   : prepare_kernel<T, Reading::rows>,
           {dim3(sum_blocks + pack_blocks), kThreads, kSharedBytes, true},
           static_cast<const T*>(input.data), operands, sum_blocks);
  });
}

constexpr int kUnpackWords = 16;

// A block unpacks kUnpackWords words of a panel, `Run` values to a store.
template <class T, int Run>
__global__ __launch_bounds__(kThreads) void unpack_kernel(Weight weight, T* dense,
                                                          unsigned blocks_across) {
  const int first_word = blockIdx.x % blocks_across * kUnpackWords;
  const int first_row = blockIdx.x / blocks_across * kPanel;
  uint32_t* bits = shared_memory<uint32_t>();
  T* scales = reinterpret_cast<T*>(bits + kUnpackWords * (kPanel + 1));
  const int own_row = threadIdx.x % kPanel, own_word = threadIdx.x / kPanel;
  static_assert(kThreads == kUnpackWords * kPanel);
  if (first_word + own_word < weight.words()) {
    bits[own_word * (kPanel + 1) + own_row] =
        weight.bits[word_index(first_row + own_row, first_word + own_word, weight.words())];
  }
  if (own_word == 0) scales[own_row] = T(affine_of(weight, first_row + own_row).scale());
  __syncthreads();

  constexpr int kRuns = kUnpackWords * kWordBits / Run;
#pragma unroll 4
  for (int item = threadIdx.x; item < kPanel * kRuns; item += kThreads) {
    const int row = item / kRuns, bit = item % kRuns * Run, column = first_word * kWordBits + bit;
    if (first_row + row >= weight.outputs || column >= weight.columns) continue;
    const uint32_t signs = bits[bit / kWordBits * (kPanel + 1) + row] >> bit % kWordBits;
    const T plus = scales[row], minus = -plus;
    struct alignas(Run * sizeof(T)) Values {
      T at[Run];
    } values;
#pragma unroll
    for (int i = 0; i < Run; ++i) values.at[i] = signs >> i & 1 ? minus : plus;
    *reinterpret_cast<Values*>(dense + int64_t{first_row + row} * weight.columns + column) = values;
  }
}

}  // namespace

Operands prepare(Context& context, Input input, const Convolution& convolution,
                 const Weight& weight, bool gather) {
  const Axis &y = convolution.y, &x = convolution.x;
  const int area = y.size * x.size;
  Operands operands{plan_image(convolution.images * area, convolution.channels, convolution.groups,
                               convolution.channels_last ? 1 : area),
                    y,
                    x,
                    Borders(y),
                    Borders(x),
                    weight};
  PackedImage& image = operands.image;
  if (gather) image.panel_stride = kPanel, image.word_stride = round_up(image.pixels, kPanel);
  const int64_t kinds = int64_t{operands.y_borders.kinds} * operands.x_borders.kinds;
  const bool spread = operands.taps() > 1 && image.channels % kWordBits;

  // One allocation, since each takes the host about as long as a small kernel takes the GPU.
  const int64_t image_words = round_up(image.pixels, kPanel) * image.groups * image.words;
  const int64_t spread_words = spread ? int64_t{operands.padded_outputs()} * operands.words() : 0;
  const int64_t sums = kinds * operands.padded_outputs();
  image.bits = context.scratch<uint32_t>(image_words + spread_words + sums +
                                         image.pixels * image.groups * image.segments);
  operands.spread_bits = spread ? image.bits + image_words : nullptr;
  operands.sign_sums = reinterpret_cast<float*>(image.bits + image_words + spread_words);
  image.negatives = operands.sign_sums + sums;
  launch_prepare(context, input, operands, kinds * weight.panels());
  return operands;
}

void pack(Context& context, Input values, int rows, int columns, uint32_t* bits) {
  Operands operands{plan_image(rows, columns, 1, 1)};
  operands.image.bits = bits;
  launch_prepare(context, values, operands, 0);
}

void unpack(Context& context, const Weight& weight, Output dense) {
  const int64_t blocks_across = ceil_div(weight.words(), kUnpackWords);
  with_element(dense.dtype, [&]<class T>(T) {
    constexpr int kRun = 16 / sizeof(T);
    launch(context, weight.columns % kRun ? unpack_kernel<T, 1> : unpack_kernel<T, kRun>,
           {dim3(blocks_across * weight.panels()), kThreads, (kUnpackWords + 2) * kPanel * 4},
           weight, static_cast<T*>(dense.data), blocks_across);
  });
}

}  // namespace compresslib::binary
