// Farthest point sampling, by one block for each sample, with one barrier for each round of picks.
//
// The sorted cloud is cut into buckets, and each thread keeps one bucket's box and farthest point
// in its registers. A pick can change only the buckets whose box is nearer to it than their
// farthest point is to the earlier picks. Those are few, and each is updated by its thread's whole
// warp. Neighbouring buckets belong to different warps, so that they are updated side by side.
//
// A round picks the warps' best points in order, for as long as that is sure to be exact: the next
// one must be out of reach of the round's earlier picks, and farther than all that remains in their
// warps. So the picks are those of the sequential algorithm, ties included.
#include "common/sort.h"
#include "points/farthest.cuh"
#include "points/sorted.cuh"

namespace jax_ext::points {
namespace {

// A thread needs twice the registers for doubles.
template <typename T>
constexpr int kMostThreads = 4096 / sizeof(T);

template <typename T>
struct Sampling {
  SortedClouds<T> clouds;
  T* distances;       // from each sorted point to the nearest pick; -1 once it is picked itself
  const int* starts;  // [clouds, samples]
  int samples;        // of each cloud
  bool by_id;         // whether each id has a sample of its own
  int n;
  int* picks;  // [clouds, samples, n]
};

// The first of `size` places where `reached` is true.
template <typename Fn>
__device__ uint32_t first_where(uint32_t size, Fn reached) {
  uint32_t low = 0;
  for (uint32_t high = size; low < high;) {
    const uint32_t middle = (low + high) / 2;
    reached(middle) ? high = middle : low = middle + 1;
  }
  return low;
}

// Each lane loads `kAtOnce` points of a bucket before it waits for any. With `kMixed`, the sample
// is drawn from several ids, and a pick affects only the points that share its own.
template <typename T, int kAtOnce, bool kMixed>
__global__ void __launch_bounds__(kMostThreads<T>) pick_farthest(Sampling<T> task) {
  __shared__ Candidate<T> offers[2][kWarpSize];  // each warp's best, for even and odd rounds
  const int lane = lane_id(), warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int64_t first = blockIdx.x / task.samples * task.clouds.stride;
  const Point<T>* __restrict__ points = task.clouds.points + first;
  const int* ids = task.clouds.ids + first;
  T* __restrict__ distances = task.distances + first;
  int* picks = task.picks + static_cast<int64_t>(blockIdx.x) * task.n;

  uint32_t begin = 0;
  uint32_t end =
      first_where(task.clouds.stride, [&](auto i) { return points[i].index == kNoIndex; });
  if (task.by_id) {
    const int id = blockIdx.x % task.samples;
    begin = first_where(end, [&](auto i) { return ids[i] >= id; });
    end = first_where(end, [&](auto i) { return ids[i] > id; });
  }
  const uint32_t bucket_size = ceil_div(end - begin, blockDim.x * kWarpSize) * kWarpSize;
  const auto bucket_start = [&](int owner) { return begin + (owner * warps + warp) * bucket_size; };

  Box<T> box = Box<T>::empty();
  IdRange id_range;
  Candidate<T> farthest = Candidate<T>::none();
  const int start = task.starts[blockIdx.x];
  for (int owner = 0; owner < kWarpSize && bucket_start(owner) < end; ++owner) {
    Box<T> bounds = Box<T>::empty();
    IdRange range;
    Candidate<T> best = Candidate<T>::none();
    const uint32_t stop = min(bucket_start(owner) + bucket_size, end);
    for (uint32_t i = bucket_start(owner) + lane; i < stop; i += kWarpSize) {
      const Point<T> p = points[i];
      const int id = kMixed ? ids[i] : 0;
      bounds.include({p, p});
      range.include({id, id});
      best.consider(p, id, distances[i] = kInfinity<T>);
      if (p.index == start)
        best = {{static_cast<uint32_t>(start), 0}, p.x, p.y, p.z, id, kInfinity<T>};
    }
    bounds.include_warp();
    range.include_warp();
    best = best.best_of_warp();
    if (lane == owner) box = bounds, id_range = range, farthest = best;
  }

  bool leads, is_changed = true;
  T runner_up;
  int done = 0;
  for (int round = 0; done < task.n; ++round) {
    if (is_changed) {
      const bool is_best = farthest.key.index == farthest.key.least_of_warp().index;
      leads = is_best && (farthest.key.index != kNoIndex || lane == 0);
      runner_up = farthest.runner_up_of_warp(is_best);
    }
    Candidate<T>* offered = offers[round % 2];
    if (leads) {
      offered[warp] = {farthest.key, farthest.x, farthest.y, farthest.z, farthest.id, runner_up};
    }
    __syncthreads();

    Candidate<T> offer = lane < warps ? offered[lane] : Candidate<T>::none();
    bool is_stale = false;  // whether a pick has come nearer to `offer`
    unsigned near = 0;      // a bit for each picked offer that may change this thread's bucket
    const int done_before = done;
    for (T unoffered = -1; done < task.n; ++done) {
      const Key<T> best = offer.key.least_of_warp();
      const unsigned winners = __ballot_sync(kFullMask, offer.key.index == best.index && !is_stale);
      if (best.index == kNoIndex || !winners || from_bits(~best.score) <= unoffered) break;
      const Candidate<T>& winner = offered[last_lane(winners)];
      const Point<T> pick = winner.point();
      if (threadIdx.x == 0) picks[done] = best.index;
      unoffered = fmax(unoffered, winner.runner_up);
      is_stale |=
          distance(pick, offer.point()) < offer.distance() && (!kMixed || offer.id == winner.id);
      if (offer.key.index == best.index) offer.key = Candidate<T>::none().key;
      const bool reaches =
          distance(pick, box) < farthest.distance() && (!kMixed || id_range.holds(winner.id));
      if (reaches || farthest.key.index == best.index) near |= winners;
    }
    if (done == done_before) break;

    unsigned owners = __ballot_sync(kFullMask, near);
    is_changed = owners;
    while (owners) {
      const int owner = last_lane(owners);
      owners ^= 1u << owner;
      const unsigned own_picks = __shfl_sync(kFullMask, near, owner);
      const uint32_t stop = min(bucket_start(owner) + bucket_size, end);
      Candidate<T> best = Candidate<T>::none();
#pragma unroll 1
      for (uint32_t i = bucket_start(owner) + lane; i < stop; i += kAtOnce * kWarpSize) {
        const Point<T>* own_points = points + i;
        T* own_distances = distances + i;
        const int left = stop - i;
        Point<T> p[kAtOnce] = {};
        T old[kAtOnce];
        int id[kAtOnce] = {};
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          old[j] = -1;
          if (j > 0 && j * kWarpSize >= left) continue;
          p[j] = own_points[j * kWarpSize], old[j] = own_distances[j * kWarpSize];
          if (kMixed) id[j] = ids[i + j * kWarpSize];
        }
#pragma unroll 1
        for (unsigned rest = own_picks; rest; rest ^= 1u << last_lane(rest)) {
          const Candidate<T>& winner = offered[last_lane(rest)];
          const Point<T> pick = winner.point();
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
            const T now = p[j].index == pick.index ? -1 : distance(pick, p[j]);
            if (now < old[j] && (!kMixed || id[j] == winner.id))
              own_distances[j * kWarpSize] = old[j] = now;
          }
        }
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) best.consider(p[j], id[j], old[j]);
      }
      best = best.best_of_warp();
      if (lane == owner) farthest = best;
    }
  }
  for (int64_t i = int64_t{done} + threadIdx.x; i < task.n; i += blockDim.x) picks[i] = -1;
}

template <typename T>
auto kernel_for(int64_t size, bool mixed) {
  if (mixed) return pick_farthest<T, 1, true>;
  if constexpr (std::is_same_v<T, float>) {
    if (size > 3 * kMostThreads<T> * kWarpSize) return pick_farthest<T, 6, false>;
    if (size > kMostThreads<T> * kWarpSize) return pick_farthest<T, 3, false>;
  }
  return pick_farthest<T, 1, false>;
}

void farthest_points(Call& call) {
  const Tensor points = call.input("points"), ids = call.input("batch");
  const Tensor starts = call.input("starts");
  dispatch_coordinates(points.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Clouds<T> clouds = clouds_of<T>(points, ids, call.batch());
    const int samples = starts.dim(-1);
    const bool by_id = call.flag("by_id");
    const int n = call.integer("n");
    int* picks = call.output("picks").as<int>();
    if (!ids && samples == 1 && try_few_farthest(call, clouds, starts.as<int>(), n, picks)) return;
    const int id_bits = ids ? bits_for(by_id ? samples : clouds.size) : 0;
    Sampling<T> task = {
        sort_clouds(call, clouds, id_bits), nullptr, starts.as<int>(), samples, by_id, n, picks};
    task.distances = call.workspace.take<T>(clouds.count * task.clouds.stride);

    // Every warp spends some instructions on every pick, so a small cloud gets fewer.
    const int64_t size = ceil_div(clouds.size, samples);
    constexpr int kUsualWarps = 16;  // whose lanes hold a bucket of 32 for up to 16,384 points
    const bool large = size > kUsualWarps * kWarpSize * kWarpSize;
    const unsigned warps = large ? kMostThreads<T> / kWarpSize
                                 : std::min<int64_t>(ceil_div(size, 4 * kWarpSize), kUsualWarps);
    launch(kernel_for<T>(size, ids && !by_id), {blocks_for(starts.size(), 1), warps * kWarpSize},
           call.stream, task);
  });
}
JAX_EXT_HANDLER(farthest_points);

}  // namespace
}  // namespace jax_ext::points
