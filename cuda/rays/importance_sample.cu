// New interval edges from the inverse of a ray's cumulative weights. A warp takes one ray.
#include <limits>

#include "common/dtypes.cuh"
#include "common/launch.cuh"
#include "rays/importance_search.cuh"

namespace jax_ext::rays {
namespace {

constexpr int kThreads = 128;
constexpr int kRaysPerBlock = kThreads / kWarpSize;
constexpr int kMostSharedBins = 1024;  // longer rays use the workspace

// Writes the running sums of the weights, or of ones if they are all zero, and returns the last.
template <typename T>
__device__ Acc<T> running_sums(const T* weights, int bins, Acc<T>* sums) {
  using P = Acc<T>;
  P total = 0;
  for (int base = 0; base < bins; base += kWarpSize) {
    const int bin = base + lane_id();
    P sum = bin < bins ? static_cast<P>(weights[bin]) : 0;
    if (sum < 0) sum = 0;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const P earlier = __shfl_up_sync(kFullMask, sum, distance);
      if (lane_id() >= distance) sum += earlier;
    }
    sum += total;
    if (bin < bins) sums[bin] = sum;
    total = __shfl_sync(kFullMask, sum, min(bins - base, kWarpSize) - 1);
  }
  if (total == 0) {
    for (int bin = lane_id(); bin < bins; bin += kWarpSize) sums[bin] = bin + 1;
    total = bins;
  }
  __syncwarp();
  return total;
}

template <typename T, bool kShared>
__global__ void __launch_bounds__(kThreads)
    resample(const T* edges, const T* weights, const Acc<T>* offsets, int64_t rays, int bins,
             int samples, Acc<T>* workspace, T* new_edges) {
  using P = Acc<T>;
  const int64_t ray = global_thread() / kWarpSize;
  if (ray >= rays) return;
  edges += ray * (bins + 1);
  new_edges += ray * (samples + 1);
  P* sums = kShared ? dynamic_shared<P>() + threadIdx.x / kWarpSize * bins : workspace + ray * bins;
  const P total = running_sums(weights + ray * bins, bins, sums);
  const P offset = offsets ? offsets[ray] : P(0.5);
  const P lower = edges[0], upper = edges[bins];

  P carried = 0;  // the last quantile of the turn before
  for (int base = 0; base < samples; base += kWarpSize) {
    const int k = base + lane_id();
    // Staying below the total keeps the last quantile out of any empty bins at the end.
    const P target = fmin((k + offset) / samples, 1 - std::numeric_limits<P>::epsilon()) * total;
    const int bin = count_leading(bins - 1, [&](int i) { return sums[i] <= target; });
    const P before = bin ? sums[bin - 1] : 0, left = edges[bin], right = edges[bin + 1];
    const P quantile = left + (target - before) / (sums[bin] - before) * (right - left);

    P previous = __shfl_up_sync(kFullMask, quantile, 1);
    if (lane_id() == 0) previous = carried;
    carried = __shfl_sync(kFullMask, quantile, kWarpSize - 1);
    if (k == 0 || k >= samples) continue;
    const P half_gap = (quantile - previous) / 2;
    new_edges[k] = previous + half_gap;
    const P first = previous - half_gap, last = quantile + half_gap;
    if (k == 1) new_edges[0] = first < lower ? lower : first;
    if (k == samples - 1) new_edges[samples] = last > upper ? upper : last;
  }
  if (samples == 1 && lane_id() < 2) new_edges[lane_id()] = lane_id() ? upper : lower;
}

void importance_sample(Call& call) {
  const Tensor weights = call.input("weights");
  const int bins = weights.dim(-1);
  const bool shared = bins <= kMostSharedBins;
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    using P = Acc<T>;
    const size_t shared_bytes = shared ? kRaysPerBlock * bins * sizeof(P) : 0;
    launch(shared ? resample<T, true> : resample<T, false>,
           {blocks_for(call.batch(), kRaysPerBlock), kThreads, shared_bytes}, call.stream,
           call.input("edges").as<T>(), weights.as<T>(), call.input("offset").as<P>(), call.batch(),
           bins, int(call.integer("num_samples")),
           shared ? nullptr : call.workspace.take<P>(weights.size()),
           call.output("new_edges").as<T>());
  });
}

JAX_EXT_HANDLER(importance_sample);

}  // namespace
}  // namespace jax_ext::rays
