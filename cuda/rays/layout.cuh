// Ray kernels divide their work by samples, one tile to a block, so that neither empty rays nor
// very long ones unbalance the load. A boundary between tiles moves back to the start of its ray if
// that is near, so most tiles hold whole rays and never wait for a neighbour. Only a long ray is
// cut, and its tiles then combine their partial sums by look-back (tile_scan.cuh).
//
// Terms used in this folder:
// - element: one member of the batch, with its own packing.
// - tile: the samples between two boundaries.
// - window: the kWindow samples that a block's threads hold. It is aligned, and contains the tile.
// - slot: a ray's position among the rays in order of their starts.
// - head, tail: the first and the last sample of a ray.
// - plan: a result of the forward kernel that the backward kernel reuses. It holds the boundaries,
//   and the prefix that came into each tile's scans.
// - look-back buffer: scratch memory in which each tile posts its partial sums for later tiles.
#pragma once

#include <initializer_list>

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext::rays {

constexpr int kThreads = 256;
constexpr int kItems = 8;  // consecutive samples of one thread
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWindow = kThreads * kItems;
constexpr int kStride = 1792;                          // between boundaries, before they move
constexpr int kMaxShift = kWindow - kStride - kItems;  // leaves room to align the window

constexpr int kGroup = kWarpSize;  // tiles whose sums are also posted as one
constexpr int kPostedValues = 11;  // by one tile, over all scans of a kernel
constexpr int kSavedValues = 5;    // by one tile, for the backward pass

// The minimum blocks per multiprocessor for __launch_bounds__. Doubles need all the registers.
template <typename T>
constexpr int occupancy(int blocks) {
  return sizeof(T) == 8 ? 1 : blocks;
}

struct Boundary {
  int position;
  int slot;  // the last ray to start at or before it, counting rays in order of their starts
  // The tiles that hold the ray cut here. If there is none, these are the tiles after and before.
  int first_tile, last_tile;
};

struct Run {
  int ray, start, end;
};

// A buffer to set to one repeated byte.
struct Fill {
  void* data;
  int64_t bytes;
  uint32_t word;
};

// How one call's samples fall into rays and tiles.
struct Layout {
  const int *starts, *counts, *order;  // null for dense rays; `order` may be null by itself
  int64_t batch, size;                 // batch elements, and their samples in all
  int samples, rays, tiles;            // of one batch element
  int channel_groups;                  // blocks that share each tile
  int rays_per_tile;  // not 0 when dense rays are short enough to tile without a plan

  // The plan of each element: its boundaries, then the prefixes of each tile's forward scans.
  uint32_t* plan;
  int64_t plan_words;
  void* lookback;  // the look-back buffer
  int value_bytes;

  // For prepare.cuh.
  bool writes_plan, prepares_itself;
  Fill fills[5];
  int fill_count;
  int64_t filling_threads;

  void add_fill(const Fill& fill) {
    if (!fill.bytes) return;
    fills[fill_count++] = fill;
    filling_threads = std::max(filling_threads, ceil_div(fill.bytes, kVectorBytes) + 1);
  }

  __host__ __device__ int lookback_slots() const { return tiles + ceil_div(tiles, kGroup); }

  __device__ Boundary* boundaries(int64_t element) const {
    return reinterpret_cast<Boundary*>(plan + element * plan_words);
  }

  // Safe for a corrupt packing: a run is clipped to the buffer, and a ray id out of range gives an
  // empty run at the end.
  __device__ Run run(int64_t element, int slot) const {
    if (!starts) return {0, 0, samples};
    const int64_t offset = element * rays;
    const int ray = order ? order[offset + slot] : slot;
    if (ray < 0 || ray >= rays) return {0, samples, samples};
    const int start = min(max(starts[offset + ray], 0), samples);
    return {ray, start, start + min(max(counts[offset + ray], 0), samples - start)};
  }
};

// For a forward kernel. `per_ray` are the results to zero, as empty rays would leave them unset.
Layout plan_tiles(Call& call, const Tensor& per_sample, std::initializer_list<Tensor> per_ray = {},
                  int channel_groups = 1);

// The forward kernel's plan, for a backward kernel.
Layout reuse_tiles(Call& call, const Tensor& per_sample, bool scans = true);

}  // namespace jax_ext::rays
