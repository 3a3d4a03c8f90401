// knn and ball_query by trying every pair, for small clouds and for a few queries. The keys, and so
// the results, are those of search.cu.
#include "points/search.cuh"

namespace jax_ext::points {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;
constexpr int kMostSharers = 16;  // warps that divide a cloud in `scan_nearest`

template <typename T>
struct Query {
  int64_t cloud;
  Point<T> point;
  int id, excluded;
  T limit;

  // `at` counts the queries of all the clouds.
  __device__ Query(const Search<T>& search, int64_t at)
      : cloud(at / search.queries.size),
        point(search.queries.point(cloud, at - cloud * search.queries.size)),
        id(search.queries.id(at)),
        excluded(search.excluded ? search.excluded[at] : -1),
        limit(search.limits ? search.limits[at] : 0) {}

  __device__ bool may_take(int index, int other_id) const {
    return point.index != kNoIndex && index != kNoIndex && index != excluded && other_id == id;
  }

  // The key of the cloud's i-th point, or none if that is `end` or later.
  template <bool kBall>
  __device__ Key<T> key(const Clouds<T>& clouds, uint32_t i, uint32_t end) const {
    const uint32_t read = min(i, end - 1);
    // A ball's limit is finite, so it leaves out padding by itself.
    const Point<T> p = kBall ? clouds.as_given(cloud, read) : clouds.point(cloud, read);
    const T apart = distance(point, p);
    const bool allowed = may_take(p.index, clouds.id(cloud * clouds.size + read));
    return i < end && allowed && (!kBall || apart < limit) ? Key<T>::of(kBall ? 0 : apart, i)
                                                           : Key<T>::none();
  }
};

// A warp writes the k least of `key_at(i)` for i in [begin, end), from place `at` on.
template <typename T, typename KeyAt>
__device__ void select(uint32_t begin, uint32_t end, KeyAt key_at, int k, int* indices,
                       T* distances, int64_t at) {
  constexpr int kAtOnce = 8;  // points that a lane loads before it waits for any
  Shortlist<T> shortlist;
  for (int64_t done = 0; done < k; done += kWarpSize) {
    if (done > 0 && !shortlist.is_full()) end = begin;
    shortlist.start(k - done, done == 0);
    for (uint32_t first = begin; first < end; first += kAtOnce * kWarpSize) {
      Key<T> keys[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) keys[j] = key_at(first + j * kWarpSize + lane_id());
      bool is_wanted = false;
#pragma unroll
      for (const Key<T>& key : keys) is_wanted |= shortlist.wants(key);
      if (!__any_sync(kFullMask, is_wanted)) continue;
#pragma unroll
      for (const Key<T>& key : keys) shortlist.offer(key, true);
    }
    shortlist.write(indices, distances, at + done);
  }
}

// A warp searches one of the `parts` of a cloud for one query. Adjacent warps take the same part,
// and so find it in L1. The results are [query, part, k].
template <typename T, bool kBall>
__global__ void __launch_bounds__(kThreads)
    scan_parts(Clouds<T> clouds, Search<T> search, unsigned parts) {
  let_next_kernel_start();
  const int64_t warp = global_thread() / kWarpSize, queries = clouds.count * search.queries.size;
  const int64_t part = warp / queries, at = warp - part * queries;
  if (part >= parts) return;
  const Query<T> query(search, at);
  const uint32_t length = ceil_div<uint32_t>(clouds.size, parts), begin = part * length;
  const uint32_t end = min(begin + length, static_cast<uint32_t>(clouds.size));
  const auto key_at = [&](uint32_t i) { return query.template key<kBall>(clouds, i, end); };
  select(begin, end, key_at, search.k, search.indices, search.distances,
         (at * parts + part) * search.k);
}

// A warp merges the lists of one query.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    merge_parts(const int* indices, const T* distances, Search<T> search, unsigned parts) {
  const int64_t at = global_thread() / kWarpSize;
  wait_for_previous_kernel();
  if (at >= search.queries.count * search.queries.size) return;
  const uint32_t count = parts * search.k;
  const auto key_at = [&](uint32_t i) {
    const int64_t place = at * count + min(i, count - 1);
    const Key<T> key = Key<T>::of(distances[place], indices[place]);
    return i < count && indices[place] >= 0 ? key : Key<T>::none();
  };
  select(0, count, key_at, search.k, search.indices, search.distances, at * search.k);
}

// A ball's points are met in the order in which they are wanted, so no shortlist is needed. A query
// has one warp, or a whole block of kSharers warps that take adjacent points.
template <typename T, int kSharers>
__global__ void __launch_bounds__(std::max(kThreads, kSharers* kWarpSize))
    scan_balls(Clouds<T> clouds, Search<T> search) {
  constexpr int kAtOnce = kSharers > 1 && sizeof(T) == 4 ? 8 : 4, kStep = kAtOnce * kWarpSize;
  __shared__ int counts[2][kSharers];
  const int64_t at = global_thread() / (kSharers * kWarpSize);
  if (at >= clouds.count * search.queries.size) return;
  const Query<T> query(search, at);
  const int warp = threadIdx.x / kWarpSize % kSharers;
  int* indices = search.indices + at * search.k;
  int found = 0;
  for (uint32_t first = 0, turn = 0; first < clouds.size && found < search.k;
       first += kSharers * kStep, turn ^= 1) {
    Key<T> keys[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      keys[j] = query.template key<true>(clouds, first + warp * kStep + j * kWarpSize + lane_id(),
                                         clouds.size);
    }
    unsigned inside[kAtOnce];
    int count = 0, next = found;
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j)
      count += __popc(inside[j] = __ballot_sync(kFullMask, keys[j].index != kNoIndex));
    if constexpr (kSharers > 1) {
      static_assert(kSharers == kWarpSize);
      if (lane_id() == 0) counts[turn][warp] = count;
      __syncthreads();
      next += __reduce_add_sync(kFullMask, lane_id() < warp ? counts[turn][lane_id()] : 0);
      count = __reduce_add_sync(kFullMask, counts[turn][lane_id()]);
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; next += __popc(inside[j++])) {
      const int slot = next + __popc(inside[j] & ((1u << lane_id()) - 1));
      if (keys[j].index != kNoIndex && slot < search.k) indices[slot] = keys[j].index;
    }
    found += count;
  }
  for (int64_t slot = found + warp * kWarpSize + lane_id(); slot < search.k;
       slot += kSharers * kWarpSize)
    indices[slot] = -1;
}

// For k = 1 with no ids or exclusions, as in Chamfer distance. Each lane has a query. The warps
// of the blocks along y divide the cloud, and the results are [query, y].
template <typename T>
__global__ void __launch_bounds__(kMostSharers* kWarpSize)
    scan_nearest(Clouds<T> clouds, Search<T> search) {
  __shared__ Point<T> staged[kMostSharers][kWarpSize];
  __shared__ Key<T> nearest[kMostSharers][kWarpSize];
  const unsigned blocks = ceil_div(search.queries.size, kWarpSize), warp = threadIdx.x / kWarpSize;
  const int64_t cloud = blockIdx.x / blocks;
  const int64_t row = int64_t{blockIdx.x % blocks} * kWarpSize + lane_id();
  const Point<T> query = search.queries.point(cloud, min(row, search.queries.size - 1));
  const auto read = [&](int i) {
    return i < clouds.size ? clouds.point(cloud, i) : Point<T>::padding();
  };
  T least = kInfinity<T>;
  int index = kNoIndex;
  const int own = blockIdx.y * blockDim.x + warp * kWarpSize, stride = gridDim.y * blockDim.x;
  Point<T> coming = read(own + lane_id());
  for (int first = own; first < clouds.size; first += stride) {
    __syncwarp();
    staged[warp][lane_id()] = coming;
    __syncwarp();
    coming = read(first + stride + lane_id());
#pragma unroll 16
    for (int i = 0; i < kWarpSize; ++i) {
      const Point<T> p = staged[warp][i];
      const T apart = distance(query, p);
      if (apart < least && p.index != kNoIndex) least = apart, index = p.index;
    }
  }
  Key<T> best = nearest[warp][lane_id()] = Key<T>::of(least, index);
  __syncthreads();
  if (warp > 0 || row >= search.queries.size) return;
  for (int w = 1; w < blockDim.x / kWarpSize; ++w) {
    if (nearest[w][lane_id()] < best) best = nearest[w][lane_id()];
  }
  const int64_t at = (cloud * search.queries.size + row) * gridDim.y + blockIdx.y;
  const bool found = query.index != kNoIndex && best.index != kNoIndex;
  if (search.indices) search.indices[at] = found ? static_cast<int>(best.index) : -1;
  if (search.distances) search.distances[at] = found ? from_bits(best.score) : kInfinity<T>;
}

// `start(each)` launches a kernel that writes a list for each query and part.
template <typename T, typename Start>
void search_in_parts(Call& call, const Search<T>& search, unsigned parts, Start start) {
  if (parts == 1) return start(search);
  const int64_t queries = search.queries.count * search.queries.size;
  Search<T> each = search;
  each.indices = call.workspace.take<int>(queries * parts * search.k);
  each.distances = call.workspace.take<T>(queries * parts * search.k);
  start(each);
  launch(merge_parts<T>, overlapping({blocks_for(queries, kWarps), kThreads}), call.stream,
         each.indices, each.distances, search, parts);
}

template <typename T>
void scan(Call& call, const Clouds<T>& clouds, const Search<T>& search) {
  constexpr int64_t kWantedWarps = 4096;
  const int64_t queries = clouds.count * search.queries.size;
  // One warp merges all of a query's lists, so it should have about as much to read as the others.
  const int64_t balanced = std::sqrt(clouds.size / search.k);
  const int64_t most = std::min({kWantedWarps / queries, balanced, clouds.size / 512});
  const unsigned parts = std::max<int64_t>(most, 1);
  search_in_parts(call, search, parts, [&](const Search<T>& each) {
    launch(search.limits ? scan_parts<T, true> : scan_parts<T, false>,
           {blocks_for(queries * parts, kWarps), kThreads}, call.stream, clouds, each, parts);
  });
}

// For `blocks` warps of queries.
template <typename T>
void find_nearest(Call& call, const Clouds<T>& clouds, const Search<T>& search, int64_t blocks) {
  const int64_t wanted = std::min(8192 / blocks, clouds.size / (2 * kWarpSize));
  const unsigned warps = std::clamp<int64_t>(wanted, 1, kMostSharers);
  const unsigned parts =
      std::max<int64_t>(std::min(2 * kPlannedMultiprocessors / blocks, clouds.size / 2048), 1);
  search_in_parts(call, search, parts, [&](const Search<T>& each) {
    launch(scan_nearest<T>, {dim3(blocks_for(blocks, 1).x, parts), warps * kWarpSize}, call.stream,
           clouds, each);
  });
}

}  // namespace

template <typename T>
bool try_scan(Call& call, const Clouds<T>& clouds, const Search<T>& search) {
  const int64_t queries = clouds.count * search.queries.size;
  if (queries == 0 || clouds.size == 0 || search.k == 0) return false;
  const bool is_plain = !clouds.ids && !search.queries.ids && !search.excluded;
  const bool is_ball = search.limits && search.indices && !search.distances;
  if (is_ball && clouds.size <= 2048) {
    launch(scan_balls<T, 1>, {blocks_for(queries, kWarps), kThreads}, call.stream, clouds, search);
    return true;
  }
  const double pairs = 1.0 * queries * clouds.size;
  if (is_ball && queries <= 512 && pairs <= 1 << 26 && (queries > 100 || clouds.size <= 1 << 16)) {
    launch(scan_balls<T, kWarpSize>, {blocks_for(queries, 1), kWarpSize * kWarpSize}, call.stream,
           clouds, search);
    return true;
  }
  const int64_t blocks = clouds.count * ceil_div(search.queries.size, kWarpSize);
  const bool is_small = clouds.size <= 1024 || 1.0 * clouds.size * blocks * kWarpSize <= 1 << 27;
  if (!search.limits && search.k == 1 && is_plain && is_small &&
      (clouds.size <= 8192 || search.queries.size >= 8))
    return find_nearest(call, clouds, search, blocks), true;
  // Building a tree takes as long as 100 scans of the cloud, and at least as long as 2^23 pairs.
  // With short lists, a scan of twice as many still beats a tree that needs a large sort.
  const int passes = ceil_div(search.k, kWarpSize);
  const bool is_quick = !is_ball && search.k <= 8 && clouds.count * clouds.size > 4096;
  if (search.queries.size * passes > 100 && pairs * passes > 1 << (is_quick ? 24 : 23))
    return false;
  return scan(call, clouds, search), true;
}

template bool try_scan(Call&, const Clouds<float>&, const Search<float>&);
template bool try_scan(Call&, const Clouds<double>&, const Search<double>&);

}  // namespace jax_ext::points
