// The convolution in tiles of 48, 80, 96 and 112 columns, between those of conv.cu.
//
// Widths such as 72, 96 and 160 would leave much of a tile of 128 columns empty, and of a step of
// 64 channels. These tilings take 32 channels in a step.
#include "sparse/conv_steps.cuh"

namespace jax_ext::sparse {

bool try_narrow_conv(Call& call) {
  const Tensor weight = call.input("weight");
  const auto [inputs, outputs] = std::pair<int64_t, int64_t>(channels_of(call));
  if (weight.item_bytes() != 2 || inputs <= 32 || outputs <= 32) return false;
  if (!aligned({call.input("features"), call.output("out")})) return false;

  // Use no more tiles than conv.cu would, since each tile gathers the rows again.
  const int64_t tiles = ceil_div(outputs, 128), columns = ceil_div(outputs, 16 * tiles) * 16;
  if (columns % 64 == 0) return false;
  // Shorter steps need more barriers, so use them only if they save an eighth of the products.
  const int64_t products = ceil_div(inputs, 32) * 32 * columns;
  if (8 * products > 7 * ceil_div(inputs, 64) * 64 * ceil_div(columns, 64) * 64) return false;

  dispatch_half(weight.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (columns == 48) return run<Tiling<TensorSums<T, 48>, 1, 3, 5>, false>(call);
    if (columns == 80) return run<Tiling<TensorSums<T, 80>, 1, 3, 3>, false>(call);
    if (columns == 96) return run<Tiling<TensorSums<T, 96>, 1, 3, 3>, false>(call);
    run<Tiling<TensorSums<T, 112>, 1, 3, 3>, false>(call);
  });
  return true;
}

}  // namespace jax_ext::sparse
