// The backward pass of lift-splat, pixel by pixel. A few lanes keep a pixel's context row and that
// row's gradient in registers, and walk along its ray, so no atomics are needed. A warp holds
// pixels of one image column, whose rays mostly cross the same cells, so they share their reads of
// the cells' gradients.
#include "bev/patch.cuh"

namespace jax_ext::bev {
namespace {

constexpr int kPieces = 3;   // for each lane; more channels take more passes
constexpr int kDepths = 32;  // staged at a time

// Calls `fn(step, pixel, point)` for kDepths depths from `first`, adjacent threads taking
// adjacent points. `point` is -1 outside the frustum.
template <typename Fn>
__device__ void for_points(const Patch& patch, int first, Fn&& fn) {
  const int pixel = Patch::staged_pixel();
#pragma unroll
  for (int i = 0; i < kDepths * kPixels; i += kThreads) {
    const int step = (i + threadIdx.x) / kPixels;
    const bool inside = first + step < patch.frustum.depths;
    fn(step, pixel,
       inside ? patch.place(patch.image * patch.frustum.depths + first + step, pixel) : -1);
  }
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads, sizeof(T) < 8 ? 8 : 1)
    walk_rays(Ids ids, Frustum frustum, Gradients<T> g) {
  using A = Acc<T>;
  __shared__ int cells[kDepths][kPixels];
  __shared__ A weights[kDepths][kPixels], dots[kDepths][kPixels];
  const Patch patch(frustum);
  const int pixel = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int64_t channels = frustum.channels, row = patch.place(patch.image, pixel);

  for (int64_t pass = 0; pass < channels; pass += kLanes * kPieces * V) {
    const int64_t channel = pass + lane * V;
    const auto has = [&](int k) { return row >= 0 && channel + k * kLanes * V < channels; };
    Vec<A, V> context[kPieces] = {}, d_context[kPieces] = {};
#pragma unroll
    for (int k = 0; k < kPieces; ++k) {
      if (!has(k)) continue;
      context[k] = cast_vec<A>(load_vec<V>(g.context + row * channels + channel + k * kLanes * V));
    }

    for (int first = 0; first < frustum.depths; first += kDepths) {
      for_points(patch, first, [&](int step, int at, int point) {
        const int cell = point < 0 ? kNoKey : ids.key(point);
        const A weight = point < 0 ? A(0) : static_cast<A>(g.depth[point]);
        cells[step][at] = cell;
        weights[step][at] = cell == kNoKey ? A(0) : weight;
      });
      __syncthreads();

      const int steps = min(kDepths, frustum.depths - first);
#pragma unroll 2
      for (int step = 0; step < steps; ++step) {
        const int cell = cells[step][pixel];
        const A weight = weights[step][pixel];
        Vec<T, V> d_cell[kPieces] = {};
#pragma unroll
        for (int k = 0; k < kPieces; ++k) {
          if (cell == kNoKey || !has(k)) continue;
          d_cell[k] = load_vec<V>(g.d_pooled + cell * channels + channel + k * kLanes * V);
        }
        A dot = 0;
#pragma unroll
        for (int k = 0; k < kPieces; ++k) {
#pragma unroll
          for (int i = 0; i < V; ++i) {
            dot += static_cast<A>(d_cell[k][i]) * context[k][i];
            d_context[k][i] += static_cast<A>(d_cell[k][i]) * weight;
          }
        }
#pragma unroll
        for (int gap = kLanes / 2; gap > 0; gap /= 2) dot += __shfl_xor_sync(kFullMask, dot, gap);
        if (lane == 0) dots[step][pixel] = cell == kNoKey ? A(0) : dot;
      }
      __syncthreads();

      for_points(patch, first, [&](int step, int at, int point) {
        if (point < 0 || !g.d_depth) return;
        g.add_to_depth(point, dots[step][at], pass <= 0, pass + kLanes * kPieces * V >= channels);
      });
    }

#pragma unroll
    for (int k = 0; k < kPieces; ++k) {
      if (!g.d_context || !has(k)) continue;
      store_vec(g.d_context + row * channels + channel + k * kLanes * V, cast_vec<T>(d_context[k]));
    }
  }
}

void lift_splat_backward(Call& call) {
  if (try_narrow_splat_backward(call)) return;
  const Frustum frustum(call);
  const Ids ids = read_ids(call);
  const Tensor context = call.input("context"), d_pooled = call.input("d_pooled");
  const Tensor d_context = call.output("d_context");
  dispatch_float(call.input("depth").dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    T* d_depth = call.output("d_depth").as<T>();
    Acc<T>* partial = nullptr;
    if constexpr (std::is_same_v<T, Acc<T>>) {
      partial = d_depth;
    } else {
      partial = call.workspace.take<Acc<T>>(ids.rows);
    }
    const Gradients<T> g{call.input("depth").as<T>(), context.as<T>(), d_pooled.as<T>(), d_depth,
                         d_context.as<T>(),           partial};
    const auto buffers = {context, d_pooled, d_context};
    if constexpr (sizeof(T) <= 4) {
      if (call.text("strategy") == "columns")
        return pull_back_columns(call, frustum, g, aligned(buffers));
    }
    dispatch_vector<kWidest<Acc<T>>>(frustum.channels, buffers, [&](auto v) {
      launch(walk_rays<T, v>, {Patch::blocks(frustum), kThreads}, call.stream, ids, frustum, g);
    });
  });
}
JAX_EXT_HANDLER(lift_splat_backward);

}  // namespace
}  // namespace jax_ext::bev
