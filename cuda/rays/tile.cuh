// One thread's view of its block's tile: which samples it holds, and the rays that they are in.
#pragma once

#include "common/intrinsics.cuh"
#include "rays/forms.cuh"
#include "rays/prepare.cuh"

namespace jax_ext::rays {

template <typename T>
using Items = Vec<Acc<T>, kItems>;

// Bit i stands for the thread's sample i.
using Mask = unsigned;
constexpr Mask kAll = (1u << kItems) - 1;

// `{value(0), value(1), ...}`.
template <int N = kItems, typename Fn>
__device__ auto each(Fn value) {
  Vec<decltype(value(0)), N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = value(i);
  return values;
}

// Returns `mask` through an empty asm statement, so that the compiler cannot tell that two uses are
// the same value. It would otherwise keep the tests of its bits from one scan to the next, and
// spend more on spilling predicates than on the scans.
__device__ inline Mask opaque_copy(Mask mask) {
  asm volatile("" : "+r"(mask));
  return mask;
}

__device__ inline void prefetch_to_l1(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

// Issue the loads before calling `find_rays`, so that its search hides their latency.
class Tile {
 public:
  // A tile waits only for blocks of lower index (see tile_scan.cuh), so a kernel whose scans run
  // backwards takes its tiles `descending`.
  __device__ Tile(const Layout& layout, bool descending, Form form = Form::kAny)
      : layout(layout),
        is_short_dense(form == Form::kAny ? layout.rays_per_tile : form == Form::kShortDense) {
    if (form != Form::kShortDense && __builtin_expect(layout.prepares_itself, 0))
      prepare_together(layout);
    unsigned job = descending ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    if (form == Form::kAny && layout.channel_groups > 1) {
      channel_group = job % layout.channel_groups, job /= layout.channel_groups;
    }
    int64_t begin;
    int length;
    if (is_short_dense) {
      first_ray = int64_t{job} * layout.rays_per_tile;
      slots_ = static_cast<int>(min(layout.batch - first_ray, int64_t{layout.rays_per_tile}));
      begin = first_ray * layout.samples;
      length = slots_ * layout.samples;
    } else {
      index = job;
      if (layout.batch > 1) element = job / layout.tiles, index = job % layout.tiles;
      if (layout.writes_plan) wait_for_previous_kernel();
      const Boundary* ends = layout.boundaries(element) + index;
      const Boundary left = ends[0], right = ends[1];
      tiles_before = index - left.first_tile, tiles_after = right.last_tile - index;
      first_slot_ = left.slot, slots_ = max(right.slot - left.slot + 1, 0);
      position_ = left.position;
      first_ray = int64_t{element} * layout.rays;
      begin = int64_t{element} * layout.samples + left.position;
      length = right.position - left.position;
    }
    low = static_cast<int>(begin & (kItems - 1)), high = low + length;
    window = begin - low;
    first_sample = window + threadIdx.x * kItems;
    inside_ = below(high) & ~below(low);
    readable_ = inside_ ? static_cast<int>(min(layout.size - first_sample, int64_t{kItems})) : 0;
  }

  // Marks the rays, and calls `on_ray(ray)` once for each. Returns false to a warp that holds no
  // samples, which should then leave.
  template <typename OnRay>
  __device__ bool find_rays(OnRay on_ray) {
    __shared__ unsigned ends[kThreads];  // a thread's heads, then its tails from bit 16
    __shared__ int entering[kWarps];     // the ray that runs into each warp, or -1
    __shared__ int rays[kWindow];        // set only at heads and tails
    if (is_short_dense) return find_dense_rays(rays + threadIdx.x * kItems, on_ray);
    ends[threadIdx.x] = 0;
    if (threadIdx.x < kWarps) entering[threadIdx.x] = -1;
    __syncthreads();
    const auto mark = [&](int slot) {
      const Run run = run_in_window(first_slot_ + slot);
      if (run.start >= run.end) return;
      on_ray(first_ray + run.ray);
      const unsigned first = run.start, last = run.end - 1;
      atomicOr(ends + first / kItems, 1u << first % kItems);
      atomicOr(ends + last / kItems, 1u << 16 << last % kItems);
      atomicExch(rays + first, run.ray), atomicExch(rays + last, run.ray);
#pragma unroll 1
      for (unsigned w = first / kPerWarp + 1; w <= last / kPerWarp; ++w) {
        atomicExch(entering + w, run.ray);
      }
    };
    // Normally the tile's rays are divided among the threads. If there are many, most are empty, as
    // in a frame of mostly sky, and their counts are skimmed first. If there are very many, each
    // thread searches for the rays that start among its own samples.
    if (__builtin_expect(slots_ <= (layout.order ? 2 * kWindow : 4 * kThreads), 1)) {
#pragma unroll 1
      for (unsigned slot = threadIdx.x; slot < slots_; slot += kThreads) mark(slot);
    } else if (slots_ <= kMostSkimmed && !layout.order) {
      skim_slots(mark);
    } else {
      search_own_slots(mark);
    }
    __syncthreads();
    if (threadIdx.x / kWarpSize >= warps()) return false;

    rays_ = rays + threadIdx.x * kItems;
    const unsigned own = ends[threadIdx.x], lanes_before = (1u << lane_id()) - 1;
    const int warp_ray = entering[threadIdx.x / kWarpSize];
    starts_ = own & kAll, tails = own >> 16;
    // Heads and tails alternate, so the parity of those before says whether a ray runs in.
    const unsigned odd = __ballot_sync(kFullMask, __popc(own) & 1);
    const unsigned open = (__popc(odd & lanes_before) + (warp_ray >= 0)) & 1;
    owned = (2 * tails - starts_ - open) & inside_;
    const unsigned earlier = __ballot_sync(kFullMask, starts_) & lanes_before;
    const int latest = starts_ ? rays_[31 - __clz(starts_)] : 0;
    const int passed_on = __shfl_sync(kFullMask, latest, 31 - __clz(earlier | 1));
    entering_ray_ = earlier ? passed_on : max(warp_ray, 0);
    // Where a ray is cut, it neither begins nor ends.
    heads = tiles_before ? starts_ & ~below(low + 1) : starts_;
    if (tiles_after) tails &= below(high - 1);
    return true;
  }

  __device__ bool find_rays() {
    return find_rays([](int64_t) {});
  }

  __device__ int64_t ray_at_tail(int i) const { return first_ray + rays_[i]; }

  // Calls `visit(i, value)` for each sample with `fetch(ray)`, which runs once for each ray.
  template <typename Fetch, typename Visit>
  __device__ void with_ray_values(Fetch fetch, Visit visit) const {
    const Mask starts = opaque_copy(starts_);
    auto value = fetch(first_ray + (starts & 1 ? rays_[0] : entering_ray_));
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i > 0 && __builtin_expect(starts >> i & 1, 0)) value = fetch(first_ray + rays_[i]);
      visit(i, value);
    }
  }

  // This thread's samples, of C channels each. The values of those that it does not own are
  // unspecified.
  template <int C = 1, typename T>
  __device__ Vec<Acc<T>, kItems * C> load(const T* array) const {
    Vec<T, kItems * C> values = {};
    const T* from = array + first_sample * C;
    if (__builtin_expect(readable_ == kItems && is_aligned(array), 1)) {
      values = load_vec<kItems * C>(from);
    } else if (__builtin_expect(readable_ > 0, 0)) {
#pragma unroll
      for (int i = 0; i < kItems * C; ++i) {
        if (i / C < readable_) values[i] = from[i];
      }
    }
    return cast_vec<Acc<T>>(values);
  }

  // The sample before this thread's first.
  template <typename T>
  __device__ Acc<T> load_previous(const T* array) const {
    return inside_ && first_sample > 0 ? static_cast<Acc<T>>(array[first_sample - 1]) : 0;
  }

  // Prefetches the tile's samples into L2, for a `load` that is delayed to save registers.
  template <int C, typename T>
  __device__ void prefetch(const T* array) const {
#if __CUDA_ARCH__ >= 900
    const int bytes = high / kItems * kItems * C * sizeof(T);
    if (threadIdx.x != kThreads - 1 || !array || !bytes || !is_aligned(array)) return;
    prefetch_bytes(array + window * C, bytes);
#endif
  }

  // Sets the samples that the thread does not own to `fill`, in each of the arrays.
  template <typename V, int... N>
  __device__ void blank(V fill, Vec<V, N>&... arrays) const {
    if (__builtin_expect(owned == kAll, 1)) return;
    const Mask kept = opaque_copy(owned);
    const auto one = [&](auto& values, int size) {
#pragma unroll
      for (int i = 0; i < size; ++i) values[i] = kept >> (i * kItems / size) & 1 ? values[i] : fill;
    };
    (one(arrays, N), ...);
  }

  // Stores the samples, of N / kItems channels each, with 0 for padding. A whole warp must call it.
  template <typename T, int N>
  __device__ void store(T* array, Vec<Acc<T>, N> results) const {
    if (!array) return;
    constexpr int C = N / kItems;
    blank(Acc<T>(0), results);
    const Vec<T, N> values = cast_vec<T>(results);
    T* to = array + first_sample * C;
    const bool whole = inside_ == kAll && is_aligned(array);
    if constexpr (sizeof values > 32 && sizeof values <= 96) {
      if (__all_sync(kFullMask, whole)) return store_by_warp(to - lane_id() * N, values);
    }
    if (__builtin_expect(whole, 1)) {
      store_vec(to, values);
    } else if (inside_) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (inside_ >> (i / C) & 1) to[i] = values[i];
      }
    }
  }

  __device__ int warps() const { return ceil_div(static_cast<unsigned>(high), kPerWarp); }
  __device__ bool is_cut() const { return tiles_before | tiles_after; }

  const Layout& layout;
  const bool is_short_dense;  // so there is no plan, and no ray is cut
  int element = 0, index = 0, channel_group = 0;
  int64_t first_ray;
  int64_t window, first_sample;           // the samples that thread 0 and this thread start from
  int low, high;                          // the tile's own part of the window
  int tiles_before = 0, tiles_after = 0;  // that share its first and its last ray
  Mask owned = 0, heads = 0, tails = 0;   // the samples that are in a ray, begin one, and end one

 private:
  static constexpr unsigned kPerWarp = kWarpSize * kItems;
  static constexpr unsigned kMostSkimmed = 16 * kWindow;  // rays of a tile

  // The thread's samples that lie before `end` in the window.
  __device__ static Mask below(int end) {
    return (1u << min(max(end - static_cast<int>(threadIdx.x) * kItems, 0), kItems)) - 1;
  }

  // Through shared memory, so that each store instruction writes whole sectors.
  template <typename T, int N>
  __device__ static void store_by_warp(T* to, const Vec<T, N>& values) {
    __shared__ Vec<T, N> staged[kThreads];
    staged[threadIdx.x] = values;
    __syncwarp();
    const auto* from = reinterpret_cast<const uint4*>(staged + threadIdx.x - lane_id()) + lane_id();
#pragma unroll
    for (int k = 0; k < sizeof values / sizeof(uint4); ++k) {
      reinterpret_cast<uint4*>(to)[k * kWarpSize + lane_id()] = from[k * kWarpSize];
    }
    __syncwarp();
  }

  __device__ Run run_in_window(int slot) const {
    const Run run = layout.run(element, slot);
    const auto place = [&](int at) { return low + min(max(at - position_, 0), high - low); };
    return {run.ray, place(run.start), place(run.end)};
  }

  // Short dense rays lie at known places, so the threads need not tell each other of them.
  template <typename OnRay>
  __device__ bool find_dense_rays(int* own_rays, OnRay on_ray) {
    if (threadIdx.x / kWarpSize >= warps()) return false;
    const int own = int(threadIdx.x) * kItems - low;
    unsigned ray = entering_ray_ = min(unsigned(max(own, 0)) / layout.samples, slots_ - 1);
#pragma unroll 1
    for (int head = ray * layout.samples - own; inside_ && head < kItems && ray < slots_;
         head += layout.samples, ++ray) {
      const int tail = head + layout.samples - 1;
      if (head >= 0) heads |= 1u << head, own_rays[head] = ray, on_ray(first_ray + ray);
      if (tail < kItems) tails |= 1u << tail, own_rays[tail] = ray;
    }
    rays_ = own_rays, owned = inside_, starts_ = heads;
    return true;
  }

  // Calls `mark(slot)` for this thread's share of the rays that are not empty.
  template <typename Mark>
  __device__ void skim_slots(Mark mark) const {
    constexpr int kTogether = 8;
    const int* counts = layout.counts + int64_t{element} * layout.rays + first_slot_;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < slots_; first += kTogether * kThreads) {
      Mask held = 0;
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const unsigned slot = first + i * kThreads;
        held |= ((slot < slots_) & (counts[min(slot, slots_ - 1)] > 0)) << i;
      }
#pragma unroll 1
      for (; held; held &= held - 1) mark(first + (__ffs(held) - 1) * kThreads);
    }
  }

  // Calls `mark(slot)` for the rays that start at this thread's samples. Of rays with the same
  // start, only the last can hold samples. The binary searches advance together, so that their
  // loads overlap.
  template <typename Mark>
  __device__ void search_own_slots(Mark mark) const {
    constexpr int kTogether = 4;
    const int* starts = layout.starts + int64_t{element} * layout.rays;
#pragma unroll 1
    for (int place = threadIdx.x * kItems; place < min(high, int(threadIdx.x + 1) * kItems);) {
      unsigned slots[kTogether] = {};
#pragma unroll 1
      for (unsigned step = 1u << (31 - __clz(slots_)); step; step /= 2) {
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const unsigned slot = min(slots[i] + step, slots_ - 1);
          unsigned ray = first_slot_ + slot;
          if (layout.order)
            ray =
                min(unsigned(layout.order[int64_t{element} * layout.rays + ray]), layout.rays - 1u);
          if (starts[ray] <= position_ - low + place + i) slots[i] = slot;
        }
      }
#pragma unroll 1
      for (int i = 0; i < kTogether; ++i, ++place) {
        if (run_in_window(first_slot_ + slots[0]).start == place) mark(slots[0]);
#pragma unroll
        for (int k = 1; k < kTogether; ++k) slots[k - 1] = slots[k];
      }
    }
  }

  int first_slot_ = 0, position_ = 0, entering_ray_, readable_;
  unsigned slots_;
  Mask inside_, starts_;  // `starts_` is `heads` and where a cut ray comes in
  const int* rays_;
};

}  // namespace jax_ext::rays
