// A whole multilayer perceptron in one kernel. Only its input and its output touch memory.
#include "fields/mlp_rows.cuh"

namespace jax_ext::fields {
namespace {

constexpr int kGroups = 2;

// One block runs on each multiprocessor, with as many warps as the registers allow.
constexpr int most_warps(int tiles) { return tiles < kMostTiles ? 16 : 8; }

template <typename T, int kTiles>
__global__ void __launch_bounds__(most_warps(kTiles) * kWarpSize, 1)
    forward(const __grid_constant__ Network net, int staged, Matrix x, Matrix y, int64_t rows) {
  using Rows = RowRange<T, kGroups>;
  const int64_t stride = int64_t{gridDim.x} * most_warps(kTiles) * Rows::kRows;
  int64_t row = (int64_t{threadIdx.x / kWarpSize} * gridDim.x + blockIdx.x) * Rows::kRows;
  Rows(row, rows).prefetch_from(x);
  constexpr bool kAllStaged = kTiles < kMostTiles;  // at most 85 KiB, which every GPU has
  const Weights<kAllStaged> weights(net, staged);
  for (; row < rows; row += stride) {
    const Rows own(row, rows);
    Rows(row + stride, rows).prefetch_from(x);
    Hidden<T, kTiles, kGroups, kAllStaged> hidden;
    if (net.layers == 1) {
      own.load(x, 0, hidden.values);
    } else {
      hidden.template enter<false>(weights, 0, [&](int tile, auto& to) { own.load(x, tile, to); });
      for (int layer = 1;; ++layer) {
        hidden.activate_all(net.activation, [](int, int, const ptx::Words&) {});
        if (layer == net.layers - 1) break;
        hidden.template advance<false>(weights, layer);
      }
    }
    hidden.template leave<false>(weights, net.layers - 1, own, y);
  }
}

void mlp(Call& call) {
  const Tensor y = call.output("y");
  const Network net = pack_network(call, y.dtype, false);
  const int staged = net.units_within(shared_memory_limit());
  const int64_t needed = ceil_div(call.rows(), 4 * kGroups * kTile);  // a warp for each scheduler
  const dim3 blocks(std::clamp<int64_t>(multiprocessors() / call.batch(), 1, needed), call.batch());
  const Grid grid = {blocks, dim3(most_warps(net.hidden_tiles) * kWarpSize),
                     staged * sizeof(ptx::Words)};
  dispatch_network(net, y.dtype, [&](auto tag, auto tiles) {
    launch(forward<typename decltype(tag)::type, decltype(tiles)::value>, overlapping(grid),
           call.stream, net, staged, Matrix(call.input("x")), Matrix(y), call.rows());
  });
}

JAX_EXT_HANDLER(mlp);

}  // namespace
}  // namespace jax_ext::fields
