// What the two methods of farthest point sampling share.
#pragma once

#include "points/ranking.cuh"

namespace jax_ext::points {

// A point that may be picked next. The least key is that of the farthest.
template <typename T>
struct Candidate {
  Key<T> key;
  T x, y, z;
  int id;
  T runner_up;  // the greatest distance among the points that it beat, or 0

  __device__ static Candidate none() { return {{kNoIndex, ~typename Key<T>::Bits{0}}}; }
  __device__ T distance() const { return from_bits(~key.score); }

  __device__ void consider(const Point<T>& p, int p_id, T distance) {
    const Key<T> other = {static_cast<uint32_t>(p.index), ~to_bits(distance)};
    runner_up = fmax(runner_up, fmin(distance, this->distance()));
    if (distance >= 0 && other < key) *this = {other, p.x, p.y, p.z, p_id, runner_up};
  }

  __device__ T runner_up_of_warp(bool is_best) const {
    return from_bits(~warp_min(is_best ? ~to_bits(runner_up) : key.score));
  }

  __device__ Candidate best_of_warp() const {
    const Key<T> best = key.least_of_warp();
    const bool is_best = key.index == best.index;
    const int lane = last_lane(__ballot_sync(kFullMask, is_best));
    const auto theirs = [&](auto value) { return __shfl_sync(kFullMask, value, lane); };
    return {best, theirs(x), theirs(y), theirs(z), theirs(id), runner_up_of_warp(is_best)};
  }

  __device__ Point<T> point() const { return {x, y, z, static_cast<int>(key.index)}; }
};

// Samples clouds with no ids if `n` is small enough for farthest_few.cu, and returns whether it
// did.
template <typename T>
bool try_few_farthest(Call& call, const Clouds<T>& clouds, const int* starts, int n, int* picks);

}  // namespace jax_ext::points
