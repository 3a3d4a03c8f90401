// Reducing runs of rows that a sort has brought together. Work is split by rows, not by segments,
// so no pattern of ids unbalances it, and nothing is atomic, so every run gives the same bits.
//
// A reduction is a struct with:
//   Item stage(row)                 what the threads of a group need to know of a row
//   Loaded load(item, piece)        its one read from memory
//   State identity()
//   void add(state, loaded, item)   called in ascending order of rows
//   State merge(state, state)       called in any order
//   void store(key, piece, state)   called once for each segment that has rows
#pragma once

#include "scatter/rows.cuh"

namespace jax_ext {

// An order of the rows in which those of one key are adjacent and ascending.
struct Runs {
  Ids sorted;
  const int32_t* order;
  bool from_plan;  // then `order` counts from the start of each batch element

  struct Entry {
    int key, row;
  };

  __device__ Entry at(int64_t position) const {
    if (position < 0 || position >= sorted.rows) return {kNoKey, 0};
    const int id = sorted.values[position];
    int row = order[position];
    if (from_plan) {
      if (row < 0 || row >= sorted.rows_each) return {kNoKey, 0};
      row += sorted.element_of(position) * sorted.rows_each;
    }
    return {sorted.key_for(id, row), row};
  }
};

// The call's plan if its strategy is "plan". Otherwise sorts its ids, in the workspace.
Runs find_runs(Call& call);

constexpr int kRunThreads = 256;
constexpr int kRunLoads = 8;        // that each thread has in flight
constexpr int kUsualTileRows = 512;  // no tile has fewer than half as many: see _strategy.py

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

template <typename Op>
__global__ void __launch_bounds__(kRunThreads)
    reduce_tiles(Runs runs, Op op, Layout layout, int chunk, Carries<typename Op::State> carries) {
  using State = typename Op::State;
  const Place at(layout);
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

// The block of the tile in which a run ends collects its parts from the tiles before.
template <typename Op>
__global__ void __launch_bounds__(kRunThreads)
    join_tiles(Op op, Layout layout, Carries<typename Op::State> carries) {
  using State = typename Op::State;
  constexpr int kLoads = 4;
  const Place at(layout);
  const int key = at.tile > 0 ? carries.keys[at.tile - 1] : kNoKey;
  if (key == kNoKey || key == carries.keys[at.tile]) return;

  State state = op.identity();
  if (at.active && at.group == 0) state = carries.heads[at.tile * layout.pieces + at.piece];
  bool more = at.active;
  for (int64_t last = at.tile - 1 - at.group; more; last -= kLoads * layout.groups) {
    State parts[kLoads];
    bool ours[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t tile = last - i * layout.groups;
      ours[i] = tile >= 0 && carries.keys[tile] == key;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t tile = last - i * layout.groups;
      parts[i] = ours[i] ? carries.tails[tile * layout.pieces + at.piece] : op.identity();
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) state = op.merge(parts[i], state);
    more = ours[kLoads - 1];
  }

  State* states = dynamic_shared<State>();
  for (int step = 1; step < layout.groups; step *= 2) {
    if (at.group % (2 * step) == step) states[threadIdx.x] = state;
    __syncthreads();
    if (at.group % (2 * step) == 0 && at.group + step < layout.groups) {
      state = op.merge(states[threadIdx.x + step * layout.lanes], state);
    }
  }
  if (at.active && at.group == 0) op.store(key, at.piece, state);
}

// Segments without rows are left as they were.
template <typename Op>
void reduce_runs(const Runs& runs, int64_t pieces, const Op& op, Workspace workspace,
                 cudaStream_t stream) {
  using State = typename Op::State;
  const Layout layout(pieces, kRunThreads, kWarpSize);
  const int chunk = std::max(1, TUNE("T_TILE", kUsualTileRows) / layout.groups / kRunLoads) * kRunLoads;
  const int tile_rows = layout.groups * chunk;
  const int64_t tiles = ceil_div(int64_t{runs.sorted.rows}, tile_rows);
  const Carries<State> carries{workspace.take<int32_t>(tiles),
                               workspace.take<State>(tiles * pieces),
                               workspace.take<State>(tiles * pieces)};
  const size_t states = kRunThreads * sizeof(State);
  const size_t staged = tile_rows * sizeof(typename Op::Item) + (tile_rows + 8) * sizeof(int);
  launch(reduce_tiles<Op>, {layout.blocks(tiles), kRunThreads, 2 * states + staged}, stream, runs,
         op, layout, chunk, carries);
  if (tiles == 1) return;
  launch(join_tiles<Op>, {layout.blocks(tiles), kRunThreads, states}, stream, op, layout, carries);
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
