// Runs a CUDA grid on one host thread: blocks one after another, each CUDA thread a fiber.
//
// A warp runs as far ahead of the others as barriers let it, so a missing barrier shows in at
// least one of the two orders that EMULATOR_ORDER (forward or reverse) chooses between.
#pragma once

#include <functional>

#include "cuda/geometry.cuh"

// Thread-local, since autograd may launch from another host thread.
extern thread_local uint3 threadIdx, blockIdx;
extern thread_local dim3 blockDim, gridDim;

namespace compresslib::emulator {

// EMULATOR_ARCHITECTURE (90 unless set), with few multiprocessors so that small inputs loop.
const Card& card();

void run(const Geometry& geometry, const std::function<void()>& kernel);
void* shared_memory();
void block_barrier();
// Lets the other warps run, for a thread that waits for one of them.
void yield();

constexpr int kOfferBytes = 64;
struct alignas(16) Offer {
  unsigned char bytes[kOfferBytes];
};

// Waits for the warp's other lanes, and returns what each of the 32 offered. The result holds
// until this lane's next exchange.
const Offer* exchange(const void* mine, int bytes);

// A copy lands only when its thread waits for it; until then the target is poison.
void start_copy(void* shared, const void* global, int bytes);
void commit_copies();
void wait_copies(int pending);

}  // namespace compresslib::emulator
