// Multi-band blending of float images.

#include "pixels/float_frames.cuh"

namespace jax_ext::pixels {
namespace {

template <typename T, typename Stored>
struct FloatResult {
  using Pixel = Stored;
  Stack<Pixel> frames;

  static __device__ Pixel encode(const Color<Acc<T>>& color, bool covered) {
    using Pixel = Vec<Acc<T>, 4>;
    return cast_vec<T>(covered ? Pixel{color[0], color[1], color[2], 1} : Pixel{});
  }
};

void blend_float(Call& call) {
  const Tensor blended = call.output("blended");
  dispatch_pixels({call.input("images"), blended}, [&](auto tag, auto pixel) {
    using T = typename decltype(tag)::type;
    using Pixel = typename decltype(pixel)::type;
    const FloatResult<T, Pixel> result = {stack_of<Pixel>(blended, -2)};
    Blender<Wide<Acc<T>>>{call}.blend(FloatFrames<T, Pixel>(call), result);
  });
}

JAX_EXT_HANDLER(blend_float);

}  // namespace
}  // namespace jax_ext::pixels
