// The place of a cell along a Morton or a Hilbert curve, for up to 21 bits on each of N axes.
#pragma once

#include <cstdint>

namespace jax_ext::points {

// The first axis is the most significant.
template <int N>
__device__ uint64_t morton_code(const uint32_t (&cell)[N], int bits) {
  uint64_t code = 0;
  for (int bit = bits - 1; bit >= 0; --bit) {
    uint32_t digit = 0;
#pragma unroll
    for (int axis = 0; axis < N; ++axis) digit = 2 * digit + (cell[axis] >> bit & 1);
    code = code << N | digit;
  }
  return code;
}

// J. Skilling, "Programming the Hilbert curve" (2004). It overwrites `cell`.
template <int N>
__device__ uint64_t hilbert_code(uint32_t (&cell)[N], int bits) {
  for (int bit = bits - 1; bit > 0; --bit) {
    const uint32_t below = (1u << bit) - 1;
#pragma unroll
    for (int axis = 0; axis < N; ++axis) {
      const bool reflect = cell[axis] >> bit & 1;
      const uint32_t swap = reflect ? 0 : (cell[0] ^ cell[axis]) & below;
      cell[axis] ^= swap;
      cell[0] ^= reflect ? below : swap;
    }
  }
  uint64_t code = morton_code(cell, bits);  // a Gray code
#pragma unroll
  for (int shift = 1; shift < 64; shift *= 2) code ^= code >> shift;
  return code;
}

}  // namespace jax_ext::points
