// A context for one thread, so that a whole kernel can run inside parallel_for.
#pragma once

#include <memory>
#include <vector>

#include "api/context.h"

namespace compresslib {

class LocalContext final : public Context {
 public:
  LocalContext() { free_scratch(); }

  void free_scratch() override {
    blocks_.clear();
    spare_ = stack_, spare_bytes_ = sizeof(stack_);
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };

  void* allocate(int64_t bytes) override {
    return blocks_.emplace_back(std::make_unique_for_overwrite<Line[]>(ceil_div(bytes, 64))).get();
  }

  std::vector<std::unique_ptr<Line[]>> blocks_;
  alignas(64) char stack_[kStackScratch];
};

}  // namespace compresslib
