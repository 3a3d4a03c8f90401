// Sorting rows by id, to keep as a plan.
#include "common/runs.cuh"

namespace jax_ext::scatter {
namespace {

constexpr int kThreads = 256;

__global__ void count_within_elements(Ids ids, uint32_t stride, int32_t* sorted, int32_t* order) {
  const int64_t position = global_thread();
  if (position >= ids.rows) return;
  const int element = ids.element_of(position);
  sorted[position] = static_cast<uint32_t>(sorted[position]) - element * stride;
  order[position] -= element * ids.rows_each;
}

void segment_plan(Call& call) {
  const Ids ids = read_ids(call);
  const uint32_t stride = ids.segments + 1u;
  auto* sorted = call.output("sorted_ids").as<int32_t>();
  auto* order = call.output("order").as<int32_t>();
  sort_rows(ids, stride, sorted, order, call.workspace, call.stream);
  if (call.batch() == 1) return;
  launch(count_within_elements, {blocks_for(ids.rows, kThreads), kThreads}, call.stream, ids,
         stride, sorted, order);
}
JAX_EXT_HANDLER(segment_plan);

}  // namespace
}  // namespace jax_ext::scatter
