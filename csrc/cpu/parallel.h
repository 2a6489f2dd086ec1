// Torch's thread pool, without its headers. ops/backend.cpp supplies the definitions.
#pragma once

#include <cstdint>

namespace compresslib {

int thread_count();
void run_parallel(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, const void*),
                  const void* state);

// Calls body(begin, end) over [0, count), on one thread when count is at most grain.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  run_parallel(
      count, grain,
      [](int64_t begin, int64_t end, const void* state) {
        (*static_cast<const Body*>(state))(begin, end);
      },
      &body);
}

}  // namespace compresslib
