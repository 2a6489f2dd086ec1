// What every binding needs from torch. Python checks what users pass and lays it out; the checks
// here keep a direct call through torch.ops from reaching memory that it does not own.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <vector>

#include "api/context.h"

#ifdef COMPRESSLIB_CUDA
#define COMPRESSLIB_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(compresslib, CUDA, library)
#else
#define COMPRESSLIB_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(compresslib, CPU, library)
#endif

namespace compresslib {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// One call of an op, on the device of `anchor` and that device's current stream.
class Call final : public Context {
 public:
  explicit Call(const Tensor& anchor);

  // The data of a contiguous tensor of this device, type and shape; throws for any other.
  template <class T = void>
  T* data(const Tensor& tensor, const char* name, ScalarType type, Shape shape,
          bool channels_last = false) const {
    check(tensor, name, type, shape, channels_last);
    return static_cast<T*>(tensor.data_ptr());
  }

  template <class T = void>
  T* data(const std::optional<Tensor>& tensor, const char* name, ScalarType type,
          Shape shape) const {
    return tensor ? data<T>(*tensor, name, type, shape) : nullptr;
  }

  Tensor empty(Shape shape, ScalarType type, bool channels_last = false) const;

  // The tensor, or a copy of it that `data` accepts. An exported graph may be given any strides.
  Tensor dense(const Tensor& tensor, bool channels_last = false) const;

  void free_scratch() override;

 private:
  void check(const Tensor& tensor, const char* name, ScalarType type, Shape shape,
             bool channels_last) const;
  void* allocate(int64_t bytes) override;

  int32_t device_type_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> scratch_;
#ifndef COMPRESSLIB_CUDA
  alignas(64) char stack_[kStackScratch];
#endif
};

// Of a contiguous tensor. With `channels_last`, the second axis is the innermost.
std::vector<int64_t> strides_of(Shape shape, bool channels_last);

// Kernels load codes and bits 16 bytes at a time, and a view into a buffer may start anywhere.
inline Tensor aligned(const Tensor& packed) {
  return reinterpret_cast<uintptr_t>(packed.data_ptr()) % 16 ? torch::stable::clone(packed)
                                                             : packed;
}

// Calls the default overload of one of torch's ops, with all of its arguments.
template <class... Arguments>
Tensor call_torch(const char* name, const Arguments&... arguments) {
  std::array stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

// Throws unless the tensor is float32, float16 or bfloat16.
Dtype floating_dtype(const Tensor& tensor, const char* name);

}  // namespace compresslib
