// Sorting rows by id, which brings each segment together as one run.
#include "common/runs.cuh"
#include "common/sort.h"

namespace jax_ext {
namespace {

constexpr int kThreads = 256;

__global__ void make_pairs(Ids ids, uint32_t stride, uint32_t* keys, int32_t* rows) {
  const int64_t row = global_thread();
  if (row >= ids.rows) return;
  const uint32_t id = min(static_cast<uint32_t>(ids.values[row]), uint32_t(ids.segments));
  keys[row] = ids.element_of(row) * stride + id;
  rows[row] = row;
}

__global__ void find_disorder(Runs runs, int* unsorted) {
  const Ids& ids = runs.sorted;
  bool descends = false;
#pragma unroll 4
  for (int64_t row = global_thread(); row < ids.rows; row += gridDim.x * kThreads) {
    const int end = (ids.element_of(row) + 1) * ids.rows_each;
    descends |= runs.rank(row, end) > runs.rank(min(int(row) + 1, end - 1), end);
  }
  if (__syncthreads_or(descends) && threadIdx.x == 0) *unsorted = 1;
}

}  // namespace

void sort_rows(const Ids& ids, uint32_t stride, int32_t* sorted, int32_t* order,
               Workspace workspace, cudaStream_t stream) {
  auto* keys = workspace.take<uint32_t>(ids.rows);
  auto* rows = workspace.take<int32_t>(ids.rows);
  launch(make_pairs, {blocks_for(ids.rows, kThreads), kThreads}, stream, ids, stride, keys, rows);
  const int bits = bits_for(uint64_t{stride} * (ids.rows / ids.rows_each - 1) + ids.segments);
  sort_pairs(keys, reinterpret_cast<uint32_t*>(sorted), rows, order, ids.rows, bits, workspace,
             stream);
}

Runs runs_if_sorted(Call& call) {
  int* unsorted = call.workspace.take<int>(1);
  const Runs runs{read_ids(call), nullptr, true, {unsorted, false}};
  fill_bytes(unsorted, 0, sizeof(int), call.stream);
  launch(find_disorder, {blocks_for(runs.sorted.rows, 4 * kThreads), kThreads}, call.stream, runs,
         unsorted);
  return runs;
}

Runs find_runs(Call& call) {
  if (call.text("strategy") == "plan") {
    return {read_ids(call, "sorted_ids"), call.input("order").as<int32_t>(), true};
  }
  Ids ids = read_ids(call);
  auto* sorted = call.workspace.take<int32_t>(ids.rows);
  auto* order = call.workspace.take<int32_t>(ids.rows);
  // The sort is stable, so it keeps the batch elements of one id apart without spending bits on it.
  sort_rows(ids, 0, sorted, order, call.workspace, call.stream);
  ids.values = sorted;
  return {ids, order, false};
}

}  // namespace jax_ext
