// Spherical harmonics as in jax_ext.fields, with their derivatives.
#pragma once

#include "splats/footprint.cuh"

namespace jax_ext::splats {

struct Float3 {
  float x, y, z;

  __device__ Float3 operator+(Float3 b) const { return {x + b.x, y + b.y, z + b.z}; }
  __device__ Float3 operator-(Float3 b) const { return {x - b.x, y - b.y, z - b.z}; }
  __device__ Float3 operator*(Float3 b) const { return {x * b.x, y * b.y, z * b.z}; }
  __device__ Float3 operator*(float b) const { return {x * b, y * b, z * b}; }
  __device__ void operator+=(Float3 b) { *this = *this + b; }
  __device__ bool finite() const { return isfinite(x) && isfinite(y) && isfinite(z); }
  __device__ void store(float* to) const { to[0] = x, to[1] = y, to[2] = z; }
};

__device__ inline Float3 load3(const float* from) { return {from[0], from[1], from[2]}; }
__device__ inline float dot(Float3 a, Float3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ inline Float3 cross(Float3 a, Float3 b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

__host__ __device__ constexpr int harmonics_up_to(int degree) {
  return (degree + 1) * (degree + 1);
}

// Calls `visit(index, value, gradient)` for each harmonic of a unit vector. One of order m is a
// polynomial in z, times the real or imaginary part of (x + iy)^|m|.
template <int kDegree, typename Visit>
__device__ void for_each_harmonic(Float3 direction, Visit&& visit) {
  const auto [x, y, z] = direction;
  const float z2 = z * z, z3 = z2 * z;
  float real[5] = {1}, imaginary[5] = {0};
#pragma unroll
  for (int m = 1; m <= 4; ++m) {
    real[m] = x * real[m - 1] - y * imaginary[m - 1];
    imaginary[m] = x * imaginary[m - 1] + y * real[m - 1];
  }
  const auto pair = [&](int degree, int m, float scale, float polar, float slope) {
    if (degree > kDegree) return;
    const int middle = degree * (degree + 1);
    polar *= scale, slope *= scale;
    if (m == 0) return visit(middle, polar, Float3{0, 0, slope});
    const float re = m * polar * real[m - 1], im = m * polar * imaginary[m - 1];
    visit(middle + m, polar * real[m], Float3{re, -im, slope * real[m]});
    visit(middle - m, polar * imaginary[m], Float3{im, re, slope * imaginary[m]});
  };
  pair(0, 0, 0.2820947918f, 1, 0);
  pair(1, 0, 0.4886025119f, z, 1);
  pair(1, 1, -0.4886025119f, 1, 0);
  pair(2, 0, 0.3153915653f, 3 * z2 - 1, 6 * z);
  pair(2, 1, -1.0925484306f, z, 1);
  pair(2, 2, 0.5462742153f, 1, 0);
  pair(3, 0, 0.3731763326f, 5 * z3 - 3 * z, 15 * z2 - 3);
  pair(3, 1, -0.4570457995f, 5 * z2 - 1, 10 * z);
  pair(3, 2, 1.4453057213f, z, 1);
  pair(3, 3, -0.5900435899f, 1, 0);
  pair(4, 0, 0.1057855469f, (35 * z2 - 30) * z2 + 3, 140 * z3 - 60 * z);
  pair(4, 1, -0.6690465436f, 7 * z3 - 3 * z, 21 * z2 - 3);
  pair(4, 2, 0.4730873479f, 7 * z2 - 1, 14 * z);
  pair(4, 3, -1.7701307698f, z, 1);
  pair(4, 4, 0.6258357354f, 1, 0);
}

// One Gaussian's coefficients, in registers.
template <int kDegree>
struct Coefficients {
  static constexpr int kFloats = 3 * harmonics_up_to(kDegree);
  Vec<float, kFloats> values;

  __device__ explicit Coefficients(const float* from) : values(load_floats<kFloats>(from)) {}
  __device__ Float3 operator[](int index) const { return load3(&values[3 * index]); }

  // Before it is clamped at 0.
  __device__ Float3 color(Float3 direction) const {
    Float3 sum = {0.5f, 0.5f, 0.5f};
    for_each_harmonic<kDegree>(
        direction, [&](int index, float value, Float3) { sum += (*this)[index] * value; });
    return sum;
  }
};

constexpr int kPlainColors = -1;

// Calls `fn(degree as a constant)`.
template <int kDegree = kPlainColors, typename Fn>
void dispatch_degree(int degree, Fn&& fn) {
  if (degree == kDegree) return fn(std::integral_constant<int, kDegree>{});
  require(kDegree < 4, "the degree of the harmonics must be from 0 to 4");
  if constexpr (kDegree < 4) dispatch_degree<kDegree + 1>(degree, fn);
}

}  // namespace jax_ext::splats
