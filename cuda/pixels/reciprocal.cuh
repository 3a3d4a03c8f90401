// 1 / x for a normal x, in one instruction where the hardware has it.
#pragma once

namespace jax_ext {

__device__ inline float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline double reciprocal(double x) { return 1 / x; }

}  // namespace jax_ext
