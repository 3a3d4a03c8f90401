// Planning the tiles of tiles.cuh.
#include "rays/tiles.cuh"

namespace jax_ext::rays {
namespace {

constexpr int kPlanThreads = 256;
constexpr int kMaxFills = 5;

// Buffers to set to one repeated byte. One launch does these and the plan, as launches are most of
// the time of a small batch.
struct Fills {
  void* data[kMaxFills];
  int64_t bytes[kMaxFills];
  uint32_t word[kMaxFills];
};

// The last slot whose ray starts at or before `sample`, or 0. A warp probes 32 slots at a time.
__device__ int find_slot(const Layout& layout, int64_t element, int sample) {
  int low = 0;
  for (int count = layout.rays; count > 1;) {
    const int step = (count - 1) / kWarpSize + 1, offset = lane_id() * step;
    const bool before = offset < count && layout.run(element, low + offset).start <= sample;
    const int skipped = (31 - __clz(__ballot_sync(kFullMask, before) | 1)) * step;
    low += skipped;
    count = min(step, count - skipped);
  }
  return low;
}

__device__ Boundary find_boundary(const Layout& layout, int64_t element, int index) {
  const int at = static_cast<int>(min(int64_t{index} * kStride, int64_t{layout.samples}));
  const int slot = find_slot(layout, element, min(at, layout.samples - 1));
  const Run run = layout.run(element, slot);
  if (at < run.start || at >= run.end) return {at, slot, index, index - 1};
  if (at - run.start <= kMaxShift) return {run.start, slot, index, index - 1};
  return {at, slot, (run.start + kMaxShift) / kStride, (run.end - 1) / kStride};
}

__global__ void __launch_bounds__(kPlanThreads) plan_kernel(Layout layout, Fills fills) {
  const int64_t threads = int64_t{gridDim.x} * kPlanThreads, warp = global_thread() / kWarpSize;
#pragma unroll
  for (int k = 0; k < kMaxFills; ++k) {
    const int64_t words = fills.bytes[k] / 4;
    auto* data = static_cast<uint32_t*>(fills.data[k]);
    for (int64_t i = global_thread(); i < words; i += threads) data[i] = fills.word[k];
    if (global_thread() == 0 && fills.bytes[k] % 4) {
      *reinterpret_cast<uint16_t*>(data + words) = static_cast<uint16_t>(fills.word[k]);
    }
  }
  const int64_t element = warp / (layout.tiles + 1);
  if (element >= layout.batch) return;
  const int index = warp % (layout.tiles + 1);
  const Boundary boundary = find_boundary(layout, element, index);
  if (lane_id() == 0) layout.boundaries(element)[index] = boundary;
  // The rest of the plan is a result too, which XLA may copy, so it is not left undefined.
  const int64_t used = (layout.tiles + 1) * int64_t{sizeof(Boundary) / 4};
  for (int64_t i = used + index * kWarpSize + lane_id(); i < layout.plan_words; i += used * 8) {
    layout.plan[element * layout.plan_words + i] = 0;
  }
}

int64_t value_bytes(const Tensor& per_sample) { return per_sample.dtype == DType::kF64 ? 8 : 4; }

Layout describe(const Call& call, const Tensor& per_sample, const Tensor& plan, int groups) {
  const Tensor starts = call.input("starts");
  Layout layout = {};
  layout.starts = starts.as<int>();
  layout.counts = call.input("counts").as<int>();
  layout.order = call.input("order").as<int>();
  layout.batch = call.batch();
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
  const int64_t per_tile = sizeof(Boundary) + kSavedValues * value_bytes(per_sample);
  require(layout.plan_words * 4 >= (layout.tiles + 1) * per_tile, "the plan is too small");
  return layout;
}

// Returns its size in bytes.
int64_t take_board(Call& call, Layout& layout, const Tensor& per_sample) {
  const int64_t slots = layout.batch * layout.channel_groups * layout.board_slots();
  const int64_t bytes = slots * kPostedValues * value_bytes(per_sample);
  layout.board = call.workspace.take<char>(bytes);
  return bytes;
}

}  // namespace

Layout plan_tiles(Call& call, const Tensor& per_sample, std::initializer_list<Tensor> per_ray,
                  int channel_groups) {
  Layout layout = describe(call, per_sample, call.output("plan"), channel_groups);
  if (layout.rays_per_tile) return layout;

  Fills fills = {};
  int64_t most = fills.bytes[0] = take_board(call, layout, per_sample);
  fills.data[0] = layout.board, fills.word[0] = ~0u;
  int k = 1;
  for (const Tensor& result : per_ray) {
    fills.data[k] = result.data, fills.bytes[k++] = result.bytes();
    most = std::max(most, result.bytes());
  }
  const int64_t threads = std::max(layout.batch * (layout.tiles + 1) * kWarpSize, most / 16);
  launch(plan_kernel, {blocks_for(threads, kPlanThreads), kPlanThreads}, call.stream, layout, fills);
  return layout;
}

Layout reuse_tiles(Call& call, const Tensor& per_sample, bool scans) {
  Layout layout = describe(call, per_sample, call.input("plan"), 1);
  if (scans && !layout.rays_per_tile) {
    const int64_t bytes = take_board(call, layout, per_sample);
    fill_bytes(layout.board, 0xff, bytes, call.stream);
  }
  return layout;
}

}  // namespace jax_ext::rays
