#include "fields/mlp_network.h"

namespace jax_ext::fields {
namespace {

// A block packs one tile, and each of its four warps one word of every lane.
template <typename T>
__global__ void pack_tiles(const __grid_constant__ Network net,
                           const __grid_constant__ Parameters given) {
  let_next_kernel_start();
  int layer = 0;
  while (blockIdx.x >= net.first_weight[layer + 1]) ++layer;
  const int inputs = net.widths[layer], outputs = net.widths[layer + 1];
  const int tile = blockIdx.x - net.first_weight[layer];
  const int in_tile = tile / net.tiles[layer + 1], out_tile = tile % net.tiles[layer + 1];
  const auto weight = [&](int row, int column) {
    const int64_t i = in_tile * kTile + row, o = out_tile * kTile + column;
    const int64_t at = (int64_t{blockIdx.y} * inputs + i) * outputs + o;
    return i < inputs && o < outputs ? given.weights[layer].get<T>(at) : 0.0f;
  };

  const int word = threadIdx.x / kWarpSize, half = word / 2, q = lane_id() % 4;
  const int k = 4 * q + word % 2 * 2, n = column_at(8 * half + lane_id() / 4);
  ptx::Words* packed = net.packed + int64_t{blockIdx.y} * net.units;
  packed[net.weight_unit(layer, false) + tile * kWarpSize + lane_id()][word] =
      ptx::pack<T>(weight(k, n), weight(k + 1, n));
  if (net.units > net.weight_unit(0, true)) {
    const int mirrored = out_tile * net.tiles[layer] + in_tile;
    packed[net.weight_unit(layer, true) + mirrored * kWarpSize + lane_id()][word] =
        ptx::pack<T>(weight(n, k), weight(n, k + 1));
  }

  if (in_tile == 0 && word % 2 == 0 && lane_id() < 4) {
    const auto bias = [&](int o) {
      const bool present = given.biases[layer].data && o < outputs;
      return present ? given.biases[layer].get<T>(int64_t{blockIdx.y} * outputs + o) : 0.0f;
    };
    const int o = out_tile * kTile + 4 * q + 2 * half;
    auto* biases = reinterpret_cast<Vec<float, 4>*>(packed + net.bias_unit(layer));
    biases[8 * out_tile + 4 * half + q] = {{bias(o), bias(o + 1), bias(o), bias(o + 1)}};
  }
}

Activation activation_named(std::string_view name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "softplus") return Activation::kSoftplus;
  if (name == "silu") return Activation::kSilu;
  require(name == "sine", "the activation is unknown");
  return Activation::kSine;
}

}  // namespace

Network pack_network(Call& call, DType dtype, bool with_transposed) {
  const Parameters given([&](const std::string& name) { return call.input(name); });
  Network net = {};
  net.activation = activation_named(call.text("activation"));
  net.widths[0] = call.input("x").dim(-1);
  while (net.layers < kMostLayers && given.weights[net.layers].data) {
    net.widths[net.layers + 1] = given.weights[net.layers].width;
    net.with_biases |= given.biases[net.layers].data != nullptr;
    ++net.layers;
  }
  require(*std::max_element(net.widths, net.widths + net.layers + 1) <= kMostTiles * kTile,
          "a layer is wider than 128");
  const int outer = net.layers > 1;  // widths at each end that are not padded
  const int hidden = *std::max_element(net.widths + outer, net.widths + net.layers + 1 - outer);
  net.hidden_tiles = hidden <= 2 * kTile ? 2 : hidden <= 4 * kTile ? 4 : kMostTiles;
  for (int i = 0; i <= net.layers; ++i) {
    const bool padded = i >= outer && i <= net.layers - outer;
    net.tiles[i] = padded ? net.hidden_tiles : ceil_div(net.widths[i], kTile);
  }
  require(call.batch() < 1 << 16, "a batch can hold at most 65,535 different networks");
  for (int layer = 0; layer < net.layers; ++layer) {
    net.first_weight[layer + 1] = net.first_weight[layer] + net.tiles[layer] * net.tiles[layer + 1];
    net.first_bias[layer + 1] = net.first_bias[layer] + net.tiles[layer + 1];
  }

  const int tiles = net.weight_tiles = net.first_weight[net.layers];
  net.bias_units = net.bias_unit(net.layers);
  net.units = net.weight_unit(net.layers, with_transposed);
  net.packed = call.workspace.take<ptx::Words>(call.batch() * net.units);
  dispatch_half(dtype, [&](auto tag) {
    launch(pack_tiles<typename decltype(tag)::type>, {dim3(tiles, call.batch()), 4 * kWarpSize},
           call.stream, net, given);
  });
  return net;
}

}  // namespace jax_ext::fields
