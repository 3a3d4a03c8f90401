// Farthest point sampling of a few points from a large cloud. Each of the first picks changes much
// of the cloud, which is too much for the single block of farthest.cu. Here the whole GPU updates
// every point, in one launch for each pick.
#include "points/farthest.cuh"

namespace jax_ext::points {
namespace {

constexpr int kThreads = 512, kMostBlocks = 256;  // for one cloud
static_assert(kMostBlocks <= kThreads);

template <typename T>
__device__ Key<T> least_of_block(Key<T> key, Key<T> (&of_warps)[kWarpSize]) {
  key = key.least_of_warp();
  if (lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = key;
  __syncthreads();
  return of_warps[lane_id() % (kThreads / kWarpSize)].least_of_warp();
}

// Pick number `done` is the best of `offered`, which has a key for each block. Before the first,
// `done` is -1. Each block offers its farthest point for the next.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    pick_and_update(Clouds<T> clouds, const int* starts, T* distances, const Key<T>* offered,
                    Key<T>* offers, int* picks, int n, int done) {
  __shared__ Key<T> of_warps[2][kWarpSize];
  const Key<T> none = Candidate<T>::none().key;
  const int64_t cloud = blockIdx.y, first_offer = cloud * gridDim.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Point<T> pick = Point<T>::padding();
  if (done >= 0) {
    const Key<T> own = threadIdx.x < gridDim.x ? offered[first_offer + threadIdx.x] : none;
    const int index = least_of_block(own, of_warps[0]).index;
    if (index != kNoIndex) pick = clouds.point(cloud, index);
    if (blockIdx.x + threadIdx.x == 0) picks[cloud * n + done] = index == kNoIndex ? -1 : index;
    if (done == n - 1) return;
  }

  Key<T> best = none;
  const int start = done < 0 ? starts[cloud] : -1;
  distances += cloud * clouds.size;
#pragma unroll 4
  for (int64_t i = global_thread(); i < clouds.size; i += gridDim.x * kThreads) {
    const Point<T> p = clouds.point(cloud, i);
    const T old = done < 0 ? kInfinity<T> : distances[i];
    T now = done < 0 ? old : fmin(old, distance(pick, p));
    if (p.index == kNoIndex || p.index == pick.index) now = -1;
    if (done < 0 || now < old) distances[i] = now;
    const Key<T> key = {static_cast<uint32_t>(i), i == start ? 0 : ~to_bits(now)};
    if (now >= 0 && key < best) best = key;
  }
  best = least_of_block(best, of_warps[1]);
  if (threadIdx.x == 0) offers[first_offer + blockIdx.x] = best;
}

}  // namespace

template <typename T>
bool try_few_farthest(Call& call, const Clouds<T>& clouds, const int* starts, int n, int* picks) {
  // Microseconds on an H100.
  const double points = 1.0 * clouds.count * clouds.size;
  const double here = (n + 1) * (3 + 4e-6 * points);
  const double in_buckets =
      (clouds.size > 4096 ? 80 : 15) + 0.6 * n +
      5e-4 * clouds.size * (1 + std::log(n)) * ceil_div(clouds.count, kPlannedMultiprocessors);
  if (here >= in_buckets || clouds.count > 65535) return false;

  const int64_t most = std::clamp<int64_t>(2 * kMostBlocks / clouds.count, 1, kMostBlocks);
  const dim3 blocks(std::clamp<int64_t>(clouds.size / (2 * kThreads), 1, most), clouds.count);
  T* distances = call.workspace.take<T>(clouds.count * clouds.size);
  Key<T>* offered = call.workspace.take<Key<T>>(blocks.x * blocks.y);
  Key<T>* offers = call.workspace.take<Key<T>>(blocks.x * blocks.y);
  for (int done = -1; done < n; ++done, std::swap(offered, offers)) {
    launch(pick_and_update<T>, {blocks, kThreads, 0, done >= 0}, call.stream, clouds, starts,
           distances, offered, offers, picks, n, done);
  }
  return true;
}

template bool try_few_farthest(Call&, const Clouds<float>&, const int*, int, int*);
template bool try_few_farthest(Call&, const Clouds<double>&, const int*, int, int*);

}  // namespace jax_ext::points
