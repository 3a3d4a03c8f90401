// Clouds sorted so that any run of points lies close together. Results never depend on this order;
// only the time to find them does.
#pragma once

#include "points/geometry.cuh"

namespace jax_ext::points {

template <typename T>
struct SortedClouds {
  Point<T>* points;  // [count, stride]
  int* ids;          // the same, with -1 for padding; null if the clouds have none
  int64_t stride;    // a cloud's size, padded to whole warps
};

// Sorts each cloud by the low `id_bits` bits of its ids, then along a Hilbert curve, then by index.
// Padding comes last. The result is taken from the call's workspace.
template <typename T>
SortedClouds<T> sort_clouds(Call& call, const Clouds<T>& clouds, int id_bits);

}  // namespace jax_ext::points
