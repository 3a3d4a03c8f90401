// The multiresolution hash encoding, or its partial derivatives along the axes of the position.
//
// Two neighbouring lanes share a point and a level, and take the cell's low and high side in x. The
// hash leaves x unscrambled, so their rows mostly lie in one 32-byte sector, and the memory system
// sees one request for the two.
#include "fields/hash_grid.cuh"

namespace jax_ext::fields {
namespace {

constexpr int kTurns = 4;       // the most points that a thread takes
constexpr int kGroupWidth = 8;  // columns of the encoding: one sector in float32

// Without `kGeneral`, it gives only the plain, linear encoding.
template <typename T, int D, int V, bool kGeneral>
__global__ void __launch_bounds__(kThreads)
    interpolate(const __grid_constant__ Layout layout, const T* __restrict__ table,
                Points<Acc<T>, D> points, Acc<T>* __restrict__ encoded) {
  using P = Acc<T>;
  constexpr int kCorners = 1 << (D - 1);  // on this thread's side in x
  const int side = threadIdx.x & 1, pairs = kThreads / 2 >> layout.group_bits;
  const Slot<V> slot(layout, blockIdx.x / 2, blockIdx.x % 2, threadIdx.x >> 1);
  const int terms = kGeneral ? layout.terms : 1;
  table += slot.table_offset;
  encoded += slot.table * points.count * terms * layout.width();
  for (int turn = 0; turn < kTurns && turn * pairs < layout.points_per_block; ++turn) {
    const unsigned place =
        slot.first_point + turn * pairs + (threadIdx.x >> (1 + layout.group_bits));
    const bool active = slot.exists && place < points.count;
    const Point<P, D> point = points.at(slot.table, active ? place : 0);
    const Cell<P, D> cell(point.position, slot.resolution);

    Vec<T, V> corners[kCorners] = {};
    if (active) {
#pragma unroll
      for (int c = 0; c < kCorners; ++c) {
        unsigned parts[D];
#pragma unroll
        for (int axis = 0; axis < D; ++axis) {
          parts[axis] = slot.part(axis, cell.low[axis] + ((2 * c + side) >> axis & 1));
        }
        const int64_t row = slot.row(layout, parts);
        corners[c] = load_vec<V>(table + row * layout.features);
      }
    }
    for (int term = 0; term < terms; ++term) {
      const int derivative = kGeneral ? layout.derivatives[term] : 0;
      Vec<P, V> sum = {};
#pragma unroll
      for (int c = 0; c < kCorners; ++c) {
        P weight = 1;
#pragma unroll
        for (int axis = 0; axis < D; ++axis) {
          weight *=
              cell.factor(kGeneral && layout.smooth, derivative, axis, (2 * c + side) >> axis & 1);
        }
#pragma unroll
        for (int f = 0; f < V; ++f) sum[f] += weight * static_cast<P>(corners[c][f]);
      }
#pragma unroll
      for (int f = 0; f < V; ++f) {
        sum[f] += __shfl_xor_sync(kFullMask, sum[f], 1);
        if (!cell.is_number) sum[f] = 0;
      }
      if (active && side == 0) {
        store_vec(encoded + (int64_t{point.index} * terms + term) * layout.width() + slot.column,
                  sum);
      }
    }
  }
}

void hash_encode(Call& call) {
  const Tensor table = call.input("table"), positions = call.input("positions");
  const Tensor encoded = call.output("encoded");
  dispatch_float(table.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    dispatch_shape<4>(positions.dim(-1), table, encoded, [&](auto d, auto v) {
      constexpr int D = decltype(d)::value, V = decltype(v)::value;
      const int group_bits = bits_for(std::min<int>(kGroupWidth, encoded.dim(-1)) / V) - 1;
      const int turns = encoded.size() / V <= 1 << 17 ? 1 : kTurns;  // few threads would only wait
      const Layout layout =
          make_layout(call, table, V, group_bits, (kThreads / 2 >> group_bits) * turns);
      launch(layout.is_general() ? interpolate<T, D, V, true> : interpolate<T, D, V, false>,
             {layout.blocks(call.batch(), 2), kThreads}, call.stream, layout, table.as<T>(),
             points_of<Acc<T>, D>(call), encoded.as<Acc<T>>());
    });
  });
}

JAX_EXT_HANDLER(hash_encode);

}  // namespace
}  // namespace jax_ext::fields
