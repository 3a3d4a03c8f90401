// The convolution as an implicit GEMM that gathers its rows. With the route reversed and the weight
// transposed, it also computes the gradient of the features. route.cuh defines the terms.
//
// A block owns a run of places and a tile of output channels, and visits only the taps that at
// least one of its places uses.
#include "sparse/conv_steps.cuh"

namespace jax_ext::sparse {
namespace {

// The kernels that fit the call's sizes or the GPU more closely than the tilings below do.
bool try_fitted(Call& call) {
  if (!may_use(call, "fitted")) return false;
#ifdef JAX_EXT_SM90A
  if (try_whole_rows_conv(call) || try_wgmma_conv(call)) return true;
#endif
  return try_split_conv(call) || try_stem_conv(call) || try_narrow_conv(call);
}

template <typename T>
void run_on_tensor_cores(Call& call) {
  if (try_fitted(call)) return;
  const auto [inputs, outputs] = channels_of(call);
  if (inputs <= kChunkVectors * kPerVector<T>) {
    if (outputs <= 16) return run<Tiling<TensorSums<T, 16>, 1, 3, 7>>(call);
    if (outputs <= 32) return run<Tiling<TensorSums<T, 32>, 1, 3, 6>>(call);
    if (outputs <= 64) return run<Tiling<TensorSums<T, 64>, 1, 3, 4>>(call);
    return run<Tiling<TensorSums<T, 128>, 1, 3, 3>>(call);
  }
  if (outputs <= 32) return run<Tiling<TensorSums<T, 32>, 2, 2, 5>>(call);
  if (outputs <= 64) return run<Tiling<TensorSums<T, 64>, 2, 2, 4>>(call);
  run<Tiling<TensorSums<T, 128>, 2, 2, 3>>(call);
}

template <typename T>
void run_exactly(Call& call) {
  if (channels_of(call).second <= 32) return run<Tiling<ExactSums<T, 32>, 1, 2, 3>>(call);
  run<Tiling<ExactSums<T, 64>, 1, 2, sizeof(T) == 8 ? 2 : 3>>(call);
}

void sparse_conv(Call& call) {
  if (try_im2col_conv(call) || try_patch_conv(call) || try_thin_conv(call, false)) return;
  dispatch_float(call.input("weight").dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) >= 4) {
      if (sizeof(T) == 8 || call.flag("exact")) return run_exactly<T>(call);
    }
    if constexpr (sizeof(T) <= 4) run_on_tensor_cores<T>(call);
  });
}
JAX_EXT_HANDLER(sparse_conv);

}  // namespace
}  // namespace jax_ext::sparse
