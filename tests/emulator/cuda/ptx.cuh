// The host twin of csrc/cuda/ptx.cuh.
#pragma once

#include <array>
#include <cstdlib>

#include "cuda/runtime.cuh"

namespace compresslib::ptx {

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory<char>();
}

template <class T>
const T& at_shared_address(uint32_t address) {
  return *reinterpret_cast<const T*>(shared_memory<char>() + address);
}

inline float exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int place = 0; place < 4; ++place, selector >>= 4) {
    const uint8_t byte = (uint64_t{high} << 32 | low) >> 8 * (selector & 7);
    result |= uint32_t(selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * place;
  }
  return result;
}

inline uint32_t fresh_copy(uint32_t value) { return value; }

inline uint32_t mask_and_fill(uint32_t value, uint32_t mask, uint32_t fill) {
  return (value & mask) | fill;
}

inline uint32_t dot_bytes(uint32_t bytes, uint32_t factors, uint32_t base) {
  for (; factors; factors >>= 8, bytes >>= 8) base += (bytes & 255) * (factors & 255);
  return base;
}

inline uint32_t dot_halves(uint32_t halves, uint32_t factors, uint32_t base) {
  return base + (halves & 65535) * (factors & 255) + (halves >> 16) * (factors >> 8 & 255);
}

inline void prefetch_to_l2(const void* global) { *static_cast<const volatile char*>(global); }
inline void await_earlier_kernels() {}
inline void admit_next_kernel() {}

inline void copy_async(void* shared, const void* global, bool valid = true) {
  // Typed accesses, so that the sanitizers check alignment and bounds at both ends.
  const uint4 value = valid ? *static_cast<const uint4*>(global) : uint4{};
  *static_cast<uint4*>(shared) = value;
  emulator::start_copy(shared, &value, sizeof(value));
}

inline void copy_word_async(uint32_t* shared, const uint32_t* global, bool valid) {
  const uint32_t value = *shared = valid ? *global : 0;
  emulator::start_copy(shared, &value, sizeof(value));
}

inline void commit_copies() { emulator::commit_copies(); }

template <int Pending>
void wait_copies() {
  emulator::wait_copies(Pending);
}

template <bool Transposed = false>
void load_matrices(uint32_t (&fragment)[4], const void* row) {
  const auto rows =
      emulator::gather(std::bit_cast<std::array<uint16_t, 8>>(*static_cast<const uint4*>(row)));
  const int group = emulator::lane() / 4, pair = emulator::lane() % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int column) -> uint32_t {
      return Transposed ? rows(8 * matrix + column)[group] : rows(8 * matrix + group)[column];
    };
    fragment[matrix] = element(pair) | element(pair + 1) << 16;
  }
}

// Both m16n8 products lay their 32-bit words out alike: lane 4 g + t holds words t and t + 4 of
// rows g and g + 8 of a and of column g of b, and columns 2 t and 2 t + 1 of those rows of c.
template <class Sum, class WordProduct>
void multiply_words(Sum (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
                    WordProduct product) {
  if (emulator::card().architecture < 80) std::abort();
  const auto words = emulator::gather(std::array{a[0], a[1], a[2], a[3], b[0], b[1]});
  const int group = emulator::lane() / 4, pair = emulator::lane() % 4 * 2;
  for (int output = 0; output < 4; ++output) {
    for (int word = 0; word < 8; ++word) {
      c[output] += product(words(4 * group + word % 4)[output / 2 + word / 4 * 2],
                           words(4 * (pair + output % 2) + word % 4)[4 + word / 4]);
    }
  }
}

template <class Element>
float pair_product(uint32_t x, uint32_t y) {
  const auto value = [](uint16_t bits) {
    if constexpr (std::is_same_v<Element, __half>) return float(__ushort_as_half(bits));
    return __uint_as_float(uint32_t{bits} << 16);
  };
  return value(x) * value(y) + value(x >> 16) * value(y >> 16);
}

template <class Element>
void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  multiply_words(c, a, b, pair_product<Element>);
}

inline bool has_warpgroups() { return emulator::card().warpgroups; }

struct Barrier {
  int32_t bytes;
  uint16_t pending;
  uint16_t arrivals : 15, parity : 1;

  static void update(uint64_t& word, int arrivals, int bytes) {
    Barrier& barrier = reinterpret_cast<Barrier&>(word);
    barrier.pending -= arrivals, barrier.bytes += bytes;
    if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.arrivals, barrier.parity ^= 1;
  }
};

inline void make_barrier(uint64_t& barrier, int arrivals) {
  reinterpret_cast<Barrier&>(barrier) = {0, uint16_t(arrivals), uint16_t(arrivals), 0};
}

inline void publish_barriers() {}
inline void arrive(uint64_t& barrier) { Barrier::update(barrier, 1, 0); }
inline void expect_bytes(uint64_t& barrier, int bytes) { Barrier::update(barrier, 1, bytes); }

inline void await_phase(uint64_t& barrier, int parity) {
  while (reinterpret_cast<Barrier&>(barrier).parity == parity) emulator::yield();
}

inline uint32_t swizzled(uint32_t address, int line_bytes) {
  return address ^ (address >> 3 & (line_bytes - 16));
}

inline void copy_box(void* shared, const BoxMap& map, int byte, int line, int slab,
                     uint64_t& barrier) {
  const Box extent = map.array.extent, box = map.box;
  for (int offset = 0; offset < box.size(); offset += 16) {
    const int64_t x = byte + offset % box.bytes, y = line + offset / box.bytes % box.lines,
                  z = slab + offset / box.bytes / box.lines;
    const bool inside = x < extent.bytes && y < extent.lines && z < extent.slabs;
    const int64_t source = ((z * extent.lines + y) * extent.bytes + x) / 16;
    shared_memory<uint4>()[swizzled(shared_address(shared) + offset, box.bytes) / 16] =
        inside ? static_cast<const uint4*>(map.array.data)[source] : uint4{};
  }
  Barrier::update(barrier, 0, -box.size());
}

inline void prefetch_box(const BoxMap&, int, int, int) {}

inline void begin_warpgroup_products() {}
inline void commit_warpgroup_products() {}
template <int Pending>
void wait_warpgroup_products() {}
inline void pin(float&) {}

template <class Element, int Sums>
void warpgroup_mma(float (&c)[Sums], const uint32_t (&a)[4], uint32_t b) {
  if (!has_warpgroups()) std::abort();
  const auto words = emulator::gather(std::array{a[0], a[1], a[2], a[3]});
  const int group = emulator::lane() / 4, pair = emulator::lane() % 4 * 2;
  for (int output = 0; output < Sums; ++output) {
    for (int word = 0; word < 8; ++word) {
      const uint32_t address = 16 * b + (output / 4 * 8 + pair + output % 2) * 128 + word * 4;
      c[output] += pair_product<Element>(words(4 * group + word % 4)[output / 2 % 2 + word / 4 * 2],
                                         at_shared_address<uint32_t>(swizzled(address, 128)));
    }
  }
}

inline bool has_native_bit_mma() {
  return emulator::card().architecture >= 80 && emulator::card().architecture < 100;
}

inline void mma_and_popcount(int (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  multiply_words(c, a, b, [](uint32_t x, uint32_t y) { return std::popcount(x & y); });
}

}  // namespace compresslib::ptx
