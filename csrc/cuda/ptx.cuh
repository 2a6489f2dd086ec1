// Every line of inline PTX. tests/emulator has a host twin of each function.
#pragma once

#include "cuda/runtime.cuh"

namespace compresslib::ptx {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The inverse of shared_address, for kernels that compute such addresses themselves.
template <class T>
__device__ inline const T& at_shared_address(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// 2^x in one instruction; results below the normal range are zero.
__device__ inline float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Picks four of the eight bytes of (high, low). A selector nibble with its top bit set gives that
// byte's sign in all eight bits, which __byte_perm cannot.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The value in a register of its own. An mma wants its operands in neighbouring registers, and
// the assembler otherwise moves a part of a wide load there anew for each mma that reads it.
__device__ inline uint32_t fresh_copy(uint32_t value) { return permute_bytes(value, 0, 0x3210); }

// (value & mask) | fill in one instruction, where the compiler takes two for two constants.
__device__ inline uint32_t mask_and_fill(uint32_t value, uint32_t mask, uint32_t fill) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(fill));
  return result;
}

// base + the sum of the products of the four unsigned bytes of `bytes` and of `factors`.
__device__ inline uint32_t dot_bytes(uint32_t bytes, uint32_t factors, uint32_t base) {
  return __dp4a(bytes, factors, base);
}

// The same for the two unsigned halves of `halves` and the two low bytes of `factors`.
__device__ inline uint32_t dot_halves(uint32_t halves, uint32_t factors, uint32_t base) {
  return __dp2a_lo(halves, factors, base);
}

__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Waits for the stream's earlier kernels and their writes; see Geometry::starts_early.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the stream's next kernel start, if that one starts early.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Starts a 16-byte copy from global to shared memory; writes zeros unless `valid`.
__device__ inline void copy_async(void* shared, const void* global, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(shared) = valid ? *static_cast<const uint4*>(global) : uint4{};
#endif
}

// The same for 4 bytes, through L1.
__device__ inline void copy_word_async(uint32_t* shared, const uint32_t* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 4 : 0)
               : "memory");
#else
  *shared = valid ? *global : 0;
#endif
}

__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `Pending` of this thread's committed groups are in flight.
template <int Pending>
__device__ inline void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Four 8 x 8 matrices of 16-bit values; lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transposed = false>
__device__ inline void load_matrices(uint32_t (&fragment)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

#if __CUDA_ARCH__ >= 800
#define COMPRESSLIB_MMA(instruction, accumulator)                                    \
  asm(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : accumulator(c[0]), accumulator(c[1]), accumulator(c[2]), accumulator(c[3])   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#else
#define COMPRESSLIB_MMA(instruction, accumulator) __trap()
#endif

// c += a b for a 16 x 16 by 16 x 8 product of __half or __nv_bfloat16. From sm_80.
template <class Element>
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  if constexpr (std::is_same_v<Element, __half>) {
    COMPRESSLIB_MMA("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    COMPRESSLIB_MMA("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
}

// From sm_100 the assembler expands mma_and_popcount into a long series of int8 products.
__device__ constexpr bool has_native_bit_mma() {
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 1000
  return true;
#else
  return false;
#endif
}

// c += popcount(a & b) for a 16 x 256 by 256 x 8 product of bits. From sm_80.
__device__ inline void mma_and_popcount(int (&c)[4], const uint32_t (&a)[4],
                                        const uint32_t (&b)[2]) {
  COMPRESSLIB_MMA("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc", "+r");
}

#undef COMPRESSLIB_MMA

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define COMPRESSLIB_SM90A_ASM(...) asm volatile(__VA_ARGS__)
__device__ constexpr bool has_warpgroups() { return true; }
#else
#define COMPRESSLIB_SM90A_ASM(...) __trap()
__device__ constexpr bool has_warpgroups() { return false; }
#endif

// A barrier in shared memory. A phase ends after so many arrivals, once the expected bytes are in.
__device__ inline void make_barrier(uint64_t& barrier, int arrivals) {
  COMPRESSLIB_SM90A_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
                        "r"(arrivals) : "memory");
}

// To the copy engine.
__device__ inline void publish_barriers() {
  COMPRESSLIB_SM90A_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

__device__ inline void arrive(uint64_t& barrier) {
  COMPRESSLIB_SM90A_ASM(
      "mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Also arrives.
__device__ inline void expect_bytes(uint64_t& barrier, int bytes) {
  COMPRESSLIB_SM90A_ASM(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes) : "memory");
}

// Waits for the end of an even or an odd phase.
__device__ inline void await_phase(uint64_t& barrier, int parity) {
  COMPRESSLIB_SM90A_ASM(
      "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
      " @!over bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity) : "memory");
}

// Starts a copy of the box with this corner, which is zero outside the array. Runs of 16 bytes are
// swizzled: an address is xored, from bit 4 on and within its line, with its bits from 7 on.
__device__ inline void copy_box(void* shared, const BoxMap& map, int byte, int line, int slab,
                                uint64_t& barrier) {
  COMPRESSLIB_SM90A_ASM(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(byte), "r"(line), "r"(slab), "r"(shared_address(&barrier)) : "memory");
}

__device__ inline void prefetch_box(const BoxMap& map, int byte, int line, int slab) {
  COMPRESSLIB_SM90A_ASM(
      "cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(byte),
      "r"(line), "r"(slab));
}

// After the registers of a series of products are written, and before its first.
__device__ inline void begin_warpgroup_products() {
  COMPRESSLIB_SM90A_ASM("wgmma.fence.sync.aligned;" :: : "memory");
}

__device__ inline void commit_warpgroup_products() {
  COMPRESSLIB_SM90A_ASM("wgmma.commit_group.sync.aligned;" :: : "memory");
}

template <int Pending>
__device__ inline void wait_warpgroup_products() {
  COMPRESSLIB_SM90A_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from reading a sum before the wait for it.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// clang-format off
#define COMPRESSLIB_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define COMPRESSLIB_16(i) COMPRESSLIB_4(i), COMPRESSLIB_4(i + 4), COMPRESSLIB_4(i + 8), COMPRESSLIB_4(i + 12)
#define COMPRESSLIB_TO_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define COMPRESSLIB_TO_32 COMPRESSLIB_TO_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define COMPRESSLIB_TO_64 COMPRESSLIB_TO_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define COMPRESSLIB_WGMMA(form, operands, ...) \
  COMPRESSLIB_SM90A_ASM("wgmma.mma_async.sync.aligned." form " {" operands ", 1, 1, 1, 0;" \
      : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))
#define COMPRESSLIB_WGMMA_OF(types) \
  if constexpr (Sums == 16) { \
    COMPRESSLIB_WGMMA("m64n32k16.f32." types, COMPRESSLIB_TO_16 "}, {%16, %17, %18, %19}, %20", \
                      COMPRESSLIB_16(0)); \
  } else if constexpr (Sums == 32) { \
    COMPRESSLIB_WGMMA("m64n64k16.f32." types, COMPRESSLIB_TO_32 "}, {%32, %33, %34, %35}, %36", \
                      COMPRESSLIB_16(0), COMPRESSLIB_16(16)); \
  } else { \
    COMPRESSLIB_WGMMA("m64n128k16.f32." types, COMPRESSLIB_TO_64 "}, {%64, %65, %66, %67}, %68", \
                      COMPRESSLIB_16(0), COMPRESSLIB_16(16), COMPRESSLIB_16(32), COMPRESSLIB_16(48)); \
  }
// clang-format on

// Starts c += a b for a 64 x 16 by 16 x (32, 64 or 128) product, of which each of four warps has 16
// rows, laid out as in a row of `mma`s. The columns of b are lines of 128 bytes as copy_box leaves
// them, from shared address 16 `b` on.
template <class Element, int Sums>
__device__ inline void warpgroup_mma(float (&c)[Sums], const uint32_t (&a)[4], uint32_t b) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightColumns = uint64_t{1024 / 16} << 32;
  [[maybe_unused]] const uint64_t descriptor = kSwizzled | kEightColumns | 1 << 16 | b;
  if constexpr (std::is_same_v<Element, __half>) {
    COMPRESSLIB_WGMMA_OF("f16.f16")
  } else {
    COMPRESSLIB_WGMMA_OF("bf16.bf16")
  }
}

}  // namespace compresslib::ptx
