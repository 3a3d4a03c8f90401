// How light fades along a ray, for a field of densities and for one of alphas.
//
// Both are built from a thread's samples. `composite` finds the transmittance, and `pull_back`
// turns the cotangents of weights and transmittance into that of the field, with a true reverse
// scan: a ray's total less a prefix would leave a rounding error for a last delta of 1e10 to
// multiply.
#pragma once

#include "rays/distortion.cuh"

namespace jax_ext::rays {

__device__ inline double fade(double depth) { return exp(-depth); }
__device__ inline double absorbed(double depth) { return -expm1(-depth); }

__device__ inline float fade(float depth) {
#ifdef __CUDA_ARCH__
  float light;  // __expf spends three more instructions on results below 1e-38
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(light) : "f"(depth * -1.44269504f));
  return light;
#else
  return expf(-depth);
#endif
}

// expm1f would cost as much as the rest of the forward pass. This is good to 1e-6.
__device__ inline float absorbed(float x) {
  const float thin = x * (1 + x * (-0.5f + x * (1.f / 6 + x * (-1.f / 24 + x * (1.f / 120)))));
  return fabsf(x) < 0.125f ? thin : 1 - fade(x);
}

template <typename V>
class Densities {
  using Values = Vec<V, kItems>;

 public:
  __device__ Densities(const Tile& tile, const Values& sigmas, const Values& deltas) {
    V check = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) check += depths_[i] = sigmas[i] * deltas[i];
    if (__builtin_expect(check != check, 0)) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (sigmas[i] == 0 || deltas[i] == 0) depths_[i] = 0;  // 0 * inf
      }
    }
    tile.blank(V(0), depths_);
  }

  __device__ V alpha(int i) const { return absorbed(depths_[i]); }

  template <Carry How, typename Visit>
  __device__ void composite(const Tile& tile, Visit on_transmittance) {
    scan<Pass<0, How>>(
        tile, [&](int i) { return Sum<V>{depths_[i]}; },
        [&](int i, Sum<V> before) {
          on_transmittance(i, fade(before.v[0]));
          leaving_[i] = fade(before.v[0] + depths_[i]);
        });
  }

  // The cotangent of sigma * delta.
  __device__ Values pull_back(const Tile& tile, const Values& weights, const Values& d_weights,
                              const Values* transmittance, const Values& d_transmittance) const {
    Values shown = each([&](int i) { return weights[i] * d_weights[i]; }), result;
    if (transmittance) {
      shown = each([&](int i) { return shown[i] + (*transmittance)[i] * d_transmittance[i]; });
    }
    tile.blank(V(0), shown);
    scan<Pass<0, Carry::kExchange, true>>(
        tile, [&](int i) { return Sum<V>{shown[i]}; },
        [&](int i, Sum<V> behind) { result[i] = leaving_[i] * d_weights[i] - behind.v[0]; });
    return result;
  }

 private:
  Values depths_, leaving_;
};

// What a stretch of a ray absorbs and what it lets through. They add up to 1, but each keeps digits
// that the other loses: a product of a million factors near 1 would drift.
template <typename V>
struct Veil {
  using Value = V;
  V alpha, clear;
  __device__ static Veil identity() { return {0, 1}; }
  __device__ Veil then(const Veil& next) const {
    const V both = alpha + clear * next.alpha;
    return {both, fabs(both) < V(0.5) ? 1 - both : clear * next.clear};
  }
};

// A stretch seen from the front: the veil over all behind it, and the cotangent that it shows.
template <typename V>
struct Layer {
  using Value = V;
  Veil<V> veil;
  V shown;
  __device__ static Layer identity() { return {Veil<V>::identity(), 0}; }
  __device__ Layer then(const Layer& front) const {
    return {front.veil.then(veil), front.shown + front.veil.clear * shown};
  }
};

// Nothing is divided by 1 - alpha, so an opaque sample is safe.
template <typename V>
class Alphas {
  using Values = Vec<V, kItems>;

 public:
  __device__ Alphas(const Tile& tile, const Values& alphas, const Values&) : alphas_(alphas) {
    tile.blank(V(0), alphas_);
  }

  __device__ V alpha(int i) const { return alphas_[i]; }

  template <Carry How, typename Visit>
  __device__ void composite(const Tile& tile, Visit on_transmittance) {
    scan<Pass<0, How>>(
        tile, [&](int i) { return veil(i); },
        [&](int i, const Veil<V>& before) { on_transmittance(i, entering_[i] = before.clear); });
  }

  __device__ Values pull_back(const Tile& tile, const Values&, const Values& d_weights,
                              const Values*, const Values& d_transmittance) const {
    Values shown = each([&](int i) { return alphas_[i] * d_weights[i] + d_transmittance[i]; }),
           result;
    tile.blank(V(0), shown);
    scan<Pass<0, Carry::kExchange, true>>(
        tile, [&](int i) { return Layer<V>{veil(i), shown[i]}; },
        [&](int i, const Layer<V>& behind) {
          result[i] = entering_[i] * (d_weights[i] - behind.shown);
        });
    return result;
  }

 private:
  __device__ Veil<V> veil(int i) const { return {alphas_[i], 1 - alphas_[i]}; }
  Values alphas_, entering_;
};

}  // namespace jax_ext::rays
