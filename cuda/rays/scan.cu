// Cumulative sums and products along rays.
#include "rays/tile_scan.cuh"

namespace jax_ext::rays {
namespace {

// A compensated product. It carries its rounding error, which would otherwise build up along a long
// ray.
template <typename V>
struct Product {
  using Value = V;
  V v[1], error;
  __device__ static Product identity() { return {1}; }
  __device__ Product then(const Product& next) const {
    const V a = v[0], b = next.v[0], rounded = fma(a, b, V(0));
    const V lost = fma(a, b, -rounded) + a * next.error + error * b;
    if (!isfinite(lost)) return {rounded};
    const V better = rounded + lost;
    return {better, lost - (better - rounded)};
  }
};

// The map x -> scale * x + shift.
template <typename V>
struct Affine {
  using Value = V;
  V scale, shift;
  __device__ static Affine identity() { return {1, 0}; }
  __device__ Affine then(const Affine& next) const {
    return {scale * next.scale, (shift == 0 ? V(0) : shift * next.scale) + next.shift};
  }
};

template <typename T, typename M, typename P>
__global__ void __launch_bounds__(kThreads)
    scan_kernel(const __grid_constant__ Layout layout, const T* in, T* out, bool exclusive) {
  Tile tile(layout, P::kReverse);
  Items<T> x = tile.load(in);
  if (!tile.find_rays()) return;
  tile.blank(M::identity().v[0], x);
  Items<T> y;
  scan<P>(
      tile, [&](int i) { return M{x[i]}; },
      [&](int i, M before) { y[i] = (exclusive ? before : before.then(M{x[i]})).v[0]; });
  tile.store(out, y);
}

// A factor's gradient is the product of the factors before it, times a sum over those after it.
// Nothing is divided, so zeros are safe.
template <typename T, bool Reverse>
__global__ void __launch_bounds__(kThreads)
    cumprod_backward_kernel(const __grid_constant__ Layout layout, const T* in, const T* d_out,
                            T* d_in, bool exclusive) {
  using V = Acc<T>;
  Tile tile(layout, !Reverse);
  Items<T> x = tile.load(in), g = tile.load(d_out);
  if (!tile.find_rays()) return;
  tile.blank(V(1), x), tile.blank(V(0), g);
  Items<T> gradient;
  scan<Pass<0, Carry::kReplay, Reverse>>(
      tile, [&](int i) { return Product<V>{x[i]}; },
      [&](int i, Product<V> before) { gradient[i] = before.v[0]; });
  scan<Pass<0, Carry::kExchange, !Reverse>>(
      tile, [&](int i) { return Affine<V>{x[i], exclusive ? g[i] : g[i] * x[i]}; },
      [&](int i, Affine<V> after) { gradient[i] *= exclusive ? after.shift : after.shift + g[i]; });
  tile.store(d_in, gradient);
}

template <bool IsProduct>
void run_scan(const Call& call, const Layout& layout, Tensor in, Tensor out, bool reverse) {
  dispatch_float(in.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    using M = std::conditional_t<IsProduct, Product<Acc<T>>, Sum<Acc<T>>>;
    constexpr Carry kHow = IsProduct ? Carry::kSave : Carry::kExchange;
    launch_tiles(
        reverse ? scan_kernel<T, M, Pass<0, kHow, true>> : scan_kernel<T, M, Pass<0, kHow>>, layout,
        call.stream, in.as<T>(), out.as<T>(), call.flag("exclusive"));
  });
}

void cumsum(Call& call) {
  const Tensor x = call.input("x");
  run_scan<false>(call, plan_tiles(call, x), x, call.output("y"), call.flag("reverse"));
}

void cumsum_backward(Call& call) {
  const Tensor d_y = call.input("d_y");
  run_scan<false>(call, reuse_tiles(call, d_y), d_y, call.output("d_x"), !call.flag("reverse"));
}

void cumprod(Call& call) {
  const Tensor x = call.input("x");
  run_scan<true>(call, plan_tiles(call, x), x, call.output("y"), call.flag("reverse"));
}

void cumprod_backward(Call& call) {
  const Tensor x = call.input("x");
  const Layout layout = reuse_tiles(call, x);
  dispatch_float(x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch_tiles(
        call.flag("reverse") ? cumprod_backward_kernel<T, true> : cumprod_backward_kernel<T, false>,
        layout, call.stream, x.as<T>(), call.input("d_y").as<T>(), call.output("d_x").as<T>(),
        call.flag("exclusive"));
  });
}

JAX_EXT_HANDLER(cumsum);
JAX_EXT_HANDLER(cumsum_backward);
JAX_EXT_HANDLER(cumprod);
JAX_EXT_HANDLER(cumprod_backward);

}  // namespace
}  // namespace jax_ext::rays
