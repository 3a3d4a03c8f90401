// Laying out a call's tiles on the host.
#include "rays/prepare.cuh"

namespace jax_ext::rays {
namespace {

__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ Layout layout) {
  let_next_kernel_start();
  prepare(layout);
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
  launch(prepare_kernel, {blocks_for(preparing_threads(layout), kThreads), kThreads}, stream,
         layout);
}

}  // namespace jax_ext::rays
