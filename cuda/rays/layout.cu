// Laying out a call's tiles on the host.
#include "rays/prepare.cuh"

namespace jax_ext::rays {
namespace {

__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ Layout layout) {
  let_next_kernel_start();
  prepare(layout);
}

// The same for far more rays than tiles, as in a frame of mostly sky. A warp takes a boundary, and
// searches for its ray 32 ways at a time.
__global__ void __launch_bounds__(kThreads)
    prepare_by_search(const __grid_constant__ Layout layout) {
  let_next_kernel_start();
  apply_fills(layout);
  const unsigned warp = global_thread() / kWarpSize, boundaries = layout.tiles + 1;
  if (warp >= layout.batch * boundaries) return;
  const int element = warp / boundaries, index = warp % boundaries;
  const int at = index < layout.tiles ? index * kStride : layout.samples - 1;
  unsigned slot = 0;
  for (unsigned left = layout.rays; left > 1;) {
    const unsigned step = ceil_div(left, kWarpSize), own = lane_id() * step;
    const bool has_started = own < left && layout.run(element, slot + own).start <= at;
    const unsigned skipped = (31 - __clz(__ballot_sync(kFullMask, has_started) | 1)) * step;
    slot += skipped, left = min(step, left - skipped);
  }
  if (lane_id() == 0) write_boundary(layout, element, index, slot, layout.run(element, slot));
}

Layout describe(const Call& call, const Tensor& per_sample, const Tensor& plan, int groups) {
  const Tensor starts = call.input("starts");
  Layout layout = {};
  layout.starts = starts.as<int>();
  layout.counts = call.input("counts").as<int>();
  layout.order = call.input("order").as<int>();
  layout.batch = call.batch(), layout.size = per_sample.size();
  layout.value_bytes = per_sample.dtype == DType::kF64 ? 8 : 4;
  layout.samples = static_cast<int>(per_sample.dim(-1));
  layout.rays = starts ? static_cast<int>(starts.dim(-1)) : 1;
  layout.channel_groups = groups;
  if (!starts) {
    const int room = layout.samples % kItems ? kWindow - kItems : kWindow;
    layout.rays_per_tile = room / layout.samples;
    if (layout.rays_per_tile) return layout;
  }
  layout.tiles = (layout.samples - 1) / kStride + 1;
  layout.plan = plan.as<uint32_t>();
  layout.plan_words = plan ? plan.dim(-1) : 0;
  const int64_t per_tile = sizeof(Boundary) + kSavedValues * layout.value_bytes;
  require(layout.plan_words * 4 >= (layout.tiles + 1) * per_tile, "the plan is too small");
  return layout;
}

void take_lookback(Call& call, Layout& layout) {
  const int64_t slots = layout.batch * layout.channel_groups * layout.lookback_slots();
  const int64_t bytes = slots * kPostedValues * layout.value_bytes;
  layout.lookback = call.workspace.take<char>(bytes);
  layout.add_fill({layout.lookback, bytes, ~0u});
}

}  // namespace

Layout plan_tiles(Call& call, const Tensor& per_sample, std::initializer_list<Tensor> per_ray,
                  int channel_groups) {
  Layout layout = describe(call, per_sample, call.output("plan"), channel_groups);
  if (layout.rays_per_tile) return layout;
  layout.writes_plan = true;
  take_lookback(call, layout);
  for (const Tensor& result : per_ray) layout.add_fill({result.data, result.bytes(), 0});
  return layout;
}

Layout reuse_tiles(Call& call, const Tensor& per_sample, bool scans) {
  Layout layout = describe(call, per_sample, call.input("plan"), 1);
  if (scans && !layout.rays_per_tile) take_lookback(call, layout);
  return layout;
}

int64_t preparing_threads(const Layout& layout) {
  return std::max(layout.writes_plan ? layout.batch * layout.rays : 0, layout.filling_threads);
}

void launch_prepare(const Layout& layout, cudaStream_t stream) {
  const int64_t rays = layout.batch * layout.rays;
  const int64_t searching = layout.batch * (layout.tiles + 1) * kWarpSize;
  if (layout.writes_plan && rays > std::max<int64_t>(1 << 19, 4 * searching)) {
    const int64_t threads = std::max(searching, layout.filling_threads);
    return launch(prepare_by_search, {blocks_for(threads, kThreads), kThreads}, stream, layout);
  }
  launch(prepare_kernel, {blocks_for(preparing_threads(layout), kThreads), kThreads}, stream,
         layout);
}

}  // namespace jax_ext::rays
