#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

thread_local uint3 threadIdx, blockIdx;
thread_local dim3 blockDim, gridDim;

namespace compresslib::emulator {
namespace {

constexpr int kStackBytes = 64 * 1024;
constexpr int kMostThreads = 1024;
constexpr int kPoison = 0xff;  // NaN as any float, -1 as any integer

enum class State { ready, at_exchange, at_barrier, yielding, finished };

struct Copy {
  void* target;
  std::vector<char> bytes;
  int group;
};

struct Fiber {
  void* resume[5];
  bool started = false;
  State state;
  int exchanges, groups;
  std::vector<Copy> copies;
};

struct Machine {
  Fiber fibers[kMostThreads];
  // Two sets, because a fast lane may offer again before a slow one has read.
  Offer offers[2][kMostThreads];
  alignas(16) char stacks[kMostThreads][kStackBytes];
  void* scheduler[5];
  const std::function<void()>* kernel;
  void* shared;
};

thread_local std::unique_ptr<Machine> machine;

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

int64_t in_order(int64_t step, int64_t count) {
  static const bool reverse = setting("EMULATOR_ORDER", "forward") == "reverse";
  return reverse ? count - 1 - step : step;
}

Fiber& current() { return machine->fibers[threadIdx.x]; }

// swapcontext makes a system call at each switch; the builtin jumps do not.
[[gnu::noipa]] void jump(void** target) { __builtin_longjmp(target, 1); }

[[gnu::noipa]] void suspend(State state) {
  current().state = state;
  if (!__builtin_setjmp(current().resume)) jump(machine->scheduler);
}

void fiber_main() {
  for (;;) {
    (*machine->kernel)();
    suspend(State::finished);
  }
}

[[gnu::noipa]] void resume(int thread) {
  threadIdx = {static_cast<unsigned>(thread), 0, 0};
  if (__builtin_setjmp(machine->scheduler)) return;
  if (std::exchange(current().started, true)) jump(current().resume);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {machine->stacks[thread], 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// Moves every fiber that waits in `state` on, and says how many there were.
int release(Fiber* first, int count, State state) {
  int released = 0;
  for (Fiber* fiber = first; fiber < first + count; ++fiber) {
    if (fiber->state != state) continue;
    fiber->state = State::ready;
    ++released;
  }
  return released;
}

void run_warp(int warp) {
  Fiber* lanes = machine->fibers + warp * kWarp;
  for (;;) {
    for (int step = 0; step < kWarp; ++step) {
      const int lane = in_order(step, kWarp);
      if (lanes[lane].state == State::ready) resume(warp * kWarp + lane);
    }
    if (std::any_of(lanes, lanes + kWarp,
                    [](Fiber& lane) { return lane.state == State::yielding; }))
      return;
    const int met = release(lanes, kWarp, State::at_exchange);
    if (met == 0) return;
    if (met < kWarp) {
      machine.reset();
      throw std::runtime_error("emulator: only part of a warp reached a warp-wide instruction");
    }
  }
}

void run_block(int threads) {
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = machine->fibers[thread];
    fiber.state = State::ready;
    fiber.exchanges = fiber.groups = 0;
    fiber.copies.clear();
  }
  const int warps = threads / kWarp;
  do {
    for (int step = 0; step < warps; ++step) run_warp(in_order(step, warps));
  } while (release(machine->fibers, threads, State::yielding) ||
           release(machine->fibers, threads, State::at_barrier));
}

}  // namespace

const Card& card() {
  static const int architecture = std::stoi(setting("EMULATOR_ARCHITECTURE", "90"));
  static const Card emulated{architecture, 3,
                             1024 * (architecture == 75   ? 64
                                     : architecture == 90 ? 227
                                                          : 99),
                             architecture == 90};
  return emulated;
}

void run(const Geometry& geometry, const std::function<void()>& kernel) {
  const dim3 grid = geometry.grid;
  if (geometry.threads < kWarp || geometry.threads > kMostThreads || geometry.threads % kWarp ||
      grid.x > INT32_MAX || std::max(grid.y, grid.z) > 65535 ||
      geometry.shared_bytes > card().shared_bytes) {
    throw std::runtime_error("emulator: the card would refuse this launch geometry");
  }
  if (!machine) machine.reset(new Machine);
  // An allocation of its own, so that AddressSanitizer knows where it ends.
  if (posix_memalign(&machine->shared, 128, geometry.shared_bytes)) throw std::bad_alloc();
  const std::unique_ptr<void, void (*)(void*)> shared(machine->shared, std::free);
  machine->kernel = &kernel;
  gridDim = grid;
  blockDim = dim3(geometry.threads);
  const int64_t blocks = int64_t{grid.x} * grid.y * grid.z;
  for (int64_t step = 0; step < blocks; ++step) {
    const int64_t block = in_order(step, blocks);
    blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
    std::memset(shared.get(), kPoison, geometry.shared_bytes);
    run_block(geometry.threads);
  }
}

void* shared_memory() { return machine->shared; }

void block_barrier() { suspend(State::at_barrier); }

void yield() { suspend(State::yielding); }

const Offer* exchange(const void* mine, int bytes) {
  Offer* offers = machine->offers[current().exchanges++ % 2];
  std::memcpy(offers + threadIdx.x, mine, bytes);
  suspend(State::at_exchange);
  return offers + threadIdx.x / kWarp * kWarp;
}

void start_copy(void* shared, const void* global, int bytes) {
  const char* source = static_cast<const char*>(global);
  current().copies.push_back({shared, {source, source + bytes}, current().groups});
  std::memset(shared, kPoison, bytes);
}

void commit_copies() { ++current().groups; }

void wait_copies(int pending) {
  std::erase_if(current().copies, [landed = current().groups - pending](const Copy& copy) {
    if (copy.group < landed) std::memcpy(copy.target, copy.bytes.data(), copy.bytes.size());
    return copy.group < landed;
  });
}

}  // namespace compresslib::emulator
