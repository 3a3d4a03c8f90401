// A whole multilayer perceptron in one kernel. Only its input and its output touch memory.
#include "fields/mlp_rows.cuh"

namespace jax_ext::fields {
namespace {

constexpr int kWarps = 4, kGroups = 2;

constexpr int blocks_per_multiprocessor(int tiles) { return tiles < kMostTiles ? 4 : 2; }

template <typename T, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarpSize, blocks_per_multiprocessor(kTiles))
    forward(const __grid_constant__ Network net, Matrix x, Matrix y, int64_t rows) {
  using Rows = RowRange<T, kGroups>;
  const int64_t stride = int64_t{gridDim.x} * kWarps * Rows::kRows;
  int64_t row = global_thread() / kWarpSize * Rows::kRows;
  Rows(row, rows).prefetch_from(x);
  wait_for_previous_kernel();
  for (; row < rows; row += stride) {
    const Rows own(row, rows);
    Rows(row + stride, rows).prefetch_from(x);
    Hidden<T, kTiles, kGroups> hidden;
    if (net.layers == 1) {
      own.load(x, 0, hidden.values);
    } else {
      hidden.template enter<false>(net, 0, [&](int tile, auto& to) { own.load(x, tile, to); });
      for (int layer = 1;; ++layer) {
        hidden.activate_all(net.activation, [](int, int, const ptx::Words&) {});
        if (layer == net.layers - 1) break;
        hidden.template advance<false>(net, layer);
      }
    }
    hidden.template leave<false>(net, net.layers - 1, own, y);
  }
}

void mlp(Call& call) {
  const Tensor y = call.output("y");
  const Network net = pack_network(call, y.dtype, false);
  const int64_t resident = multiprocessors() * blocks_per_multiprocessor(net.hidden_tiles);
  const int64_t needed = ceil_div(call.rows(), kWarps * kGroups * kTile);
  const dim3 blocks(std::min(needed, ceil_div(resident, call.batch())), call.batch());
  dispatch_network(net, y.dtype, [&](auto tag, auto tiles) {
    launch(forward<typename decltype(tag)::type, decltype(tiles)::value>,
           overlapping({blocks, kWarps * kWarpSize}), call.stream, net, Matrix(call.input("x")),
           Matrix(y), call.rows());
  });
}

JAX_EXT_HANDLER(mlp);

}  // namespace
}  // namespace jax_ext::fields
