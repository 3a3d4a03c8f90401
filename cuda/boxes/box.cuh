// The geometry of one or two boxes. jax_ext/boxes/_geometry.py states the same in jnp.
#pragma once

#include "common/dtypes.cuh"
#include "common/intrinsics.cuh"
#include "common/launch.cuh"

namespace jax_ext::boxes {

constexpr int kFields = 7;  // x, y, z, dx, dy, dz, yaw

// Half precision is widened before it gets here.
template <typename Fn>
void dispatch_wide(DType dtype, Fn&& fn) {
  require(dtype == DType::kF32 || dtype == DType::kF64, "the kernel needs float32 or float64");
  dtype == DType::kF32 ? fn(Tag<float>{}) : fn(Tag<double>{});
}

template <typename T>
struct alignas(16) Box {
  T x, y, z;  // x is NaN for padding, which then fails every test of distance
  T half_x, half_y, half_z;
  T cos, sin;

  __device__ static Box padding() { return {T(NAN)}; }

  __device__ static Box read(const T* row) {
    T v[kFields];
    bool real = true;
#pragma unroll
    for (int i = 0; i < kFields; ++i) v[i] = row[i], real &= isfinite(v[i]);
    if (!(real && v[3] > 0 && v[4] > 0 && v[5] > 0)) return padding();
    Box box{v[0], v[1], v[2], v[3] / 2, v[4] / 2, v[5] / 2};
    sincos(v[6], &box.sin, &box.cos);
    return box;
  }

  // Of a circle that holds the outline, with room for rounding.
  __device__ T radius() const { return T(1.0001) * sqrt(half_x * half_x + half_y * half_y); }
  __device__ T area() const { return 4 * half_x * half_y; }
};

// Where one box lies in the frame of another.
template <typename T>
struct Pose {
  T x, y, cos, sin;

  __device__ Pose(const Box<T>& box, const Box<T>& frame) {
    const T dx = box.x - frame.x, dy = box.y - frame.y;
    x = frame.cos * dx + frame.sin * dy, y = frame.cos * dy - frame.sin * dx;
    const bool parallel = box.cos == frame.cos && box.sin == frame.sin;
    cos = parallel ? 1 : frame.cos * box.cos + frame.sin * box.sin;
    sin = parallel ? 0 : frame.cos * box.sin - frame.sin * box.cos;
  }
};

template <typename T>
__device__ T clip(T value, T limit) {
  return min(max(value, -limit), limit);
}

// 0 where the denominator is too small to matter.
template <typename T>
__device__ T ratio(T numerator, T denominator) {
  return abs(denominator) > T(1e-30) ? numerator * reciprocal(denominator) : 0;
}

// The integral of clip(x, w) d clip(y, h) along a straight edge.
template <typename T>
__device__ T edge_integral(T x0, T y0, T x1, T y1, T w, T h) {
  const T ya = clip(y0, h), yb = clip(y1, h), slope = ya == yb ? 0 : ratio(x1 - x0, y1 - y0);
  const T xa = x0 + (ya - y0) * slope, xb = x0 + (yb - y0) * slope;
  const T pa = clip(xa, w), pb = clip(xb, w), middle = (pa + pb) / 2;
  const T left = min(xb, -w) - min(xa, -w), right = max(xb, w) - max(xa, w);
  const T span = left + (pb - pa) + right;
  return (yb - ya) * (middle + ratio(right * (w - middle) - left * (w + middle), span));
}

// Whether a side of `frame` has all of `box` beyond it. True for padding.
template <typename T>
__device__ bool is_beyond(const Box<T>& box, const Box<T>& frame) {
  const Pose<T> at(box, frame);
  const T cos = abs(at.cos), sin = abs(at.sin);
  return !(abs(at.x) < frame.half_x + cos * box.half_x + sin * box.half_y &&
           abs(at.y) < frame.half_y + sin * box.half_x + cos * box.half_y);
}

// The area that two outlines share: the integral of clip(x) d clip(y) round b, in a's frame. It
// lists no vertices and is continuous, so equal or touching edges are no special case.
template <typename T>
__device__ T shared_area(const Box<T>& a, const Box<T>& b) {
  if (is_beyond(b, a) || is_beyond(a, b)) return 0;
  const Pose<T> at(b, a);
  const T ux = at.cos * b.half_x, uy = at.sin * b.half_x;
  const T vx = -at.sin * b.half_y, vy = at.cos * b.half_y;
  const T xs[] = {at.x + (ux + vx), at.x - (ux - vx), at.x - (ux + vx), at.x + (ux - vx)};
  const T ys[] = {at.y + (uy + vy), at.y - (uy - vy), at.y - (uy + vy), at.y + (uy - vy)};
  T area = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    area += edge_integral(xs[i], ys[i], xs[(i + 1) % 4], ys[(i + 1) % 4], a.half_x, a.half_y);
  }
  return max(area, T(0));
}

// Seen from above, every height is 1.
template <typename T>
struct Overlap {
  T area, height, both;  // `both` is the sum of the two boxes' own volumes

  __device__ Overlap(const Box<T>& a, const Box<T>& b, bool volume) {
    const T rise = b.z - a.z;
    area = shared_area(a, b);
    height = volume ? min(a.half_z, rise + b.half_z) - max(-a.half_z, rise - b.half_z) : 1;
    both = volume ? 2 * (a.area() * a.half_z + b.area() * b.half_z) : a.area() + b.area();
  }

  __device__ T iou() const {
    const T shared = area * height;
    if (!(shared > 0)) return 0;
    const T found = shared / (both - shared);
    return found > 0 ? min(found, T(1)) : 0;
  }
};

}  // namespace jax_ext::boxes
