// knn and ball_query in two or three dimensions, through a tree of bounding boxes.
//
// A leaf is 32 consecutive points of the sorted cloud, and a node is 32 boxes. One warp serves one
// query, so each lane tests one box or one point and lanes never diverge. The walk is depth first,
// and takes the best box of each node first.
//
// Both searches want the least keys (score, index). For knn the score is the distance, and for
// ball_query it is 0 inside the ball. A box's key is its least possible score with its least index,
// so boxes are pruned even among equal points or within a ball that holds the whole cloud.
#include "common/sort.h"
#include "points/search.cuh"
#include "points/sorted.cuh"

namespace jax_ext::points {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMostLevels = 6;  // of nodes, for 2^31 points

// Nodes are numbered as in a heap: the root is 0, and box `i` of node `n` bounds node `32 n + 1 +
// i`. The numbers from `first_leaf` on are leaves.
template <typename T>
struct Trees {
  SortedClouds<T> clouds;
  Box<T>* boxes;       // [clouds, stride]
  IdRange* id_ranges;  // the same, or null
  int64_t stride;
  int first_leaf;
};

// The nodes or leaves at one depth: `count` of them, numbered from `first`.
struct Level {
  int first, count;
  __host__ __device__ int parents() const { return ceil_div(count, kWarpSize); }
  Level above() const { return {(first - 1) / kWarpSize, parents()}; }
};

// A warp bounds one member of the level, or gives an empty box to fill the last parent.
template <typename T>
__global__ void bound_level(Trees<T> trees, Level level) {
  const int64_t warp = global_thread() / kWarpSize, slots = level.parents() * kWarpSize;
  const int64_t cloud = warp / slots, i = warp % slots;
  Box<T> box = Box<T>::empty();
  IdRange ids;
  if (i < level.count && level.first == trees.first_leaf) {
    const int64_t at = cloud * trees.clouds.stride + i * kWarpSize + lane_id();
    box = Box<T>::round(trees.clouds.points[at]);
    if (trees.id_ranges) ids = IdRange::of(trees.clouds.ids[at]);
  } else if (i < level.count) {
    const int64_t at = cloud * trees.stride + (level.first + i) * kWarpSize + lane_id();
    box = trees.boxes[at];
    if (trees.id_ranges) ids = trees.id_ranges[at];
  }
  box.include_warp();
  ids.include_warp();
  if (lane_id() > 0) return;
  const int64_t at = cloud * trees.stride + level.first - 1 + i;
  trees.boxes[at] = box;
  if (trees.id_ranges) trees.id_ranges[at] = ids;
}

template <typename T>
Trees<T> build_trees(Call& call, const Clouds<T>& clouds, bool with_ids) {
  Trees<T> trees = {sort_clouds(call, clouds, with_ids ? bits_for(clouds.size) : 0)};
  Level level = {1, static_cast<int>(trees.clouds.stride / kWarpSize)};
  for (int64_t room = kWarpSize; room < level.count; room *= kWarpSize) level.first += room;
  trees.first_leaf = level.first;
  trees.stride = level.first - 1 + level.parents() * kWarpSize;
  trees.boxes = call.workspace.take<Box<T>>(clouds.count * trees.stride);
  if (with_ids) trees.id_ranges = call.workspace.take<IdRange>(clouds.count * trees.stride);
  for (; level.first > 0; level = level.above()) {
    const int64_t warps = clouds.count * level.parents() * kWarpSize;
    launch(bound_level<T>, {blocks_for(warps, kWarps), kThreads}, call.stream, trees, level);
  }
  return trees;
}

// A box that the walk has yet to enter. That with the least `turn` goes first.
template <typename T>
struct alignas(16) Visit {
  Key<T> key;
  uint32_t turn;
};

constexpr uint32_t kNever = ~0u;

// For knn, the nearest box goes first. Of those that hold the query, the smallest does: a large one
// is often a jump of the curve, and starting there would double the work on a lidar sweep.
template <typename T>
__device__ uint32_t turn_of(T nearest, const Box<T>& box) {
  const T size = (box.high.x - box.low.x) + (box.high.y - box.low.y) + (box.high.z - box.low.z);
  return to_bits(static_cast<float>(nearest > 0 ? -nearest : fabs(size)));  // by the sign bit first
}

// The grid has the queries along x, and clouds from `first_cloud` on along y.
template <typename T, bool kBall, bool kIds>
__global__ void __launch_bounds__(kThreads, 32 / sizeof(T))
    search_trees(Trees<T> trees, Search<T> search, int64_t first_cloud) {
  __shared__ Visit<T> stack[kMostLevels - 1][kThreads];  // the boxes of the nodes above
  const int64_t cloud = first_cloud + blockIdx.y, row = global_thread() / kWarpSize;
  if (row >= search.queries.size) return;
  const int64_t at = cloud * search.queries.size + row;
  const Point<T> query = search.queries.point(cloud, row);
  const int id = search.queries.id(at), excluded = search.excluded ? search.excluded[at] : -1;
  const T limit = kBall ? search.limits[at] : 0;
  const int64_t first_point = cloud * trees.clouds.stride + lane_id();
  const int64_t first_box = cloud * trees.stride + lane_id();
  const Point<T>* points = trees.clouds.points + first_point;
  const Box<T>* boxes = trees.boxes + first_box;

  const auto key_of = [&](T distance, int index) {
    if (kBall) return distance < limit ? Key<T>::of(0, index) : Key<T>::none();
    return Key<T>::of(distance, index);
  };
  const auto open = [&](uint32_t node) {
    const Box<T> box = boxes[node * kWarpSize];
    const T nearest = distance(query, box);
    Visit<T> visit = {key_of(nearest, box.low.index), static_cast<uint32_t>(box.low.index)};
    if (!kBall) visit.turn = turn_of(nearest, box);
    if (kIds && !trees.id_ranges[first_box + node * kWarpSize].holds(id)) visit.turn = kNever;
    return visit;
  };

  Shortlist<T> shortlist;
  bool searching = query.index != kNoIndex;
  for (int64_t done = 0; done < search.k; done += kWarpSize) {
    shortlist.start(search.k - done, done == 0);
    uint32_t node = 0;
    Visit<T>* top = &stack[0][threadIdx.x];
    Visit<T> visit = searching ? open(node) : Visit<T>{Key<T>::none(), kNever};
    while (true) {
      if (!shortlist.wants(visit.key)) visit.turn = kNever;
      const uint32_t turn = warp_min(visit.turn);
      if (turn == kNever) {
        if (node == 0) break;
        node = (node - 1) / kWarpSize;
        visit = *(top -= kThreads);
        continue;
      }
      bool is_next = visit.turn == turn;
      unsigned next = __ballot_sync(kFullMask, is_next);
      if (!kBall && next & (next - 1)) {
        is_next = visit.key.index == warp_min(is_next ? visit.key.index : kNever);
        next = __ballot_sync(kFullMask, is_next);
      }
      if (is_next) visit.turn = kNever;
      const uint32_t child = node * kWarpSize + 1 + last_lane(next);
      if (child < trees.first_leaf) {
        *top = visit;
        top += kThreads;
        visit = open(node = child);
        continue;
      }
      const uint32_t leaf = (child - trees.first_leaf) * kWarpSize;
      const Point<T> p = points[leaf];
      const bool same_id = !kIds || trees.clouds.ids[first_point + leaf] == id;
      shortlist.offer(key_of(distance(query, p), p.index), same_id && p.index != excluded);
    }
    shortlist.write(search.indices, search.distances, at * search.k + done);
    searching = shortlist.is_full();
  }
}

template <bool kBall>
void run_search(Call& call) {
  const Tensor points = call.input("points"), ids = call.input("batch");
  dispatch_coordinates(points.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Clouds<T> clouds = clouds_of<T>(points, ids, call.batch());
    const Search<T> search = {
        clouds_of<T>(call.input("queries"), call.input("query_batch"), call.batch()),
        call.input("excluded").as<int>(),
        call.input("limits").as<T>(),
        static_cast<int>(call.integer("k")),
        call.output("indices").as<int>(),
        call.output("distances").as<T>()};
    require(search.queries.size <= INT_MAX, "there must be fewer than 2**31 queries");
    if (try_scan(call, clouds, search)) return;
    const Trees<T> trees = build_trees(call, clouds, bool(ids));
    constexpr int64_t kMostAlongY = 65535;
    for (int64_t first = 0; first < call.batch(); first += kMostAlongY) {
      dim3 blocks = blocks_for(search.queries.size, kWarps);
      blocks.y = std::min(kMostAlongY, call.batch() - first);
      launch(ids ? search_trees<T, kBall, true> : search_trees<T, kBall, false>, {blocks, kThreads},
             call.stream, trees, search, first);
    }
  });
}

void knn(Call& call) { run_search<false>(call); }
JAX_EXT_HANDLER(knn);

void ball_query(Call& call) { run_search<true>(call); }
JAX_EXT_HANDLER(ball_query);

}  // namespace
}  // namespace jax_ext::points
