#include "rays/distortion.cuh"
#include "rays/lookahead.cuh"

namespace jax_ext::rays {
namespace {

constexpr int kLead = lead_for(3 * sizeof(float));

template <typename T>
struct Inputs {
  const T *weights, *deltas, *ts;
  explicit Inputs(const Call& call)
      : weights(call.input("weights").as<T>()),
        deltas(call.input("deltas").as<T>()),
        ts(call.input("ts").as<T>()) {}
};

template <typename T>
struct Samples {
  Items<T> weights, deltas, ts;
  Acc<T> previous_t;

  __device__ Samples(const Tile& tile, const Inputs<T>& in)
      : weights(tile.load(in.weights)),
        deltas(tile.load(in.deltas)),
        ts(tile.load(in.ts)),
        previous_t(tile.load_previous(in.ts)) {}
};

template <typename T, Form F>
__global__ void __launch_bounds__(kThreads, occupancy<T>(4))
    distortion_kernel(const __grid_constant__ Layout layout, Inputs<T> in, T* loss) {
  using V = Acc<T>;
  Tile tile(layout, false, F);
  Samples<T> s(tile, in);
  const Lookahead<F, kLead> ahead(tile);
  ahead.prefetch_samples(in.weights, in.deltas, in.ts);
  if (!tile.find_rays()) return;
  ahead.prefetch_rays();
  tile.blank(V(0), s.weights);
  const Items<T> terms =
      distortion_terms<0>(tile, s.weights, s.deltas, gaps_of(tile, s.ts, s.previous_t));
  reduce<Pass<3>>(
      tile, [&](int i) { return Sum<V>{terms[i]}; },
      [&](int64_t ray, Sum<V> total) { loss[ray] = static_cast<T>(total.v[0]); });
}

// Gradients to deltas and ts are rarely wanted and cost registers, so they are `WithGeometry`.
template <typename T, bool WithGeometry, Form F = Form::kAny>
__global__ void __launch_bounds__(kThreads, occupancy<T>(WithGeometry ? 2 : 4))
    distortion_backward_kernel(const __grid_constant__ Layout layout, Inputs<T> in, const T* d_loss,
                               T* d_weights, T* d_deltas, T* d_ts) {
  using V = Acc<T>;
  Tile tile(layout, true, F);
  Samples<T> s(tile, in);
  const Lookahead<F, -kLead> ahead(tile);
  ahead.prefetch_samples(in.weights, in.deltas, in.ts);
  if (!tile.find_rays([&](int64_t ray) { prefetch_to_l1(d_loss + ray); })) return;
  ahead.prefetch_rays();
  tile.blank(V(0), s.weights);
  Items<T> by_weights, by_deltas, by_ts;
  distortion_derivatives<0, 0, WithGeometry>(
      tile, s.weights, s.deltas, gaps_of(tile, s.ts, s.previous_t),
      [&](int i, V by_weight, V by_t) { by_weights[i] = by_weight, by_ts[i] = by_t; });
  tile.with_ray_values([&](int64_t ray) { return static_cast<V>(d_loss[ray]); },
                       [&](int i, V g) {
                         by_weights[i] = scaled(2 * g, by_weights[i]);
                         by_deltas[i] = scaled(g, s.weights[i] * s.weights[i] * V(1. / 3));
                         by_ts[i] = scaled(2 * g, by_ts[i]);
                       });
  tile.store(d_weights, by_weights);
  if constexpr (WithGeometry) tile.store(d_deltas, by_deltas), tile.store(d_ts, by_ts);
}

void distortion_loss(Call& call) {
  const Tensor weights = call.input("weights"), loss = call.output("loss");
  const Layout layout = plan_tiles(call, weights, {loss});
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    dispatch_form<T, kLead>(layout, [&](auto form) {
      launch_tiles(distortion_kernel<T, form>, layout, call.stream, Inputs<T>(call), loss.as<T>());
    });
  });
}

void distortion_loss_backward(Call& call) {
  const Tensor weights = call.input("weights");
  const Tensor d_deltas = call.output("d_deltas"), d_ts = call.output("d_ts");
  const Layout layout = reuse_tiles(call, weights);
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    dispatch_form<T, kLead>(layout, [&](auto form) {
      launch_tiles(d_deltas || d_ts ? distortion_backward_kernel<T, true>
                                    : distortion_backward_kernel<T, false, form>,
                   layout, call.stream, Inputs<T>(call), call.input("d_loss").as<T>(),
                   call.output("d_weights").as<T>(), d_deltas.as<T>(), d_ts.as<T>());
    });
  });
}

JAX_EXT_HANDLER(distortion_loss);
JAX_EXT_HANDLER(distortion_loss_backward);

}  // namespace
}  // namespace jax_ext::rays
