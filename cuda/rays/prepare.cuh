// The work before a kernel's scans: planning the tiles, clearing the look-back buffer and zeroing
// the results. See layout.cuh for the terms.
#pragma once

#include <cooperative_groups.h>

#include "rays/layout.cuh"

namespace jax_ext::rays {

// Thread n fills the n-th aligned vector that the buffer touches. A buffer in half precision may
// start or end in the middle of a word.
__device__ inline void apply(const Fill& fill) {
  auto* data = static_cast<char*>(fill.data);
  const int64_t first = global_thread() * kVectorBytes -
                        reinterpret_cast<uintptr_t>(data) % kVectorBytes,
                end = first + kVectorBytes;
  if (first >= 0 && end <= fill.bytes) {
    *reinterpret_cast<uint4*>(data + first) = {fill.word, fill.word, fill.word, fill.word};
    return;
  }
#pragma unroll 1
  for (int64_t i = max(first, int64_t{0}); i < min(end, fill.bytes); i += 2) {
    *reinterpret_cast<uint16_t*>(data + i) = fill.word;
  }
}

__device__ inline void apply_fills(const Layout& layout) {
  if (global_thread() >= layout.filling_threads) return;
#pragma unroll 1
  for (int i = 0; i < layout.fill_count; ++i) apply(layout.fills[i]);
}

// `slot` is the last whose run starts at or before the boundary.
__device__ inline void write_boundary(const Layout& layout, int element, int index, int slot,
                                      Run run) {
  const int at = index < layout.tiles ? index * kStride : layout.samples;
  Boundary boundary = {at, slot, index, index - 1};
  if (run.start <= at && at < run.end) {
    if (at - run.start <= kMaxShift) {
      boundary.position = run.start;
    } else {
      boundary.first_tile = (run.start + kMaxShift) / kStride;
      boundary.last_tile = (run.end - 1) / kStride;
    }
  }
  layout.boundaries(element)[index] = boundary;
  // Most tiles save no prefix, but the plan is a result that XLA may copy, so it must be
  // initialised.
  const int words = kSavedValues * layout.value_bytes / 4;
  auto* saved = reinterpret_cast<uint32_t*>(layout.boundaries(element) + layout.tiles + 1);
#pragma unroll 1
  for (int k = 0; k < words; ++k) saved[index * words + k] = 0;
}

// A thread takes a ray, and writes the boundaries from its start to the next ray's. These ranges
// cover every boundary, even if the starts are out of order.
__device__ inline void prepare(const Layout& layout) {
  int element = 0, slot = 0, first = 0, end = 0;
  Run run = {};
  if (layout.writes_plan && global_thread() < layout.batch * layout.rays) {
    if (layout.batch > 1) element = global_thread() / layout.rays;
    slot = global_thread() - int64_t{element} * layout.rays;
    const auto from = [&](unsigned start) {
      return start < layout.samples ? ceil_div(start, unsigned{kStride}) : layout.tiles + 1;
    };
    run = layout.run(element, slot);
    first = slot ? from(run.start) : 0;
    end = from(slot + 1 < layout.rays ? layout.run(element, slot + 1).start : layout.samples);
  }
  apply_fills(layout);
  if (first < end) write_boundary(layout, element, first++, slot, run);
  // A long ray spans many boundaries, so the whole warp writes the rest of them.
  for (unsigned lanes = __ballot_sync(kFullMask, first < end); lanes; lanes &= lanes - 1) {
    const auto its = [&](int value) { return __shfl_sync(kFullMask, value, __ffs(lanes) - 1); };
    const int its_element = its(element), its_slot = its(slot), its_end = its(end);
    const Run its_run = {0, its(run.start), its(run.end)};
#pragma unroll 1
    for (int index = its(first) + lane_id(); index < its_end; index += kWarpSize) {
      write_boundary(layout, its_element, index, its_slot, its_run);
    }
  }
}

// For a kernel that `prepares_itself`.
__device__ inline void prepare_together(const Layout& layout) {
  prepare(layout);
  cooperative_groups::this_grid().sync();
}

int64_t preparing_threads(const Layout& layout);
void launch_prepare(const Layout& layout, cudaStream_t stream);

// Launches `kernel(layout, args...)` on the tiles, after `prepare`.
//
// Outside a CUDA graph, each launch costs the host about as much time as a small batch costs the
// GPU. So there, a grid that is small enough to be resident all at once runs `prepare` itself, in a
// cooperative launch.
template <typename... Params, typename... Args>
void launch_tiles(void (*kernel)(Layout, Params...), Layout layout, cudaStream_t stream,
                  Args... args) {
  const int64_t tiles = layout.rays_per_tile ? ceil_div(layout.batch, layout.rays_per_tile)
                                             : layout.batch * layout.tiles;
  Grid grid = {blocks_for(tiles * layout.channel_groups, 1), kThreads};
  if (layout.lookback) {
    if (!is_capturing(stream) && grid.blocks.x <= 2 * multiprocessors() &&
        preparing_threads(layout) <= grid.blocks.x * kThreads) {
      layout.prepares_itself = true;
      if (try_cooperative_launch(kernel, grid, stream, layout, args...)) return;
      layout.prepares_itself = false;
    }
    launch_prepare(layout, stream);
    grid.overlaps_previous = true;
  }
  launch(kernel, grid, stream, layout, args...);
}

}  // namespace jax_ext::rays
