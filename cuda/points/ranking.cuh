// Ranking candidates across a warp, by a score and then by their index.
#pragma once

#include "points/geometry.cuh"

namespace jax_ext::points {

// The bits of a float that is not negative are in the same order as the float.
__device__ inline uint32_t to_bits(float x) { return __float_as_uint(x); }
__device__ inline uint64_t to_bits(double x) { return __double_as_longlong(x); }
__device__ inline float from_bits(uint32_t bits) { return __uint_as_float(bits); }
__device__ inline double from_bits(uint64_t bits) { return __longlong_as_double(bits); }

__device__ inline uint32_t warp_min(uint32_t x) { return __reduce_min_sync(kFullMask, x); }

__device__ inline uint64_t warp_min(uint64_t x) {
  const uint32_t high = warp_min(static_cast<uint32_t>(x >> 32));
  return uint64_t{high} << 32 | warp_min(x >> 32 == high ? static_cast<uint32_t>(x) : ~0u);
}

// One instruction, where the first lane would take two.
__device__ inline int last_lane(unsigned lanes) { return 31 - __clz(lanes); }

template <typename T>
struct alignas(2 * sizeof(T)) Key {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  uint32_t index;
  Bits score;

  __device__ static Key of(T distance, int index) {
    return {static_cast<uint32_t>(index), to_bits(distance)};
  }
  // What padding and empty boxes come to by themselves.
  __device__ static Key none() { return of(kLargest<T>, kNoIndex); }

  __device__ bool operator<(const Key& b) const {
    if constexpr (sizeof(T) == 4) {
      return (uint64_t{score} << 32 | index) < (uint64_t{b.score} << 32 | b.index);
    } else {
      return score < b.score || (score == b.score && index < b.index);
    }
  }

  __device__ Key of_lane(int lane) const {
    return {__shfl_sync(kFullMask, index, lane), __shfl_sync(kFullMask, score, lane)};
  }
  __device__ Key across(int mask) const {
    return {__shfl_xor_sync(kFullMask, index, mask), __shfl_xor_sync(kFullMask, score, mask)};
  }
  __device__ Key of_lane_before() const {
    return {__shfl_up_sync(kFullMask, index, 1), __shfl_up_sync(kFullMask, score, 1)};
  }
  __device__ Key least_of_warp() const {
    const Bits least = warp_min(score);
    return {warp_min(score == least ? index : ~0u), least};
  }
};

// The least keys that a warp has been offered, in order, one to a lane. More than 32
// neighbours take several passes, each of which keeps only keys above those of the last.
template <typename T>
class Shortlist {
 public:
  // Starts a pass for `remaining` more neighbours.
  __device__ void start(int remaining, bool is_first_pass) {
    floor_ = is_first_pass ? Key<T>{0, 0} : Key<T>{worst_.index + 1, worst_.score};
    size_ = min(remaining, kWarpSize);
    own_ = worst_ = Key<T>::none();
    is_empty_ = true;
  }

  __device__ bool wants(const Key<T>& key) const { return key < worst_; }
  __device__ bool is_full() const { return worst_.index != kNoIndex; }

  // Each lane offers one key.
  __device__ void offer(Key<T> key, bool allowed) {
    allowed = allowed && wants(key) && !(key < floor_);
    unsigned lanes = __ballot_sync(kFullMask, allowed);
    if (lanes == 0) return;
    if (!allowed) key = Key<T>::none();
    if (size_ == 1) {
      own_ = worst_ = key.least_of_warp();
      return;
    }
    if (__popc(lanes) > kMostInsertions) {
      merge(key);
    } else {
      do {
        const int lane = last_lane(lanes);
        lanes ^= 1u << lane;
        insert(key.of_lane(lane));
      } while (lanes);
    }
    worst_ = own_.of_lane(size_ - 1);
    is_empty_ = false;
  }

  // Either array may be null.
  __device__ void write(int* indices, T* distances, int64_t at) const {
    if (lane_id() >= size_) return;
    const bool found = own_.index != kNoIndex;
    if (indices) indices[at + lane_id()] = found ? static_cast<int>(own_.index) : -1;
    if (distances) distances[at + lane_id()] = found ? from_bits(own_.score) : kInfinity<T>;
  }

 private:
  static constexpr int kMostInsertions = 8;  // beyond which sorting takes fewer instructions

  __device__ void insert(const Key<T>& key) {
    const Key<T> before = own_.of_lane_before();
    if (key < own_) own_ = lane_id() > 0 && key < before ? before : key;
  }

  // One step of a bitonic network. Of lanes `mask` apart, the one without `bit` keeps the lesser.
  __device__ static void exchange(Key<T>& key, int mask, int bit) {
    const Key<T> other = key.across(mask);
    if ((other < key) == !(lane_id() & bit)) key = other;
  }

  __device__ void merge(Key<T> key) {
#pragma unroll
    for (int run = 2; run <= kWarpSize; run *= 2) {
      exchange(key, run - 1, run / 2);
#pragma unroll
      for (int step = run / 4; step > 0; step /= 2) exchange(key, step, step);
    }
    if (is_empty_) {
      own_ = key;
      return;
    }
    key = key.across(kWarpSize - 1);
    if (key < own_) own_ = key;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) exchange(own_, step, step);
  }

  Key<T> own_, worst_, floor_;
  int size_;
  bool is_empty_;
};

}  // namespace jax_ext::points
