// Weighted sums of per-sample values along rays, for any number of channels.
#include "rays/tile_scan.cuh"
#include "rays/wide.h"

namespace jax_ext::rays {
namespace {

constexpr int kGroupChannels = 4;  // summed by one block

template <typename T>
struct Inputs {
  const T *weights, *values;  // without values, each sample has one channel that holds 1
  int channels;
  bool in_groups;  // a group of channels is one load
  explicit Inputs(const Call& call) {
    const Tensor given = call.input("values");
    weights = call.input("weights").as<T>(), values = given.as<T>();
    channels = given ? static_cast<int>(given.dim(-1)) : 1;
    in_groups = channels % kGroupChannels == 0 && aligned({given});
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    accumulate_kernel(const __grid_constant__ Layout layout, Inputs<T> in, T* totals) {
  using V = Acc<T>;
  using Row = Sum<V, kGroupChannels>;
  Tile tile(layout, false);
  const Items<T> weights = tile.load(in.weights);
  if (!tile.find_rays()) return;
  const int first = tile.channel_group * kGroupChannels, count = in.channels - first;
  Vec<T, kGroupChannels> values[kItems] = {};
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (!in.values) {
      values[i][0] = static_cast<T>(1.f);
    } else if (tile.owned >> i & 1) {
      const T* from = in.values + (tile.first_sample + i) * in.channels + first;
      if (in.in_groups) {
        values[i] = load_vec<kGroupChannels>(from);
      } else {
#pragma unroll
        for (int c = 0; c < kGroupChannels; ++c) {
          if (c < count) values[i][c] = from[c];
        }
      }
    }
  }
  reduce<Pass<0>>(
      tile,
      [&](int i) {
        Row row;
#pragma unroll
        for (int c = 0; c < kGroupChannels; ++c)
          row.v[c] = weights[i] * static_cast<V>(values[i][c]);
        return row;
      },
      [&](int64_t ray, const Row& total) {
#pragma unroll
        for (int c = 0; c < kGroupChannels; ++c) {
          if (c < count) totals[ray * in.channels + first + c] = static_cast<T>(total.v[c]);
        }
      });
}

// The same for exactly C channels. A thread's rows are adjacent, so it loads them as vectors.
template <typename T, int C>
__global__ void __launch_bounds__(kThreads)
    accumulate_narrow(const __grid_constant__ Layout layout, Inputs<T> in, T* totals) {
  using Row = Sum<Acc<T>, C>;
  Tile tile(layout, false);
  const Items<T> weights = tile.load(in.weights);
  const auto values = tile.load<C>(in.values);
  if (!tile.find_rays()) return;
  reduce<Pass<0>>(
      tile,
      [&](int i) {
        Row row;
#pragma unroll
        for (int c = 0; c < C; ++c) row.v[c] = weights[i] * values[i * C + c];
        return row;
      },
      [&](int64_t ray, const Row& total) {
#pragma unroll
        for (int c = 0; c < C; ++c) totals[ray * C + c] = static_cast<T>(total.v[c]);
      });
}

// Null if there is none.
template <typename T, int C = 7>
auto narrow_kernel(int channels) -> decltype(&accumulate_kernel<T>) {
  if constexpr (C == 0 || sizeof(T) == 8) {
    return nullptr;
  } else {
    return channels == C ? accumulate_narrow<T, C> : narrow_kernel<T, C - 1>(channels);
  }
}

// No scan is needed here, so the blocks that share a tile take turns at its samples, and `lanes`
// neighbouring threads share a sample and read its row together.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    accumulate_backward_kernel(const __grid_constant__ Layout layout, Inputs<T> in, int lanes,
                               const T* __restrict__ d_totals, T* __restrict__ d_weights,
                               T* __restrict__ d_values) {
  using V = Acc<T>;
  __shared__ int owners[kWindow];
  Tile tile(layout, false);
  if (tile.find_rays()) {
    tile.with_ray_values(
        [&](int64_t ray) { return static_cast<int>(ray - tile.first_ray); },
        [&](int i, int ray) { owners[threadIdx.x * kItems + i] = tile.owned >> i & 1 ? ray : -1; });
  }
  __syncthreads();

  const int lane = threadIdx.x % lanes, turn = kThreads / lanes;
#pragma unroll 4
  for (int base = tile.low + tile.channel_group * turn; base < tile.high;
       base += layout.channel_groups * turn) {
    const int place = base + threadIdx.x / lanes;
    const int64_t sample = tile.window + place;
    V dot = 0;
    if (place < tile.high) {
      const bool owned = owners[place] >= 0;
      const T* cotangents = d_totals + (tile.first_ray + owners[place]) * in.channels;
      const V weight = owned ? static_cast<V>(in.weights[sample]) : V(0);
      for (int c = lane; c < in.channels; c += lanes) {
        const int64_t at = sample * in.channels + c;
        const V g = owned ? static_cast<V>(cotangents[c]) : V(0);
        const V value = in.values && d_weights ? static_cast<V>(in.values[at]) : V(1);
        dot += g == 0 ? V(0) : g * value;
        if (d_values) d_values[at] = static_cast<T>(weight * g);
      }
    }
    for (int step = lanes / 2; step; step /= 2) dot += __shfl_xor_sync(kFullMask, dot, step);
    if (d_weights && lane == 0 && place < tile.high) d_weights[sample] = static_cast<T>(dot);
  }
}

void accumulate(Call& call) {
  if (call.text("strategy") == "rows") return accumulate_wide(call);
  const Tensor weights = call.input("weights"), totals = call.output("totals");
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Inputs<T> in(call);
    const auto narrow = in.values ? narrow_kernel<T>(in.channels) : nullptr;
    const Layout layout =
        plan_tiles(call, weights, {totals}, narrow ? 1 : ceil_div(in.channels, kGroupChannels));
    launch_tiles(narrow ? narrow : accumulate_kernel<T>, layout, call.stream, in, totals.as<T>());
  });
}

void accumulate_backward(Call& call) {
  if (call.text("strategy") == "rows") return accumulate_wide_backward(call);
  const Tensor weights = call.input("weights");
  Layout layout = reuse_tiles(call, weights, false);
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Inputs<T> in(call);
    int lanes = 1;
    while (lanes < kWarpSize && lanes * 2 <= in.channels) lanes *= 2;
    const int64_t filling = 8 * multiprocessors() / ceil_div(layout.size, kStride);
    layout.channel_groups = std::clamp<int64_t>(filling, 1, kItems * lanes);
    launch_tiles(accumulate_backward_kernel<T>, layout, call.stream, in, lanes,
                 call.input("d_totals").as<T>(), call.output("d_weights").as<T>(),
                 call.output("d_values").as<T>());
  });
}

JAX_EXT_HANDLER(accumulate);
JAX_EXT_HANDLER(accumulate_backward);

}  // namespace
}  // namespace jax_ext::rays
