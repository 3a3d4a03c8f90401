#include "rays/distortion.cuh"

namespace jax_ext::rays {
namespace {

#ifndef OCC_DF
#define OCC_DF 4
#define OCC_DB 4
#endif

template <typename T>
struct Samples {
  const T *weights, *deltas, *ts;
  explicit Samples(const Call& call)
      : weights(call.input("weights").as<T>()),
        deltas(call.input("deltas").as<T>()),
        ts(call.input("ts").as<T>()) {}
};

template <typename T>
__global__ void __launch_bounds__(kThreads, occupancy<T>(OCC_DF))
    distortion_kernel(const __grid_constant__ Layout layout, Samples<T> in, T* loss) {
  using V = Acc<T>;
  Tile tile(layout, false);
  const Items<T> weights = tile.load(in.weights), deltas = tile.load(in.deltas), ts = tile.load(in.ts);
  const V previous = tile.load_previous(in.ts);
  tile.find_rays();
  const Items<T> terms = distortion_terms<0>(tile, weights, deltas, gaps_of(tile, ts, previous));
  reduce<Pass<3>>(
      tile, [&](int i) { return Sum<V>{terms[i]}; },
      [&](int64_t ray, Sum<V> total) { loss[ray] = static_cast<T>(total.v[0]); });
}

template <typename T, bool WithTs>
__global__ void __launch_bounds__(kThreads, occupancy<T>(WithTs ? 2 : OCC_DB))
    distortion_backward_kernel(const __grid_constant__ Layout layout, Samples<T> in, const T* d_loss,
                               T* d_weights, T* d_deltas, T* d_ts) {
  using V = Acc<T>;
  Tile tile(layout, true);
  const Items<T> weights = tile.load(in.weights), deltas = tile.load(in.deltas), ts = tile.load(in.ts);
  const V previous = tile.load_previous(in.ts);
  tile.find_rays();
  const Items<T> g = per_sample(tile, d_loss);
  Items<T> by_weights, by_ts;
  distortion_derivatives<0, WithTs>(tile, weights, deltas, gaps_of(tile, ts, previous),
                                    [&](int i, V by_weight, V by_t) {
                                      by_weights[i] = by_weight, by_ts[i] = by_t;
                                    });
  tile.store(d_weights, [&](int i) { return scaled(g[i], by_weights[i]); });
  if constexpr (WithTs) {
    tile.store(d_deltas, [&](int i) { return scaled(g[i], weights[i] * weights[i] * V(1. / 3)); });
    tile.store(d_ts, [&](int i) { return scaled(g[i], by_ts[i]); });
  }
}

void distortion_loss(Call& call) {
  const Tensor weights = call.input("weights"), loss = call.output("loss");
  const Layout layout = plan_tiles(call, weights, {loss});
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(distortion_kernel<T>, layout.grid(), call.stream, layout, Samples<T>(call), loss.as<T>());
  });
}

void distortion_loss_backward(Call& call) {
  const Tensor weights = call.input("weights");
  const Tensor d_deltas = call.output("d_deltas"), d_ts = call.output("d_ts");
  const Layout layout = reuse_tiles(call, weights);
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(d_deltas || d_ts ? distortion_backward_kernel<T, true> : distortion_backward_kernel<T, false>,
           layout.grid(), call.stream, layout, Samples<T>(call), call.input("d_loss").as<T>(),
           call.output("d_weights").as<T>(), d_deltas.as<T>(), d_ts.as<T>());
  });
}

JAX_EXT_HANDLER(distortion_loss);
JAX_EXT_HANDLER(distortion_loss_backward);

}  // namespace
}  // namespace jax_ext::rays
