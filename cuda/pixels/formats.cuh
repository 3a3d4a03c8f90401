// The two layouts of a 32-bit pixel.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jax_ext {

struct Unpacked {
  int r, g, b, a;
};

// Unsigned bytes: R, G, B, A from the lowest.
template <bool kClamp>
struct RgbaFormat {
  static __device__ bool solid(uint32_t pixel) { return pixel > 0x00ffffffu; }

  static __device__ Unpacked unpack(uint32_t pixel) {
    return {byte(pixel, 0), byte(pixel, 1), byte(pixel, 2), byte(pixel, 3)};
  }

  // Unclamped, a channel that does not fit its byte spills into the higher ones.
  static __device__ uint32_t pack(Unpacked c) {
    return fit(c.r) | fit(c.g) << 8 | fit(c.b) << 16 | static_cast<uint32_t>(c.a) << 24;
  }

 private:
  static __device__ int byte(uint32_t pixel, int i) { return pixel >> 8 * i & 255; }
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
    return b.a ? Unpacked{a.r - b.r, a.g - b.g, a.b - b.b, a.a} : a;
  }
};

struct Add {
  static __device__ Unpacked apply(Unpacked a, Unpacked b) {
    if (!b.a) b = {};
    return a.a ? Unpacked{a.r + b.r, a.g + b.g, a.b + b.b, 255} : Unpacked{};
  }
};

template <typename Op, typename A, typename B, typename Result>
__device__ uint32_t combine(uint32_t a, uint32_t b) {
  return Result::pack(Op::apply(A::unpack(a), B::unpack(b)));
}

}  // namespace jax_ext
