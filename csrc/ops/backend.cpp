#include "ops/backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <string>

#include "cpu/parallel.h"

namespace compresslib {
namespace {

template <class Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

int32_t device_type(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

bool is_dense(const Tensor& tensor, bool channels_last) {
  if (!channels_last || !tensor.numel()) return tensor.is_contiguous();
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const std::vector<int64_t> wanted = strides_of(sizes, true);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1 && strides[axis] != wanted[axis]) return false;
  }
  return true;
}

// From 32 MiB, malloc maps every block afresh, and touching its small pages for the first time
// takes longer than most kernels do.
[[maybe_unused]] void ask_for_huge_pages(const Tensor& tensor) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t bytes = tensor.numel() * tensor.element_size();
  if (bytes < 32 << 20) return;
  const auto start = reinterpret_cast<intptr_t>(tensor.data_ptr());
  const int64_t first = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

}  // namespace

Call::Call(const Tensor& anchor) : device_type_(device_type(anchor)) {
  device = anchor.get_device_index();
#ifdef COMPRESSLIB_CUDA
  guard_.emplace(device);
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
#endif
  free_scratch();
}

void Call::free_scratch() {
  scratch_.clear();
#ifndef COMPRESSLIB_CUDA
  spare_ = stack_, spare_bytes_ = sizeof(stack_);
#endif
}

void Call::check(const Tensor& tensor, const char* name, ScalarType type, Shape shape,
                 bool channels_last) const {
  STD_TORCH_CHECK(device_type(tensor) == device_type_ && tensor.get_device_index() == device, name,
                  " is on another device than the other arguments");
  STD_TORCH_CHECK(tensor.scalar_type() == type, name, " must be ", toString(type), ", not ",
                  toString(tensor.scalar_type()));
  const auto sizes = tensor.sizes();
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()), name,
                  " must have shape ", describe(shape), ", not ", describe(sizes));
  STD_TORCH_CHECK(is_dense(tensor, channels_last), name, " must be ",
                  channels_last ? "channels-last" : "contiguous");
}

Tensor Call::dense(const Tensor& tensor, bool channels_last) const {
  if (is_dense(tensor, channels_last)) return tensor;
  Tensor copy = empty(tensor.sizes(), tensor.scalar_type(), channels_last);
  return torch::stable::copy_(copy, tensor);
}

Tensor Call::empty(Shape shape, ScalarType type, bool channels_last) const {
  // Straight to the allocator: the boxed new_empty takes as long as a small kernel.
  const std::vector<int64_t> strides = strides_of(shape, channels_last);
  const auto type_code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.begin(), strides.data(),
                                                  type_code, device_type_, device, &handle));
  Tensor tensor(handle);
#ifndef COMPRESSLIB_CUDA
  ask_for_huge_pages(tensor);
#endif
  return tensor;
}

void* Call::allocate(int64_t bytes) {
  return scratch_.emplace_back(empty({bytes}, ScalarType::Byte)).data_ptr();
}

std::vector<int64_t> strides_of(Shape shape, bool channels_last) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  const auto lay = [&](size_t axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape.begin()[axis], 1);
  };
  if (channels_last) lay(1);
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (!channels_last || axis != 1) lay(axis);
  }
  return strides;
}

Dtype floating_dtype(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Half) return Dtype::float16;
  if (type == ScalarType::BFloat16) return Dtype::bfloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, name, " must be float32, float16 or bfloat16, not ",
                  toString(type));
  return Dtype::float32;
}

int thread_count() { return torch::stable::get_num_threads(); }

void run_parallel(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, const void*),
                  const void* state) {
  torch::stable::parallel_for(0, count, grain,
                              [&](int64_t begin, int64_t end) { body(begin, end, state); });
}

}  // namespace compresslib
