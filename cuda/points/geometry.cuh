// Points, boxes, and the distances between them.
//
// No multiplication is fused with an addition here, so a distance has the same bits as in jnp. Each
// step is monotonic, so the distance to a box never exceeds that to a point inside it.
#pragma once

#include <limits>

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext::points {

constexpr int kNoIndex = INT_MAX;

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <typename T>
constexpr T kLargest = std::numeric_limits<T>::max();

// Python widens half precision.
template <typename Fn>
void dispatch_coordinates(DType dtype, Fn&& fn) {
  require(dtype == DType::kF32 || dtype == DType::kF64, "the kernel needs float32 or float64");
  dtype == DType::kF32 ? fn(Tag<float>{}) : fn(Tag<double>{});
}

template <typename T>
struct alignas(16) Point {
  T x, y, z;
  int index;  // its row in the caller's cloud

  __device__ static Point padding() { return {kInfinity<T>, kInfinity<T>, kInfinity<T>, kNoIndex}; }
  __device__ T operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
};

// The caller's clouds, one for each element of a vmap. A cloud may itself be a ragged batch, whose
// members are told apart by `ids`.
template <typename T>
struct Clouds {
  const T* coordinates;  // [count, size, dims]
  const int* ids;        // [count, size], or null
  int64_t count, size;
  int dims;  // 2 or 3

  // For an index into all the clouds.
  __device__ int id(int64_t at) const { return ids ? ids[at] : 0; }

  __device__ Point<T> as_given(int64_t cloud, int index) const {
    const T* row = coordinates + cloud * size * dims + int64_t{index} * dims;
    return {row[0], row[1], dims == 3 ? row[2] : T(0), index};
  }

  __device__ Point<T> point(int64_t cloud, int index) const {
    const Point<T> p = as_given(cloud, index);
    const bool real =
        isfinite(p.x) && isfinite(p.y) && isfinite(p.z) && id(cloud * size + index) >= 0;
    return real ? p : Point<T>::padding();
  }
};

template <typename T>
Clouds<T> clouds_of(Tensor coordinates, Tensor ids, int64_t count) {
  const int dims = coordinates.dim(-1);
  return {coordinates.as<T>(), ids.as<int>(), count, coordinates.size() / dims / count, dims};
}

__device__ inline float square(float x) { return __fmul_rn(x, x); }
__device__ inline double square(double x) { return __dmul_rn(x, x); }

// It saturates, so that a point is never infinitely far. Padding gets the largest value too.
template <typename T>
__device__ T squared_length(T x, T y, T z) {
  return fmin(square(x) + square(y) + square(z), kLargest<T>);
}

template <typename T>
__device__ T distance(const Point<T>& a, const Point<T>& b) {
  return squared_length(a.x - b.x, a.y - b.y, a.z - b.z);
}

// The bounds of some points. `low.index` is the least of their indices.
template <typename T>
struct Box {
  Point<T> low, high;

  __device__ static Box empty() {
    return {Point<T>::padding(), {-kInfinity<T>, -kInfinity<T>, -kInfinity<T>, 0}};
  }
  __device__ static Box round(const Point<T>& p) {
    return p.index == kNoIndex ? empty() : Box{p, p};
  }

  __device__ void include(const Box& b) {
    low = {fmin(low.x, b.low.x), fmin(low.y, b.low.y), fmin(low.z, b.low.z),
           min(low.index, b.low.index)};
    high = {fmax(high.x, b.high.x), fmax(high.y, b.high.y), fmax(high.z, b.high.z), 0};
  }

  // Every lane gets the box round those of the whole warp.
  __device__ void include_warp() {
    for (int step = 1; step < kWarpSize; step *= 2) {
      const auto other = [&](auto value) { return __shfl_xor_sync(kFullMask, value, step); };
      include({{other(low.x), other(low.y), other(low.z), other(low.index)},
               {other(high.x), other(high.y), other(high.z), 0}});
    }
  }
};

template <typename T>
__device__ T distance(const Point<T>& p, const Box<T>& box) {
  const auto gap = [](T x, T low, T high) { return x - fmin(fmax(x, low), high); };
  return squared_length(gap(p.x, box.low.x, box.high.x), gap(p.y, box.low.y, box.high.y),
                        gap(p.z, box.low.z, box.high.z));
}

// The least and the greatest id of some points.
struct alignas(8) IdRange {
  int low = INT_MAX, high = -1;

  __device__ static IdRange of(int id) { return id < 0 ? IdRange{} : IdRange{id, id}; }
  __device__ bool holds(int id) const { return low <= id && id <= high; }
  __device__ void include(IdRange b) { low = min(low, b.low), high = max(high, b.high); }
  __device__ void include_warp() {
    low = __reduce_min_sync(kFullMask, low), high = __reduce_max_sync(kFullMask, high);
  }
};

}  // namespace jax_ext::points
