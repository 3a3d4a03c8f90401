// Compositing from densities or alphas. Without colours and ts it gives only the weights and the
// transmittance.
#include <limits>

#include "rays/distortion.cuh"

namespace jax_ext::rays {
namespace {

#ifndef OCC_RF
#define OCC_RF 3
#define OCC_RB 2
#endif

constexpr int kChannels = 3;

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

// A stretch seen from the front: the cotangent that it shows, and the veil over all behind it.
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

__device__ Veil<double> veil_of(double depth) { return {-expm1(-depth), exp(-depth)}; }

// expm1f costs as much as the rest of the forward pass; this is as accurate where it matters.
__device__ Veil<float> veil_of(float x) {
  const float thin = x * (1 + x * (-0.5f + x * (1.f / 6 + x * (-1.f / 24 + x * (1.f / 120)))));
  const float clear = __expf(-x);
  return fabsf(x) < 0.125f ? Veil<float>{thin, 1 - thin} : Veil<float>{1 - clear, clear};
}

template <typename V>
__device__ V finite(V x) {
  return fmin(fmax(x, -std::numeric_limits<V>::max()), std::numeric_limits<V>::max());
}

template <typename T>
struct Inputs {
  const T *field, *colors, *deltas, *ts;  // `field` holds densities or alphas
  bool density;
  Acc<T> min_transmittance;
  explicit Inputs(const Call& call)
      : field(call.input("field").as<T>()),
        colors(call.input("colors").as<T>()),
        deltas(call.input("deltas").as<T>()),
        ts(call.input("ts").as<T>()),
        density(call.flag("density")),
        min_transmittance(static_cast<Acc<T>>(call.real("min_transmittance"))) {}
};

// The results, or their cotangents. Any may be null.
template <typename T>
struct Results {
  T *color, *opacity, *depth, *distortion, *weights, *transmittance;
};

// What both directions start from: a thread's samples, and the light that reaches each.
template <typename T>
struct Samples {
  using V = Acc<T>;
  Items<T> alphas, clears, deltas = {}, ts = {}, transmittance, weights;
  Vec<V, kItems * kChannels> colors = {};
  V previous_t = 0;

  __device__ Samples(Tile& tile, const Inputs<T>& in) {
    const Items<T> field = tile.load(in.field);
    if (in.deltas) deltas = tile.load(in.deltas);
    if (in.ts) ts = tile.load(in.ts), previous_t = tile.load_previous(in.ts);
    if (in.colors) colors = tile.load<kChannels>(in.colors);
    tile.find_rays();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const Veil<V> veil = in.density ? veil_of(times(field[i], deltas[i])) : Veil<V>{field[i], 1 - field[i]};
      alphas[i] = veil.alpha, clears[i] = veil.clear;
    }
  }

  __device__ Veil<V> veil(int i) const { return {alphas[i], clears[i]}; }

  template <Carry How>
  __device__ void composite(const Tile& tile, V min_transmittance) {
    scan<Pass<0, How>>(
        tile, [&](int i) { return veil(i); },
        [&](int i, const Veil<V>& before) {
          transmittance[i] = before.clear;
          weights[i] = before.clear < min_transmittance ? V(0) : before.clear * alphas[i];
        });
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, occupancy<T>(OCC_RF))
    render_kernel(const __grid_constant__ Layout layout, Inputs<T> in, Results<T> out) {
  using V = Acc<T>;
  Tile tile(layout, false);
  Samples<T> s(tile, in);
  s.template composite<Carry::kSave>(tile, in.min_transmittance);
  tile.store(out.weights, [&](int i) { return s.weights[i]; });
  tile.store(out.transmittance, [&](int i) { return s.transmittance[i]; });
  if (!in.ts) return;

  const Items<T> terms = distortion_terms<2>(tile, s.weights, s.deltas, gaps_of(tile, s.ts, s.previous_t));
  reduce<Pass<5>>(
      tile,
      [&](int i) {
        const V w = s.weights[i], *rgb = &s.colors[i * kChannels];
        return Sum<V, 6>{w * rgb[0], w * rgb[1], w * rgb[2], w, scaled(w, s.ts[i]), terms[i]};
      },
      [&](int64_t ray, const Sum<V, 6>& total) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          if (out.color) out.color[ray * kChannels + c] = static_cast<T>(total.v[c]);
        }
        if (out.opacity) out.opacity[ray] = static_cast<T>(total.v[3]);
        if (out.depth) out.depth[ray] = static_cast<T>(total.v[4]);
        if (out.distortion) out.distortion[ray] = static_cast<T>(total.v[5]);
      });
}

template <typename T>
struct Gradients {
  T *field, *colors, *deltas, *ts;
};

// Gradients to deltas and ts are rarely wanted and cost registers, so they are `WithGeometry`.
template <typename T, bool WithGeometry>
__global__ void __launch_bounds__(kThreads, occupancy<T>(WithGeometry ? 1 : OCC_RB))
    render_backward_kernel(const __grid_constant__ Layout layout, Inputs<T> in, Results<const T> d,
                           Gradients<T> out) {
  using V = Acc<T>;
  Tile tile(layout, true);
  Samples<T> s(tile, in);
  s.template composite<Carry::kReplay>(tile, in.min_transmittance);

  // The cotangent of each weight, gathered from every result.
  Items<T> g = per_sample(tile, d.opacity);
  {
    Items<T> d_color[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      d_color[c] = per_sample(tile, d.color ? d.color + c : nullptr, kChannels);
#pragma unroll
      for (int i = 0; i < kItems; ++i) g[i] += scaled(d_color[c][i], s.colors[i * kChannels + c]);
    }
    tile.store<kChannels>(out.colors, [&](int i, int c) { return s.weights[i] * d_color[c][i]; });
  }
  Items<T> d_ts = per_sample(tile, d.depth);
  const Items<T> d_weights = d.weights ? tile.load(d.weights) : Items<T>{};
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    g[i] += scaled(d_ts[i], s.ts[i]) + d_weights[i];
    d_ts[i] *= s.weights[i];
  }
  const Items<T> d_distortion = per_sample(tile, d.distortion);
  if (d.distortion) {
    distortion_derivatives<2, WithGeometry>(tile, s.weights, s.deltas, gaps_of(tile, s.ts, s.previous_t),
                                            [&](int i, V by_weight, V by_t) {
                                              g[i] += scaled(d_distortion[i], by_weight);
                                              d_ts[i] += scaled(d_distortion[i], by_t);
                                            });
  }
  if (WithGeometry) tile.store(out.ts, [&](int i) { return d_ts[i]; });

  // A sample shows its own cotangent and hides those behind it. This is a true reverse scan: the
  // ray's total less a prefix would leave a rounding error for a last delta of 1e10 to multiply.
  const Items<T> d_transmittance = d.transmittance ? tile.load(d.transmittance) : Items<T>{};
  Items<T> d_field;  // by alpha, or by density times delta
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (s.transmittance[i] < in.min_transmittance) g[i] = 0;
  }
  scan<Pass<5, Carry::kExchange, true>>(
      tile, [&](int i) { return Layer<V>{s.veil(i), scaled(s.alphas[i], g[i]) + d_transmittance[i]}; },
      [&](int i, const Layer<V>& behind) {
        const V light = in.density ? s.transmittance[i] * s.clears[i] : s.transmittance[i];
        d_field[i] = scaled(light, g[i] - behind.shown);
      });
  tile.store(out.field, [&](int i) { return in.density ? d_field[i] * finite(s.deltas[i]) : d_field[i]; });
  if (WithGeometry && out.deltas) {
    const Items<T> field = tile.load(in.field);
    tile.store(out.deltas, [&](int i) {
      const V spread = scaled(d_distortion[i], s.weights[i] * s.weights[i] * V(1. / 3));
      return in.density ? spread + d_field[i] * finite(field[i]) : spread;
    });
  }
}

void render(Call& call) {
  const Tensor field = call.input("field"), color = call.output("color");
  const Tensor opacity = call.output("opacity"), depth = call.output("depth");
  const Tensor distortion = call.output("distortion");
  const Layout layout = plan_tiles(call, field, {color, opacity, depth, distortion});
  dispatch_float(field.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Results<T> out = {color.as<T>(), opacity.as<T>(), depth.as<T>(), distortion.as<T>(),
                            call.output("weights").as<T>(), call.output("transmittance").as<T>()};
    launch(render_kernel<T>, layout.grid(), call.stream, layout, Inputs<T>(call), out);
  });
}

void render_backward(Call& call) {
  const Tensor field = call.input("field");
  const Layout layout = reuse_tiles(call, field);
  dispatch_float(field.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto in = [&](const char* name) { return call.input(name).as<const T>(); };
    const auto out = [&](const char* name) { return call.output(name).as<T>(); };
    const Results<const T> d = {in("d_color"), in("d_opacity"), in("d_depth"),
                                in("d_distortion"), in("d_weights"), in("d_transmittance")};
    const Gradients<T> gradients = {out("d_field"), out("d_colors"), out("d_deltas"), out("d_ts")};
    const bool geometry = gradients.deltas || gradients.ts;
    launch(geometry ? render_backward_kernel<T, true> : render_backward_kernel<T, false>,
           layout.grid(), call.stream, layout, Inputs<T>(call), d, gradients);
  });
}

JAX_EXT_HANDLER(render);
JAX_EXT_HANDLER(render_backward);

}  // namespace
}  // namespace jax_ext::rays
