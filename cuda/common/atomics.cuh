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

constexpr int kRepeatsPerCopy = 16;

// A power of two that grows with how often keys repeat.
__device__ inline int copies_needed(const Ids& ids, int64_t first, int most) {
  const int repeats = count_repeats(ids, first);
  return 1 << (31 - __clz(max(1, min(most, repeats / kRepeatsPerCopy))));
}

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

// `kMayBypass` is for an operation whose `peek` spares most atomics. The cache then repays its
// instructions only if it holds the whole table or some keys are hot.
template <typename T, int V, typename Op, bool kMayBypass>
__global__ void __launch_bounds__(kCachedThreads)
    update_through_cache(Gate gate, Ids ids, const T* data, typename Op::Value* table, Op op,
                         RowLayout layout, int64_t tile_rows, int lines) {
  if (gate.closed()) return;
  const RowPlace at(layout);
  const int64_t begin = at.tile * tile_rows, end = min(begin + tile_rows, int64_t{ids.rows});
  const int copies = copies_needed(ids, begin, min(min(kWarpSize, layout.groups / 16), lines / 16));
  RowCache<Op, V> cache(op, lines, copies, layout.lanes, ids.keys());
  const bool caches =
      !kMayBypass || cache.holds_all || count_repeats(ids, begin) >= kRepeatsPerCopy;
  const auto in_table = [&](int key) {
    return table + (int64_t{key} * layout.pieces + at.piece) * V;
  };
  __syncthreads();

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
      if (caches) {
        if (layout.lanes <= kWarpSize / 2) merge_neighbours(op, layout.lanes, keys[i], values[i]);
        if (keys[i] != kNoKey && cache.absorb(keys[i], at, values[i])) keys[i] = kNoKey;
      }
      if (keys[i] != kNoKey) seen[i] = op.template peek<V>(in_table(keys[i]));
    }
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      if (keys[i] != kNoKey) op.update(in_table(keys[i]), values[i], seen[i]);
    }
  }

  __syncthreads();
  if (!at.active) return;
  for (int bucket = at.group; bucket < cache.buckets; bucket += layout.groups) {
    const int key = cache.owners[bucket];
    if (key == kNoKey) continue;
    op.update(in_table(key), cache.total(bucket, at.lane), op.template peek<V>(in_table(key)));
  }
}

template <int V, bool kMayBypass = false, typename T, typename Op>
void update_rows(const Call& call, const T* data, int64_t width, typename Op::Value* table,
                 const Op& op, Gate gate = {}) {
  const Ids ids = read_ids(call);
  const RowLayout layout(width / V, kCachedThreads, 2 * kWarpSize);
  const int64_t step = layout.groups * kCachedLoads;
  const int64_t most_tiles = std::max(1, multiprocessors() / layout.slabs);
  const int64_t tile_rows = ceil_div(ceil_div(int64_t{ids.rows}, most_tiles), step) * step;
  // The rest of the multiprocessor's memory serves as L1, which the loads in flight need. Sorted
  // rows gain more from that than from the cache.
  const bool likely_sorted = call.flag("hinted") && !gate.flag;
  const int budget = std::min(shared_memory_limit(), (likely_sorted ? 28 : 192) * 1024);
  const size_t line_bytes = layout.lanes * V * sizeof(typename Op::Value) + sizeof(int);
  const int lines = std::min<int64_t>(
      {int64_t(budget / line_bytes), tile_rows / kCachedLoads, int64_t{kWarpSize} * ids.keys()});
  const dim3 blocks = layout.blocks(ceil_div(int64_t{ids.rows}, tile_rows));
  launch(update_through_cache<T, V, Op, kMayBypass>, {blocks, kCachedThreads, lines * line_bytes},
         call.stream, gate, ids, data, table, op, layout, tile_rows, lines);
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

// Calls `update(accumulators)` on a table of `identity`, and leaves the outcome in `result`.
// A result in half precision is accumulated in the workspace.
template <typename T, typename Fn>
void with_accumulators(Call& call, const Tensor& result, Acc<T> identity, Fn&& update,
                       Gate gate = {}) {
  const int64_t count = result.size();
  const bool direct = result.item_bytes() == sizeof(Acc<T>);
  Acc<T>* table = direct ? result.as<Acc<T>>() : call.workspace.take<Acc<T>>(count);
  // A gated launch (see Gate in rows.cuh) usually exits at once, so it gets few blocks.
  const int64_t most = gate.flag ? 2 * multiprocessors() : INT_MAX;
  const Grid grid{blocks_for(std::min(ceil_div(count, 8 * kTableThreads), most), 1), kTableThreads};
  const Acc<T>* nothing = nullptr;
  launch(set_values<Acc<T>>, grid, call.stream, gate, nothing, identity, table, count);
  update(table);
  if (!direct) launch(set_values<T>, grid, call.stream, gate, table, 0, result.as<T>(), count);
}

}  // namespace jax_ext
