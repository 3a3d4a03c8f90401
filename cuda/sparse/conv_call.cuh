// Reading a call of the convolution, and the kernels that its handlers choose among.
#pragma once

#include "common/dtypes.cuh"
#include "sparse/route.cuh"

namespace jax_ext::sparse {

// The channels of a convolution's features and of its result.
inline std::pair<int, int> channels_of(const Call& call) {
  return {call.input("features").dim(-1), call.output("out").dim(-1)};
}

// Over all the samples of a call.
inline int64_t places_of(const Call& call) { return call.batch() * call.rows() * Route(call).rows; }
inline int64_t groups_of(const Call& call) {
  return call.batch() * call.rows() * mask_groups(Route(call).rows);
}

// Whether float32 operands must be multiplied in full, which rules out the tensor cores.
inline bool forbids_tf32(const Call& call) {
  return call.input("features").dtype == DType::kF32 && call.flag("exact");
}

// For the kernels that use no tensor cores.
struct LayerSizes {
  int sources;  // rows of features in a sample
  int inputs, outputs;
  unsigned samples;  // that share a weight

  LayerSizes(const Call& call, const Tensor& out)
      : sources(call.input("features").dim(-2)),
        inputs(call.input("features").dim(-1)),
        outputs(out.dim(-1)),
        samples(call.rows()) {}
};

// The gradient of the features reads the weight transposed, and maybe with its taps reversed.
struct Orientation {
  unsigned taps = 0;
  bool is_flipped = false, is_transposed = false;

  Orientation() = default;
  explicit Orientation(const Call& call) : taps(call.input("weight").dim(-3)) {
    const std::string_view name = call.text("orientation");
    is_flipped = name.find('F') != name.npos, is_transposed = name.find('T') != name.npos;
  }
};

// For the kernels that widen their operands to float32. Calls `fn(Tag<T>{})` and returns
// true, unless the call has float64 or asks for the plain kernels.
template <typename Fn>
bool try_in_float32(Call& call, Fn fn) {
  const DType dtype = call.input("features").dtype;
  if (!may_use(call, "fitted") || dtype == DType::kF64) return false;
  dtype == DType::kF32 ? fn(Tag<float>{}) : dispatch_half(dtype, fn);
  return true;
}

// Each of these runs the call if it suits its kernel, and returns whether it did.
bool try_thin_conv(Call& call, bool is_depthwise);  // thin.cu
bool try_im2col_conv(Call& call);                   // conv_im2col.cu
bool try_patch_conv(Call& call);                    // conv_patches.cu
bool try_whole_rows_conv(Call& call);               // conv_rows_sm90a.cu
bool try_wgmma_conv(Call& call);                    // conv_sm90a.cu
bool try_split_conv(Call& call);                    // conv_split.cu
bool try_stem_conv(Call& call);                     // conv_stem.cu
bool try_narrow_conv(Call& call);                   // conv_narrow.cu
bool try_thin_weight_gradient(Call& call);          // thin.cu
bool try_wgmma_weight_gradient(Call& call);         // weight_gradient_sm90a.cu

}  // namespace jax_ext::sparse
