// Four planes of floats become one of bytes. With a stride of 1 and lines as wide as the output's,
// a tap of a run of pixels is then a run of those bytes. Padding is a byte that counts nothing.
#include "cpu/binary_planes.h"

#include <atomic>

#include "api/binary_borders.h"
#include "cpu/binary_nibbles.h"
#include "cpu/binary_vectors.h"
#include "cpu/parallel.h"

namespace compresslib::binary {
namespace {

constexpr uint8_t kPadding = 0x80;
constexpr int kBlockVectors = 2, kBlockPixels = kBlockVectors * kBytes;
constexpr int kTileOutputs = 2 * kTileVectors / kBlockVectors;
constexpr int kPanelPairs = kPanel / 2;
constexpr int kStripPixels = 4096;  // that are packed at a time, besides those that windows reach

// From the order of the pixels to that of the sums, where byte j of lane i is pixel j * kLanes + i.
Bytes deal(Bytes pixels) {
  const Ints lanes = lane_numbers();
  return simd::transpose_bytes(
      Bytes(__builtin_shuffle(Ints(pixels), lanes % 4 * (kLanes / 4) + lanes / 4)));
}

Bytes undeal(Bytes dealt) {
  const Ints lanes = lane_numbers();
  return Bytes(__builtin_shuffle(Ints(simd::transpose_bytes(dealt)),
                                 lanes % (kLanes / 4) * 4 + lanes / (kLanes / 4)));
}

// From a window's first pixel to its last.
int64_t window_span(const Convolution& convolution) {
  const Axis &y = convolution.y, &x = convolution.x;
  return int64_t{y.kernel - 1} * y.dilation * x.size + (x.kernel - 1) * x.dilation;
}

// In vector instructions, roughly.
int64_t block_work(const Convolution& convolution, const Weight& weight) {
  const int64_t nibbles = convolution.taps() * ceil_div(convolution.channels, 4);
  return kBlockVectors *
         ((weight.outputs + 4) * (3 * nibbles / 2 + 20) + 12 * convolution.channels);
}

int64_t wanted_workers(int64_t blocks, int64_t work) {
  return std::clamp<int64_t>(2 * blocks * work / kGrain, 1, thread_count());
}

class Planes {
 public:
  Planes(Input input, const Convolution& convolution, const Weight& weight, Output output)
      : input_(input),
        convolution_(convolution),
        weight_(weight),
        output_(output),
        planes_(ceil_div(convolution.channels, 4)),
        nibbles_(round_up(convolution.taps() * planes_, kNibbleRun)),
        blocks_(ceil_div(convolution.output_area(), kBlockPixels)),
        pitch_(round_up(std::min(kStripPixels, blocks_ * kBlockPixels) + window_span(convolution) +
                            kBytes,
                        128) +
               64),
        edge_pitch_(convolution.x.size + kBlockPixels) {}

  bool run(Context& context) {
    const int64_t tasks = convolution_.images * blocks_;
    const int64_t work = block_work(convolution_, weight_);
    const int workers = std::min(tasks, wanted_workers(tasks, work));
    const int64_t panel_bytes = kBlockPixels * nibbles_, plane_bytes = planes_ * pitch_;
    const int64_t choice_bytes = round_up(int64_t{weight_.panels()} * nibbles_ * kPanel, 64);
    const int64_t affine_bytes = 2 * weight_.panels() * kPanel * sizeof(float);
    const int64_t bytes = round_up(panel_bytes + plane_bytes + choice_bytes + affine_bytes +
                                       convolution_.x.kernel * edge_pitch_,
                                   64);
    uint8_t* buffers = context.scratch<uint8_t>(workers * bytes);
    std::atomic<bool> served = true;
    parallel_for(workers, 1, [&](int64_t worker, int64_t end) {
      Planes own = *this;
      uint8_t* buffer = buffers + worker * bytes;
      own.panel_ = reinterpret_cast<Bytes*>(buffer);
      own.signs_ = buffer += panel_bytes;
      own.choices_ = reinterpret_cast<uint16_t*>(buffer += plane_bytes);
      own.scales_ = reinterpret_cast<float*>(buffer += choice_bytes);
      own.edges_ = buffer + affine_bytes;
      own.prepare_weight();
      own.find_edges();
      if (!own.run_tasks(share_start(worker, workers, tasks, work),
                         share_start(end, workers, tasks, work)))
        served = false;
    });
    return served;
  }

 private:
  bool run_tasks(int64_t task, int64_t end) const {
    for (int count; task < end; task += count) {
      const int64_t image = task / blocks_;
      const int block = task % blocks_, first = block * kBlockPixels;
      count = std::min<int64_t>({end - task, blocks_ - block, kStripPixels / kBlockPixels});
      const int pixels = count * kBlockPixels;
      if (!simd::with_format(input_.dtype,
                             [&](auto format) { return pack(format, image, first, pixels); }))
        return false;
      for (int done = 0; done < pixels; done += kBlockPixels) {
        Differences real;
        gather(done, (first + done) % convolution_.x.size, real);
        simd::with_format(output_.dtype,
                          [&](auto format) { multiply(format, image, first + done, real); });
      }
    }
    return true;
  }

  void prepare_weight() const {
    const int channels = convolution_.channels, padded = weight_.panels() * kPanel;
    for (int output = 0; output < padded; output += kLanes) {
      const Affine affine(weight_, output);
      simd::store(scales_ + output, affine.scale);
      simd::store(scales_ + padded + output, affine.bias);
    }
    std::fill_n(choices_, padded / 2 * nibbles_, 0);
    for (int output = 0; output < padded; output += kLanes) {
      const uint32_t* words = weight_.bits + word_index(output, 0, weight_.words());
      uint16_t* target = choices(output);
      for (int start = 0; start < weight_.columns; start += channels) {
        for (int channel = 0; channel < channels; channel += kWordBits) {
          const int count = std::min(kWordBits, channels - channel);
          const Words signs = load_signs(words, start + channel, count);
          const Words firsts = simd::alternate<0>(signs, signs),
                      seconds = simd::alternate<1>(signs, signs);
          for (int bit = 0; bit < count; bit += 4, target += kPanelPairs) {
            const auto pairs = __builtin_convertvector(
                (firsts >> bit & 15) << 4 | (seconds >> bit & 15) << 8, simd::Shorts);
            std::memcpy(target, &pairs, sizeof(pairs) / 2);
          }
        }
      }
    }
  }

  // As [panel][nibble][pair].
  uint16_t* choices(int output) const {
    return choices_ + int64_t{output / kPanel} * nibbles_ * kPanelPairs + output % kPanel / 2;
  }

  // For each column of the kernel, which pixels of consecutive lines read padding there.
  void find_edges() const {
    const Axis x = convolution_.x;
    for (int across = 0; across < x.kernel; ++across) {
      uint8_t* edge = edges_ + across * edge_pitch_;
      for (int i = 0; i < x.size; ++i) edge[i] = inside(x, position(x, i, across)) ? 0 : kPadding;
      for (int64_t done = x.size; done < edge_pitch_; done *= 2)
        std::copy_n(edge, std::min(done, edge_pitch_ - done), edge + done);
    }
  }

  // What the windows of `pixels` outputs from `first` on read. False if that has a NaN.
  [[gnu::noinline]] bool pack(auto format, int64_t image, int first, int pixels) const {
    const Axis &y = convolution_.y, &x = convolution_.x;
    const int64_t area = y.size * x.size, start = first - (int64_t{y.before} * x.size + x.before);
    const int64_t length = pixels + window_span(convolution_);
    const int64_t begin = std::clamp<int64_t>(-start, 0, length),
                  end = std::clamp<int64_t>(area - start, begin, length);
    const int channels = convolution_.channels;
    const void* const data = input_.data;
    Words nans{};
    for (int channel = 0; channel < channels; channel += 4) {
      uint8_t* target = signs_ + channel / 4 * pitch_;
      const int64_t corner = (image * channels + channel) * area + start;
      const auto pack_vector = [&](int64_t at, int count,
                                   int planes) __attribute__((always_inline)) {
        Words signs{};
#pragma GCC unroll 4
        for (int plane = 0; plane < 4; ++plane) {
          if (plane == planes) break;
          Floats values[4];
#pragma GCC unroll 4
          for (int j = 0; j < 4; ++j) {
            values[j] =
                load(format, data, corner + plane * area + at + j * kLanes, count - j * kLanes);
            signs = set_where_negative(signs, values[j], 1 << (8 * j + plane));
          }
          nans = mark_nans(mark_nans(nans, values[0], values[1]), values[2], values[3]);
        }
        const Bytes bytes = undeal(Bytes(signs));
        std::memcpy(target + at, &bytes, kBytes);
      };
      const int planes = channels - channel;
      int64_t at = begin;
      for (; at + kBytes <= end; at += kBytes) pack_vector(at, kBytes, planes);
      if (at < end) pack_vector(at, end - at, planes);
      std::fill(target, target + begin, kPadding);
      std::fill(target + end, target + length, kPadding);
    }
    return !has_nan(nans);
  }

  static Words set_where_negative(Words bits, Floats values, uint32_t bit) {
#ifdef __AVX512F__
    return values < 0 ? bits | bit : bits;
#else
    return bits | (Words(values < 0) & bit);
#endif
  }

  // Fills the panel with a block's windows, and counts their inputs that are not padding.
  [[gnu::noinline]] void gather(int pixel, int first_x, Differences& real) const {
    const Axis y = convolution_.y, x = convolution_.x;
    const int64_t planes = planes_, pitch = pitch_;
    for (int v = 0; v < kBlockVectors; ++v) {
      Bytes* target = panel_ + v * nibbles_;
      BytePairs even{}, odd{};
      for (int down = 0; down < y.kernel; ++down) {
        for (int across = 0; across < x.kernel; ++across) {
          const Bytes edge = simd::load_bytes(edges_ + across * edge_pitch_ + first_x + v * kBytes);
          const uint8_t* source = signs_ + pixel + v * kBytes +
                                  int64_t{down} * y.dilation * x.size + across * x.dilation;
          for (int plane = 0; plane < planes; ++plane, source += pitch)
            *target++ = deal(simd::load_bytes(source) | edge);
          const BytePairs flags = ~BytePairs(target[-1]);
          even += flags >> 7 & 1, odd += flags >> 15;
        }
      }
      std::fill(target, panel_ + (v + 1) * nibbles_, Bytes{});
      const uint16_t channels = convolution_.channels;
      real[v][0] = even * channels, real[v][1] = odd * channels;
    }
  }

  [[gnu::noinline]] void multiply(auto format, int64_t image, int pixel,
                                  const Differences& real) const {
    const int outputs = weight_.outputs, nibbles = nibbles_;
    const int64_t area = convolution_.output_area();
    const float *scales = scales_, *biases = scales + weight_.panels() * kPanel;
    void* const data = output_.data;
    for (int first = 0; first < outputs; first += kTileOutputs) {
      Differences totals[kTileOutputs];
      for (int nibble = 0; nibble < nibbles; nibble += kMostNibbles) {
        count_nibbles<kBlockVectors, kPanelPairs>(
            choices(first) + nibble * kPanelPairs, 1, panel_ + nibble, nibbles,
            std::min(kMostNibbles, nibbles - nibble), nibble > 0, totals);
      }
      const auto write = [&](int pixels) __attribute__((always_inline)) {
        for (int output = first; output < std::min(outputs, first + kTileOutputs); ++output) {
          const Floats scale = simd::splat(scales[output]), bias = simd::splat(biases[output]);
          const int64_t place = (image * outputs + output) * area + pixel;
#pragma GCC unroll 8
          for (int i = 0; i < 4 * kBlockVectors; ++i) {
            if (i * kLanes >= pixels) break;
            const Ints pairs = Ints(real[i / 4][i % 2] - 2 * totals[output - first][i / 4][i % 2]);
            const Ints dots = (i % 4 < 2 ? Ints(Words(pairs) << 16) : pairs) >> 16;
            store(format, data, place + i * kLanes,
                  simd::fma(__builtin_convertvector(dots, Floats), scale, bias), 0,
                  pixels - i * kLanes);
          }
        }
      };
      area - pixel >= kBlockPixels ? write(kBlockPixels) : write(area - pixel);
    }
  }

  const Input input_;
  const Convolution convolution_;
  const Weight weight_;
  const Output output_;
  const int planes_, nibbles_, blocks_;
  const int64_t pitch_, edge_pitch_;
  // Each worker's own.
  Bytes* panel_ = nullptr;  // [vector][tap][plane]
  uint8_t *signs_ = nullptr, *edges_ = nullptr;
  uint16_t* choices_ = nullptr;
  float* scales_ = nullptr;  // and then the biases
};

}  // namespace

bool suits_planes(const Convolution& convolution, const Weight& weight) {
  const Axis &y = convolution.y, &x = convolution.x;
  if (convolution.channels_last || convolution.groups > 1 || y.stride > 1 || x.stride > 1 ||
      x.outputs != x.size || weight.columns > INT16_MAX ||
      window_span(convolution) > kStripPixels || !simd::can_shuffle())
    return false;
  const int64_t area = convolution.output_area(), blocks = ceil_div(area, kBlockPixels);
  const int64_t tasks = convolution.images * blocks;
  // Transposing, which this saves, counts for more the fewer the channels are.
  const double gain = 1.05 + 8. / convolution.channels;
  // Each worker prepares the whole weight, and needs a few blocks to pay for that.
  return gain * area >= blocks * kBlockPixels &&
         tasks >= 4 * wanted_workers(tasks, block_work(convolution, weight));
}

bool xnor_planes(Context& context, Input input, const Convolution& convolution,
                 const Weight& weight, Output output) {
  return Planes(input, convolution, weight, output).run(context);
}

}  // namespace compresslib::binary
