// The tiled XNOR product: a GEMM over bits, whose rows a convolution gathers as it loads them.
#pragma once

#include "cuda/binary_operands.cuh"

namespace compresslib::binary {

constexpr int kStepWords = 8;  // the depth of one mma
constexpr int kWarpOutputs = 64;

// Where results go, and how blocks share them out. A row is one pixel of one output image.
struct Destination {
  Output output;
  int64_t rows;
  int area;
  bool planes;     // outputs are an area apart, and rows are neighbours
  bool in_octets;  // outputs are neighbours, and every group's are whole octets
  int group_outputs;
  unsigned group_tiles, tiles_across;
};

// A warp computes `Panels` panels of rows for kWarpOutputs outputs. A stage is `Words` deep.
template <int Panels, int WarpsDown, int WarpsAcross, int Words, int Stages, int Blocks>
struct Tile {
  static constexpr int kPanels = Panels, kWarpsDown = WarpsDown, kWords = Words, kStages = Stages;
  static constexpr int kBlocks =
      Blocks;  // on a multiprocessor at once; __popc needs more registers
  static constexpr int kThreads = WarpsDown * WarpsAcross * kWarp;
  static constexpr int kWarpRows = Panels * kPanel;
  static constexpr int kRows = WarpsDown * kWarpRows, kOutputs = WarpsAcross * kWarpOutputs;

  struct Stage {
    uint32_t rows[kRows * Words], weights[kOutputs * Words];
  };

  // Half of a warp's results on their way out; the odd length spreads both ways over the banks.
  using Exchange = float[kWarpRows][kWarpOutputs / 2 + 1];

  struct Shared {
    union {
      Stage stages[Stages];
      Exchange exchanges[WarpsDown * WarpsAcross];
    };
    float scales[kOutputs], biases[kOutputs], sign_sums[kOutputs];
    int kinds[kRows];
    float negatives[kRows];
  };

  // A stage keeps the panels of global memory, but with the halves of words 2 and 3 of every four
  // swapped, so that the four words that a quad of lanes reads lie in different banks.
  __device__ static int place(int row, int word) {
    return (row / kPanel * Words + word) * kPanel + (row % kPanel ^ (word & 2) << 2);
  }
};

// Copies `Rows` rows of a matrix in panels to successive stages.
template <class Tile, int Rows>
class PanelLoader {
 public:
  __device__ PanelLoader(const uint32_t* bits, int64_t first_row, int64_t rows, int words) {
    const int word = threadIdx.x / 4 % Tile::kWords;
    const int row = threadIdx.x / 4 / Tile::kWords * kPanel + threadIdx.x % 4 * 4;
    source_ = bits + word_index(first_row + row, word, words);
    place_ = Tile::place(row, word);
    rows_left_ = min(rows - first_row, int64_t{Rows}) - row;
    words_left_ = words - word;
    words_ = words;
  }

  __device__ void load(uint32_t* stage) {
    constexpr int kRowsAtOnce = Tile::kThreads * 4 / Tile::kWords;
    static_assert(Rows % kRowsAtOnce == 0 && kRowsAtOnce % kPanel == 0);
#pragma unroll
    for (int row = 0; row < Rows; row += kRowsAtOnce) {
      ptx::copy_async(stage + place_ + row * Tile::kWords, source_ + int64_t{row} * words_,
                      row < rows_left_ && words_left_ > 0);
    }
    source_ += Tile::kWords * kPanel;
    words_left_ -= Tile::kWords;
  }

 private:
  const uint32_t* source_;
  int place_, rows_left_, words_left_, words_;
};

// The pixels under one output pixel. Each thread of a block gathers those of its own row.
class Window {
 public:
  __device__ Window(const Operands& operands, const Destination& to, int64_t row, int group)
      : operands_(operands), group_(group) {
    row = min(row, to.rows - 1);
    const int64_t image = row / to.area;
    const unsigned pixel = row - image * to.area, width = operands.x.outputs;
    const int y = pixel / width, x = pixel - y * width;
    top_ = position(operands.y, y, 0);
    left_ = position(operands.x, x, 0);
    corner_ = (image * operands.y.size + top_) * operands.x.size + left_;
    first_plane_ =
        operands.image.bits + group * operands.image.words * operands.image.word_stride + corner_;
    kind_ = operands.y_borders.kind(y) * operands.x_borders.kinds + operands.x_borders.kind(x);
  }

  __device__ int kind() const { return kind_; }

  __device__ float negatives() const {
    const PackedImage& image = operands_.image;
    const float* counts = image.negatives + group_ * image.segments * image.pixels + corner_;
    float sum = 0;
#pragma unroll 1
    for (int segment = 0; segment < image.segments; ++segment, counts += image.pixels) {
      // Three by three, so that nine loads are in flight together.
#pragma unroll 1
      for (int y = 0; y < operands_.y.kernel; y += 3) {
#pragma unroll 1
        for (int x = 0; x < operands_.x.kernel; x += 3) {
          float found[9];
#pragma unroll
          for (int i = 0; i < 9; ++i) {
            found[i] = covers(y + i / 3, x + i % 3) ? counts[offset(y + i / 3, x + i % 3)] : 0;
          }
#pragma unroll
          for (float count : found) sum += count;
        }
      }
    }
    return sum;
  }

  template <class Tile>
  __device__ void load(uint32_t* stage) {
    static_assert(Tile::kThreads == Tile::kRows);
#pragma unroll
    for (int word = 0; word < Tile::kWords; ++word) {
      // An `if` would be compiled without a branch, and cost every word what a tap costs.
#pragma unroll 1
      while (word >= tap_end_) next_tap();
      ptx::copy_word_async(stage + Tile::place(threadIdx.x, word), source_, present_);
      source_ += operands_.image.word_stride;
    }
    tap_end_ -= Tile::kWords;
  }

 private:
  __device__ bool covers(int tap_y, int tap_x) const {
    const Axis &y = operands_.y, &x = operands_.x;
    return ((tap_y < y.kernel) & inside(y, top_ + tap_y * y.dilation)) &
           ((tap_x < x.kernel) & inside(x, left_ + tap_x * x.dilation));
  }

  __device__ int64_t offset(int tap_y, int tap_x) const {
    return int64_t{tap_y * operands_.y.dilation} * operands_.x.size + tap_x * operands_.x.dilation;
  }

  __device__ void next_tap() {
    present_ = covers(tap_y_, tap_x_);
    source_ = first_plane_ + offset(tap_y_, tap_x_);
    tap_end_ += operands_.image.words;
    if (++tap_x_ == operands_.x.kernel) tap_x_ = 0, ++tap_y_;
  }

  const Operands& operands_;
  const uint32_t *first_plane_, *source_ = nullptr;
  int64_t corner_;
  int group_, kind_, top_, left_, tap_y_ = 0, tap_x_ = 0, tap_end_ = 0;
  bool present_ = false;
};

// A lane's share of its warp's results. Lane 4 g + t has rows 2 g and 2 g + 1 of each panel, and
// outputs 8 t to 8 t + 7 of each half of the 64: an order chosen for wide loads and stores.
template <class T, int Panels>
struct Fragments {
  T values[Panels][8][4];

  __device__ T& at(int row, int half, int output) {
    return values[row / 2][half * 4 + output % 4][row % 2 * 2 + output / 4];
  }
  __device__ static int row_in_warp(int row) {
    return row / 2 * kPanel + threadIdx.x % kWarp / 4 * 2 + row % 2;
  }
  __device__ static int output_in_warp(int half) { return half * 32 + threadIdx.x % 4 * 8; }
};

// Adds popcount(row & weight) over kStepWords words from `word` on.
template <class Tile>
__device__ __forceinline__ void multiply(Fragments<int, Tile::kPanels>& counts,
                                         const uint32_t* rows, const uint32_t* weights, int word) {
  const int group = threadIdx.x % kWarp / 4, in_group = threadIdx.x % 4;
  const auto two_rows = [&](int panel, int word) {
    return *reinterpret_cast<const uint2*>(rows + panel * kPanel * Tile::kWords +
                                           Tile::place(2 * group, word));
  };
  const auto four_weights = [&](int half, int output, int word) {
    return *reinterpret_cast<const uint4*>(weights + half * 32 * Tile::kWords +
                                           Tile::place(output, word));
  };
  if (ptx::has_native_bit_mma()) {
    uint32_t a[Tile::kPanels][4];
#pragma unroll
    for (int i = 0; i < 2 * Tile::kPanels; ++i) {
      const uint2 two = two_rows(i / 2, word + i % 2 * 4 + in_group);
      a[i / 2][i % 2 * 2] = two.x, a[i / 2][i % 2 * 2 + 1] = two.y;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 low = four_weights(half, 4 * group, word + in_group);
      const uint4 high = four_weights(half, 4 * group, word + 4 + in_group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t b[2] = {ptx::fresh_copy((&low.x)[i]), ptx::fresh_copy((&high.x)[i])};
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          ptx::mma_and_popcount(counts.values[panel][4 * half + i], a[panel], b);
        }
      }
    }
  } else {
#pragma unroll 1
    for (int end = word + kStepWords; word < end; ++word) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 four = four_weights(i / 2, 8 * in_group + i % 2 * 4, word);
        const uint32_t b[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int row = 0; row < 2 * Tile::kPanels; ++row) {
          const uint2 two = two_rows(row / 2, word);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            counts.at(row, i / 2, i % 2 * 4 + j) += __popc((row % 2 ? two.y : two.x) & b[j]);
          }
        }
      }
    }
  }
}

// The part of the output that one warp writes. Its outputs count from the start of a panel, so the
// first may belong to the group before.
struct Patch {
  int64_t first_row;
  int first_output, group_begin, group_end, outputs;

  __device__ bool owns(int output) const { return group_begin <= output && output < group_end; }
};

template <int Panels>
__device__ __forceinline__ void store_octets(Fragments<float, Panels>& results, int half,
                                             const Destination& to, const Patch& patch) {
  const int output = patch.first_output + results.output_in_warp(half);
  if (!patch.owns(output)) return;
  for_element(to.output.dtype, [&]<class T>(T) {
#pragma unroll
    for (int row = 0; row < 2 * Panels; ++row) {
      Octet<T> octet;
#pragma unroll
      for (int i = 0; i < 8; ++i) octet.values[i] = T(results.at(row, half, i));
      const int64_t index = patch.first_row + results.row_in_warp(row);
      T* target = static_cast<T*>(to.output.data) + index * patch.outputs + output;
      if (index < to.rows) *reinterpret_cast<Octet<T>*>(target) = octet;
    }
  });
}

// Any layout and alignment: through shared memory, so that a warp's lanes write neighbours.
template <int Panels, class Exchange>
__device__ __forceinline__ void store_singly(Fragments<float, Panels>& results, int half,
                                             const Destination& to, const Patch& patch,
                                             Exchange& exchange) {
  const int lane = threadIdx.x % kWarp, first_output = patch.first_output + half * 32;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 16 * Panels; ++i) {
    exchange[results.row_in_warp(i / 8)][lane % 4 * 8 + i % 8] = results.at(i / 8, half, i % 8);
  }
  __syncwarp();
  const auto write = [&](int64_t index, int64_t stride, const float* from, int step, int count) {
    for_element(to.output.dtype, [&]<class T>(T) {
      T* target = static_cast<T*>(to.output.data) + index;
#pragma unroll 4
      for (int i = 0; i < count; ++i, target += stride) *target = T(from[i * step]);
    });
  };
  const int rows = min(to.rows - patch.first_row, int64_t{Panels * kPanel});
  if (!to.planes) {
    if (!patch.owns(first_output + lane)) return;
    return write(patch.first_row * patch.outputs + first_output + lane, patch.outputs,
                 &exchange[0][lane], sizeof(exchange[0]) / sizeof(float), rows);
  }
  const int begin = max(first_output, patch.group_begin);
  const int end = min(first_output + 32, patch.group_end);
#pragma unroll 1
  for (int row = lane; row < rows; row += kWarp) {
    const int64_t index = patch.first_row + row, image = index / to.area;
    write((image * (patch.outputs - 1) + begin) * to.area + index, to.area,
          &exchange[row][begin - first_output], 1, end - begin);
  }
}

// Without `Gather`, the rows are the image's pixels as they lie: a linear layer.
template <class Tile, bool Gather>
__global__ __launch_bounds__(Tile::kThreads, ptx::has_native_bit_mma()
                                                 ? Tile::kBlocks
                                                 : 1) void tile_kernel(Operands operands,
                                                                       Destination to) {
  // Large tiles only feed tensor cores, and would spill registers around __popc.
  if (Tile::kPanels > 2 && !ptx::has_native_bit_mma()) return;
  auto& shared = *shared_memory<typename Tile::Shared>();
  const Weight& weight = operands.weight;
  const PackedImage& image = operands.image;
  const unsigned across = blockIdx.x % to.tiles_across;
  const int group = Gather ? across / to.group_tiles : 0, group_begin = group * to.group_outputs;
  const int first_output =
      (group_begin & -kPanel) + (across - group * to.group_tiles) * Tile::kOutputs;
  const int64_t first_row = int64_t{blockIdx.x / to.tiles_across} * Tile::kRows;
  const int words = operands.words();

  Window window(operands, to, first_row + threadIdx.x, group);
  PanelLoader<Tile, Tile::kRows> rows(image.bits, first_row, to.rows, words);
  PanelLoader<Tile, Tile::kOutputs> weights(
      operands.spread_bits ? operands.spread_bits : weight.bits, first_output, weight.outputs,
      words);
  take_turn();
  const auto load = [&](int word, int stage) {
    if (word < words) {
      if constexpr (Gather) {
        window.load<Tile>(shared.stages[stage].rows);
      } else {
        rows.load(shared.stages[stage].rows);
      }
      weights.load(shared.stages[stage].weights);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < Tile::kStages - 1; ++stage) load(stage * Tile::kWords, stage);

  for (int i = threadIdx.x; i < Tile::kOutputs; i += Tile::kThreads) {
    const Affine affine = affine_of(weight, first_output + i);
    if (!Gather && first_output + i < weight.outputs) {
      shared.sign_sums[i] = operands.sign_sums[first_output + i];
    }
    shared.scales[i] = affine.scale();
    shared.biases[i] = affine.bias();
  }
  if constexpr (Gather) {
    shared.negatives[threadIdx.x] = window.negatives();
    shared.kinds[threadIdx.x] = window.kind();
  } else if (threadIdx.x < Tile::kRows && first_row + threadIdx.x < to.rows) {
    float sum = 0;
#pragma unroll 8
    for (int segment = 0; segment < image.segments; ++segment) {
      sum += image.negatives[segment * image.pixels + first_row + threadIdx.x];
    }
    shared.negatives[threadIdx.x] = sum;
  }

  const int warp = threadIdx.x / kWarp;
  const int warp_row = warp % Tile::kWarpsDown * Tile::kWarpRows;
  const int warp_output = warp / Tile::kWarpsDown * kWarpOutputs;
  Fragments<int, Tile::kPanels> counts{};
  for (int word = 0, stage = 0, free = Tile::kStages - 1; word < words; word += Tile::kWords) {
    ptx::wait_copies<Tile::kStages - 2>();
    __syncthreads();
#pragma unroll
    for (int step = 0; step < Tile::kWords; step += kStepWords) {
      multiply<Tile>(counts, shared.stages[stage].rows + warp_row * Tile::kWords,
                     shared.stages[stage].weights + warp_output * Tile::kWords, step);
      // After the first step, so that the tensor cores have work while the copies are issued.
      if (step == 0) load(word + (Tile::kStages - 1) * Tile::kWords, free);
    }
    free = stage;
    stage = stage + 1 == Tile::kStages ? 0 : stage + 1;
  }
  if (!to.in_octets) __syncthreads();  // the exchanges lie over the stages

  const Patch patch{first_row + warp_row, first_output + warp_output, group_begin,
                    group_begin + to.group_outputs, weight.outputs};
  if (patch.first_row >= to.rows) return;
  Fragments<float, Tile::kPanels> results;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int output = warp_output + results.output_in_warp(half);
    const auto octet_at = [](const float* first) {
      return *reinterpret_cast<const Octet<float>*>(first);
    };
    const Octet<float> scales = octet_at(shared.scales + output);
    const Octet<float> biases = octet_at(shared.biases + output);
    const float* sign_sums =
        operands.sign_sums + min(first_output + output, operands.padded_outputs() - 8);
#pragma unroll
    for (int row = 0; row < 2 * Tile::kPanels; ++row) {
      const int index = warp_row + results.row_in_warp(row);
      const Octet<float> sums =
          octet_at(Gather ? sign_sums + int64_t{shared.kinds[index]} * operands.padded_outputs()
                          : shared.sign_sums + output);
      const float negatives = shared.negatives[index];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float dot = fmaf(counts.at(row, half, i), 4, fmaf(negatives, -2, sums.values[i]));
        results.at(row, half, i) = fmaf(dot, scales.values[i], biases.values[i]);
      }
    }
    if (to.in_octets) {
      store_octets(results, half, to, patch);
    } else {
      store_singly(results, half, to, patch, shared.exchanges[warp]);
    }
  }
}

}  // namespace compresslib::binary
