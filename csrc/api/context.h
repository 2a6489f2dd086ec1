// What a kernel may ask of its caller. Headers in api/ declare each family's kernels over raw
// pointers; cpu/ and cuda/ both implement them, and ops/ binds either to torch.
#pragma once

#include <cstdint>

namespace compresslib {

enum class Dtype { float32, float16, bfloat16 };

constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

struct Input {
  const void* data;
  Dtype dtype;
};

struct Output {
  void* data;
  Dtype dtype;
};

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

class Context {
 public:
  int device = 0;
  void* stream = nullptr;

  // Uninitialised memory on the call's device, aligned to 64 bytes and freed with the context.
  // Not for use inside parallel_for.
  template <class T>
  T* scratch(int64_t count) {
    const int64_t bytes = count * static_cast<int64_t>(sizeof(T));
#ifndef __SANITIZE_ADDRESS__  // which sees the ends of separate blocks only
    if (bytes < spare_bytes_) {
      spare_bytes_ -= round_up(bytes, 64);
      return reinterpret_cast<T*>(spare_ + spare_bytes_);
    }
#endif
    return static_cast<T*>(allocate(bytes));
  }

  // Frees all that `scratch` has given. For the CPU, where the work is done when a kernel returns.
  virtual void free_scratch() = 0;

 protected:
  ~Context() = default;
  virtual void* allocate(int64_t bytes) = 0;

  static constexpr int kStackScratch = 96 << 10;

  // Memory at hand, which is given out from its end. An allocation costs as much as a small kernel.
  char* spare_ = nullptr;
  int64_t spare_bytes_ = 0;
};

}  // namespace compresslib
