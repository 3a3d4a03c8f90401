// A footprint is a Gaussian as one camera sees it. Projection writes it; binning and blending read
// it.
#pragma once

#include "common/dtypes.cuh"
#include "common/intrinsics.cuh"
#include "common/launch.cuh"

namespace jax_ext::splats {

constexpr int kTile = 16;  // pixels on a side
constexpr float kLeastAlpha = 1.f / 255, kLogLeastAlpha = -5.541263545f;
constexpr float kUnseen = -100;  // the log opacity of a Gaussian that is not drawn

// At an offset (dx, dy) from the centre, alpha = exp(log_opacity - ((u dx + v dy)^2 + (w dy)^2) /
// 2). So u, v and w are the Cholesky factor of the inverse covariance. Unlike the inverse itself,
// it does not cancel in float32 for a long, thin Gaussian.
struct Footprint {
  float x, y, u, v, w, log_opacity, depth, unused;

  __device__ bool seen() const { return log_opacity > kUnseen; }
};
constexpr int kFootprintFloats = sizeof(Footprint) / sizeof(float);

template <int N>
__device__ Vec<float, N> load_floats(const float* from) {
  if (is_aligned<Vec<float, N>>(from)) return load_vec<N>(from);
  return *reinterpret_cast<const UnalignedVec<float, N>*>(from);
}

template <int N>
__device__ void store_floats(float* to, const Vec<float, N>& values) {
  if (is_aligned<Vec<float, N>>(to)) return store_vec(to, values);
  *reinterpret_cast<UnalignedVec<float, N>*>(to) = values;
}

__device__ inline Footprint load_footprint(const float* footprints, int64_t index) {
  const auto f = load_floats<kFootprintFloats>(footprints + index * kFootprintFloats);
  return {f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7]};
}

__device__ inline float fast_sqrt(float x) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

struct Interval {
  float low, high;
};

// Where a footprint's alpha reaches 1 / 255, widened a little against rounding. Its arithmetic uses
// intrinsics, which the compiler may not fuse differently from one kernel to the next: pairs are
// counted in one kernel and listed in another, and the two must agree.
class Ellipse {
 public:
  Ellipse() = default;
  __device__ explicit Ellipse(const Footprint& f) : x_(f.x), y_(f.y), v_(f.v), w_(f.w) {
    squared_radius_ = __fmaf_rn(2, f.log_opacity, 0.01f - 2 * kLogLeastAlpha);
    inverse_u_ = reciprocal(f.u);
    half_height_ = __fmul_rn(fast_sqrt(squared_radius_), reciprocal(f.w));
    const float length = fast_sqrt(__fmaf_rn(f.v, f.v, __fmul_rn(f.w, f.w)));
    leftmost_dy_ = __fmul_rn(half_height_, __fmul_rn(f.v, reciprocal(length)));
  }

  __device__ Interval rows() const {
    return {__fsub_rn(y_, half_height_), __fadd_rn(y_, half_height_)};
  }

  // The range of x that it covers between two values of y. If it covers none, low > high.
  __device__ Interval columns(float top, float bottom) const {
    const float low = fmaxf(__fsub_rn(top, y_), -half_height_);
    const float high = fminf(__fsub_rn(bottom, y_), half_height_);
    if (low > high) return {INFINITY, -INFINITY};
    return {edge(fminf(fmaxf(leftmost_dy_, low), high), -1),
            edge(fminf(fmaxf(-leftmost_dy_, low), high), 1)};
  }

 private:
  __device__ float edge(float dy, float side) const {
    const float along = __fmul_rn(w_, dy);
    const float across = fast_sqrt(fmaxf(__fmaf_rn(-along, along, squared_radius_), 0));
    return __fmaf_rn(__fmaf_rn(-v_, dy, side * across), inverse_u_, x_);
  }

  float x_, y_, v_, w_, squared_radius_, inverse_u_, half_height_, leftmost_dy_;
};

struct Image {
  int width, height, tiles_across, tiles;

  explicit Image(const Call& call)
      : width(call.integer("width")),
        height(call.integer("height")),
        tiles_across(ceil_div(width, kTile)),
        tiles(tiles_across * ceil_div(height, kTile)) {}
};

// A grid whose y axis is the batch.
inline dim3 for_each_element(const Call& call, dim3 blocks) {
  require(call.batch() <= 65535, "a batch can have at most 65,535 cameras");
  return dim3(blocks.x, call.batch());
}

}  // namespace jax_ext::splats
