// The multiresolution hash encoding, or its partial derivatives along the axes of the position.
#include "rays/hash_grid.cuh"

namespace jax_ext {
namespace {

using namespace hash_grid;

constexpr int kPointsPerThread = 4;
constexpr int kGroupWidth = 8;  // columns of the encoding: one sector in float32

template <typename T, int D, int V, bool kDifferentiated>
__global__ void __launch_bounds__(kThreads)
    interpolate(const __grid_constant__ Layout layout, const T* __restrict__ table,
                const Acc<T>* __restrict__ positions, Acc<T>* __restrict__ encoded) {
  using P = Acc<T>;
  constexpr int kCorners = Cell<P, D>::kCorners;
  const Slot<V> slot(layout);
  const int terms = kDifferentiated ? layout.terms : 1;
  table += slot.table_offset;
  for (int turn = 0; turn < layout.points_per_thread; ++turn) {
    const int64_t own = slot.block_point + turn * layout.pairs_per_slot() + slot.pair;
    const bool active = slot.exists && own < layout.points;
    const int64_t point = slot.batch_point + (active ? own : 0);
    const Cell<P, D> cell(positions + point * D, slot.resolution);

    Vec<T, V> corners[kCorners] = {};
    if (active) {
#pragma unroll
      for (int c = 0; c < kCorners; ++c) {
        const int64_t row = cell.row(layout, slot.resolution, slot.side, c);
        corners[c] = load_vec<V>(table + row * layout.features);
      }
    }
    for (int term = 0; term < terms; ++term) {
      Vec<P, V> sum = {};
#pragma unroll
      for (int c = 0; c < kCorners; ++c) {
        const P weight = cell.weight(kDifferentiated ? layout.derivatives[term] : 0, slot.side, c);
#pragma unroll
        for (int f = 0; f < V; ++f) sum[f] += weight * static_cast<P>(corners[c][f]);
      }
#pragma unroll
      for (int f = 0; f < V; ++f) {
        sum[f] += __shfl_xor_sync(kFullMask, sum[f], 1);
        if (!cell.is_number) sum[f] = 0;
      }
      if (active && slot.side == 0) {
        store_vec(encoded + (point * terms + term) * layout.width() + slot.column, sum);
      }
    }
  }
}

void hash_encode(Call& call) {
  const Tensor table = call.input("table"), positions = call.input("positions");
  dispatch_float(table.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    dispatch_shape(positions.dim(-1), table.dim(-1), [&](auto d, auto v) {
      constexpr int D = decltype(d)::value, V = decltype(v)::value;
      const Layout layout =
          make_layout(call, table, V, tune("HFG", kGroupWidth), tune("HFP", kPointsPerThread));
      launch(layout.derivatives[0] ? interpolate<T, D, V, true> : interpolate<T, D, V, false>,
             grid_for(layout, call.batch()), call.stream, layout, table.as<T>(),
             positions.as<Acc<T>>(), call.output("encoded").as<Acc<T>>());
    });
  });
}

JAX_EXT_HANDLER(hash_encode);

}  // namespace
}  // namespace jax_ext
