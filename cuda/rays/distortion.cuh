// The distortion loss as scans, shared with the fused renderer.
//
// Distances are built from the gaps between neighbours. Every term is then positive, so nothing
// cancels however far the ray is from the origin.
#pragma once

#include "rays/tile_scan.cuh"

namespace jax_ext::rays {

// `scale * value`, but 0 for a zero `scale` even if `value` is inf or NaN.
template <typename V>
__device__ V scaled(V scale, V value) {
  return scale == 0 ? V(0) : scale * value;
}

// A stretch of a ray: its weight, the moment of that weight about its far end, and its length.
template <typename V>
struct Stretch {
  using Value = V;
  V weight, moment, length;
  __device__ static Stretch identity() { return {}; }
  __device__ Stretch then(const Stretch& next) const {
    return {weight + next.weight, moment + next.moment + weight * next.length,
            length + next.length};
  }
};

// Each sample's distance from the one before it on its ray; 0 if there is none.
template <typename V>
__device__ Vec<V, kItems> gaps_of(const Tile& tile, const Vec<V, kItems>& ts, V previous) {
  const Mask followers = opaque_copy(tile.owned & ~tile.heads);
  Vec<V, kItems> gaps;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    gaps[i] = followers >> i & 1 ? ts[i] - (i ? ts[i - 1] : previous) : V(0);
  }
  return gaps;
}

// Calls `visit(i, weight, moment)` with the weight before sample i, and its moment about ts[i].
template <typename P, typename V, typename Visit>
__device__ void look_behind(const Tile& tile, const Vec<V, kItems>& weights,
                            const Vec<V, kItems>& gaps, Visit visit) {
  scan<P>(
      // Adding -0 changes nothing, so the compiler leaves it out.
      tile, [&](int i) { return Stretch<V>{weights[i], V(-0.0), gaps[i]}; },
      [&](int i, const Stretch<V>& s) { visit(i, s.weight, s.moment + s.weight * gaps[i]); });
}

// Each sample's share of its ray's loss. `weights` must be 0 for samples that are not owned.
template <int Offset, typename V>
__device__ Vec<V, kItems> distortion_terms(const Tile& tile, const Vec<V, kItems>& weights,
                                           const Vec<V, kItems>& deltas,
                                           const Vec<V, kItems>& gaps) {
  Vec<V, kItems> terms;
  look_behind<Pass<Offset, Carry::kSave>>(tile, weights, gaps, [&](int i, V, V moment) {
    terms[i] = scaled(weights[i], 2 * moment + weights[i] * deltas[i] * V(1. / 3));
  });
  return terms;
}

// Calls `visit(i, by_weight, by_t)` with half the derivatives of the ray's loss. `by_t` is right
// only if `WithTs`, which costs registers. `Saved` is the offset that `distortion_terms` had.
template <int Saved, int Posted, bool WithTs, typename V, typename Visit>
__device__ void distortion_derivatives(const Tile& tile, const Vec<V, kItems>& weights,
                                       const Vec<V, kItems>& deltas, const Vec<V, kItems>& gaps,
                                       Visit visit) {
  Vec<V, kItems> behind, weight_behind = {};
#pragma unroll
  for (int i = 0; i < kItems; ++i) behind[i] = scaled(weights[i], deltas[i] * V(1. / 3));
  look_behind<Pass<Saved, Carry::kReplay>>(tile, weights, gaps, [&](int i, V weight, V moment) {
    behind[i] += moment;
    if (WithTs) weight_behind[i] = weight;
  });
  scan<Pass<Posted, Carry::kExchange, true>>(
      tile, [&](int i) { return Stretch<V>{weights[i], weights[i] * gaps[i], gaps[i]}; },
      [&](int i, const Stretch<V>& ahead) {
        visit(i, behind[i] + ahead.moment, weights[i] * (weight_behind[i] - ahead.weight));
      });
}

}  // namespace jax_ext::rays
