// The instructions of sm_80 that CUDA C++ has no plain spelling for.
#pragma once

#include "common/dtypes.cuh"

namespace jax_ext::ptx {

using Words = Vec<uint32_t, 4>;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying 16 bytes from global to shared memory. Unless `wanted`, it writes zeros instead.
__device__ inline void copy16(void* to, const void* from, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// The same for 4, 8 or 16 bytes, which stay in L1.
template <int kBytes>
__device__ void copy_through_l1(void* to, const void* from, bool wanted = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
               "n"(kBytes), "r"(wanted ? kBytes : 0)
               : "memory");
}

// The same for the first `bytes` of a vector, whose rest becomes zeros.
__device__ inline void copy_part_through_l1(void* to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

// Closes a group of this thread's copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest `kPending` groups.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// One of a block's 16 barriers, at which `threads` threads meet. `reach_barrier` does not wait.
__device__ inline void await_barrier(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void reach_barrier(int barrier, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane 8 i + r points at row r of matrix i.
__device__ inline Words load_matrices(const void* row) {
  Words w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(shared_address(row))
               : "memory");
  return w;
}

// The inverse of `load_matrices`. Lane l gives word i to row l / 4 of matrix i, and the matrices
// lie back to back.
__device__ inline void store_matrices(uint32_t* first, const Words& w) {
  const int lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(first + 4 * lane)),
               "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
#else
  for (int word = 0; word < 4; ++word) first[32 * word + lane] = w[word];
#endif
}

// `load_matrices`, with each matrix transposed.
__device__ inline Words load_transposed(const void* row) {
  Words w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(shared_address(row))
               : "memory");
  return w;
}

// The transpose of an 8 x 8 matrix of 16-bit values that a warp holds, two in each lane.
__device__ inline uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Two floats as the 16-bit halves of a word. With `kRelu`, negative ones become 0.
template <typename T, bool kRelu = false>
__device__ uint32_t pack(float low, float high) {
  uint32_t word;
#define JAX_EXT_PACK(form) asm("cvt.rn." form ".f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low))
  if constexpr (std::is_same_v<T, __half> && kRelu) {
    JAX_EXT_PACK("relu.f16x2");
  } else if constexpr (std::is_same_v<T, __half>) {
    JAX_EXT_PACK("f16x2");
  } else if constexpr (kRelu) {
    JAX_EXT_PACK("relu.bf16x2");
  } else {
    JAX_EXT_PACK("bf16x2");
  }
#undef JAX_EXT_PACK
  return word;
}

// Rounds to nearest. Left to themselves, tensor cores truncate, which biases every sum.
__device__ inline uint32_t to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// d [16, 8] += a [16, 8 words] b [8 words, 8] across a warp. A word holds two 16-bit values or one
// TF32. With g = lane / 4 and q = lane % 4, a lane holds
//   a[g, q], a[g + 8, q], a[g, q + 4], a[g + 8, q + 4];   b[q, g], b[q + 4, g];
//   d[g, 2 q], d[g, 2 q + 1], d[g + 8, 2 q], d[g + 8, 2 q + 1].
template <typename T>
__device__ void mma(float (&d)[4], const Words& a, uint32_t b0, uint32_t b1) {
#define JAX_EXT_MMA(shape, type)                                       \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "   \
               "{%0, %1, %2, %3};"                                     \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    JAX_EXT_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    JAX_EXT_MMA("m16n8k16", "bf16");
  } else {
    JAX_EXT_MMA("m16n8k8", "tf32");
  }
#undef JAX_EXT_MMA
}

}  // namespace jax_ext::ptx
