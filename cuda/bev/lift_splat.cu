// The forward pass of lift-splat: pooling depth * context into cells without storing the product.
// There are two methods: a segmented sum over points sorted by cell, and sums down image columns.
#include "bev/strip.cuh"
#include "common/runs.cuh"

namespace jax_ext::bev {
namespace {

// The segmented sum over each cell's sorted points. Each product is formed as it is read.
template <typename T, int V>
struct Splat : Summing<T, V> {
  using State = typename Summing<T, V>::State;
  using Loaded = Vec<T, V>;
  struct alignas(8) Item {
    Acc<T> weight;
    int pixel;
  };
  Frustum frustum;
  const T* depth;
  const T* context;
  T* pooled;

  __device__ Item stage(int point) const {
    return {static_cast<Acc<T>>(depth[point]), frustum.pixel_of(point)};
  }
  __device__ Loaded load(const Item& item, int64_t piece) const {
    return load_vec<V>(context + item.pixel * frustum.channels + piece * V);
  }
  __device__ void add(State& state, const Loaded& values, const Item& item) const {
#pragma unroll
    for (int i = 0; i < V; ++i) state[i] += item.weight * static_cast<Acc<T>>(values[i]);
  }
  __device__ void store(int cell, int64_t piece, const State& state) const {
    store_vec(pooled + cell * frustum.channels + piece * V, cast_vec<T>(state));
  }
};

template <typename T>
void splat_runs(Call& call, const Frustum& frustum) {
  const Runs runs = find_runs(call);
  const Tensor context = call.input("context"), pooled = call.output("pooled");
  dispatch_vector<kWidest<T>>(frustum.channels, {context, pooled}, [&](auto v) {
    const Splat<T, v> op{{}, frustum, call.input("depth").as<T>(), context.as<T>(), pooled.as<T>()};
    reduce_runs(runs, frustum.channels / v, op, call);
  });
}

// A group of threads keeps a strip's context rows in registers, and sums them at several depths.
constexpr int kStripDepths = 16;  // that one block covers
constexpr int kStripPoints = kStripDepths * kStripRows;
constexpr int kStripStride = kStripPoints + 4;  // in shared memory, to spread the banks
constexpr int kStripThreads = 128;
constexpr int kMostStrips = 16;  // in a block, which bounds its shared memory

constexpr int kSeveral = -2;

// The one cell that all kept points of a strip fall in, kNoKey if none is kept, or else kSeveral.
__device__ int shared_cell(const Vec<int, kStripRows>& cells) {
  int highest = kNoKey;
  unsigned lowest = unsigned(kNoKey);
#pragma unroll
  for (int row = 0; row < kStripRows; ++row) {
    highest = max(highest, cells[row]);
    lowest = min(lowest, static_cast<unsigned>(cells[row]));
  }
  return static_cast<unsigned>(highest) == lowest ? highest : kSeveral;
}

template <typename T, typename Pieces>
__global__ void __launch_bounds__(kStripThreads, sizeof(T) < 8 ? 4 : 1)
    splat_strips(Ids ids, Frustum frustum, RowLayout layout, Pieces pieces, const T* depth,
                 const T* context, Acc<T>* pooled) {
  using A = Acc<T>;
  const RowPlace at(layout);
  const unsigned parts = ceil_div(frustum.depths, kStripDepths);
  const int first_depth = static_cast<unsigned>(at.tile) % parts * kStripDepths;
  const int64_t first_strip = static_cast<unsigned>(at.tile) / parts * int64_t{layout.groups};
  A* weights = dynamic_shared<A>();
  int* cells = reinterpret_cast<int*>(weights + layout.groups * kStripStride);

  const Strip strip(frustum, first_strip + at.group, frustum.images);
  Vec<T, Pieces::kValues> rows[kStripRows] = {};
#pragma unroll
  for (int row = 0; row < kStripRows; ++row) {
    if (!at.active || row >= strip.rows) continue;
    rows[row] = pieces.load(context, strip.place(frustum, strip.plane, row), at.piece);
  }

  // For staging, adjacent threads take adjacent strips.
  const int slot = threadIdx.x % layout.groups;
  const Strip staged(frustum, first_strip + slot, frustum.images);
  constexpr int kTogether = 13;  // points that a thread has in flight
#pragma unroll 1
  for (int first = threadIdx.x / layout.groups; first < kStripPoints;
       first += kTogether * layout.lanes) {
    int found[kTogether];
    T depths[kTogether];
    unsigned inside = 0;
#pragma unroll
    for (int k = 0; k < kTogether; ++k) {
      const unsigned i = first + k * layout.lanes;
      const int step = first_depth + i / kStripRows, row = i % kStripRows;
      inside |= (i < kStripPoints && step < frustum.depths && row < staged.rows) << k;
      const int point =
          inside >> k & 1 ? staged.place(frustum, staged.plane * frustum.depths + step, row) : 0;
      found[k] = __ldg(ids.values + point), depths[k] = __ldg(depth + point);
    }
#pragma unroll
    for (int k = 0; k < kTogether; ++k) {
      if (!(inside >> k & 1) || static_cast<unsigned>(found[k]) >= ids.segments) found[k] = kNoKey;
    }
#pragma unroll
    for (int k = 0; k < kTogether; ++k) {
      // Past the end, a thread writes its first point again, so that no load waits for a branch.
      const bool exists = first + k * layout.lanes < kStripPoints;
      const int i = slot * kStripStride + first + (exists ? k * layout.lanes : 0);
      weights[i] = static_cast<A>(exists ? depths[k] : depths[0]);
      cells[i] = exists ? found[k] : found[0];
    }
  }
  __syncthreads();
  if (!at.active || strip.rows == 0) return;

  const int element = ids.element_of(strip.place(frustum, strip.plane * frustum.depths, 0));
  CellSum<A, Pieces> sum = {pieces, pooled + int64_t{element} * ids.segments * frustum.channels,
                            at.piece};
#pragma unroll 1
  for (int first = at.group * kStripStride; first < at.group * kStripStride + kStripPoints;
       first += kStripRows) {
    const auto cell = load_vec<kStripRows>(cells + first);
    const auto weight = load_vec<kStripRows>(weights + first);
    const auto add = [&](int row) {
      if (cell[row] != kNoKey) sum.add(weight[row], rows[row]);
    };
    const int shared = shared_cell(cell);
    if (shared == kNoKey) continue;
    if (shared != kSeveral) {  // the usual case, which needs no more branches
      if (shared != sum.cell) sum.move_to(shared);
#pragma unroll
      for (int row = 0; row < kStripRows; ++row) add(row);
      continue;
    }
#pragma unroll
    for (int row = 0; row < kStripRows; ++row) {
      if (cell[row] != kNoKey && cell[row] != sum.cell) sum.move_to(cell[row]);
      add(row);
    }
  }
  sum.move_to(kNoKey);
}

template <typename T>
void splat_columns(Call& call, const Frustum& frustum) {
  const int64_t strips = count_strips(frustum, frustum.images);
  const Tensor context = call.input("context"), pooled = call.output("pooled");
  with_accumulators<T>(call, pooled, 0, [&](Acc<T>* sums) {
    dispatch_pieces<kAddedAtOnce<T>>(frustum.channels, {context, pooled}, [&](auto pieces) {
      RowLayout layout(pieces.count, kStripThreads, kWarpSize);
      layout.groups = std::min(layout.groups, kMostStrips);
      const Grid grid{
          layout.blocks(ceil_div(strips, layout.groups) * ceil_div(frustum.depths, kStripDepths)),
          dim3(layout.groups * layout.lanes),
          layout.groups * kStripStride * (sizeof(Acc<T>) + sizeof(int))};
      launch(splat_strips<T, decltype(pieces)>, grid, call.stream, read_ids(call), frustum, layout,
             pieces, call.input("depth").as<T>(), context.as<T>(), sums);
    });
  });
}

void lift_splat(Call& call) {
  const Frustum frustum(call);
  const bool by_columns = call.text("strategy") == "columns";
  if (by_columns && try_narrow_splat(call)) return;
  dispatch_float(call.input("depth").dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    by_columns ? splat_columns<T>(call, frustum) : splat_runs<T>(call, frustum);
  });
}
JAX_EXT_HANDLER(lift_splat);

}  // namespace
}  // namespace jax_ext::bev
