// The gradients of the float blend. Every sum is a gather, so the bits are the same on every run.
//
// With G_k image k at some level, w_k its weight, W their total and ' the next coarser level,
//   R = sum_k w_k B_k / W + double(R'),  B_k = G_k - double(G_k').
// Going down, each level finds U = dR / W and E_k' = double^T(w_k U); then dR' = sum_k E_k'.
// Coming back up, each level finds
//   dG_k = w_k U - E_k + halve^T(dG_k' / coverage_k'),
//   dw_k = U . (B_k - sum_j w_j B_j / W) + halve^T(dw_k').
#pragma once

#include "pixels/float_frames.cuh"

namespace jax_ext::pixels {

template <typename Real>
using Quads = Stack<Vec<Real, 4>>;

template <typename Real, template <typename, int> typename Quad, typename T>
__device__ Color<Real> color_of(const Quad<T, 4>& stored) {
  const Vec<Real, 4> quad = cast_vec<Real>(Vec<T, 4>(stored));
  return {quad[0], quad[1], quad[2]};
}

// The filter's tap `offset` places from its middle, at most 2.
__device__ inline int tap(int offset) { return offset == 0 ? 6 : offset % 2 ? 4 : 1; }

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

// Adds halve^T of a coarser level's gradients at one pixel.
template <typename Real>
__device__ void add_unhalved(Quads<Real> coarse, Place at, Extent fine, bool wrap,
                             Color<Real>& color, Real& weight) {
  for_each_halved(at.y, fine.height, false, [&](int y, int down) {
    for_each_halved(at.x, fine.width, wrap, [&](int x, int across) {
      const Vec<Real, 4> gradient = coarse.row(at.image, y)[x];
      const Real part = Real(down * across) / 256;
      color = color + part * color_of<Real>(gradient);
      weight += part * gradient[3];
    });
  });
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

// Calls `fn(frames, cotangent, gradients)` with the buffers of a call, in their own types.
template <typename Fn>
void with_blend_buffers(const Call& call, Fn&& fn) {
  const Tensor d_blended = call.input("d_blended"), d_images = call.output("d_images");
  dispatch_pixels({call.input("images"), d_blended, d_images}, [&](auto tag, auto pixel) {
    using T = typename decltype(tag)::type;
    using Pixel = typename decltype(pixel)::type;
    fn(FloatFrames<T, Pixel>(call), stack_of<Pixel>(d_blended, -2),
       FrameGradients<T, Pixel>{d_images.as<Pixel>(), call.output("d_masks").as<T>()});
  });
}

}  // namespace jax_ext::pixels
