// How the blend of float images stores its pixels.
#pragma once

#include "pixels/blend.cuh"

namespace jax_ext::pixels {

// R, G, B and the weight, whose sign bit is set if the pixel is solid.
template <typename RealType>
struct Wide {
  using Real = RealType;
  using Pixel = Vec<Real, 4>;

  static __device__ Pixel encode(const Sample<Real>& sample) {
    const auto& [color, weight, solid] = sample;
    return {color[0], color[1], color[2], copysign(weight, Real(solid ? -1 : 1))};
  }

  static __device__ Sample<Real> decode(const Pixel& pixel) {
    return {{pixel[0], pixel[1], pixel[2]}, fabs(pixel[3]), static_cast<bool>(signbit(pixel[3]))};
  }

  static __device__ Pixel encode_blended(const Color<Real>& color) {
    return {color[0], color[1], color[2], 0};
  }
};

// Calls `fn(Tag<T>{}, Tag<Pixel>{})` with the dtype of the first buffer, and the type through
// which the RGBA pixels of all the `buffers` can be read and written.
template <typename Fn>
void dispatch_pixels(std::initializer_list<Tensor> buffers, Fn&& fn) {
  dispatch_float(buffers.begin()->dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    alignment_of(buffers) >= alignof(Vec<T, 4>) ? fn(tag, Tag<Vec<T, 4>>{})
                                                : fn(tag, Tag<UnalignedVec<T, 4>>{});
  });
}

template <typename T, typename Pixel>
struct FloatFrames {
  using Real = Acc<T>;
  static constexpr int kRun = 2;
  static constexpr int kPixelBytes = 5 * sizeof(T);
  static constexpr int kResidentBlocks = sizeof(T) < 8 ? 5 : 1;
  static constexpr bool kSkips = false;  // a NaN shows even where it has no weight

  template <int N>
  struct Run {
    Vec<Pixel, N> pixels;
    Vec<T, N> masks;
  };

  Stack<Pixel> images;
  Stack<T> masks;
  int count;

  explicit FloatFrames(const Call& call)
      : images(stack_of<Pixel>(call.input("images"), -2)),
        masks(stack_of<T>(call.input("masks"))),
        count(static_cast<int>(call.input("masks").dim(-3))) {}

  __host__ __device__ Extent extent() const { return images.extent; }

  template <int N>
  __device__ Run<N> load(int frame, int k, int y, const Columns<N>& columns) const {
    return {images.load(frame * count + k, y, columns), masks.load(frame * count + k, y, columns)};
  }

  __device__ void prefetch(int frame, int k, int y, int x) const {
    images.template prefetch<2>(frame * count + k, y, x);
    masks.template prefetch<2>(frame * count + k, y, x);
  }

  template <int N>
  static __device__ Sample<Real> sample(const Run<N>& run, int i) {
    const auto pixel = cast_vec<Real>(Vec<T, 4>(run.pixels[i]));
    const auto mask = static_cast<Real>(run.masks[i]);
    if (!(pixel[3] > 0)) return {};
    return {{pixel[0], pixel[1], pixel[2]}, mask < 0 ? 0 : mask, true};
  }

  static __device__ Totals<Real> widen(const Run<kRun>& run, int i) {
    return totals_of(sample(run, i));
  }

  static __device__ Totals<Real> unpack(const Totals<Real>& sums) { return sums; }
};

}  // namespace jax_ext::pixels
