// Segment reductions with atomics, which read the rows in their given order. This is faster than
// sorting when the rows are narrow or few, since the sort would then cost more than the rows.
//
// An operation is a struct with:
//   Value                        the type of the accumulators
//   Value identity
//   Value combine(a, b)
//   void update(to, value)       atomically, in shared memory
//   Seen peek<V>(to)             whatever it wants to read before it updates global memory
//   void update(to, vector, seen)
#pragma once

#include <optional>

#include "common/rows.cuh"

namespace jax_ext {

template <typename A>
struct AtomicAdd {
  using Value = A;
  A identity = 0;

  __device__ A combine(A a, A b) const { return a + b; }
  __device__ void update(A* to, A value) const { atomicAdd(to, value); }

  template <int V>
  __device__ int peek(const A*) const {
    return 0;
  }

  template <int V>
  __device__ void update(A* to, const Vec<A, V>& values, int = 0) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (std::is_same_v<A, float> && V % 4 == 0) {
#pragma unroll
      for (int i = 0; i < V; i += 4) {
        atomicAdd(reinterpret_cast<float4*>(to + i),
                  make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]));
      }
    } else
#endif
    {
#pragma unroll
      for (int i = 0; i < V; ++i) atomicAdd(to + i, values[i]);
    }
  }
};

// How many values of T one update adds. Only floats have vector atomics.
template <typename T>
constexpr int kAddedAtOnce = std::is_same_v<Acc<T>, float> ? 4 : 1;

constexpr int kCachedThreads = 1024;
constexpr int kCachedLoads = 4;

// Where a warp holds long runs of one key, gathers each run into its first row and drops the rest.
template <typename Op, int V>
__device__ void merge_neighbours(const Op& op, int lanes, int& key,
                                 Vec<typename Op::Value, V>& values) {
  const int key_after = __shfl_down_sync(kFullMask, key, lanes);
  const bool joins_next = key != kNoKey && key == key_after && lane_id() + lanes < kWarpSize;
  const unsigned links = __ballot_sync(kFullMask, joins_next);
  if (__popc(links) < kWarpSize / 3) return;
  unsigned reach = links;  // the lanes whose run goes on for `step` more lanes
  for (int step = lanes; step < kWarpSize; step *= 2) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const auto other = __shfl_down_sync(kFullMask, values[i], step);
      if (reach >> lane_id() & 1) values[i] = op.combine(values[i], other);
    }
    reach &= reach >> step;
  }
  if (links << lanes >> lane_id() & 1) key = kNoKey;
}

// Table rows that one block accumulates in shared memory. A bucket goes to the first key that asks
// for it, and hot keys tend to ask first. So whatever the distribution, few updates of any one row
// reach global memory, where they would queue.
template <typename Op, int V>
struct RowCache {
  using Value = typename Op::Value;
  Op op;
  int lanes, slots;
  int copies;  // of each bucket, so that the threads with a hot key do not queue here instead
  int buckets;
  bool holds_all;
  Value* values;  // [V][buckets][copies][lanes]
  int* owners;

  __device__ RowCache(Op op, int lines, int copies, int lanes, int keys)
      : op(op), lanes(lanes), slots(lines * lanes), copies(copies), buckets(lines / copies) {
    holds_all = keys <= buckets;
    values = dynamic_shared<Value>();
    owners = reinterpret_cast<int*>(values + V * slots);
    for (int i = threadIdx.x; i < V * slots; i += blockDim.x) values[i] = op.identity;
    for (int i = threadIdx.x; i < buckets; i += blockDim.x) owners[i] = kNoKey;
  }

  // False if another key has the bucket.
  __device__ bool absorb(int key, const RowPlace& at, const Vec<Value, V>& update) {
    const int bucket = holds_all ? key : __umulhi(key * 2654435761u, buckets);
    int owner = *static_cast<volatile int*>(owners + bucket);
    if (owner == kNoKey) owner = atomicCAS(owners + bucket, kNoKey, key);
    if (owner != kNoKey && owner != key) return false;
    const int slot = (bucket * copies + (at.group & (copies - 1))) * lanes + at.lane;
#pragma unroll
    for (int i = 0; i < V; ++i) op.update(values + i * slots + slot, update[i]);
    return true;
  }

  // The keys of the rows that it takes become kNoKey. A whole warp calls this.
  __device__ void absorb_each(int (&keys)[kCachedLoads], const RowPlace& at,
                              Vec<Value, V> (&updates)[kCachedLoads]) {
    if (!__any_sync(kFullMask, buckets)) return;  // a vote, which the compiler knows to be uniform
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      if (lanes <= kWarpSize / 2) merge_neighbours(op, lanes, keys[i], updates[i]);
      if (keys[i] != kNoKey && absorb(keys[i], at, updates[i])) keys[i] = kNoKey;
    }
  }

  __device__ Vec<Value, V> total(int bucket, int lane) const {
    auto result = repeat<V>(op.identity);
    for (int copy = 0; copy < copies; ++copy) {
      const int slot = (bucket * copies + copy) * lanes + lane;
#pragma unroll
      for (int i = 0; i < V; ++i) result[i] = op.combine(result[i], values[i * slots + slot]);
    }
    return result;
  }
};

// How many of a block's first rows share their key with another in the same warp.
__device__ inline int count_repeats(const Ids& ids, int64_t first) {
  const int key = ids.key(first + threadIdx.x);
  const int alike = __popc(__match_any_sync(kFullMask, key));
  return __syncthreads_count(key != kNoKey && alike > 1);
}

// What an operation needs of its cache.
struct CacheNeeds {
  int most_lanes;
  size_t piece_bytes;  // of accumulators
  int budget;          // bytes of shared memory
  int queue = 128;     // so many global updates of one row cost less than caching them
};

// How a launch divides the rows among its blocks, and which blocks use a cache.
//
// With many rows a block fills a multiprocessor, so that its cache sees as many as it can. Few rows
// are bound by latency instead. They take many small blocks, which cache only if keys repeat often.
struct CachedTiles {
  static constexpr int kSmallThreads = 256, kRepeatsPerCopy = 16;
  int threads;
  RowLayout layout;
  int64_t tile_rows;
  size_t line_bytes;
  int lines;          // 0 if no block could need a cache
  int least_repeats;  // that a block must count to use its cache

  CachedTiles(const Ids& ids, int64_t pieces, const CacheNeeds& needs)
      : threads(ids.rows <= 1 << 19 && ids.rows * pieces <= 1 << 22 ? kSmallThreads
                                                                    : kCachedThreads),
        layout(pieces, threads, needs.most_lanes),
        line_bytes(layout.lanes * needs.piece_bytes + sizeof(int)) {
    // A small block's threads take one row each, unless the rows are narrow and so many that the
    // blocks would queue to add their caches to the table.
    const int resident = kCachedThreads / threads,
              turns = is_small() && (layout.lanes > 4 || ids.rows <= 1 << 15) ? 1 : kCachedLoads;
    const int step = layout.groups * turns;
    const int64_t most_tiles = std::max(1, resident * multiprocessors() / layout.slabs);
    tile_rows = ceil_div(ceil_div(int64_t{ids.rows}, most_tiles), step) * step;
    // A row meets 31 others in its warp, and shares its key with `rows / 31` times as many in all.
    least_repeats =
        is_small() ? ceil_div(int64_t{threads} * needs.queue * (kWarpSize - 1), ids.rows) : 0;
    const int64_t budget = std::min(shared_memory_limit(), needs.budget) / resident;
    lines = std::min<int64_t>({int64_t(budget / line_bytes),
                               is_small() ? tile_rows : tile_rows / kCachedLoads,
                               int64_t{kWarpSize} * ids.keys()});
    if (least_repeats > threads) lines = 0;
  }

  __host__ __device__ bool is_small() const { return threads == kSmallThreads; }

  Grid grid(const Ids& ids) const {
    return {layout.blocks(ceil_div(int64_t{ids.rows}, tile_rows)), dim3(threads),
            lines * line_bytes};
  }

  // The cache of the block whose rows start at `first`, which may have no buckets. With
  // `may_bypass`, a large block too needs one only if it holds the whole table or some keys are
  // hot. The whole block calls this.
  template <int V, typename Op>
  __device__ RowCache<Op, V> cache(const Op& op, const Ids& ids, int64_t first,
                                   bool may_bypass = false) const {
    const int repeats = lines ? count_repeats(ids, first) * (kCachedThreads / threads) : 0;
    const int most_copies = min(kWarpSize, min(layout.groups, lines) / 16);
    const int copies = 1 << (31 - __clz(max(1, min(most_copies, repeats / kRepeatsPerCopy))));
    const bool is_used =
        is_small() ? repeats >= least_repeats * (kCachedThreads / threads)
                   : !may_bypass || ids.keys() <= lines / copies || repeats >= kRepeatsPerCopy;
    const RowCache<Op, V> cache(op, is_used ? lines : 0, copies, layout.lanes, ids.keys());
    if (cache.buckets) __syncthreads();
    return cache;
  }
};

// `may_bypass` is for an operation whose `peek` spares most atomics.
template <typename T, int V, typename Op>
__global__ void __launch_bounds__(kCachedThreads)
    update_through_cache(Gate gate, Ids ids, const T* data, typename Op::Value* table, Op op,
                         CachedTiles tiles, bool may_bypass) {
  if (gate.closed()) return;
  const RowLayout& layout = tiles.layout;
  const RowPlace at(layout);
  const int64_t begin = at.tile * tiles.tile_rows,
                end = min(begin + tiles.tile_rows, int64_t{ids.rows});
  auto cache = tiles.cache<V>(op, ids, begin, may_bypass);
  const auto in_table = [&](int key) {
    return table + (int64_t{key} * layout.pieces + at.piece) * V;
  };

  for (int64_t first = begin; first < end; first += layout.groups * kCachedLoads) {
    int row_ids[kCachedLoads];
    Vec<T, V> loaded[kCachedLoads];
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      const int64_t row = first + i * layout.groups + at.group;
      const bool present = at.active && row < end;
      row_ids[i] = present ? __ldcs(ids.values + row) : kNoKey;
      loaded[i] = present ? load_once<V>(data + (row * layout.pieces + at.piece) * V) : Vec<T, V>{};
    }
    int keys[kCachedLoads];
    Vec<typename Op::Value, V> values[kCachedLoads];
    decltype(op.template peek<V>(table)) seen[kCachedLoads];
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      keys[i] = ids.key_for(row_ids[i], first + i * layout.groups + at.group);
      values[i] = cast_vec<typename Op::Value>(loaded[i]);
    }
    cache.absorb_each(keys, at, values);
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      if (keys[i] != kNoKey) seen[i] = op.template peek<V>(in_table(keys[i]));
    }
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      if (keys[i] != kNoKey) op.update(in_table(keys[i]), values[i], seen[i]);
    }
  }

  if (!cache.buckets) return;
  __syncthreads();
  if (!at.active) return;
  for (int bucket = at.group; bucket < cache.buckets; bucket += layout.groups) {
    const int key = cache.owners[bucket];
    if (key == kNoKey) continue;
    op.update(in_table(key), cache.total(bucket, at.lane), op.template peek<V>(in_table(key)));
  }
}

template <int V, typename T, typename Op>
void update_rows(const Call& call, const T* data, int64_t width, typename Op::Value* table,
                 const Op& op, Gate gate = {}, bool may_bypass = false) {
  const Ids ids = read_ids(call);
  // The rest of the multiprocessor's memory serves as L1, which the loads in flight need. Sorted
  // rows gain more from that than from the cache.
  const bool likely_sorted = call.flag("hinted") && !gate.flag;
  const CachedTiles tiles(
      ids, width / V,
      {2 * kWarpSize, V * sizeof(typename Op::Value), (likely_sorted ? 28 : 192) * 1024});
  launch(update_through_cache<T, V, Op>, tiles.grid(ids), call.stream, gate, ids, data, table, op,
         tiles, may_bypass);
}

constexpr int kTableThreads = 512;

// Sets `to[i]` to `from[i]`, rounded, or to `value` if `from` is null. `from` must be aligned.
template <typename T>
__global__ void set_values(Gate gate, const Acc<T>* from, Acc<T> value, T* to, int64_t count) {
  constexpr int kEach = 16 / sizeof(T);
  if (gate.closed()) return;
  const int64_t whole = is_aligned(to) ? count / kEach * kEach : 0;
  const int64_t threads = int64_t{gridDim.x} * kTableThreads;
  for (int64_t i = global_thread() * kEach; i < whole; i += threads * kEach) {
    store_vec(to + i, cast_vec<T>(from ? load_vec<kEach>(from + i) : repeat<kEach>(value)));
  }
#pragma unroll 1
  for (int64_t i = whole + global_thread(); i < count; i += threads) {
    to[i] = static_cast<T>(from ? from[i] : value);
  }
}

template <typename T>
__global__ void widen_values(Gate gate, const T* from, Acc<T>* to, int64_t count) {
  if (gate.closed()) return;
#pragma unroll 8
  for (int64_t i = global_thread(); i < count; i += int64_t{gridDim.x} * kTableThreads) {
    to[i] = static_cast<Acc<T>>(__ldg(from + i));
  }
}

// Calls `update(accumulators)` on a table of `identity`, or without one on the values of `result`,
// and leaves the outcome in `result`. One in half precision is accumulated in the workspace.
template <typename T, typename Fn>
void with_accumulators(Call& call, const Tensor& result, std::optional<Acc<T>> identity,
                       Fn&& update, Gate gate = {}) {
  const int64_t count = result.size();
  const bool direct = result.item_bytes() == sizeof(Acc<T>);
  Acc<T>* table = direct ? result.as<Acc<T>>() : call.workspace.take<Acc<T>>(count);
  // A gated launch (see Gate in rows.cuh) usually exits at once, so it gets few blocks.
  const int64_t most = gate.flag ? 2 * multiprocessors() : INT_MAX;
  const Grid grid{blocks_for(std::min(ceil_div(count, 8 * kTableThreads), most), 1), kTableThreads};
  const Acc<T>* nothing = nullptr;
  if (identity) {
    launch(set_values<Acc<T>>, grid, call.stream, gate, nothing, *identity, table, count);
  } else if constexpr (sizeof(T) == 2) {
    launch(widen_values<T>, grid, call.stream, gate, result.as<T>(), table, count);
  }
  update(table);
  if (!direct) launch(set_values<T>, grid, call.stream, gate, table, 0, result.as<T>(), count);
}

}  // namespace jax_ext
