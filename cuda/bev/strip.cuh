// What the forward kernels of lift-splat share when they sum down image columns.
//
// Seen from above, the pixels of an image column lie on nearly one line, so at each depth they fall
// in one cell or a few. A strip is a few consecutive pixels of one column. Threads sum along it
// while the cell stays the same, and add atomically where it changes. No sort is needed.
#pragma once

#include "bev/frustum.cuh"
#include "common/atomics.cuh"
#include "common/pieces.cuh"

namespace jax_ext::bev {

constexpr int kStripRows = 16;

inline int64_t count_strips(const Frustum& frustum, int64_t planes) {
  return planes * ceil_div(frustum.height, kStripRows) * frustum.width;
}

// A strip in an array of [height, width] planes. Strips are numbered along the width, so adjacent
// ones have adjacent points.
struct Strip {
  int plane, top, x, rows;

  __device__ Strip(const Frustum& frustum, int64_t number, int planes) {
    const int down = ceil_div(frustum.height, kStripRows);
    const int line = static_cast<unsigned>(number) / frustum.width;
    x = number - int64_t{line} * frustum.width, top = line % down * kStripRows, plane = line / down;
    rows = plane < planes ? min(kStripRows, frustum.height - top) : 0;
  }

  // The place of one of its rows in another plane, of any such array.
  __device__ int place(const Frustum& frustum, int other_plane, int row) const {
    return (other_plane * frustum.height + top + row) * frustum.width + x;
  }
};

// A thread's sum for one piece of the cell that it is in.
template <typename A, typename Pieces>
struct CellSum {
  Pieces pieces;
  A* grid;
  int piece;
  int cell = kNoKey;
  Vec<A, Pieces::kValues> sum = {};

  template <typename T>
  __device__ void add(A weight, const Vec<T, Pieces::kValues>& values) {
#pragma unroll
    for (int i = 0; i < Pieces::kValues; ++i) sum[i] += weight * static_cast<A>(values[i]);
  }

  // Adds the sum to the grid, and starts another.
  __device__ void move_to(int next) {
    if (cell != kNoKey) {
      pieces.visit(grid, cell, piece, sum,
                   [](A* to, const auto& values) { AtomicAdd<A>{}.update(to, values); });
    }
    cell = next, sum = {};
  }
};

}  // namespace jax_ext::bev
