// The two layouts of a 32-bit pixel.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jax_ext::pixels {

__device__ inline int byte_of(uint32_t word, int i) { return __byte_perm(word, 0, 0x4440 + i); }

// A float near this holds an integer in its low bits, which is quicker than converting one.
constexpr float kIntegers = 1 << 23;

// `base` plus the `count` (1 or 2) bytes of `word` from byte `first`.
__device__ inline float bytes_as_float(uint32_t word, int first, int count, float base = 0) {
  const int selector = 0x7400 | (count == 2 ? first + 1 : 4) << 4 | first;
  return __uint_as_float(__byte_perm(word, __float_as_uint(kIntegers), selector)) -
         (kIntegers - base);
}

// The integer nearest to `x`, which must be from 0 to 255.
__device__ inline int nearest_byte(float x) {
  return __float_as_int(x + kIntegers) - __float_as_int(kIntegers);
}

struct Unpacked {
  int r, g, b, a;
};

// Unsigned bytes: R, G, B, A from the lowest.
template <bool kClamp>
struct RgbaFormat {
  static __device__ bool solid(uint32_t pixel) { return pixel > 0x00ffffffu; }

  static __device__ Unpacked unpack(uint32_t pixel) {
    return {byte_of(pixel, 0), byte_of(pixel, 1), byte_of(pixel, 2), byte_of(pixel, 3)};
  }

  // Unclamped, a channel that does not fit its byte spills into the higher ones.
  static __device__ uint32_t pack(Unpacked c) {
    return fit(c.r) | fit(c.g) << 8 | fit(c.b) << 16 | static_cast<uint32_t>(c.a) << 24;
  }

 private:
  static __device__ uint32_t fit(int value) { return kClamp ? min(max(value, 0), 255) : value; }
};

using Rgba = RgbaFormat<true>;
using UnclampedRgba = RgbaFormat<false>;

// Signed ten-bit R, G, B from the lowest, an unused bit, and one bit of alpha.
struct Rgb210 {
  static __device__ bool solid(uint32_t pixel) { return pixel >> 31; }

  static __device__ Unpacked unpack(uint32_t pixel) {
    return {field(pixel, 0), field(pixel, 1), field(pixel, 2), solid(pixel) ? 255 : 0};
  }

  static __device__ uint32_t pack(Unpacked c) {
    return (c.r & 1023) | (c.g & 1023) << 10 | (c.b & 1023) << 20 | (c.a > 0 ? 1u << 31 : 0u);
  }

 private:
  static __device__ int field(uint32_t pixel, int i) {
    return static_cast<int>(pixel << (22 - 10 * i)) >> 22;
  }
};

struct Subtract {
  static __device__ Unpacked apply(Unpacked a, Unpacked b) {
    const int solid = b.a != 0;
    return {a.r - solid * b.r, a.g - solid * b.g, a.b - solid * b.b, a.a};
  }
};

struct Add {
  static __device__ Unpacked apply(Unpacked a, Unpacked b) {
    if (!b.a) b = {};
    const int solid = a.a != 0;
    return {solid * (a.r + b.r), solid * (a.g + b.g), solid * (a.b + b.b), solid * 255};
  }
};

}  // namespace jax_ext::pixels
