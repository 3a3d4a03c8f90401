// Scans and sums along rays, within a tile and across the tiles of a long ray.
//
// What is scanned is a struct M of values of one float type, M::Value, with `M::identity()` and an
// associative `a.then(b)`. The order of combining depends only on the packing, never on timing, so
// results have the same bits on every run. That rules out CUB's look-back.
#pragma once

#include "rays/tiles.cuh"

namespace jax_ext::rays {

template <typename V, int N = 1>
struct Sum {
  using Value = V;
  V v[N];
  __device__ static Sum identity() { return {}; }
  __device__ Sum then(Sum next) const {
#pragma unroll
    for (int k = 0; k < N; ++k) next.v[k] += v[k];
    return next;
  }
};

// How a scan learns what precedes its tile on a cut ray.
enum class Carry {
  kExchange,  // from the other tiles, as they run
  kSave,      // likewise, and keeps it in the plan
  kReplay,    // from the plan, so that a backward kernel waits in one direction only
};

// `Offset` is where the scan's values start among those that a tile posts or saves.
template <int Offset, Carry How = Carry::kExchange, bool Reverse = false>
struct Pass {
  static constexpr int kOffset = Offset;
  static constexpr Carry kHow = How;
  static constexpr bool kReverse = Reverse;
};

namespace detail {

template <typename M>
constexpr int kValues = sizeof(M) / sizeof(typename M::Value);

template <typename M>
__device__ M shuffle(M m, int lane) {
  auto* values = reinterpret_cast<typename M::Value*>(&m);
#pragma unroll
  for (int k = 0; k < kValues<M>; ++k) values[k] = __shfl_sync(kFullMask, values[k], lane);
  return m;
}

// The board starts as all ones, a NaN that is never posted. So each value is its own flag, and
// posting needs no fence.
template <typename M>
using Bits = std::conditional_t<sizeof(typename M::Value) == 8, uint64_t, uint32_t>;

template <typename M>
__device__ void post(volatile Bits<M>* slot, M m) {
  Bits<M> bits[kValues<M>];
  memcpy(bits, &m, sizeof m);
#pragma unroll
  for (int k = 0; k < kValues<M>; ++k) slot[k] = min(bits[k], ~Bits<M>{1});
}

// Combines up to 32 consecutive slots, once they are posted. Every lane gets the result.
template <typename M>
__device__ M collect(const volatile Bits<M>* slots, int count) {
  M m = M::identity();
  if (lane_id() < count) {
    Bits<M> bits[kValues<M>];
    for (bool ready = false; !ready;) {
      ready = true;
#pragma unroll
      for (int k = 0; k < kValues<M>; ++k) {
        bits[k] = slots[lane_id() * kPostedValues + k];
        ready &= bits[k] != ~Bits<M>{0};
      }
    }
    memcpy(&m, bits, sizeof m);
  }
#pragma unroll 1
  for (int step = 1; step < min(count, kWarpSize); step *= 2) {
    const M next = shuffle(m, lane_id() + step);
    if (lane_id() + step < count) m = m.then(next);
  }
  return shuffle(m, 0);
}

// Run by one warp: posts the tile's trailing sum, and returns what the `reach` tiles before it
// posted. Every tile posts, needed or not, so that no packing can leave another waiting.
template <typename P, typename M>
__device__ M exchange(const Tile& tile, int reach, M trailing, bool closed) {
  static_assert(P::kOffset + kValues<M> <= kPostedValues);
  const Layout& layout = tile.layout;
  const int64_t board = tile.element * layout.channel_groups + tile.channel_group;
  auto* tiles = static_cast<Bits<M>*>(layout.board) + P::kOffset +
                board * layout.board_slots() * kPostedValues;
  auto* groups = tiles + layout.tiles * kPostedValues;
  const int index = P::kReverse ? layout.tiles - 1 - tile.index : tile.index;
  const int group = index / kGroup, first = index - reach;
  if (lane_id() == 0) post(tiles + index * kPostedValues, trailing);

  const int near = min(reach, index % kGroup);
  M carry = near ? collect<M>(tiles + (index - near) * kPostedValues, near) : M::identity();
  if (lane_id() == 0 && index % kGroup == kGroup - 1) {
    post(groups + group * kPostedValues, closed ? trailing : carry.then(trailing));
  }
  for (int end = group; end > first / kGroup; end -= kWarpSize) {
    const int begin = max(end - kWarpSize, first / kGroup);
    carry = collect<M>(groups + begin * kPostedValues, end - begin).then(carry);
  }
  return carry;
}

// What comes into each thread, given what leaves it. A `closed` thread passes on only its own part.
template <typename P, typename M>
__device__ M incoming(const Tile& tile, M leaving, bool closed) {
  __shared__ M warp_leaving[kWarps];
  __shared__ bool warp_closed[kWarps];
  __shared__ M tile_carry;
  // Ranks run in the direction of the scan.
  const auto lane_of = [](int rank) { return P::kReverse ? kWarpSize - 1 - rank : rank; };
  const int rank = lane_of(lane_id());
  const int warp = (P::kReverse ? kThreads - 1 - threadIdx.x : threadIdx.x) / kWarpSize;
  unsigned closers = __ballot_sync(kFullMask, closed);
  if (P::kReverse) closers = __brev(closers);

  const int reach = min(rank, __clz(closers << (31 - rank)));
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const M earlier = shuffle(leaving, lane_of(rank - step));
    if (step <= reach) leaving = earlier.then(leaving);
  }
  if (rank == kWarpSize - 1) warp_leaving[warp] = leaving, warp_closed[warp] = closers != 0;
  const M from_lanes = shuffle(leaving, lane_of(rank - 1));
  __syncthreads();

  M from_warps = M::identity();
  bool open = true;
#pragma unroll 1
  for (int w = warp - 1; w >= 0 && open; --w) {
    from_warps = warp_leaving[w].then(from_warps);
    open = !warp_closed[w];
  }

  const Layout& layout = tile.layout;
  const int cut = P::kReverse ? tile.tiles_after : tile.tiles_before;
  const auto saved = [&] {
    static_assert(P::kHow == Carry::kExchange || P::kOffset + kValues<M> <= kSavedValues);
    auto* values = reinterpret_cast<typename M::Value*>(layout.boundaries(tile.element) + layout.tiles + 1);
    return reinterpret_cast<M*>(values + tile.index * kSavedValues + P::kOffset);
  };
  if constexpr (P::kHow == Carry::kReplay) {
    if (cut && open) from_warps = saved()->then(from_warps);
  } else {
    if (warp == kWarps - 1 && layout.board) {
      const M trailing = closers ? warp_leaving[warp] : from_warps.then(warp_leaving[warp]);
      const M carry = exchange<P>(tile, cut, trailing, closers || !open);
      if (cut && rank == 0) {
        tile_carry = carry;
        if (P::kHow == Carry::kSave) *saved() = carry;
      }
    }
    if (cut) {
      __syncthreads();
      if (open) from_warps = tile_carry.then(from_warps);
    }
  }
  if (rank == 0) return from_warps;
  return closers << (kWarpSize - rank) ? from_lanes : from_warps.then(from_lanes);
}

}  // namespace detail

// Calls `visit(i, before)` for each of the thread's samples in the direction of the scan, with the
// combination of `element(j)` over the samples j before i on its ray.
template <typename P, typename Element, typename Visit>
__device__ void scan(const Tile& tile, Element element, Visit visit) {
  using M = decltype(element(0));
  const unsigned firsts = P::kReverse ? tile.tails : tile.heads;
  const auto walk = [&](M running, auto&& on_sample) {
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const int i = P::kReverse ? kItems - 1 - k : k;
      if (firsts >> i & 1) running = M::identity();
      const M next = running.then(element(i));
      on_sample(i, running);
      if (tile.owns(i)) running = next;
    }
    return running;
  };
  const M leaving = walk(M::identity(), [](int, const M&) {});
  walk(detail::incoming<P>(tile, leaving, firsts != 0), visit);
}

// Calls `emit(ray, total)` once for each ray that ends in the tile.
template <typename P, typename Element, typename Emit>
__device__ void reduce(const Tile& tile, Element element, Emit emit) {
  using M = decltype(element(0));
  const Vec<int, kItems> rays = tile.rays();
  M running = M::identity(), first = running;
  int first_ray = -1;  // the one ray that may have begun in an earlier thread
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (tile.owns(i)) running = running.then(element(i));
    if (tile.tails >> i & 1) {
      if (first_ray < 0) {
        first = running, first_ray = rays[i];
      } else {
        emit(tile.first_ray + rays[i], running);
      }
      running = M::identity();
    }
  }
  const M before = detail::incoming<P>(tile, running, tile.tails != 0);
  if (first_ray >= 0) emit(tile.first_ray + first_ray, before.then(first));
}

}  // namespace jax_ext::rays
