// The points of a hash encoding, as given or sorted along a Z curve.
//
// Scattered points make every corner a trip to L2, whose rate then bounds both kernels. Once they
// are sorted, the points of one block share most corners at the coarser levels. A counting sort
// into fixed bins is enough for that, and costs about as much as one level does.
#pragma once

#include "common/dtypes.cuh"
#include "common/launch.cuh"
#include "common/sort.h"

namespace jax_ext::fields {

constexpr int kThreads = 256;
constexpr int kBinBits = 18;

template <typename P, int D>
struct alignas(16) Point {
  P position[D];
  int32_t index;  // among the points of its table

  __device__ int bin() const {
    constexpr int kBits = kBinBits / D;
    int code = 0;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      const int cell = fmin(fmax(position[axis] * (1 << kBits), P(0)), P((1 << kBits) - 1));
#pragma unroll
      for (int bit = 0; bit < kBits; ++bit) code |= (cell >> bit & 1) << (bit * D + axis);
    }
    return code;
  }
};

template <typename P, int D>
struct Points {
  const P* positions;
  const Point<P, D>* sorted;  // may be null
  int count;                  // for each table of the batch

  __device__ Point<P, D> at(int64_t table, int place) const {
    if (sorted) return sorted[table * count + place];
    Point<P, D> point;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      point.position[axis] = positions[(table * count + place) * D + axis];
    }
    point.index = place;
    return point;
  }
};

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
                            Point<P, D>* sorted) {
  const int64_t place = global_thread(), table = blockIdx.y;
  if (place >= points.count) return;
  const Point<P, D> point = points.at(table, place);
  sorted[starts[(table << kBinBits) + point.bin()] + ranks[table * points.count + place]] = point;
}

// Sorts the points where the strategy that Python chose says to.
template <typename P, int D>
Points<P, D> prepare_points(Call& call) {
  Points<P, D> points = {call.input("positions").as<P>(), nullptr, int(call.rows())};
  if (call.text("strategy") != "sorted") return points;
  const int64_t total = call.batch() * points.count, bins = call.batch() << kBinBits;
  auto* sorted = call.workspace.take<Point<P, D>>(total);
  auto* ranks = call.workspace.take<int32_t>(total);
  auto* starts = call.workspace.take<int32_t>(bins);
  Grid grid = {blocks_for(points.count, kThreads), kThreads};
  grid.blocks.y = call.batch();
  fill_bytes(starts, 0, bins * sizeof(int32_t), call.stream);
  launch(rank_points<P, D>, grid, call.stream, points, starts, ranks);
  exclusive_sum(starts, starts, bins, call.workspace, call.stream);
  launch(move_points<P, D>, grid, call.stream, points, starts, ranks, sorted);
  points.sorted = sorted;
  return points;
}

}  // namespace jax_ext::fields
