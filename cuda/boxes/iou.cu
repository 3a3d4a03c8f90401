// The IoU of every pair of boxes. Few pairs overlap, so most of the work is writing zeros.
#include "boxes/pairs.cuh"

namespace jax_ext::boxes {
namespace {

// Writes kTileColumns zeros, V at a time, to each of `rows` rows that have `columns` left.
template <int V, typename T>
__device__ void clear_tile(T* to, int rows, int columns, int64_t stride) {
  constexpr int kLanes = kTileColumns / V;
  const int column = threadIdx.x % kLanes * V;
  if (column >= columns) return;
  for (int row = threadIdx.x / kLanes; row < rows; row += kTileThreads / kLanes) {
    store_vec(to + row * stride + column, Vec<T, V>{});
  }
}

template <typename T>
__global__ void __launch_bounds__(kTileThreads)
    iou_tiles(const T* a, const T* b, int n, int m, int tile_rows, bool volume, T* iou) {
  __shared__ PairTile<T> tile;
  const TilePlace at(n, m, tile_rows);
  const int rows = min(n - at.row, tile_rows), columns = m - at.column;
  a += (at.element * n + at.row) * kFields, b += (at.element * m + at.column) * kFields;
  iou += (at.element * n + at.row) * m + at.column;

  constexpr int kWide = kVectorBytes / sizeof(T);
  if (m < kTileColumns) {  // so the tile is contiguous
    for (int i = threadIdx.x; i < rows * m; i += kTileThreads) iou[i] = 0;
  } else if (m % kWide == 0 && is_aligned(iou)) {
    clear_tile<kWide>(iou, rows, columns, m);
  } else {
    clear_tile<1>(iou, rows, columns, m);
  }
  tile.load([&](int i) { return i < rows ? Box<T>::read(a + i * kFields) : Box<T>::padding(); },
            [&](int i) { return i < columns ? Box<T>::read(b + i * kFields) : Box<T>::padding(); });
  const bool has_pairs = tile.own_row() < rows && tile.own_word() * 32 < columns;
  const uint32_t near = has_pairs ? tile.near_columns() : 0;
  const auto write = [&](T* to, const Box<T>& row, const Box<T>& column) {
    const T found = Overlap<T>(row, column, volume).iou();
    if (found > 0) *to = found;
  };
  // Where nearly all pairs are near, a queue would only cost time.
  if (__syncthreads_count(__popc(near) >= 28) > rows * kTileWords * 7 / 8) {
    const int column = threadIdx.x % kTileColumns;
    const Box<T> own = tile.columns[column];
    for (int row = threadIdx.x / kTileColumns; row < rows; row += kTileThreads / kTileColumns) {
      write(iou + int64_t{row} * m + column, tile.rows[row], own);
    }
    return;
  }
  tile.for_pairs(near, [&](int row, int column) {
    write(iou + int64_t{row} * m + column, tile.rows[row], tile.columns[column]);
  });
}

void box_iou(Call& call) {
  const Tensor a = call.input("a"), b = call.input("b");
  const auto grid = [&](int rows) { return tiles_for(call.batch(), a.dim(-2), b.dim(-2), rows); };
  int rows = kTileRows;  // or fewer, so that a small matrix of overlapping boxes fills the GPU
  while (rows > 2 && grid(rows).blocks.x < 3 * multiprocessors()) rows /= 2;
  dispatch_wide(a.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(iou_tiles<T>, grid(rows), call.stream, a.as<T>(), b.as<T>(), a.dim(-2), b.dim(-2), rows,
           call.flag("volume"), call.output("iou").as<T>());
  });
}
JAX_EXT_HANDLER(box_iou);

}  // namespace
}  // namespace jax_ext::boxes
