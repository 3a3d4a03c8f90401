// Ray kernels split their work by samples, into one tile per block, so that neither empty rays nor
// very long ones upset the balance. A boundary between tiles moves back to the start of its ray if
// that is near, so most tiles hold whole rays and never wait for a neighbour. Only a long ray is
// cut, and its tiles then pass sums to each other (tile_scan.cuh).
#pragma once

#include <initializer_list>

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext::rays {

#ifndef RAY_THREADS
#define RAY_THREADS 256
#define RAY_ITEMS 8
#define RAY_STRIDE 1792
#endif
constexpr int kThreads = RAY_THREADS;
constexpr int kItems = RAY_ITEMS;  // consecutive samples of one thread
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWindow = kThreads * kItems;
constexpr int kStride = RAY_STRIDE;                      // between boundaries, before they move
constexpr int kMaxShift = kWindow - kStride - kItems;  // leaves room to align the window

constexpr int kGroup = kWarpSize;  // tiles whose sums are also posted as one
constexpr int kPostedValues = 11;  // by one tile, over all scans of a kernel
constexpr int kSavedValues = 5;    // by one tile, for the backward pass

// Blocks per multiprocessor to leave registers for.
template <typename T>
constexpr int occupancy(int blocks) {
  return sizeof(T) == 8 ? 1 : blocks * 256 / kThreads;
}

struct alignas(16) Boundary {
  int position;
  int slot;  // the last ray to start at or before it, counting rays in order of their starts
  // The tiles that hold the ray cut here. If there is none, these are the tiles after and before.
  int first_tile, last_tile;
};

struct Run {
  int ray, start, end;
};

// How one call's samples fall into rays and tiles.
struct Layout {
  const int *starts, *counts, *order;  // null for dense rays; `order` may be null by itself
  int64_t batch;
  int samples, rays, tiles;  // of one batch element
  int channel_groups;        // blocks that share each tile
  int rays_per_tile;         // not 0 when dense rays are short enough to tile without a plan

  // For each batch element: the boundaries, then what each tile's forward scans took in.
  uint32_t* plan;
  int64_t plan_words;
  void* board;  // where tiles post their sums

  __host__ __device__ int board_slots() const { return tiles + ceil_div(tiles, kGroup); }

  __device__ Boundary* boundaries(int64_t element) const {
    return reinterpret_cast<Boundary*>(plan + element * plan_words);
  }

  // Any values are safe here: a run is cut to the buffer, and a bad ray is empty and last.
  __device__ Run run(int64_t element, int slot) const {
    if (!starts) return {0, 0, samples};
    const int64_t offset = element * rays;
    const int ray = order ? order[offset + slot] : slot;
    if (ray < 0 || ray >= rays) return {0, samples, samples};
    const int start = min(max(starts[offset + ray], 0), samples);
    return {ray, start, start + min(max(counts[offset + ray], 0), samples - start)};
  }

  Grid grid() const {
    const int64_t count = rays_per_tile ? ceil_div(batch, rays_per_tile) : batch * tiles;
    return {blocks_for(count * channel_groups, 1), kThreads};
  }
};

// Plans the tiles of a forward kernel, and zeroes the results that empty rays would leave unset.
Layout plan_tiles(Call& call, const Tensor& per_sample, std::initializer_list<Tensor> per_ray = {},
                  int channel_groups = 1);

// The forward kernel's plan, for a backward kernel.
Layout reuse_tiles(Call& call, const Tensor& per_sample, bool scans = true);

template <typename T>
using Items = Vec<Acc<T>, kItems>;

// One thread's view of its block's tile. Load first and call `find_rays` after, so that the samples
// are on their way while the rays are looked up.
class Tile {
 public:
  // Blocks start in order, so a kernel whose scans run backwards takes its tiles `descending`.
  __device__ Tile(const Layout& layout, bool descending) : layout(layout) {
    const unsigned block = descending ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned job = block / layout.channel_groups;
    channel_group = block % layout.channel_groups;
    int64_t begin;
    int length;
    if (layout.rays_per_tile) {
      first_ray = static_cast<int64_t>(job) * layout.rays_per_tile;
      last_slot_ = static_cast<int>(min(layout.batch - first_ray, int64_t{layout.rays_per_tile})) - 1;
      begin = first_ray * layout.samples;
      length = (last_slot_ + 1) * layout.samples;
    } else {
      element = job / layout.tiles;
      index = job % layout.tiles;
      const Boundary left = layout.boundaries(element)[index];
      const Boundary right = layout.boundaries(element)[index + 1];
      tiles_before = index - left.first_tile;
      tiles_after = right.last_tile - index;
      first_slot_ = left.slot, last_slot_ = right.slot, position_ = left.position;
      first_ray = element * layout.rays;
      begin = element * layout.samples + left.position;
      length = right.position - left.position;
    }
    low = static_cast<int>(begin % kItems), high = low + length;
    window = begin - low;
    inside_ = bits_below(high) & ~bits_below(low);
  }

  __device__ void find_rays() {
    // A mark stands where the owner changes: 1 for nobody, 2 + ray for a ray.
    __shared__ Vec<int, kItems> marks[kThreads + 1];
    __shared__ int entering[kWarps];  // the mark in force where each warp's samples begin
    constexpr int kPerWarp = kWarpSize * kItems;
    marks[threadIdx.x] = {};
    if (threadIdx.x == 0) marks[kThreads] = {};
    if (threadIdx.x < kWarps) entering[threadIdx.x] = 1;
    Run run = run_in_window(first_slot_ + int64_t{threadIdx.x});
    __syncthreads();
    for (int64_t slot = first_slot_ + int64_t{threadIdx.x}; slot <= last_slot_;) {
      if (run.start < run.end) {
        atomicMax(&marks[0][0] + run.start, run.ray + 2);
        atomicMax(&marks[0][0] + run.end, 1);
        for (int w = ceil_div(run.start, kPerWarp); w * kPerWarp < run.end; ++w) {
          atomicMax(entering + w, run.ray + 2);
        }
      }
      run = run_in_window(slot += kThreads);
    }
    __syncthreads();

    own_marks_ = &marks[threadIdx.x];
    const Vec<int, kItems> own = *own_marks_;
    unsigned changes = marks[threadIdx.x + 1][0] ? 1u << kItems : 0;
    int last = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (own[i]) changes |= 1u << i, last = own[i];
    }
    const unsigned earlier = __ballot_sync(kFullMask, last) & ((1u << lane_id()) - 1);
    const int passed_on = __shfl_sync(kFullMask, last, 31 - __clz(earlier | 1));
    int mark = entering_mark_ = earlier ? passed_on : entering[threadIdx.x / kWarpSize];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      mark = own[i] ? own[i] : mark;
      if (mark > 1) owned |= 1u << i;
    }
    owned &= inside_;
    heads = owned & changes & (tiles_before ? ~bits_below(low + 1) : ~0u);
    tails = owned & changes >> 1 & (tiles_after ? bits_below(high - 1) : ~0u);
  }

  // The ray of each sample, counted from `first_ray`; 0 for padding.
  __device__ Vec<int, kItems> rays() const {
    Vec<int, kItems> found = *own_marks_;
    int mark = entering_mark_;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      mark = found[i] ? found[i] : mark;
      found[i] = max(mark - 2, 0);
    }
    return found;
  }

  __device__ bool owns(int i) const { return owned >> i & 1; }
  __device__ int64_t first_sample() const { return window + threadIdx.x * kItems; }

  // This thread's samples, of C channels each. Those that it does not own hold anything.
  template <int C = 1, typename T>
  __device__ Vec<Acc<T>, kItems * C> load(const T* array) const {
    Vec<T, kItems * C> values = {};
    if (inside_) {
      const T* from = array + first_sample() * C;
      const int64_t left = layout.batch * layout.samples - first_sample();
      if (left >= kItems) {
        values = load_vec<kItems * C>(from);
      } else {
#pragma unroll
        for (int i = 0; i < kItems * C; ++i) {
          if (i / C < static_cast<int>(left)) values[i] = from[i];
        }
      }
    }
    return cast_vec<Acc<T>>(values);
  }

  // The sample before this thread's first.
  template <typename T>
  __device__ Acc<T> load_previous(const T* array) const {
    return inside_ && first_sample() > 0 ? static_cast<Acc<T>>(array[first_sample() - 1]) : 0;
  }

  // Stores `value(i, channel)` for the samples that are owned, and 0 for padding.
  template <int C = 1, typename T, typename Fn>
  __device__ void store(T* array, Fn value) const {
    if (!array || !inside_) return;
    Vec<T, kItems * C> values;
#pragma unroll
    for (int i = 0; i < kItems * C; ++i) {
      Acc<T> x;
      if constexpr (C == 1) {
        x = value(i);
      } else {
        x = value(i / C, i % C);
      }
      values[i] = static_cast<T>(owns(i / C) ? x : Acc<T>(0));
    }
    T* to = array + first_sample() * C;
    if (inside_ == (1u << kItems) - 1) {
      store_vec(to, values);
    } else {
#pragma unroll
      for (int i = 0; i < kItems * C; ++i) {
        if (inside_ >> (i / C) & 1) to[i] = values[i];
      }
    }
  }

  const Layout& layout;
  int64_t element = 0, first_ray;
  int64_t window;  // the sample that thread 0 starts from
  int low, high;   // the tile's own part of the window
  int index = 0, channel_group;
  int tiles_before = 0, tiles_after = 0;   // that share its first and its last ray
  unsigned owned = 0, heads = 0, tails = 0;  // bit i: sample i is in, begins, ends a ray

 private:
  // Which of this thread's samples lie before `end` in the window.
  __device__ static unsigned bits_below(int end) {
    return (1u << min(max(end - static_cast<int>(threadIdx.x) * kItems, 0), kItems)) - 1;
  }

  __device__ Run run_in_window(int64_t wide_slot) const {
    if (wide_slot > last_slot_) return {};
    const int slot = static_cast<int>(wide_slot);
    const Run run = layout.rays_per_tile
                        ? Run{slot, slot * layout.samples, (slot + 1) * layout.samples}
                        : layout.run(element, slot);
    const auto place = [&](int at) { return low + min(max(at - position_, 0), high - low); };
    return {run.ray, place(run.start), place(run.end)};
  }

  int first_slot_ = 0, last_slot_, position_ = 0, entering_mark_;
  unsigned inside_;
  const Vec<int, kItems>* own_marks_;
};

}  // namespace jax_ext::rays
