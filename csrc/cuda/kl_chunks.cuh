// How the KL kernels' threads share rows, and read and write them a chunk of classes at a time.
#pragma once

#include "api/kl_math.h"
#include "cuda/elements.cuh"

namespace compresslib::kl {

// A thread loads this many chunks of each input before it uses the first.
constexpr int kTileChunks = 4;

// The classes in 16 bytes of the wider type.
template <class Student, class Teacher>
constexpr int kChunkClasses = sizeof(Student) == 4 || sizeof(Teacher) == 4 ? 4 : 8;

struct Division {
  int64_t quotient, remainder;
};

// 64-bit division takes as long as the whole of a short row.
__device__ inline Division divide(int64_t value, int64_t divisor) {
  if (divisor == 1) return {value, 0};
  const int64_t quotient = (value | divisor) >> 32
                               ? value / divisor
                               : static_cast<uint32_t>(value) / static_cast<uint32_t>(divisor);
  return {quotient, value - quotient * divisor};
}

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// A thread's place in the team that shares a row. Member m takes chunks m, m + team and so on.
// Neighbouring threads touch neighbouring memory, whichever axis the classes lie on.
struct Seat {
  int64_t outer, inner, row;
  int member;
  bool exists;

  __device__ Seat(const Problem& problem, int team) {
    const Division column = divide(global_thread(), problem.class_stride);
    const Division place = divide(column.quotient, team);
    member = place.remainder;
    row = place.quotient * problem.class_stride + column.remainder;
    exists = row < problem.rows();
    const Division position = divide(row, problem.inner);
    outer = position.quotient;
    inner = position.remainder;
  }
};

// Cuts a row into chunks of N classes. The first is cut short where that aligns the others.
template <int N>
struct Cuts {
  int classes, head;
  int64_t stride;
  bool packed;

  template <class First, class... Others>
  __device__ Cuts(const Problem& problem, const First* first, const Others*... others)
      : classes(problem.classes), stride(problem.class_stride) {
    packed = stride == 1 && ((!others || phase(others) == phase(first)) && ...);
    head = packed ? phase(first) : 0;
  }

  __device__ int start(int chunk) const { return chunk * N - head; }
  __device__ bool whole(int start) const { return packed && start >= 0 && start + N <= classes; }
  __device__ bool has(int index) const { return unsigned(index) < unsigned(classes); }

 private:
  template <class T>
  static __device__ int phase(const T* row) {
    return reinterpret_cast<uintptr_t>(row) / sizeof(T) % N;
  }
};

// N values in their stored type, which keeps a tile of 16-bit logits in half the registers.
template <class T, int N>
class Chunk {
 public:
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (uint32_t& word : words_.at) word = kMinusInfinity | kMinusInfinity << 16 * (kPerWord - 1);
  }

  // Classes beyond the row read as -inf.
  __device__ __forceinline__ void load(const T* row, const Cuts<N>& cuts, int start, bool whole) {
    if (whole) {
      words_ = *reinterpret_cast<const Words*>(row + start);
      return;
    }
    const Bits* source = reinterpret_cast<const Bits*>(row) + start * cuts.stride;
    words_ = {};
#pragma unroll
    for (int index = 0; index < N; ++index, source += cuts.stride) {
      const uint32_t bits = cuts.has(start + index) ? *source : kMinusInfinity;
      words_.at[index / kPerWord] |= bits << index % kPerWord * 16;
    }
  }

  __device__ __forceinline__ float operator[](int index) const {
    const uint32_t word = words_.at[index / kPerWord];
    if constexpr (kPerWord == 1) return __uint_as_float(word);
    if constexpr (kIsHalf) return __half2float(__ushort_as_half(word >> index % 2 * 16));
    return __uint_as_float(index % 2 ? word & 0xffff0000 : word << 16);
  }

  static __device__ __forceinline__ void store(T* row, const Cuts<N>& cuts, int start,
                                               const float (&values)[N]) {
    Words words;
#pragma unroll
    for (int word = 0; word < N / kPerWord; ++word) words.at[word] = pack(values + word * kPerWord);
    if (cuts.whole(start)) {
      *reinterpret_cast<Words*>(row + start) = words;
      return;
    }
    Bits* target = reinterpret_cast<Bits*>(row) + start * cuts.stride;
#pragma unroll
    for (int index = 0; index < N; ++index, target += cuts.stride) {
      if (cuts.has(start + index)) *target = words.at[index / kPerWord] >> index % kPerWord * 16;
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr uint32_t kMinusInfinity = kPerWord == 1 ? 0xff800000 : kIsHalf ? 0xfc00 : 0xff80;
  using Bits = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;

  struct alignas(N * sizeof(T)) Words {
    uint32_t at[N / kPerWord];
  };

  static __device__ __forceinline__ uint32_t pack(const float* values) {
    if constexpr (kPerWord == 1) {
      return __float_as_uint(values[0]);
    } else if constexpr (kIsHalf) {
      const __half2_raw pair = __floats2half2_rn(values[0], values[1]);
      return pair.x | uint32_t{pair.y} << 16;
    } else {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[0], values[1]);
      return pair.x | uint32_t{pair.y} << 16;
    }
  }

  Words words_;
};

template <class Student, class Teacher>
struct Tile {
  static constexpr int N = kChunkClasses<Student, Teacher>;
  Chunk<Student, N> student[kTileChunks];
  Chunk<Teacher, N> teacher[kTileChunks];

  // The chunks that begin at class `start` and every `step` classes after it.
  __device__ __forceinline__ Tile(const Student* student_row, const Teacher* teacher_row,
                                  const Cuts<N>& cuts, int start, int step) {
    const bool inside = start >= 0 && cuts.whole(start + (kTileChunks - 1) * step);
    if (inside) {
#pragma unroll
      for (int chunk = 0; chunk < kTileChunks; ++chunk, start += step) {
        student[chunk].load(student_row, cuts, start, true);
        teacher[chunk].load(teacher_row, cuts, start, true);
      }
      return;
    }
#pragma unroll
    for (int chunk = 0; chunk < kTileChunks; ++chunk, start += step) {
      if (start >= cuts.classes) {
        student[chunk].clear();
        teacher[chunk].clear();
      } else {
        student[chunk].load(student_row, cuts, start, cuts.whole(start));
        teacher[chunk].load(teacher_row, cuts, start, cuts.whole(start));
      }
    }
  }
};

template <class T>
__device__ T* row_of(const Logits& logits, const Seat& seat) {
  return logits.data ? static_cast<T*>(logits.data) + logits.offset(seat.outer, seat.inner)
                     : nullptr;
}

}  // namespace compresslib::kl
