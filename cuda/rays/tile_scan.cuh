// Scans and sums along rays, within a tile and across the tiles of a long ray.
//
// What is scanned is a struct M of values of one float type, M::Value, with `M::identity()` and an
// associative `a.then(b)`. The order of combining depends only on the packing, never on timing, so
// results have the same bits on every run. That rules out CUB's decoupled look-back, which
// combines whichever prefixes happen to be ready. This look-back always reads the same sums: those
// of single tiles within a group of kGroup, and those of whole groups before that.
//
// A tile of a cut ray spins until the tiles before it, in blocks of lower index, have posted their
// sums. This assumes that the GPU starts the blocks of a grid in ascending order. CUDA's model does
// not promise that, but the hardware does it and NVIDIA's own scan rests on it: CUB numbers its
// look-back tiles by blockIdx.x (cub/agent/agent_scan.cuh, and its maintainers' answer in
// https://github.com/NVIDIA/cub/issues/245). If CUB moves to an atomic ticket, Tile must too.
#pragma once

#include "rays/tile.cuh"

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
  static constexpr bool kPostsForAll =
      Offset == 0;  // every kernel has one such scan that exchanges
};

namespace detail {

template <typename M>
constexpr int kValues = sizeof(M) / sizeof(typename M::Value);

template <typename M>
struct Words {
  uint32_t words[sizeof(M) / 4];
};

template <typename To, typename From>
__device__ To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <typename M>
__device__ M shuffle(M m, int lane) {
  auto* values = reinterpret_cast<typename M::Value*>(&m);
#pragma unroll
  for (int k = 0; k < kValues<M>; ++k) values[k] = __shfl_sync(kFullMask, values[k], lane);
  return m;
}

// The look-back buffer starts as all ones, a NaN that is never posted. So each value is its own
// ready flag, and posting needs no memory fence.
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

// A tile's place in the look-back buffer, where tiles are ordered in the direction of the scan.
template <typename M>
struct Place {
  Bits<M>*tiles, *groups;
  int index;
};

template <typename P, typename M>
__device__ Place<M> place_of(const Tile& tile) {
  static_assert(P::kOffset + kValues<M> <= kPostedValues);
  const Layout& layout = tile.layout;
  const int64_t scan_index = int64_t{tile.element} * layout.channel_groups + tile.channel_group;
  auto* tiles =
      static_cast<Bits<M>*>(layout.lookback) + scan_index * layout.lookback_slots() * kPostedValues;
  const int index = P::kReverse ? layout.tiles - 1 - tile.index : tile.index;
  return {tiles + P::kOffset, tiles + P::kOffset + layout.tiles * kPostedValues, index};
}

// A tile of whole rays has nothing to pass on. It posts all the same, for all the kernel's scans,
// so that not even a corrupt packing can leave another tile waiting.
template <typename P, typename M>
__device__ void post_nothing(const Tile& tile) {
  const auto [tiles, groups, index] = place_of<P, M>(tile);
  if (lane_id() >= kPostedValues) return;
  tiles[index * kPostedValues + lane_id()] = 0;
  if (index % kGroup == kGroup - 1) groups[index / kGroup * kPostedValues + lane_id()] = 0;
}

// Run by one warp: posts the tile's trailing sum, and returns what the `reach` tiles before it
// posted.
template <typename M>
__device__ M exchange(Place<M> place, int reach, M trailing, bool closed) {
  const auto [tiles, groups, index] = place;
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

// The exclusive prefix of each thread, given the combination `leaving` of its last ray's samples. A
// thread is `closed` if it holds a boundary between rays, which earlier prefixes do not cross.
template <typename P, typename M>
__device__ M incoming(const Tile& tile, M leaving, bool closed) {
  __shared__ M warp_leaving[kWarps];
  __shared__ bool warp_closed[kWarps];
  __shared__ M tile_carry;
  // Ranks run in the direction of the scan.
  const auto lane_of = [](int rank) { return P::kReverse ? kWarpSize - 1 - rank : rank; };
  const int rank = lane_of(lane_id());
  const int last_warp = tile.warps() - 1;
  const int warp = P::kReverse ? last_warp - threadIdx.x / kWarpSize : threadIdx.x / kWarpSize;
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
    // The plan is made of 32-bit words, so a double in it may not be aligned.
    auto* words = reinterpret_cast<uint32_t*>(layout.boundaries(tile.element) + layout.tiles + 1);
    return reinterpret_cast<Words<M>*>(words + (tile.index * kSavedValues + P::kOffset) *
                                                   (sizeof(typename M::Value) / 4));
  };
  if constexpr (P::kHow == Carry::kReplay) {
    if (cut && open) from_warps = reinterpret<M>(*saved()).then(from_warps);
  } else {
    if (__builtin_expect(tile.is_cut(), 0)) {
      if (warp == last_warp) {
        wait_for_previous_kernel();
        const M trailing = closers ? warp_leaving[warp] : from_warps.then(warp_leaving[warp]);
        const M carry = exchange(place_of<P, M>(tile), cut, trailing, closers || !open);
        if (rank == 0) {
          tile_carry = carry;
          if (P::kHow == Carry::kSave) *saved() = reinterpret<Words<M>>(carry);
        }
      }
      if (cut) {
        __syncthreads();
        if (open) from_warps = tile_carry.then(from_warps);
      }
    } else if (P::kPostsForAll && warp == 0 && !tile.is_short_dense && layout.lookback) {
      wait_for_previous_kernel();
      post_nothing<P, M>(tile);
    }
  }
  if (rank == 0) return from_warps;
  return closers << (kWarpSize - rank) ? from_lanes : from_warps.then(from_lanes);
}

// The combination of the chosen samples.
template <bool Reverse = false, typename Element>
__device__ auto combine(Mask chosen, Element element) {
  auto total = decltype(element(0))::identity();
  chosen = opaque_copy(chosen);
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const int i = Reverse ? kItems - 1 - k : k;
    if (chosen >> i & 1) total = total.then(element(i));
  }
  return total;
}

// The samples up to the lowest bit, and those from the highest; all of them if there is none.
__device__ inline Mask through_lowest(Mask bits) { return bits ^ (bits - 1); }
__device__ inline Mask from_highest(Mask bits) { return kAll << (31 - __clz(bits | 1)); }

}  // namespace detail

// Calls `visit(i, before)` for each of the thread's samples in the direction of the scan, with the
// combination of `element(j)` over the samples j before i on its ray. The element of a sample that
// is not owned must be the identity.
template <typename P, typename Element, typename Visit>
__device__ void scan(const Tile& tile, Element element, Visit visit) {
  using M = decltype(element(0));
  Mask firsts = P::kReverse ? tile.tails : tile.heads;
  const Mask last_ray = P::kReverse ? detail::through_lowest(firsts) : detail::from_highest(firsts);
  M running = detail::incoming<P>(tile, detail::combine<P::kReverse>(last_ray, element), firsts);
  firsts = opaque_copy(firsts);
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const int i = P::kReverse ? kItems - 1 - k : k;
    if (firsts >> i & 1) running = M::identity();
    visit(i, running);
    running = running.then(element(i));
  }
}

// Calls `emit(ray, total)` once for each ray that ends in the tile.
template <typename P, typename Element, typename Emit>
__device__ void reduce(const Tile& tile, Element element, Emit emit) {
  using M = decltype(element(0));
  Mask left = tile.owned, tails = tile.tails;
  const Mask unfinished = tails ? left & detail::from_highest(tails) << 1 : left;
  M before = detail::incoming<P>(tile, detail::combine(unfinished, element), tails);
#pragma unroll 1
  for (; tails; tails &= tails - 1) {
    const Mask ray = left & detail::through_lowest(tails);
    emit(tile.ray_at_tail(__ffs(tails) - 1), before.then(detail::combine(ray, element)));
    left &= ~ray;
    before = M::identity();
  }
}

}  // namespace jax_ext::rays
