// Atomic reductions whose terms are computed from each value, its row and its segment. A thread
// takes one value at a time, so these are for narrow rows.
//
// Beside an operation as in common/atomics.cuh, they take a struct with:
//   Vec<Value, V> operator()(bits, row, in_table)   `in_table` is 0 for a row that is not kept
#pragma once

#include "common/atomics.cuh"

namespace jax_ext::scatter {

// Values of 16 or 32 bits. The dtype is a run-time switch, so that each kernel compiles only once.
struct Values {
  const void* data;
  DType dtype;
  bool halves;

  explicit Values(const Tensor& tensor)
      : data(tensor.data), dtype(tensor.dtype), halves(tensor.item_bytes() == 2) {
    require(halves || tensor.item_bytes() == 4, "these atomics need values of 16 or 32 bits");
  }

  __device__ uint32_t bits(int64_t offset) const {
    return halves ? __ldcs(static_cast<const unsigned short*>(data) + offset)
                  : __ldcs(static_cast<const unsigned*>(data) + offset);
  }

  __device__ float number(uint32_t bits) const {
    if (dtype == DType::kF16) return __half2float(__ushort_as_half(bits));
    return __uint_as_float(halves ? bits << 16 : bits);
  }
};

template <int V, typename Op, typename Term>
__global__ void __launch_bounds__(kCachedThreads)
    update_with_terms(Gate gate, Ids ids, Values values, typename Op::Value* table, Op op,
                      Term term, CachedTiles tiles) {
  if (gate.closed()) return;
  const RowLayout& layout = tiles.layout;
  const RowPlace at(layout);
  const unsigned begin = at.tile * tiles.tile_rows,
                 end = min(begin + tiles.tile_rows, int64_t{ids.rows});
  auto cache = tiles.cache<V>(op, ids, begin);
  const int column = min(at.piece, layout.pieces - 1);
  const auto offset = [&](int row) { return int64_t{row} * layout.pieces + column; };

  for (unsigned first = begin; first < end; first += layout.groups * kCachedLoads) {
    const auto row = [&](int i) { return first + i * layout.groups + at.group; };
    int keys[kCachedLoads];
    uint32_t bits[kCachedLoads];
    Vec<typename Op::Value, V> terms[kCachedLoads];
    decltype(op.template peek<V>(table)) seen[kCachedLoads];
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      keys[i] = __ldcs(ids.values + min(row(i), end - 1));
      bits[i] = values.bits(offset(min(row(i), end - 1)));
    }
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      keys[i] = at.active && row(i) < end ? ids.key_for(keys[i], row(i)) : kNoKey;
      terms[i] = term(bits[i], row(i), keys[i] == kNoKey ? 0 : offset(keys[i]));
    }
    cache.absorb_each(keys, at, terms);
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      if (keys[i] != kNoKey) seen[i] = op.template peek<V>(table + offset(keys[i]) * V);
    }
#pragma unroll
    for (int i = 0; i < kCachedLoads; ++i) {
      if (keys[i] != kNoKey) op.update(table + offset(keys[i]) * V, terms[i], seen[i]);
    }
  }

  if (!cache.buckets) return;
  __syncthreads();
  for (int bucket = at.group; at.active && bucket < cache.buckets; bucket += layout.groups) {
    if (cache.owners[bucket] == kNoKey) continue;
    auto* to = table + offset(cache.owners[bucket]) * V;
    op.update(to, cache.total(bucket, at.lane), op.template peek<V>(to));
  }
}

// Reduces the terms of the call's `data` into `table`, which has V accumulators for each result.
template <int V, typename Op, typename Term>
void reduce_terms(const Call& call, typename Op::Value* table, const Op& op, const Term& term,
                  Gate gate = {}, int queue = CacheNeeds{}.queue) {
  const Ids ids = read_ids(call);
  const Tensor data = call.input("data");
  const int budget = (call.flag("hinted") ? 28 : 96) * 1024;
  const CachedTiles tiles(ids, data.size() / ids.rows,
                          {kWarpSize, V * sizeof(typename Op::Value), budget, queue});
  launch(update_with_terms<V, Op, Term>, tiles.grid(ids), call.stream, gate, ids, Values(data),
         table, op, term, tiles);
}

template <typename Fn>
__global__ void __launch_bounds__(kTableThreads) visit_results(Gate gate, int64_t count, Fn fn) {
  if (gate.closed()) return;
  for (int64_t i = global_thread(); i < count; i += int64_t{gridDim.x} * kTableThreads) fn(i);
}

// Calls `fn(i)` on the device for each i below `count`.
template <typename Fn>
void for_each_result(const Call& call, int64_t count, const Fn& fn, Gate gate = {}) {
  // A gated kernel is a fallback that usually exits at once, so it gets few blocks.
  const int64_t most = gate.flag ? 4 * multiprocessors() : INT_MAX;
  const Grid grid{blocks_for(std::min(ceil_div(count, 2 * kTableThreads), most), 1), kTableThreads};
  launch(visit_results<Fn>, grid, call.stream, gate, count, fn);
}

template <typename T>
struct SetTo {
  T* table;
  T value;
  __device__ void operator()(int64_t i) const { table[i] = value; }
};

}  // namespace jax_ext::scatter
