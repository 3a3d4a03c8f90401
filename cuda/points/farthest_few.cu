// Farthest point sampling of a few points from a large cloud. Each of the first picks changes much
// of the cloud, which is too much for the single block of farthest.cu. Here the whole GPU updates
// every point, in a cooperative launch whose blocks meet once for each pick.
#include <cooperative_groups.h>

#include "points/farthest.cuh"

namespace jax_ext::points {
namespace {

constexpr int kThreads = kWarpSize * kWarpSize;

// The points that a thread keeps in registers. It reads any others again for each pick.
template <typename T>
constexpr int kHeld = sizeof(T) == 4 ? 8 : 2;

template <typename T>
__device__ Key<T> least_of_block(Key<T> key, Key<T> (&of_warps)[kWarpSize]) {
  key = key.least_of_warp();
  if (lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = key;
  __syncthreads();
  return of_warps[lane_id()].least_of_warp();
}

// A cloud has a row of blocks. Each offers its farthest point, in `offers` [2, clouds, blocks].
template <typename T>
__global__ void __launch_bounds__(kThreads)
    pick_together(Clouds<T> clouds, const int* starts, T* distances, Key<T>* offers, int* picks,
                  int n) {
  __shared__ Key<T> of_warps[2][kWarpSize];
  const Key<T> none = Candidate<T>::none().key;
  const unsigned cloud = blockIdx.y, own = global_thread(), stride = gridDim.x * kThreads;
  const unsigned size = clouds.size;
  distances += int64_t{cloud} * size;

  // Padding and the points already picked are at -1.
  const auto at_first = [](const Point<T>& p) { return p.index == kNoIndex ? -1 : kInfinity<T>; };
  Point<T> held[kHeld<T>];
  T held_distances[kHeld<T>];
#pragma unroll
  for (int j = 0; j < kHeld<T>; ++j) {
    held[j] = own + j * stride < size ? clouds.point(cloud, own + j * stride) : Point<T>::padding();
    held_distances[j] = at_first(held[j]);
  }

  Point<T> pick = Point<T>::padding();
  for (int done = 0; done < n; ++done) {
    const unsigned start = done ? kNoIndex : starts[cloud];
    Key<T> best = none;
    const auto update = [&](const Point<T>& p, unsigned i, T old) {
      const T now = i == pick.index ? -1 : fmin(old, distance(pick, p));
      const Key<T> key = {i, i == start ? 0 : ~to_bits(now)};
      if (now >= 0 && key < best) best = key;
      return now;
    };
#pragma unroll
    for (int j = 0; j < kHeld<T>; ++j)
      held_distances[j] = update(held[j], own + j * stride, held_distances[j]);
    for (unsigned i = own + kHeld<T> * stride; i < size; i += stride) {
      const Point<T> p = clouds.point(cloud, i);
      const T old = done ? distances[i] : at_first(p), now = update(p, i, old);
      if (!done || now < old) distances[i] = now;
    }

    Key<T>* offered = offers + (done % 2 * gridDim.y + cloud) * gridDim.x;
    best = least_of_block(best, of_warps[0]);
    if (threadIdx.x == 0) offered[blockIdx.x] = best;
    cooperative_groups::this_grid().sync();
    best = least_of_block(threadIdx.x < gridDim.x ? offered[threadIdx.x] : none, of_warps[1]);
    pick = best.index == kNoIndex ? Point<T>::padding() : clouds.point(cloud, best.index);
    if (own == 0) picks[int64_t{cloud} * n + done] = best.index == kNoIndex ? -1 : int(best.index);
  }
}

}  // namespace

template <typename T>
bool try_few_farthest(Call& call, const Clouds<T>& clouds, const int* starts, int n, int* picks) {
  // Microseconds on an H100.
  const double in_registers = kHeld<T> * kThreads * kPlannedMultiprocessors;
  const double here =
      n * (3 + 6e-6 * std::max(1.0 * clouds.count * clouds.size - in_registers, 0.));
  const double in_buckets =
      (clouds.size > 4096 ? 80 : 15) + 0.6 * n + 5e-4 * clouds.size * (1 + std::log(n));
  if (here >= in_buckets || clouds.count > kPlannedMultiprocessors) return false;

  Workspace workspace = call.workspace;
  T* distances = workspace.take<T>(clouds.count * clouds.size);
  Key<T>* offers = workspace.take<Key<T>>(2 * kPlannedMultiprocessors);
  const int64_t most = std::min(multiprocessors(), kPlannedMultiprocessors) / clouds.count;
  const dim3 blocks(std::min(ceil_div(clouds.size, 2 * kThreads), most), clouds.count);
  // A dry run goes on, so that the workspace has room for the other method too.
  return !in_dry_run() && blocks.x &&
         try_cooperative_launch(pick_together<T>, {blocks, kThreads}, call.stream, clouds, starts,
                                distances, offers, picks, n);
}

template bool try_few_farthest(Call&, const Clouds<float>&, const int*, int, int*);
template bool try_few_farthest(Call&, const Clouds<double>&, const int*, int, int*);

}  // namespace jax_ext::points
