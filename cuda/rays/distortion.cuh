// The distortion loss as scans, shared with the fused renderer.
//
// Distances are built from the gaps between neighbours. Every term is then positive, so nothing
// cancels however far the ray is from the origin.
#pragma once

#include "rays/tile_scan.cuh"

namespace jax_ext::rays {

// a * b, with 0 * inf = 0.
template <typename V>
__device__ V times(V a, V b) {
  const V product = a * b;
  return product != product && a == a && b == b ? V(0) : product;
}

// A cotangent times a derivative: zero silences anything.
template <typename V>
__device__ V scaled(V cotangent, V derivative) {
  return cotangent == 0 ? V(0) : cotangent * derivative;
}

// A stretch of a ray: its weight, the moment of that weight about its far end, and its length.
template <typename V>
struct Stretch {
  using Value = V;
  V weight, moment, length;
  __device__ static Stretch identity() { return {}; }
  __device__ Stretch then(const Stretch& next) const {
    return {weight + next.weight, moment + next.moment + weight * next.length, length + next.length};
  }
};

// Each sample's distance from the one before it on its ray.
template <typename V>
__device__ Vec<V, kItems> gaps_of(const Tile& tile, const Vec<V, kItems>& ts, V previous) {
  Vec<V, kItems> gaps;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    gaps[i] = tile.heads >> i & 1 ? V(0) : ts[i] - (i ? ts[i - 1] : previous);
  }
  return gaps;
}

// Calls `visit(i, weight, moment)` with the weight before sample i, and its moment about ts[i].
template <typename P, typename V, typename Visit>
__device__ void look_behind(const Tile& tile, const Vec<V, kItems>& weights,
                            const Vec<V, kItems>& gaps, Visit visit) {
  scan<P>(
      tile, [&](int i) { return Stretch<V>{weights[i], V(-0.0), gaps[i]}; },
      [&](int i, const Stretch<V>& s) { visit(i, s.weight, s.moment + s.weight * gaps[i]); });
}

// Each sample's share of its ray's loss.
template <int Offset, typename V>
__device__ Vec<V, kItems> distortion_terms(const Tile& tile, const Vec<V, kItems>& weights,
                                           const Vec<V, kItems>& deltas, const Vec<V, kItems>& gaps) {
  Vec<V, kItems> terms;
  look_behind<Pass<Offset, Carry::kSave>>(tile, weights, gaps, [&](int i, V, V moment) {
    terms[i] = weights[i] == 0 ? V(0) : weights[i] * (2 * moment + weights[i] * deltas[i] * V(1. / 3));
  });
  return terms;
}

// Calls `visit(i, by_weight, by_t)` with the derivatives of the ray's loss. `by_t` is right only if
// `WithTs`, which costs registers.
template <int Offset, bool WithTs, typename V, typename Visit>
__device__ void distortion_derivatives(const Tile& tile, const Vec<V, kItems>& weights,
                                       const Vec<V, kItems>& deltas, const Vec<V, kItems>& gaps,
                                       Visit visit) {
  Vec<V, kItems> behind, weight_behind = {};
  look_behind<Pass<Offset, Carry::kReplay>>(tile, weights, gaps, [&](int i, V weight, V moment) {
    behind[i] = moment + times(weights[i], deltas[i]) * V(1. / 3);
    if (WithTs) weight_behind[i] = weight;
  });
  scan<Pass<Offset, Carry::kExchange, true>>(
      tile, [&](int i) { return Stretch<V>{weights[i], weights[i] * gaps[i], gaps[i]}; },
      [&](int i, const Stretch<V>& ahead) {
        visit(i, 2 * (behind[i] + ahead.moment), 2 * weights[i] * (weight_behind[i] - ahead.weight));
      });
}

// A per-ray array read for each of the thread's samples; zeros if it is absent.
template <typename T>
__device__ Items<T> per_sample(const Tile& tile, const T* per_ray, int stride = 1) {
  Items<T> values = {};
  if (per_ray) {
    const Vec<int, kItems> rays = tile.rays();
    per_ray += tile.first_ray * stride;
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = static_cast<Acc<T>>(per_ray[int64_t{rays[i]} * stride]);
  }
  return values;
}

}  // namespace jax_ext::rays
