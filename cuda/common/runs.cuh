// A segmented reduction over sorted rows. A "run" is the adjacent rows of one segment. Work is
// split by rows, not by segments, so no pattern of ids unbalances it. Nothing is atomic, so the
// result is bitwise repeatable.
//
// A reduction is a struct with:
//   Item stage(row)                 what the threads of a group need to know of a row
//   Loaded load(item, piece)        its one read from memory
//   State identity()
//   void add(state, loaded, item)   called in ascending order of rows
//   State merge(state, state)       called in any order
//   void store(key, piece, state)   called once for each segment
#pragma once

#include "common/rows.cuh"

namespace jax_ext {

// An order of the rows in which those of one key are adjacent and ascending.
struct Runs {
  Ids sorted;
  const int32_t* order;  // null if the rows are already sorted
  bool by_element;       // each batch element is sorted apart, and `order` counts from its start
  Gate gate = {};

  struct Entry {
    int key, row;
  };

  __device__ Entry at(int64_t position) const {
    if (position < 0 || position >= sorted.rows) return {kNoKey, 0};
    const int id = sorted.values[position];
    int row = order ? order[position] : position;
    if (order && by_element) {
      if (row < 0 || row >= sorted.rows_each) return {kNoKey, 0};
      row += sorted.element_of(position) * sorted.rows_each;
    }
    return {sorted.key_for(id, row), row};
  }

  // The sort key of a row among the ids that end at `end`. Negative ids may come first, or last as
  // padding.
  __device__ int rank(int position, int end) const {
    const int id = sorted.values[position];
    return id >= 0 ? min(id, sorted.segments) : sorted.values[end - 1] < 0 ? sorted.segments : -1;
  }

  __device__ bool has_rows(int key) const {
    const int id = key % sorted.segments, first_row = key / sorted.segments * sorted.rows_each;
    const int end = by_element ? first_row + sorted.rows_each : sorted.rows;
    int low = by_element ? first_row : 0;
    for (int high = end; low < high;) {
      const int middle = low + (high - low) / 2, found = rank(middle, end);
      if (found == id && by_element) return true;
      if (found < id || (found == id && first_row > 0 && order[middle] < first_row)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return at(low).key == key;
  }
};

// A stable sort by `element * stride + id`. Dropped rows get the id `segments`, which sorts last.
void sort_rows(const Ids& ids, uint32_t stride, int32_t* sorted, int32_t* order,
               Workspace workspace, cudaStream_t stream);

// The call's plan if its strategy is "plan". Otherwise sorts its ids, in the workspace.
Runs find_runs(Call& call);

// The rows in their given order, behind a gate that closes if their ids turn out not to be sorted.
Runs runs_if_sorted(Call& call);

constexpr int kRunThreads = 256;
constexpr int kRunLoads = 4;  // that each thread has in flight
constexpr int kUsualTileRows = 512;

// The parts of the runs that cross from tile to tile.
template <typename State>
struct Carries {
  int32_t* keys;  // of the run that goes on past each tile
  State* tails;   // that run's part
  State* heads;   // the part of a run that began before the tile and ends in it
};

// Reduces one group's chunk of a tile. Runs inside it are stored, and one that began earlier goes
// to `head`. Returns the part of the run that goes on past it.
template <typename Op>
__device__ typename Op::State reduce_chunk(const Op& op, const int* keys,
                                           const typename Op::Item* items, int rows, int64_t piece,
                                           typename Op::State& head) {
  const int key_before = keys[-1];
  auto state = op.identity();
  for (int first = 0; first < rows; first += kRunLoads) {
    const auto key = load_vec<kRunLoads>(keys + first);
    const int key_after = keys[first + kRunLoads];
    typename Op::Loaded loaded[kRunLoads];
#pragma unroll
    for (int i = 0; i < kRunLoads; ++i) loaded[i] = op.load(items[first + i], piece);
#pragma unroll
    for (int i = 0; i < kRunLoads; ++i) {
      op.add(state, loaded[i], items[first + i]);
      if (key[i] == (i + 1 < kRunLoads ? key[i + 1] : key_after)) continue;
      if (key[i] == key_before) {
        head = state;
      } else if (key[i] != kNoKey) {
        op.store(key[i], piece, state);
      }
      state = op.identity();
    }
  }
  return state;
}

// Stores the identity in `all` of a block's segments, or in those that have no rows.
template <typename Op>
__device__ void clear_segments(const Runs& runs, const Op& op, const RowLayout& layout,
                               const RowPlace& at, bool all) {
  const int64_t first = at.tile * kRunThreads, key = first + threadIdx.x;
  bool* empty = dynamic_shared<bool>();
  empty[threadIdx.x] = key < runs.sorted.keys() && (all || !runs.has_rows(key));
  if (!__syncthreads_or(empty[threadIdx.x]) || !at.active) return;
  for (int i = at.group; i < kRunThreads; i += layout.groups) {
    if (empty[i]) op.store(first + i, at.piece, op.identity());
  }
}

// The blocks of the first `clearing` tiles clear segments, and the others reduce rows. A launch
// with a `chunk` of 0 clears every segment.
template <typename Op>
__global__ void __launch_bounds__(kRunThreads, 4)
    reduce_tiles(Runs runs, Op op, RowLayout layout, int clearing, int chunk,
                 Carries<typename Op::State> carries) {
  using State = typename Op::State;
  if (runs.gate.closed()) return;
  RowPlace at(layout);
  if (at.tile < clearing) return clear_segments(runs, op, layout, at, chunk == 0);
  at.tile -= clearing;
  const int tile_rows = layout.groups * chunk;
  State* tails = dynamic_shared<State>();
  State* heads = tails + kRunThreads;
  auto* items = reinterpret_cast<typename Op::Item*>(heads + kRunThreads);
  int* keys = reinterpret_cast<int*>(items + tile_rows) + 4;  // aligned, with one more at each end

  // A dropped row stands in as row 0, which stays cached, so that no load needs a branch.
  bool any_kept = false;
  for (int i = static_cast<int>(threadIdx.x) - 1; i <= tile_rows; i += kRunThreads) {
    const Runs::Entry entry = runs.at(at.tile * tile_rows + i);
    keys[i] = entry.key;
    if (i >= 0 && i < tile_rows) items[i] = op.stage(entry.key == kNoKey ? 0 : entry.row);
    any_kept |= entry.key != kNoKey;
  }
  any_kept = __syncthreads_or(any_kept);
  const auto key_leaving = [&](int group) {
    const int* next = keys + (group + 1) * chunk;
    return next[-1] == next[0] ? next[0] : kNoKey;
  };
  if (threadIdx.x == 0 && at.piece == 0) carries.keys[at.tile] = key_leaving(layout.groups - 1);
  if (!any_kept) return;

  State tail = op.identity();
  if (at.active) {
    const int first = at.group * chunk;
    tail = reduce_chunk(op, keys + first, items + first, chunk, at.piece, heads[threadIdx.x]);
  }

  // Scan the groups' tails, so that each holds all of its run that lies in this tile so far.
  const int key_out = at.active ? key_leaving(at.group) : kNoKey;
  tails[threadIdx.x] = tail;
  __syncthreads();
  for (int step = 1; step < layout.groups; step *= 2) {
    if (key_out != kNoKey && at.group >= step && key_leaving(at.group - step) == key_out) {
      tail = op.merge(tails[threadIdx.x - step * layout.lanes], tail);
    }
    __syncthreads();
    tails[threadIdx.x] = tail;
    __syncthreads();
  }
  if (!at.active) return;

  const int64_t carry = at.tile * layout.pieces + at.piece;
  if (at.group == layout.groups - 1 && key_out != kNoKey) carries.tails[carry] = tail;
  const int key_in = key_leaving(at.group - 1);
  if (key_in == kNoKey || key_in == key_out) return;
  State head = heads[threadIdx.x];
  if (at.group > 0) head = op.merge(tails[threadIdx.x - layout.lanes], head);
  if (key_in == keys[-1]) {
    carries.heads[carry] = head;
  } else {
    op.store(key_in, at.piece, head);
  }
}

// Merges the tails of tiles `last`, `last - stride`, ... for as long as they belong to `key`.
template <typename Op>
__device__ typename Op::State merge_tails(const Op& op, const Carries<typename Op::State>& carries,
                                          int key, int64_t last, int stride, int64_t pieces,
                                          int64_t piece) {
  auto state = op.identity();
  for (bool more = true; more; last -= kRunLoads * stride) {
    typename Op::State parts[kRunLoads];
    bool ours[kRunLoads];
#pragma unroll
    for (int i = 0; i < kRunLoads; ++i) {
      ours[i] = last >= i * stride && carries.keys[last - i * stride] == key;
    }
#pragma unroll
    for (int i = 0; i < kRunLoads; ++i) {
      parts[i] = ours[i] ? carries.tails[(last - i * stride) * pieces + piece] : op.identity();
    }
#pragma unroll
    for (int i = 0; i < kRunLoads; ++i) state = op.merge(parts[i], state);
    more = ours[kRunLoads - 1];
  }
  return state;
}

// Finishes the runs that end in `span` tiles, one group for each. At most one of those runs is
// longer than `span` tiles, and the whole block shares that one.
template <typename Op>
__global__ void __launch_bounds__(kRunThreads)
    join_tiles(Gate gate, Op op, RowLayout layout, int64_t tiles, int span,
               Carries<typename Op::State> carries) {
  using State = typename Op::State;
  __shared__ int64_t long_end;
  if (gate.closed()) return;
  const RowPlace at(layout);
  const int64_t tile = at.tile * span + at.group;
  const bool has_tile = at.active && at.group < span && tile > 0 && tile < tiles;
  const int key = has_tile ? carries.keys[tile - 1] : kNoKey;
  const bool ends = has_tile && key != kNoKey && key != carries.keys[tile];
  const bool is_long = ends && tile > span && carries.keys[tile - 1 - span] == key;
  const auto finish = [&](int key, int64_t end, const State& tails) {
    op.store(key, at.piece, op.merge(tails, carries.heads[end * layout.pieces + at.piece]));
  };
  if (ends && !is_long) {
    finish(key, tile, merge_tails(op, carries, key, tile - 1, 1, layout.pieces, at.piece));
  }
  if (is_long && at.lane == 0) long_end = tile;
  if (!__syncthreads_or(is_long)) return;

  const int long_key = carries.keys[long_end - 1];
  State state = op.identity();
  if (at.active) {
    state = merge_tails(op, carries, long_key, long_end - 1 - at.group, layout.groups,
                        layout.pieces, at.piece);
  }
  State* states = dynamic_shared<State>();
  for (int step = 1; step < layout.groups; step *= 2) {
    if (at.group % (2 * step) == step) states[threadIdx.x] = state;
    __syncthreads();
    if (at.group % (2 * step) == 0 && at.group + step < layout.groups) {
      state = op.merge(states[threadIdx.x + step * layout.lanes], state);
    }
  }
  if (at.active && at.group == 0) finish(long_key, long_end, state);
}

enum class Empty { kCleared, kLeftAlone };  // what becomes of the segments that have no rows

template <typename Op>
void reduce_runs(const Runs& runs, int64_t pieces, const Op& op, Call& call,
                 Empty empty = Empty::kCleared) {
  using State = typename Op::State;
  const RowLayout layout(pieces, kRunThreads, kWarpSize);
  // A group reads its chunk in series, so few rows take short tiles, enough to fill the GPU.
  const int64_t filling = int64_t{runs.sorted.rows} * layout.slabs / (4 * kPlannedMultiprocessors);
  const int step = layout.groups * kRunLoads;
  const int chunk =
      std::clamp<int64_t>(filling / step + 1, 1, std::max(1, kUsualTileRows / step)) * kRunLoads;
  const int tile_rows = layout.groups * chunk;
  const int64_t tiles = ceil_div(int64_t{runs.sorted.rows}, tile_rows);
  int clearing = empty == Empty::kCleared ? ceil_div(int64_t{runs.sorted.keys()}, kRunThreads) : 0;
  const Carries<State> carries{call.workspace.take<int32_t>(tiles),
                               call.workspace.take<State>(tiles * pieces),
                               call.workspace.take<State>(tiles * pieces)};
  const size_t states = kRunThreads * sizeof(State);
  const size_t staged = tile_rows * sizeof(typename Op::Item) + (tile_rows + 8) * sizeof(int);
  // Searching for the empty segments spares writing the others twice. That does not pay where the
  // segments are many, narrow and short.
  const bool are_short = runs.sorted.keys() > runs.sorted.rows / 6;
  if (clearing > 4 * kPlannedMultiprocessors && pieces <= 8 && are_short) {
    launch(reduce_tiles<Op>, {layout.blocks(clearing), kRunThreads, kRunThreads}, call.stream, runs,
           op, layout, clearing, 0, carries);
    clearing = 0;
  }
  launch(reduce_tiles<Op>, {layout.blocks(clearing + tiles), kRunThreads, 2 * states + staged},
         call.stream, runs, op, layout, clearing, chunk, carries);
  if (tiles == 1) return;
  const int span = std::min(layout.groups, 16);
  launch(join_tiles<Op>, {layout.blocks(ceil_div(tiles, span)), kRunThreads, states}, call.stream,
         runs.gate, op, layout, tiles, span, carries);
}

// The reading half of a reduction over the rows of one array.
template <typename T, int V>
struct RowReader {
  using Item = int;
  using Loaded = Vec<T, V>;
  const T* data;
  int64_t width;

  __device__ Item stage(int row) const { return row; }
  __device__ Loaded load(Item row, int64_t piece) const {
    return load_once<V>(data + row * width + piece * V);
  }
};

// The accumulating half of a sum.
template <typename T, int V>
struct Summing {
  using State = Vec<Acc<T>, V>;

  __device__ State identity() const { return {}; }
  __device__ State merge(State a, const State& b) const {
#pragma unroll
    for (int i = 0; i < V; ++i) a[i] += b[i];
    return a;
  }
};

}  // namespace jax_ext
