// Copying rows into a table, and finding which row of a repeated id to copy. Rows are just bytes.
#include "scatter/strided.cuh"

namespace jax_ext::scatter {
namespace {

template <typename W>
struct CopyIn {
  using Value = W;
  const W* data;  // null stands for zeros
  W* table;

  __device__ W read(int, int64_t in_rows, int64_t) const {
    return data ? __ldg(data + in_rows) : W{};
  }
  __device__ void write(int64_t, int64_t in_table, bool kept, W word) const {
    if (kept) table[in_table] = word;
  }
};

// The ids are distinct.
void spread(Call& call) {
  start_from_source(call);
  const Ids ids = read_ids(call);
  const Tensor data = call.input("data"), table = call.output("table");
  const int64_t row_bytes = table.bytes() / ids.keys();
  dispatch_word(row_bytes, {data, table}, [&](auto tag) {
    using W = typename decltype(tag)::type;
    const CopyIn<W> map{data.as<W>(), table.as<W>()};
    map_any_rows(call, ids, row_bytes / sizeof(W), map);
  });
}
JAX_EXT_HANDLER(spread);

__global__ void keep_last_of_runs(Runs runs, int32_t* distinct) {
  const int64_t position = global_thread();
  const Runs::Entry entry = runs.at(position);
  if (entry.key != kNoKey && entry.key != runs.at(position + 1).key) {
    distinct[entry.row] = runs.sorted.values[position];
  }
}

// `last` has an entry for each key, and is not initialised. This sets each entry that is used to
// one of its rows, so that a large table need not be cleared.
__global__ void claim_keys(Ids ids, volatile int32_t* last) {
  const int key = ids.key(global_thread());
  if (key != kNoKey) last[key] = global_thread();
}

// Rows are visited from last to first, so that most find a later row already in their entry and
// need no atomic.
__global__ void raise_claims(Ids ids, int32_t* last) {
  const int64_t row = ids.rows - 1 - global_thread();
  const int key = row < 0 ? kNoKey : ids.key(row);
  if (key != kNoKey && key != ids.key(row + 1) && __ldcg(last + key) < row)
    atomicMax(last + key, int(row));
}

__global__ void keep_claimants(Ids ids, const int32_t* last, int32_t* distinct) {
  const int64_t row = global_thread();
  const int key = ids.key(row);
  if (row < ids.rows) distinct[row] = key != kNoKey && last[key] == row ? ids.values[row] : -1;
}

void keep_last_by_claims(Call& call, int32_t* distinct) {
  const Ids ids = read_ids(call);
  int32_t* last = call.workspace.take<int32_t>(ids.keys());
  const Grid grid{blocks_for(ids.rows, 256), 256};
  if (ids.keys() <= ids.rows) {
    fill_bytes(last, 0xff, ids.keys() * sizeof(int32_t), call.stream);
  } else {
    launch(claim_keys, grid, call.stream, ids, last);
  }
  launch(raise_claims, grid, call.stream, ids, last);
  launch(keep_claimants, grid, call.stream, ids, last, distinct);
}

// The ids, with -1 for each that comes again later.
void spread_distinct(Call& call) {
  const Tensor distinct = call.output("distinct");
  if (call.text("strategy") == "claims") return keep_last_by_claims(call, distinct.as<int32_t>());
  const Runs runs = find_runs(call);
  fill_bytes(distinct.data, 0xff, distinct.bytes(), call.stream);
  launch(keep_last_of_runs, {blocks_for(distinct.size(), 256), 256}, call.stream, runs,
         distinct.as<int32_t>());
}
JAX_EXT_HANDLER(spread_distinct);

}  // namespace
}  // namespace jax_ext::scatter
