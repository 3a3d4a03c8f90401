// Transmittance along a ray and its gradient, from densities (`Densities`) or from alphas
// (`Alphas`).
//
// Both classes are built from a thread's samples. `composite` finds the transmittance, and
// `pull_back` turns the cotangents of the weights and the transmittance into that of the densities
// or alphas. It uses a true reverse scan. Subtracting a prefix from the ray's total would leave a
// rounding error, which a last delta of 1e10 would then multiply.
//
// A `depth` here is an optical depth, sigma * delta. `d_scaled` is the derivative of the loss by a
// factor that scales all the light that reaches a sample, or a stretch of samples.
#pragma once

#include "rays/distortion.cuh"

namespace jax_ext::rays {

__device__ inline double transmitted(double depth) { return exp(-depth); }
__device__ inline double absorbed(double depth) { return -expm1(-depth); }

__device__ inline float transmitted(float depth) {
#ifdef __CUDA_ARCH__
  float light;  // __expf spends three more instructions on results below 1e-38
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(light) : "f"(depth * -1.44269504f));
  return light;
#else
  return expf(-depth);
#endif
}

// 1 - exp(-x), accurate to 1e-6. expm1f would cost as much as the rest of the forward pass.
__device__ inline float absorbed(float x) {
  const float thin = x * (1 + x * (-0.5f + x * (1.f / 6 + x * (-1.f / 24 + x * (1.f / 120)))));
  return fabsf(x) < 0.125f ? thin : 1 - transmitted(x);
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
          on_transmittance(i, transmitted(before.v[0]));
          leaving_[i] = transmitted(before.v[0] + depths_[i]);
        });
  }

  // The cotangent of sigma * delta.
  __device__ Values pull_back(const Tile& tile, const Values& weights, const Values& d_weights,
                              const Values* transmittance, const Values& d_transmittance) const {
    Values d_scaled = each([&](int i) { return weights[i] * d_weights[i]; }), result;
    if (transmittance) {
      d_scaled =
          each([&](int i) { return d_scaled[i] + (*transmittance)[i] * d_transmittance[i]; });
    }
    tile.blank(V(0), d_scaled);
    scan<Pass<0, Carry::kExchange, true>>(
        tile, [&](int i) { return Sum<V>{d_scaled[i]}; },
        [&](int i, Sum<V> behind) { result[i] = leaving_[i] * d_weights[i] - behind.v[0]; });
    return result;
  }

 private:
  Values depths_, leaving_;
};

// The fractions of light that a stretch of a ray absorbs (`alpha`) and transmits (`clear`). They
// add up to 1, but both are kept for precision: a product of a million factors near 1 would drift.
template <typename V>
struct Attenuation {
  using Value = V;
  V alpha, clear;
  __device__ static Attenuation identity() { return {0, 1}; }
  __device__ Attenuation then(const Attenuation& next) const {
    const V both = alpha + clear * next.alpha;
    return {both, fabs(both) < V(0.5) ? 1 - both : clear * next.clear};
  }
};

// The element of the backward scan: a stretch's attenuation of everything behind it, and the
// derivative of the loss by the light that enters it.
template <typename V>
struct Layer {
  using Value = V;
  Attenuation<V> attenuation;
  V d_scaled;
  __device__ static Layer identity() { return {Attenuation<V>::identity(), 0}; }
  __device__ Layer then(const Layer& front) const {
    return {front.attenuation.then(attenuation),
            front.d_scaled + front.attenuation.clear * d_scaled};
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
        tile, [&](int i) { return attenuation(i); },
        [&](int i, const Attenuation<V>& before) {
          on_transmittance(i, entering_[i] = before.clear);
        });
  }

  __device__ Values pull_back(const Tile& tile, const Values&, const Values& d_weights,
                              const Values*, const Values& d_transmittance) const {
    Values d_scaled = each([&](int i) { return alphas_[i] * d_weights[i] + d_transmittance[i]; }),
           result;
    tile.blank(V(0), d_scaled);
    scan<Pass<0, Carry::kExchange, true>>(
        tile, [&](int i) { return Layer<V>{attenuation(i), d_scaled[i]}; },
        [&](int i, const Layer<V>& behind) {
          result[i] = entering_[i] * (d_weights[i] - behind.d_scaled);
        });
    return result;
  }

 private:
  __device__ Attenuation<V> attenuation(int i) const { return {alphas_[i], 1 - alphas_[i]}; }
  Values alphas_, entering_;
};

}  // namespace jax_ext::rays
