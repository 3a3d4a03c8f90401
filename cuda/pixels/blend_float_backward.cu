// The gradients of the float blend, with one kernel for each step of blend_gradients.cuh, which
// defines the symbols.

#include "pixels/blend_gradients.cuh"

namespace jax_ext::pixels {
namespace {

using Pixels = Patches<1, 1>;

// Calls `fn(fine place, eighths)` for what doubling gives of coarse place `at` along one axis.
template <typename Fn>
__device__ void for_each_doubled(int at, int fine_size, bool wrap, Fn fn) {
  const int size = (fine_size + 1) / 2;
#pragma unroll
  for (int offset = -2; offset <= 2; ++offset) {
    const int place = wrap ? wrapped(2 * at + offset, 2 * size) : 2 * at + offset;
    int eighths = tap(offset);
    // An edge that does not wrap also stands in for the pixel beyond it.
    if (!wrap && at == 0 && offset == 0) eighths += tap(2);
    if (!wrap && at == size - 1 && offset >= 0) eighths += tap(offset - 2);
    if (place >= 0 && place < fine_size) fn(place, eighths);
  }
}

// Computes U = dR / W. The cotangent dR is the sum of `count` images for each frame.
template <typename Fine, typename Pixel, typename Real>
__global__ void __launch_bounds__(Pixels::kThreads)
    divide_cotangent(Fine fine, Stack<Pixel> parts, int count, Quads<Real> shares, Pixels pixels) {
  wait_for_previous_kernel();
  const auto [frame, y, x] = pixels.mine();
  if (y >= fine.extent().height || x >= fine.extent().width) return;
  Real total = 0;
  for (int k = 0; k < fine.count; ++k) total += sample_at(fine, frame, k, y, x).weight;
  Color<Real> sum = {};
  for (int k = 0; k < count; ++k) sum = sum + color_of<Real>(parts.row(frame * count + k, y)[x]);
  const Real scale = reciprocal(total);
  using Quad = Vec<Real, 4>;
  shares.row(frame, y)[x] =
      covers(total) ? Quad{scale * sum[0], scale * sum[1], scale * sum[2], scale} : Quad{};
}

// Computes E' = double^T(w U), on the coarser level.
template <typename Fine, typename Real>
__global__ void __launch_bounds__(Pixels::kThreads)
    transpose_doubling(Fine fine, Quads<Real> shares, Quads<Real> parts, Pixels pixels, bool wrap) {
  wait_for_previous_kernel();
  const Place at = pixels.mine();
  if (at.y >= parts.extent.height || at.x >= parts.extent.width) return;
  const int frame = at.image / fine.count, k = at.image % fine.count;
  Color<Real> sum = {};
  for_each_doubled(at.y, fine.extent().height, false, [&](int y, int down) {
    for_each_doubled(at.x, fine.extent().width, wrap, [&](int x, int across) {
      const Real weight = sample_at(fine, frame, k, y, x).weight * (Real(down * across) / 64);
      sum = sum + weight * color_of<Real>(shares.row(frame, y)[x]);
    });
  });
  parts.row(at.image, at.y)[at.x] = {sum[0], sum[1], sum[2], 0};
}

// double(G') at one pixel.
template <typename Real>
__device__ Color<Real> doubled_at(Quads<Real> coarse, int image, int y, int x,
                                  const Surround<Wide<Real>, 2>& surround) {
  Color<Real> sum = {};
#pragma unroll
  for (int row = 0; row < 3; ++row) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (row < y % 2 || i < x % 2) continue;
      const Real weight = Real(tap(2 * row - 2 - y % 2) * tap(2 * i - 2 - x % 2)) / 64;
      sum =
          sum + weight * color_of<Real>(coarse.row(image, surround.rows[row])[surround.columns[i]]);
    }
  }
  return sum;
}

// dG and dw. At the top of the pyramid, `coarse` and `coarse_gradients` have no data.
template <typename Fine, typename Real, typename Gradients>
__global__ void __launch_bounds__(Pixels::kThreads)
    level_gradients(Fine fine, Quads<Real> shares, Quads<Real> coarse, Quads<Real> coarse_gradients,
                    Gradients gradients, Pixels pixels, bool wrap) {
  wait_for_previous_kernel();
  const Place at = pixels.mine();
  if (at.y >= fine.extent().height || at.x >= fine.extent().width) return;
  const Surround<Wide<Real>, 2> surround(at.y, at.x, fine.extent().halved(), wrap);
  const Vec<Real, 4> stored = shares.row(at.image, at.y)[at.x];
  const Color<Real> share = color_of<Real>(stored);
  const auto along_band = [&](int image, Color<Real> band) {
    if (coarse.data) band = band - doubled_at(coarse, image, at.y, at.x, surround);
    return share[0] * band[0] + share[1] * band[1] + share[2] * band[2];
  };

  Real along_mix = 0;
  for (int k = 0; k < fine.count; ++k) {
    const Sample<Real> sample = sample_at(fine, at.image, k, at.y, at.x);
    along_mix += sample.weight * stored[3] * along_band(at.image * fine.count + k, sample.color);
  }
  for (int k = 0; k < fine.count; ++k) {
    const int image = at.image * fine.count + k;
    const Sample<Real> sample = sample_at(fine, at.image, k, at.y, at.x);
    Color<Real> color = sample.weight * share;
    Real weight = along_band(image, sample.color) - along_mix;
    if (coarse.data) {
      add_unhalved(coarse_gradients, {image, at.y, at.x}, fine.extent(), wrap, color, weight);
    }
    gradients.store(fine, {image, at.y, at.x}, color, weight, sample.solid);
  }
}

// Finds the `gradients` of `fine` from the cotangent of its blend, given as `count` parts. `coarse`
// points at the rest of its pyramid.
template <typename Real, typename Fine, typename Pixel, typename Gradients>
void pull_back(const Blender<Wide<Real>>& blender, const Fine& fine,
               const Level<Wide<Real>>* coarse, Stack<Pixel> cotangent, int count,
               const Gradients& gradients) {
  Call& call = blender.call;
  const Pixels pixels(fine.extent());
  const auto shares = take_stack<Vec<Real, 4>>(call.workspace, blender.frames, fine.extent());
  launch(divide_cotangent<Fine, Pixel, Real>, pixels.grid(blender.frames), call.stream, fine,
         cotangent, count, shares, pixels);

  Quads<Real> parts = {};
  if (coarse->images.data) {
    const int64_t images = blender.frames * fine.count;
    parts = take_stack<Vec<Real, 4>>(call.workspace, images, coarse->extent());
    const Pixels coarse_pixels(coarse->extent());
    launch(transpose_doubling<Fine, Real>, coarse_pixels.grid(images), call.stream, fine, shares,
           parts, coarse_pixels, blender.wrap);
    pull_back(blender, *coarse, coarse + 1, parts, fine.count, LevelGradients<Real>{parts});
  }
  launch(level_gradients<Fine, Real, Gradients>, pixels.grid(blender.frames), call.stream, fine,
         shares, coarse->images, parts, gradients, pixels, blender.wrap);
}

void blend_float_backward(Call& call) {
  if (call.text("strategy") == "fused") return fused_blend_backward(call);
  with_blend_buffers(call, [&](const auto& frames, auto cotangent, const auto& gradients) {
    const Blender<Wide<typename std::decay_t<decltype(frames)>::Real>> blender = {call};
    const auto pyramid = blender.build_pyramid(frames, /*keep_coverage=*/true);
    pull_back(blender, frames, pyramid.data(), cotangent, 1, gradients);
  });
}

JAX_EXT_HANDLER(blend_float_backward);

}  // namespace
}  // namespace jax_ext::pixels
