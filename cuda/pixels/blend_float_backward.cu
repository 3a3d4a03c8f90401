// The gradients of the float blend. Every sum is a gather, so the bits are the same on every run.
//
// With G_k image k at some level, w_k its weight, W their total and ' the next coarser level,
//   R = sum_k w_k B_k / W + double(R'),  B_k = G_k - double(G_k').
// Going down, each level finds U = dR / W and E_k' = double^T(w_k U); then dR' = sum_k E_k'.
// Coming back up, each level finds
//   dG_k = w_k U - E_k + halve^T(dG_k' / coverage_k'),
//   dw_k = U . (B_k - sum_j w_j B_j / W) + halve^T(dw_k').

#include "pixels/float_frames.cuh"

namespace jax_ext::pixels {
namespace {

using Pixels = Patches<1, 1>;

template <typename Real>
using Quads = Stack<Vec<Real, 4>>;

template <typename Real, template <typename, int> typename Quad, typename T>
__device__ Color<Real> color_of(const Quad<T, 4>& stored) {
  const Vec<Real, 4> quad = cast_vec<Real>(Vec<T, 4>(stored));
  return {quad[0], quad[1], quad[2]};
}

template <typename Fine>
__device__ auto sample_at(const Fine& fine, int frame, int k, int y, int x) {
  return Fine::sample(fine.load(frame, k, y, Columns<1>(x, fine.extent().width, false)), 0);
}

// The filter's tap `offset` places from its middle, at most 2.
__device__ int tap(int offset) { return offset == 0 ? 6 : offset % 2 ? 4 : 1; }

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

// Calls `fn(coarse place, sixteenths)` for what halving gives of fine place `at` along one axis.
template <typename Fn>
__device__ void for_each_halved(int at, int fine_size, bool wrap, Fn fn) {
  const int last = (fine_size - 1) / 2;
  // The filter reaches two places beyond each edge, where a wrapping row repeats.
  while (wrap && at - fine_size >= -2) at -= fine_size;
  do {
    for (int place = max(at - 1, 0) / 2; place <= min((at + 2) / 2, last); ++place) {
      fn(place, tap(2 * place - at));
    }
    at += fine_size;
  } while (wrap && at <= 2 * last + 2);
}

// U. The cotangent dR is the sum of `count` images for each frame.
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

// E'.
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

// The gradients of a coarser level: dG / coverage and dw, which replace its E.
template <typename Real>
struct LevelGradients {
  Quads<Real> parts = {};

  __device__ void store(const Level<Wide<Real>>& level, Place at, Color<Real> color, Real weight,
                        bool solid) const {
    Vec<Real, 4>& slot = parts.row(at.image, at.y)[at.x];
    color = reciprocal(level.coverage.row(at.image, at.y)[at.x]) * (color - color_of<Real>(slot));
    slot = solid ? Vec<Real, 4>{color[0], color[1], color[2], weight} : Vec<Real, 4>{};
  }
};

// The gradients of the operands. Either may be absent.
template <typename T, typename Pixel>
struct FrameGradients {
  using Real = Acc<T>;
  Pixel* images;
  T* masks;

  __device__ void store(const FloatFrames<T, Pixel>& frames, Place at, Color<Real> color,
                        Real weight, bool solid) const {
    const T* mask = frames.masks.row(at.image, at.y) + at.x;
    const int64_t offset = mask - frames.masks.data;
    if (!solid) color = {};
    if (images) images[offset] = cast_vec<T>(Vec<Real, 4>{color[0], color[1], color[2], 0});
    if (masks) masks[offset] = static_cast<T>(!solid || static_cast<Real>(*mask) < 0 ? 0 : weight);
  }
};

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
      for_each_halved(at.y, fine.extent().height, false, [&](int y, int down) {
        for_each_halved(at.x, fine.extent().width, wrap, [&](int x, int across) {
          const Vec<Real, 4> gradient = coarse_gradients.row(image, y)[x];
          const Real part = Real(down * across) / 256;
          color = color + part * color_of<Real>(gradient);
          weight += part * gradient[3];
        });
      });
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
  const Tensor d_blended = call.input("d_blended"), d_images = call.output("d_images");
  dispatch_pixels({call.input("images"), d_blended, d_images}, [&](auto tag, auto pixel) {
    using T = typename decltype(tag)::type;
    using Pixel = typename decltype(pixel)::type;
    const FrameGradients<T, Pixel> gradients = {d_images.as<Pixel>(),
                                                call.output("d_masks").as<T>()};
    const Blender<Wide<Acc<T>>> blender = {call};
    const FloatFrames<T, Pixel> frames(call);
    const auto pyramid = blender.build_pyramid(frames, /*keep_coverage=*/true);
    pull_back(blender, frames, pyramid.data(), stack_of<Pixel>(d_blended, -2), 1, gradients);
  });
}

JAX_EXT_HANDLER(blend_float_backward);

}  // namespace
}  // namespace jax_ext::pixels
