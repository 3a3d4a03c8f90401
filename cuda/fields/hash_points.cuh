// The points of a hash encoding, as given or sorted in Morton order (along a Z curve).
//
// With scattered points, every corner is a separate access to L2, whose throughput then limits both
// kernels. Once they are sorted, the points of one block share most corners at the coarser levels.
// A counting sort into fixed bins is enough for that, and costs about as much as encoding one
// level.
#pragma once

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext::fields {

constexpr int kThreads = 256;
constexpr int kBinBits = 18;

template <typename P, int D>
struct alignas(16) Point {
  P position[D];
  int32_t index;  // among the points of its table

  __device__ int bin() const {
    constexpr int kBits = kBinBits / D;
    int code = 0;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      const int cell = fmin(fmax(position[axis] * (1 << kBits), P(0)), P((1 << kBits) - 1));
#pragma unroll
      for (int bit = 0; bit < kBits; ++bit) code |= (cell >> bit & 1) << (bit * D + axis);
    }
    return code;
  }
};

// Sorted points lie in a buffer of words, which may start anywhere.
template <typename Point>
using PointWords = Vec<uint32_t, sizeof(Point) / 4>;
template <typename Point>
using UnalignedPointWords = UnalignedVec<uint32_t, sizeof(Point) / 4>;

template <typename Point>
__device__ Point load_point(const uint32_t* buffer, int64_t at) {
  const PointWords<Point> words =
      is_aligned(buffer)
          ? reinterpret_cast<const PointWords<Point>*>(buffer)[at]
          : PointWords<Point>(reinterpret_cast<const UnalignedPointWords<Point>*>(buffer)[at]);
  Point point;
  memcpy(&point, &words, sizeof point);
  return point;
}

template <typename Point>
__device__ void store_point(uint32_t* buffer, int64_t at, const Point& point) {
  PointWords<Point> words;
  memcpy(&words, &point, sizeof point);
  if (is_aligned(buffer)) {
    reinterpret_cast<PointWords<Point>*>(buffer)[at] = words;
  } else {
    reinterpret_cast<UnalignedPointWords<Point>*>(buffer)[at] = words;
  }
}

template <typename P, int D>
struct Points {
  const P* positions;
  const uint32_t* sorted;  // may be null
  int count;               // for each table of the batch

  __device__ Point<P, D> at(int64_t table, int place) const {
    if (sorted) return load_point<Point<P, D>>(sorted, table * count + place);
    Point<P, D> point;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      point.position[axis] = positions[(table * count + place) * D + axis];
    }
    point.index = place;
    return point;
  }
};

template <typename P, int D>
Points<P, D> points_of(const Call& call) {
  return {call.input("positions").as<P>(), call.input("sorted").as<uint32_t>(), int(call.rows())};
}

}  // namespace jax_ext::fields
