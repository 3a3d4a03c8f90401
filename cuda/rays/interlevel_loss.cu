// The proposal loss of Mip-NeRF 360. A warp takes one ray.
//
// Both sets of edges ascend, so the pairs of intervals that overlap number no more than the
// intervals. Summing them directly is linear, and loses no digits to a difference of running sums.
#include <cfloat>

#include "common/dtypes.cuh"
#include "common/launch.cuh"
#include "rays/importance_search.cuh"

namespace jax_ext::rays {
namespace {

constexpr int kThreads = 128;

template <typename T>
struct Histograms {
  const T* edges;
  const T* proposal_edges;
  int64_t rays;
  int bins, proposal_bins;

  explicit Histograms(const Call& call)
      : edges(call.input("edges").as<T>()),
        proposal_edges(call.input("proposal_edges").as<T>()),
        rays(call.batch()),
        bins(call.input("weights").dim(-1)),
        proposal_bins(call.input("proposal_weights").dim(-1)) {}

  __device__ Acc<T> edge(int64_t ray, int i) const { return edges[ray * (bins + 1) + i]; }
  __device__ Acc<T> proposal_edge(int64_t ray, int j) const {
    return proposal_edges[ray * (proposal_bins + 1) + j];
  }
  Grid grid() const { return {blocks_for(rays * kWarpSize, kThreads), kThreads}; }
};

// `slopes`, which may be null, gets the loss's derivative by each interval's bound.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    excess_weight(Histograms<T> h, const T* weights, const T* proposal_weights, T* loss,
                  Acc<T>* slopes) {
  using P = Acc<T>;
  const int64_t ray = global_thread() / kWarpSize;
  if (ray >= h.rays) return;
  P sum = 0;
  for (int i = lane_id(); i < h.bins; i += kWarpSize) {
    const P left = h.edge(ray, i), right = h.edge(ray, i + 1), weight = weights[ray * h.bins + i];
    int j =
        count_leading(h.proposal_bins, [&](int j) { return h.proposal_edge(ray, j + 1) <= left; });
    P bound = 0;
    for (; j < h.proposal_bins && h.proposal_edge(ray, j) <= right; ++j) {
      bound += static_cast<P>(proposal_weights[ray * h.proposal_bins + j]);
    }
    const P excess = weight < bound ? 0 : weight - bound, share = excess / (weight + FLT_EPSILON);
    sum += excess * share;
    if (slopes) slopes[ray * h.bins + i] = -2 * share;
  }
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kFullMask, sum, distance);
  }
  if (lane_id() == 0) loss[ray] = sum;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    gather_slopes(Histograms<T> h, const Acc<T>* slopes, const T* d_loss, T* d_proposal_weights) {
  using P = Acc<T>;
  const int64_t ray = global_thread() / kWarpSize;
  if (ray >= h.rays) return;
  const P scale = d_loss[ray];
  for (int j = lane_id(); j < h.proposal_bins; j += kWarpSize) {
    const P left = h.proposal_edge(ray, j), right = h.proposal_edge(ray, j + 1);
    int i = count_leading(h.bins, [&](int i) { return h.edge(ray, i + 1) < left; });
    P sum = 0;
    for (; i < h.bins && h.edge(ray, i) < right; ++i) sum += slopes[ray * h.bins + i];
    d_proposal_weights[ray * h.proposal_bins + j] = scale * sum;
  }
}

void interlevel_loss(Call& call) {
  dispatch_float(call.input("weights").dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Histograms<T> h(call);
    launch(excess_weight<T>, h.grid(), call.stream, h, call.input("weights").as<T>(),
           call.input("proposal_weights").as<T>(), call.output("loss").as<T>(),
           call.output("slopes").as<Acc<T>>());
  });
}

void interlevel_loss_backward(Call& call) {
  dispatch_float(call.input("weights").dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Histograms<T> h(call);
    launch(gather_slopes<T>, h.grid(), call.stream, h, call.input("slopes").as<Acc<T>>(),
           call.input("d_loss").as<T>(), call.output("d_proposal_weights").as<T>());
  });
}

JAX_EXT_HANDLER(interlevel_loss);
JAX_EXT_HANDLER(interlevel_loss_backward);

}  // namespace
}  // namespace jax_ext::rays
