// Visiting the pairs of boxes that may overlap. Few do, so with one pair for each thread, a warp
// would mostly wait for a single lane. Instead a block tests a tile of pairs by their bounding
// circles, and divides those that pass among all its threads.
#pragma once

#include "boxes/box.cuh"

namespace jax_ext::boxes {

constexpr int kTileRows = 64;
constexpr int kTileWords = 4;  // a thread tests one row against a word of 32 columns
constexpr int kTileColumns = kTileWords * 32;
constexpr int kTileThreads = kTileRows * kTileWords;

// It lives in shared memory.
template <typename T>
struct PairTile {
  Box<T> rows[kTileRows], columns[kTileColumns];
  Vec<T, 4> circles[kTileColumns];
  uint16_t queue[kTileRows * kTileColumns];
  int queued;

  __device__ static int own_row() { return threadIdx.x % kTileRows; }
  __device__ static int own_word() { return threadIdx.x / kTileRows; }

  // `row(i)` and `column(i)` give the tile's boxes. Ends with a barrier.
  template <typename Row, typename Column>
  __device__ void load(Row&& row, Column&& column) {
    const int i = threadIdx.x;
    if (i < kTileColumns) {
      const Box<T> box = columns[i] = column(i);
      circles[i] = {box.x, box.y, box.radius()};
    } else if (i < kTileColumns + kTileRows) {
      rows[i - kTileColumns] = row(i - kTileColumns);
    }
    if (i == 0) queued = 0;
    __syncthreads();
  }

  // The columns of this thread's word whose circles meet that of its row.
  __device__ uint32_t near_columns() const {
    const Box<T>& box = rows[own_row()];
    const T x = box.x, y = box.y, radius = box.radius();
    uint32_t near = 0;
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const Vec<T, 4> circle = circles[own_word() * 32 + bit];
      const T dx = circle[0] - x, dy = circle[1] - y, reach = circle[2] + radius;
      if (dx * dx + dy * dy <= reach * reach) near |= 1u << bit;
    }
    return near;
  }

  // Calls `fn(row, column)`, after a barrier, for each bit of every thread's `chosen`.
  template <typename Fn>
  __device__ void for_pairs(uint32_t chosen, Fn&& fn) {
    const int first = own_row() * kTileColumns + own_word() * 32;
    for (int at = chosen ? atomicAdd(&queued, __popc(chosen)) : 0; chosen; chosen &= chosen - 1) {
      queue[at++] = first + __ffs(chosen) - 1;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < queued; i += kTileThreads) {
      fn(queue[i] / kTileColumns, queue[i] % kTileColumns);
    }
  }
};

// Which tile of which batch element the calling block has. Columns run fastest.
struct TilePlace {
  int64_t element;
  int row, column;  // the first of each

  __device__ TilePlace(unsigned rows, unsigned columns, unsigned tile_rows = kTileRows) {
    const unsigned across = ceil_div(columns, kTileColumns), down = ceil_div(rows, tile_rows);
    column = blockIdx.x % across * kTileColumns;
    row = blockIdx.x / across % down * tile_rows;
    element = blockIdx.x / across / down;
  }
};

inline Grid tiles_for(int64_t batch, int64_t rows, int64_t columns, int tile_rows = kTileRows) {
  const int64_t tiles = batch * ceil_div(rows, tile_rows) * ceil_div(columns, kTileColumns);
  return {blocks_for(tiles, 1), kTileThreads};
}

}  // namespace jax_ext::boxes
