// Single instructions that CUDA C++ has no name for.
#pragma once

namespace jax_ext {

// Starts moving the line that holds `address` into the L2 cache.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same for a range, whose start and size are multiples of 16. It does nothing before sm_90.
__device__ inline void prefetch_bytes(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// 1 / x for a normal x, to one unit in the last place.
__device__ inline float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline double reciprocal(double x) { return 1 / x; }

}  // namespace jax_ext
