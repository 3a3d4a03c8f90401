// Rows that cannot move as vectors. A thread then takes four of a row's values, a quarter of the
// row apart, rather than one. It has as many loads in flight for each row as a vector would give
// it, and works out the row's key only once for them.
#pragma once

#include "common/pieces.cuh"
#include "common/runs.cuh"

namespace jax_ext::scatter {

constexpr int kStrides = StridedPieces::kValues;

// A reduction over runs, made from one whose pieces are at most four bytes. Past the row's end, a
// thread repeats the last value.
template <typename Op>
struct StridedRuns {
  using Item = typename Op::Item;
  using Loaded = Vec<typename Op::Loaded, kStrides>;
  using State = Vec<typename Op::State, kStrides>;
  Op op;
  int width, stride;

  __device__ Item stage(int row) const { return op.stage(row); }
  __device__ State identity() const { return repeat<kStrides>(op.identity()); }

  __device__ Loaded load(Item item, int piece) const {
    Loaded values;
#pragma unroll
    for (int i = 0; i < kStrides; ++i)
      values[i] = op.load(item, min(piece + i * stride, width - 1));
    return values;
  }
  __device__ void add(State& state, const Loaded& values, Item item) const {
#pragma unroll
    for (int i = 0; i < kStrides; ++i) op.add(state[i], values[i], item);
  }
  __device__ State merge(State a, const State& b) const {
#pragma unroll
    for (int i = 0; i < kStrides; ++i) a[i] = op.merge(a[i], b[i]);
    return a;
  }
  __device__ void store(int key, int piece, const State& state) const {
#pragma unroll
    for (int i = 0; i < kStrides; ++i) {
      if (piece + i * stride < width) op.store(key, piece + i * stride, state[i]);
    }
  }
};

inline bool takes_strides(int64_t width) {
  constexpr int kLeastWidth = 12;
  return width >= kLeastWidth && width < INT_MAX - kStrides;
}

// `reduce_runs` for a reduction of rows of T, V values at a time.
template <typename T, int V, typename Op>
void reduce_rows(const Runs& runs, int64_t width, const Op& op, Call& call,
                 Empty empty = Empty::kCleared) {
  if constexpr (V * sizeof(T) <= 4 && std::is_same_v<Acc<T>, float>) {
    if (takes_strides(width / V)) {
      const int stride = ceil_div(width / V, kStrides);
      return reduce_runs(runs, stride, StridedRuns<Op>{op, int(width / V), stride}, call, empty);
    }
  }
  reduce_runs(runs, width / V, op, call, empty);
}

constexpr int kStridedRows = 4;  // for each thread

template <typename Map>
__global__ void __launch_bounds__(kMapThreads)
    map_strides(Ids ids, RowLayout layout, int width, Map map) {
  const RowPlace at(layout);
  if (!at.active) return;
  int rows[kStridedRows], keys[kStridedRows];
  typename Map::Value values[kStridedRows][kStrides];
  const auto offset = [&](int row, int k) {
    return int64_t{row} * width + min(at.piece + k * layout.pieces, width - 1);
  };
#pragma unroll
  for (int i = 0; i < kStridedRows; ++i) {
    rows[i] = min(unsigned(at.tile * kStridedRows + i) * layout.groups + at.group, ids.rows - 1u);
    keys[i] = ids.key_for(ids.values[rows[i]], rows[i]);
  }
#pragma unroll
  for (int n = 0; n < kStridedRows * kStrides; ++n) {
    const int i = n / kStrides, k = n % kStrides;
    values[i][k] = map.read(rows[i], offset(rows[i], k), offset(max(keys[i], 0), k));
  }
#pragma unroll
  for (int n = 0; n < kStridedRows * kStrides; ++n) {
    const int i = n / kStrides, k = n % kStrides;
    map.write(offset(rows[i], k), offset(keys[i], k), keys[i] != kNoKey, values[i][k]);
  }
}

// Calls `fn(Tag<W>{})` with the widest word that divides a row and that the buffers are aligned to.
template <typename Fn>
void dispatch_word(int64_t row_bytes, std::initializer_list<Tensor> buffers, Fn&& fn) {
  const int64_t bytes = std::gcd(row_bytes, alignment_of(buffers));
  if (bytes == 16) return fn(Tag<uint4>{});
  if (bytes == 8) return fn(Tag<uint2>{});
  if (bytes == 4) return fn(Tag<unsigned>{});
  if (bytes == 2) return fn(Tag<unsigned short>{});
  fn(Tag<unsigned char>{});
}

// `map_rows`, with strides where the pieces are small.
template <typename Map>
void map_any_rows(const Call& call, const Ids& ids, int64_t pieces, const Map& map) {
  if constexpr (sizeof(typename Map::Value) <= 4) {
    if (takes_strides(pieces)) {
      const RowLayout layout(ceil_div(pieces, kStrides), kMapThreads, kMapThreads);
      const dim3 blocks = layout.blocks(ceil_div(int64_t{ids.rows}, layout.groups * kStridedRows));
      return launch(map_strides<Map>, {blocks, kMapThreads}, call.stream, ids, layout, pieces, map);
    }
  }
  map_rows(ids, pieces, map, call.stream);
}

}  // namespace jax_ext::scatter
