// The shape of a launch, and the limits of the card that it must fit.
#pragma once

#include <vector_types.h>

#include "api/context.h"

namespace compresslib {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

struct Card {
  int architecture;  // of the code that runs on it: 90 for sm_90
  int multiprocessors;
  int shared_bytes;  // the most that one block may have
  bool warpgroups;   // that code is for sm_90a
};

// The size of a three-dimensional array of bytes, or of a part of one.
struct Box {
  int bytes, lines, slabs;

  constexpr int size() const { return bytes * lines * slabs; }
};

// Contiguous, with lines that start at multiples of 16 bytes.
struct Array {
  const void* data;
  Box extent;
};

struct Geometry {
  dim3 grid;
  int threads;
  int64_t shared_bytes = 0;
  // From sm_90, the kernel may start while the one before it in the stream still runs, which hides
  // the launch latency. It must call ptx::await_earlier_kernels() before it shares their memory.
  bool starts_early = false;

  bool empty() const { return grid.x == 0 || grid.y == 0 || grid.z == 0; }
};

}  // namespace compresslib
