// Looking rows up by their cells.
#include "sparse/cells.cuh"

namespace jax_ext::sparse {
namespace {

// A warp waits for its longest probe sequence, so the load factor is kept low. It is lower still
// for few rows, whose table takes no time to empty.
int64_t slots_for(int64_t rows, int64_t samples) {
  return std::clamp((1 << 18) / samples, 4 * rows, 32 * rows);
}

__global__ void insert_rows(RowIndex index, Shape shape, RowValidity validity) {
  let_next_kernel_start();
  const auto [sample, row] = this_item(index.count);
  if (row >= index.count) return;
  const Cell* cells = index.cells + sample * index.count;
  const Cell cell = cells[row];
  wait_for_previous_kernel();  // which empties the index
  int32_t rejected = row;
  if (shape.holds(cell)) {
    index.filter.of_sample(sample).insert(cell);
    rejected =
        index.table.of_sample(sample).insert(cell, row, [&](int32_t id) { return cells[id]; });
    if (validity.valid && rejected >= 0) atomicAdd(validity.duplicates + sample, 1);
  }
  if (validity.valid && rejected >= 0) validity.valid[sample * index.count + rejected] = false;
}

__global__ void find_rows(RowIndex index, const Cell* queries, int count, int32_t* rows) {
  const auto [sample, query] = this_item(count);
  if (query >= count) return;
  const Cell cell = queries[sample * count + query];
  rows[sample * count + query] = index.find(sample, cell);
}

void sparse_find(Call& call) {
  const auto index = index_rows(call, call.aligned_input("coords"), Shape(call, "shape"));
  const Tensor queries = call.aligned_input("queries");
  launch(find_rows, item_grid(call.batch(), queries.dim(-2)), call.stream, index,
         queries.as<Cell>(), queries.dim(-2), call.output("rows").as<int32_t>());
}
JAX_EXT_HANDLER(sparse_find);

void sparse_validity(Call& call) {
  const RowValidity validity = {call.output("valid").as<bool>(),
                                call.output("duplicates").as<int32_t>()};
  index_rows(call, call.aligned_input("coords"), Shape(call, "shape"), validity);
  if (const Tensor zeros = call.output("zeros"))
    fill_meanwhile({zeros.data, zeros.bytes(), 0}, call.stream);
}
JAX_EXT_HANDLER(sparse_validity);

}  // namespace

RowIndex index_rows(Call& call, const Tensor& coords, const Shape& shape, RowValidity validity) {
  const int count = coords.dim(-2);
  const RowIndex index = {coords.as<Cell>(), count,
                          CellTable(call, slots_for(count, call.batch()), count),
                          CellFilter(call, count)};
  const int64_t counted = validity.valid ? call.batch() : 0;
  fill_together({index.table.emptying(call),
                 index.filter.emptying(call),
                 {validity.valid, counted * count, true},
                 {validity.duplicates, counted * 4, 0}},
                call.stream);
  launch(insert_rows, overlapping(item_grid(call.batch(), count)), call.stream, index, shape,
         validity);
  return index;
}

}  // namespace jax_ext::sparse
