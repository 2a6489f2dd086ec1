// Memory for large gradients on the CPU. malloc maps such a block afresh each time, and faulting
// its pages in takes several times as long as both passes over the logits. So the pages of a freed
// gradient wait here for the next step, marked so that Linux takes them back if it runs short.
#pragma once

#include <sys/mman.h>

#include <atomic>

#include "ops/backend.h"

namespace compresslib::kl {

class Pages {
 public:
  // Below this, glibc reuses memory itself.
  static constexpr int64_t kFewestBytes = 16 << 20;

  // A contiguous tensor of `bytes` bytes, like `input` otherwise.
  static Tensor empty_like(const Tensor& input, int64_t bytes) {
    const auto sizes = input.sizes();
    std::vector<int64_t> strides(sizes.size(), 1);
    for (size_t axis = sizes.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * sizes[axis];
    Pages* pages = take(bytes);
    return torch::stable::from_blob(pages->data_, sizes, strides, input.device(),
                                    input.scalar_type(), [pages](void*) { pages->give_back(); });
  }

 private:
  explicit Pages(int64_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    STD_TORCH_CHECK(data_ != MAP_FAILED, "not enough memory for a gradient of ", bytes, " bytes");
    madvise(data_, bytes_, MADV_HUGEPAGE);
  }

  ~Pages() { munmap(data_, bytes_); }

  static Pages* take(int64_t bytes) {
    for (auto& slot : spares_) {
      Pages* pages = slot.exchange(nullptr);
      if (pages && bytes <= pages->bytes_ && pages->bytes_ <= 2 * bytes) return pages;
      delete pages;
    }
    return new Pages(round_up(bytes, 2 << 20));
  }

  void give_back() {
    Pages* extra = this;
    if (madvise(data_, bytes_, MADV_FREE) == 0)
      extra = spares_[1].exchange(spares_[0].exchange(this));
    delete extra;
  }

  // Enough for the student's gradient and the teacher's.
  static inline std::atomic<Pages*> spares_[2];

  int64_t bytes_;
  void* data_;
};

}  // namespace compresslib::kl
