// Multi-band blending of float images.

#include "pixels/float_frames.cuh"

namespace jax_ext {
namespace {

template <typename T>
struct FloatResult {
  using Pixel = Vec<T, 4>;
  Stack<Pixel> frames;

  static __device__ Pixel encode(const Color<Acc<T>>& color, bool covered) {
    using Pixel = Vec<Acc<T>, 4>;
    return cast_vec<T>(covered ? Pixel{color[0], color[1], color[2], 1} : Pixel{});
  }
};

void blend_float(Call& call) {
  dispatch_float(call.input("images").dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const FloatResult<T> result = {stack_of<Vec<T, 4>>(call.output("blended"), -2)};
    Blender<Wide<Acc<T>>>{call}.blend(FloatFrames<T>(call), result);
  });
}

JAX_EXT_HANDLER(blend_float);

}  // namespace
}  // namespace jax_ext
