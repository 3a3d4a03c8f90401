// Sorting points into the bins of a Z curve: by counting, or more slowly in a repeatable order.
#include "common/sort.h"
#include "fields/hash_points.cuh"

namespace jax_ext::fields {
namespace {

// Counts the points of each bin, and ranks each within its bin. Neighbours in a warp stay
// neighbours, and take one atomic between them, which matters when padding fills one bin.
template <typename P, int D>
__global__ void rank_points(Points<P, D> points, int32_t* counts, int32_t* ranks) {
  const int64_t place = global_thread(), table = blockIdx.y;
  const int bin = place < points.count ? points.at(table, place).bin() : -1;
  const int before = __shfl_up_sync(kFullMask, bin, 1);
  const unsigned heads = __ballot_sync(kFullMask, lane_id() == 0 || bin != before);
  const unsigned later = heads >> lane_id() >> 1;
  const int head = 31 - __clz(heads & kFullMask >> (31 - lane_id()));
  int rank = 0;
  if (lane_id() == head && bin >= 0) {
    rank = atomicAdd(counts + (table << kBinBits) + bin, later ? __ffs(later) : kWarpSize - head);
  }
  rank = __shfl_sync(kFullMask, rank, head) + lane_id() - head;
  if (bin >= 0) ranks[table * points.count + place] = rank;
}

template <typename P, int D>
__global__ void move_points(Points<P, D> points, const int32_t* starts, const int32_t* ranks,
                            uint32_t* sorted) {
  const int64_t place = global_thread(), table = blockIdx.y;
  if (place >= points.count) return;
  const Point<P, D> point = points.at(table, place);
  store_point(sorted,
              starts[(table << kBinBits) + point.bin()] + ranks[table * points.count + place],
              point);
}

template <typename P, int D>
__global__ void number_points(Points<P, D> points, uint32_t* keys, int32_t* places) {
  const int64_t place = global_thread(), table = blockIdx.y;
  if (place >= points.count) return;
  keys[table * points.count + place] = table << kBinBits | points.at(table, place).bin();
  places[table * points.count + place] = place;
}

template <typename P, int D>
__global__ void fetch_points(Points<P, D> points, const int32_t* places, uint32_t* sorted) {
  const int64_t table = blockIdx.y, at = table * points.count + global_thread();
  if (global_thread() < points.count) store_point(sorted, at, points.at(table, places[at]));
}

// The points of one bin keep their order, where atomics would rank them differently on each run.
template <typename P, int D>
void sort_stably(Call& call, const Points<P, D>& points, const Grid& grid) {
  const int64_t count = call.batch() * points.count;
  auto* keys = call.workspace.take<uint32_t>(2 * count);
  auto* places = call.workspace.take<int32_t>(2 * count);
  launch(number_points<P, D>, grid, call.stream, points, keys, places);
  sort_pairs(keys, keys + count, places, places + count, count,
             bits_for((call.batch() << kBinBits) - 1), call.workspace, call.stream);
  launch(fetch_points<P, D>, grid, call.stream, points, places + count,
         call.output("sorted").as<uint32_t>());
}

template <typename P, int D>
void sort_points(Call& call) {
  static_assert(sizeof(Point<P, D>) == 4 * sizeof(P));  // as Python allocates them
  const Points<P, D> points = points_of<P, D>(call);
  Grid grid = {blocks_for(points.count, kThreads), kThreads};
  grid.blocks.y = call.batch();
  if (call.flag("stable")) return sort_stably(call, points, grid);
  const int64_t bins = call.batch() << kBinBits;
  auto* ranks = call.workspace.take<int32_t>(call.batch() * points.count);
  auto* starts = call.workspace.take<int32_t>(bins);
  fill_bytes(starts, 0, bins * sizeof(int32_t), call.stream);
  launch(rank_points<P, D>, grid, call.stream, points, starts, ranks);
  exclusive_sum(starts, starts, bins, call.workspace, call.stream);
  launch(move_points<P, D>, grid, call.stream, points, starts, ranks,
         call.output("sorted").as<uint32_t>());
}

void hash_sort(Call& call) {
  const Tensor positions = call.input("positions");
  dispatch_bool(positions.dtype == DType::kF64, [&](auto is_double) {
    using P = std::conditional_t<decltype(is_double)::value, double, float>;
    positions.dim(-1) == 2 ? sort_points<P, 2>(call) : sort_points<P, 3>(call);
  });
}

JAX_EXT_HANDLER(hash_sort);

}  // namespace
}  // namespace jax_ext::fields
