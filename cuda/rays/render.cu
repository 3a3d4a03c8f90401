// Compositing from densities or alphas. Without colours and ts it gives only the weights and the
// transmittance.
#include <limits>

#include "rays/light.cuh"
#include "rays/lookahead.cuh"

namespace jax_ext::rays {
namespace {

constexpr int kChannels = 3;
constexpr int kLead = lead_for((3 + kChannels) * sizeof(float));

// As a factor of a gradient, so that a zero cotangent gives 0.
template <typename V>
__device__ V finite(V x) {
  return fmin(fmax(x, -std::numeric_limits<V>::max()), std::numeric_limits<V>::max());
}

template <typename T>
struct Inputs {
  const T *field, *colors, *deltas, *ts;  // `field` holds densities or alphas
  Acc<T> min_transmittance;
  explicit Inputs(const Call& call)
      : field(call.input("field").as<T>()),
        colors(call.input("colors").as<T>()),
        deltas(call.input("deltas").as<T>()),
        ts(call.input("ts").as<T>()),
        min_transmittance(static_cast<Acc<T>>(call.real("min_transmittance"))) {}
};

// The results, or their cotangents. Any may be null.
template <typename T>
struct Results {
  T *color, *opacity, *depth, *distortion, *weights, *transmittance;
};

template <typename T>
struct Gradients {
  T *field, *colors, *deltas, *ts;
};

template <typename T>
struct Samples {
  using V = Acc<T>;
  Items<T> field, deltas = {}, ts = {};
  V previous_t = 0;

  __device__ Samples(const Tile& tile, const Inputs<T>& in) : field(tile.load(in.field)) {
    if (in.deltas) deltas = tile.load(in.deltas);
    if (in.ts) ts = tile.load(in.ts), previous_t = tile.load_previous(in.ts);
    tile.prefetch<kChannels>(in.colors);
  }
};

template <typename T>
__device__ auto load_colors(const Tile& tile, const Inputs<T>& in) {
  return in.colors ? tile.load<kChannels>(in.colors) : Vec<Acc<T>, kItems * kChannels>{};
}

template <typename T, bool Density>
using Field = std::conditional_t<Density, Densities<Acc<T>>, Alphas<Acc<T>>>;

template <typename T, bool Density, Form F>
__global__ void __launch_bounds__(kThreads, occupancy<T>(3))
    render_kernel(const __grid_constant__ Layout layout, Inputs<T> in, Results<T> out) {
  using V = Acc<T>;
  Tile tile(layout, false, F);
  const Samples<T> s(tile, in);
  if (!tile.find_rays()) return;
  Field<T, Density> field(tile, s.field, s.deltas);
  Items<T> weights, transmittance;
  field.template composite<Carry::kSave>(tile, [&](int i, V light) {
    transmittance[i] = light;
    weights[i] = light < in.min_transmittance ? V(0) : light * field.alpha(i);
  });
  tile.store(out.transmittance, transmittance);
  tile.blank(V(0), weights);
  tile.store(out.weights, weights);
  if (!in.ts) return;

  const Items<T> depths = each([&](int i) { return scaled(weights[i], s.ts[i]); });
  const Items<T> terms =
      distortion_terms<2>(tile, weights, s.deltas, gaps_of(tile, s.ts, s.previous_t));
  const auto colors = load_colors(tile, in);
  reduce<Pass<5>>(
      tile,
      [&](int i) {
        const V w = weights[i], *rgb = &colors[i * kChannels];
        return Sum<V, 6>{w * rgb[0], w * rgb[1], w * rgb[2], w, depths[i], terms[i]};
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
struct RayCotangents {
  Acc<T> color[kChannels] = {}, opacity = 0, depth = 0, distortion = 0;

  __device__ RayCotangents(const Results<const T>& d, int64_t ray) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (d.color) color[c] = d.color[ray * kChannels + c];
    }
    if (d.opacity) opacity = d.opacity[ray];
    if (d.depth) depth = d.depth[ray];
    if (d.distortion) distortion = d.distortion[ray];
  }

  __device__ static void prefetch(const Results<const T>& d, int64_t ray) {
    if (d.color) prefetch_to_l1(d.color + ray * kChannels);
    if (d.opacity) prefetch_to_l1(d.opacity + ray);
    if (d.depth) prefetch_to_l1(d.depth + ray);
    if (d.distortion) prefetch_to_l1(d.distortion + ray);
  }
};

// Gradients to deltas and ts, and the cotangent of the transmittance, cost registers and are seldom
// needed in training. They are compiled only if `Full`.
template <typename T, bool Density, bool Full, Form F = Form::kAny>
__global__ void __launch_bounds__(kThreads, occupancy<T>(Full ? 1 : 2))
    render_backward_kernel(const __grid_constant__ Layout layout, Inputs<T> in, Results<const T> d,
                           Gradients<T> out) {
  using V = Acc<T>;
  Tile tile(layout, true, F);
  const Samples<T> s(tile, in);
  const Lookahead<F, -kLead> ahead(tile);
  ahead.prefetch_samples(in.field, in.deltas, in.ts, d.weights);
  ahead.template prefetch_samples<kChannels>(in.colors);
  if (!tile.find_rays([&](int64_t ray) { RayCotangents<T>::prefetch(d, ray); })) return;
  ahead.prefetch_rays();
  Field<T, Density> field(tile, s.field, s.deltas);
  Items<T> weights, transmittance;
  Mask dark = 0;
  field.template composite<Carry::kReplay>(tile, [&](int i, V light) {
    transmittance[i] = light, weights[i] = light * field.alpha(i);
    if (light < in.min_transmittance) weights[i] = 0, dark |= 1u << i;
  });
  tile.blank(V(0), weights);

  const auto colors = load_colors(tile, in);
  // `g` gathers the cotangent of each weight from every result.
  Items<T> g = d.weights ? tile.load(d.weights) : Items<T>{}, d_ts, d_distortion;
  Vec<V, kItems * kChannels> d_colors;
  tile.with_ray_values([&](int64_t ray) { return RayCotangents<T>(d, ray); },
                       [&](int i, const RayCotangents<T>& ray) {
                         g[i] += ray.opacity + scaled(ray.depth, s.ts[i]);
#pragma unroll
                         for (int c = 0; c < kChannels; ++c) {
                           g[i] += ray.color[c] * colors[i * kChannels + c];
                           d_colors[i * kChannels + c] = ray.color[c] * weights[i];
                         }
                         d_ts[i] = ray.depth * weights[i];
                         d_distortion[i] = 2 * ray.distortion;
                       });
  tile.store(out.colors, d_colors);
  if (d.distortion) {
    distortion_derivatives<2, 3, Full>(tile, weights, s.deltas, gaps_of(tile, s.ts, s.previous_t),
                                       [&](int i, V by_weight, V by_t) {
                                         g[i] += scaled(d_distortion[i], by_weight);
                                         d_ts[i] += scaled(d_distortion[i], by_t);
                                       });
  }
  if (Full) tile.store(out.ts, d_ts);
  if (dark) g = each([&](int i) { return dark >> i & 1 ? V(0) : g[i]; });

  const Items<T> d_light = Full && d.transmittance ? tile.load(d.transmittance) : Items<T>{};
  const Items<T> pulled =
      field.pull_back(tile, weights, g, Full ? &transmittance : nullptr, d_light);
  tile.store(out.field,
             each([&](int i) { return Density ? pulled[i] * finite(s.deltas[i]) : pulled[i]; }));
  if (Full) {
    tile.store(out.deltas, each([&](int i) {
                 const V spread = scaled(d_distortion[i], weights[i] * weights[i] * V(1. / 6));
                 return Density ? spread + pulled[i] * finite(s.field[i]) : spread;
               }));
  }
}

void render(Call& call) {
  const Tensor field = call.input("field"), color = call.output("color");
  const Tensor opacity = call.output("opacity"), depth = call.output("depth");
  const Tensor distortion = call.output("distortion");
  const Layout layout = plan_tiles(call, field, {color, opacity, depth, distortion});
  dispatch_float(field.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Results<T> out = {color.as<T>(),
                            opacity.as<T>(),
                            depth.as<T>(),
                            distortion.as<T>(),
                            call.output("weights").as<T>(),
                            call.output("transmittance").as<T>()};
    dispatch_form<T, kLead>(layout, [&](auto form) {
      launch_tiles(
          call.flag("density") ? render_kernel<T, true, form> : render_kernel<T, false, form>,
          layout, call.stream, Inputs<T>(call), out);
    });
  });
}

void render_backward(Call& call) {
  const Tensor field = call.input("field");
  const Layout layout = reuse_tiles(call, field);
  dispatch_float(field.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto in = [&](const char* name) { return call.input(name).as<const T>(); };
    const auto out = [&](const char* name) { return call.output(name).as<T>(); };
    const Results<const T> d = {in("d_color"),      in("d_opacity"), in("d_depth"),
                                in("d_distortion"), in("d_weights"), in("d_transmittance")};
    const Gradients<T> gradients = {out("d_field"), out("d_colors"), out("d_deltas"), out("d_ts")};
    const bool full = gradients.deltas || gradients.ts || d.transmittance;
    dispatch_bool(call.flag("density"), [&](auto density) {
      constexpr bool kDensity = decltype(density)::value;
      dispatch_form<T, kLead>(layout, [&](auto form) {
        launch_tiles(full ? render_backward_kernel<T, kDensity, true>
                          : render_backward_kernel<T, kDensity, false, form>,
                     layout, call.stream, Inputs<T>(call), d, gradients);
      });
    });
  });
}

JAX_EXT_HANDLER(render);
JAX_EXT_HANDLER(render_backward);

}  // namespace
}  // namespace jax_ext::rays
