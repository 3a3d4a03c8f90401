// A stable sort of a few thousand keys, in which each key counts those that come before it. That is
// quadratic work, but it spreads over the whole GPU and takes one pass however wide the keys are.
#pragma once

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext::counting {

constexpr int kMostKeys = 4096;
constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;

// A block places 32 keys, one for each lane. Its warps divide the keys to compare them with.
template <typename Key>
__global__ void __launch_bounds__(kThreads)
    sort_by_counting(const Key* __restrict__ keys, Key* sorted_keys,
                     const int32_t* __restrict__ values, int32_t* sorted_values, int count,
                     Key mask) {
  constexpr int kEach = 8;  // keys in one turn of a warp
  __shared__ __align__(16) Key masked[kMostKeys];
  __shared__ int ranks[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, block_start = blockIdx.x * kWarpSize;
  const int own = min(block_start + lane_id(), count - 1);
  const int32_t value = values[own];
#pragma unroll
  for (int first = 0; first < kMostKeys; first += kThreads) {
    const int i = first + threadIdx.x;
    masked[i] = i < count ? keys[i] & mask : ~Key{0};
  }
  __syncthreads();

  const Key key = masked[own];
  int rank = 0;
  for (int first = warp * kEach; first < count; first += kWarps * kEach) {
    const Vec<Key, kEach> others = load_vec<kEach>(masked + first);
    const auto add = [&](auto wins_tie) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) rank += wins_tie(i) ? others[i] <= key : others[i] < key;
    };
    if (first < block_start) {
      add([](int) { return true; });
    } else if (first >= block_start + kWarpSize) {
      add([](int) { return false; });
    } else {
      add([&](int i) { return first + i < own; });
    }
  }
  ranks[warp][lane_id()] = rank;
  __syncthreads();
  if (warp > 0 || block_start + lane_id() >= count) return;
#pragma unroll
  for (int w = 1; w < kWarps; ++w) rank += ranks[w][lane_id()];
  sorted_keys[rank] = keys[own], sorted_values[rank] = value;
}

}  // namespace jax_ext::counting
