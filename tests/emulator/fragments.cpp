// Runs the emulator's warp-wide instructions on fragments that CuTe lays out. A kernel and the
// emulator could agree on a wrong layout; NVIDIA's own description of the hardware cannot.
#include <cstdio>
#include <cute/tensor.hpp>
#include <random>
#include <vector>

#include "cuda/ptx.cuh"

namespace {

using namespace compresslib;

std::vector<int> random_integers(int count, int least, int most) {
  static std::mt19937 generator(0);
  std::vector<int> values(count);
  for (int& value : values) value = std::uniform_int_distribution(least, most)(generator);
  return values;
}

// CuTe's layouts map (lane, value in the lane) to a column-major index into the whole matrix.
template <class Layout, int Words, class Encode>
void fill(uint32_t (&fragment)[Words], const std::vector<int>& matrix, Encode encode) {
  constexpr int kValues = cute::size<1>(Layout{}), kBits = 32 * Words / kValues;
  for (int value = 0; value < kValues; ++value) {
    const uint32_t bits = encode(matrix[Layout{}(threadIdx.x, value)]);
    fragment[value * kBits / 32] |= bits << value * kBits % 32;
  }
}

template <class Instruction, class Encode, class Multiply>
int mma_faults(int least, int most, Encode encode, Multiply multiply) {
  using Traits = cute::MMA_Traits<Instruction>;
  constexpr int kRows = 16, kColumns = 8, kDepth = cute::size<2>(typename Traits::Shape_MNK{});
  const auto left = random_integers(kRows * kDepth, least, most);
  const auto right = random_integers(kColumns * kDepth, least, most);
  int faults = 0;
  emulator::run({dim3(1), kWarp}, [&] {
    uint32_t a[4] = {}, b[2] = {};
    fill<typename Traits::ALayout>(a, left, encode);
    fill<typename Traits::BLayout>(b, right, encode);
    typename Traits::ValTypeC c[4] = {0, 1, 2, 3};
    multiply(c, a, b);
    for (int value = 0; value < 4; ++value) {
      const int index = typename Traits::CLayout{}(emulator::lane(), value);
      int expected = value;
      for (int k = 0; k < kDepth; ++k) {
        expected += left[k * kRows + index % kRows] * right[k * kColumns + index / kRows];
      }
      faults += c[value] != expected;
    }
  });
  return faults;
}

// The second operand lies in shared memory, 64 columns deep, of which this takes the second 16.
int warpgroup_faults() {
  using namespace cute;
  using Traits = MMA_Traits<SM90_64x64x16_F32F16F16_RS<GMMA::Major::K, GMMA::Major::K>>;
  constexpr int kSide = 64, kDepth = 16;
  const auto left = random_integers(kSide * kDepth, -50, 50);
  const auto right = random_integers(kSide * kSide, -50, 50);
  const auto places = as_position_independent_swizzle_layout(
      tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, Shape<_64, _64>{}));
  int faults = 0;
  emulator::run({dim3(1), 4 * kWarp, kSide * kSide * 2}, [&] {
    for (int i = 0; i < kSide * kSide; ++i) {
      shared_memory<__half>()[places(i % kSide, i / kSide)] = float(right[i]);
    }
    uint32_t a[4] = {};
    fill<Traits::ALayout>(a, left, [](float x) { return __half_as_ushort(x); });
    float c[32] = {};
    ptx::warpgroup_mma<__half>(c, a, 2 * kDepth / 16);
    for (int value = 0; value < 32; ++value) {
      const int index = Traits::CLayout{}(threadIdx.x, value);
      int expected = 0;
      for (int k = 0; k < kDepth; ++k) {
        expected += left[k * kSide + index % kSide] * right[(kDepth + k) * kSide + index / kSide];
      }
      faults += c[value] != expected;
    }
  });
  return faults;
}

// Here the layouts map (lane, bit in the lane) to a bit of the data, whose values are their places.
template <class Instruction, bool Transposed>
int load_faults() {
  using Traits = cute::Copy_Traits<Instruction>;
  int faults = 0;
  emulator::run({dim3(1), kWarp}, [&] {
    alignas(16) uint16_t row[8];
    for (int i = 0; i < 8; ++i) row[i] = typename Traits::SrcLayout{}(emulator::lane(), 16 * i);
    uint32_t fragment[4];
    ptx::load_matrices<Transposed>(fragment, row);
    for (int i = 0; i < 8; ++i) {
      const uint16_t found = fragment[i / 2] >> i % 2 * 16;
      faults += found != typename Traits::DstLayout{}(emulator::lane(), 16 * i);
    }
  });
  return faults;
}

}  // namespace

// Prints each instruction with its number of misplaced values.
int main() {
  std::printf("mma.f16 %d\n",
              mma_faults<cute::SM80_16x8x16_F32F16F16F32_TN>(
                  -50, 50, [](float x) { return __half_as_ushort(x); }, ptx::mma<__half>));
  std::printf("mma.bf16 %d\n", mma_faults<cute::SM80_16x8x16_F32BF16BF16F32_TN>(
                                   -50, 50, [](float x) { return __float_as_uint(x) >> 16; },
                                   ptx::mma<__nv_bfloat16>));
  std::printf("mma.b1 %d\n", mma_faults<cute::SM80_16x8x256_S32U1U1S32_TN_ANDPOPC>(
                                 0, 1, [](int bit) { return bit; }, ptx::mma_and_popcount));
  std::printf("wgmma %d\n", warpgroup_faults());
  std::printf("ldmatrix %d\n", load_faults<cute::SM75_U32x4_LDSM_N, false>());
  std::printf("ldmatrix.trans %d\n", load_faults<cute::SM75_U16x8_LDSM_T, true>());
}
