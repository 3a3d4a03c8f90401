// Tile binning: lists, for each tile, the Gaussians that overlap it, nearest first.
//
// A pair is one Gaussian with one tile that it overlaps; gsplat calls it an intersection. The
// Gaussians are sorted by depth once, and their pairs are written in that order, so an overflow
// loses the farthest. A stable sort by tile then keeps the depth order within each tile, and needs
// only the few bits of a tile's number, where a combined key would need 64.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "common/sort.h"
#include "splats/sort.cuh"

namespace jax_ext::splats {
namespace {

constexpr int kThreads = 256;
constexpr int kScanned = 4, kScanStep = kThreads * kScanned;
constexpr int kListed = 8;  // pairs that one thread writes

struct Range {
  int begin, end;
};

// The tiles, along an axis of `size` pixels, whose pixel centres span part of `covered`.
__device__ inline Range tiles_of(Interval covered, int size) {
  const float low = fmaxf(covered.low, 0.5f), high = fminf(covered.high, size - 0.5f);
  if (!(low <= high)) return {0, 0};
  return {__float2int_ru(__fsub_rn(low, kTile - 0.5f) / kTile),
          __float2int_rd(__fsub_rn(high, 0.5f) / kTile) + 1};
}

__device__ inline Range tiles_in_row(const Ellipse& ellipse, int row, const Image& image) {
  const int top = row * kTile, bottom = min(top + kTile, image.height);
  return tiles_of(ellipse.columns(top + 0.5f, bottom - 0.5f), image.width);
}

struct Binning {
  Image image;
  const float* footprints;
  int64_t gaussians, capacity, slots;  // a list of pairs has `slots`, which is at least 1
  Lists by_depth;                      // only Gaussians that reach a tile are kept
  int32_t *kept, *pairs;               // [batch]
  int32_t* counts;                     // [batch, gaussians], of tiles, by index
  int64_t* chunk_sums;
  int32_t* ends;  // the running sum of `counts` by depth, which saturates

  template <typename T>
  __device__ T* own(T* array) const {
    return array + blockIdx.y * gaussians;
  }
  __device__ Footprint footprint(int64_t index) const {
    return load_footprint(footprints, blockIdx.y * gaussians + index);
  }
};

__global__ void __launch_bounds__(kThreads) count_tiles(Binning bins) {
  let_next_kernel_start();
  const int64_t index = global_thread();
  if (index >= bins.gaussians) return;
  if (index == 0) bins.kept[blockIdx.y] = bins.gaussians;
  const Footprint footprint = bins.footprint(index);
  int count = 0;
  if (footprint.seen()) {
    const Ellipse ellipse(footprint);
    const Range rows = tiles_of(ellipse.rows(), bins.image.height);
    for (int row = rows.begin; row < rows.end; ++row) {
      const Range tiles = tiles_in_row(ellipse, row, bins.image);
      count += tiles.end - tiles.begin;
    }
  }
  // Depths are positive, so their bits sort as they do.
  bins.own(bins.by_depth.keys)[index] = count ? __float_as_uint(footprint.depth) : kNoKey;
  bins.own(bins.by_depth.values)[index] = index;
  bins.own(bins.counts)[index] = count;
}

using Sum = cub::BlockReduce<int64_t, kThreads>;

// The first half of a reduce-then-scan of the tile counts. It also gathers the counts into `ends`,
// in the order of depth.
__global__ void __launch_bounds__(kThreads) sum_chunks(Binning bins) {
  __shared__ Sum::TempStorage storage;
  follow_previous_kernel();
  const Chunk<kScanStep> chunk(bins.kept[blockIdx.y]);
  int64_t sum = 0;
#pragma unroll 4
  for (int64_t i = chunk.begin + threadIdx.x; i < chunk.end; i += kThreads) {
    sum += bins.own(bins.ends)[i] = bins.own(bins.counts)[bins.own(bins.by_depth.values)[i]];
  }
  sum = Sum(storage).Sum(sum);
  if (threadIdx.x == 0) bins.chunk_sums[blockIdx.y * gridDim.x + blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads) scan_chunks(Binning bins, int32_t* dropped) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  follow_previous_kernel();
  int64_t part = 0, before;
  for (int i = threadIdx.x; i < blockIdx.x; i += kThreads) {
    part += bins.chunk_sums[blockIdx.y * gridDim.x + i];
  }
  Scan(storage).InclusiveSum(part, part, before);

  const Chunk<kScanStep> chunk(bins.kept[blockIdx.y]);
  int32_t* ends = bins.own(bins.ends);
  for (int64_t first = chunk.begin; first < chunk.end; first += kScanStep) {
    const int64_t own = first + threadIdx.x * kScanned;
    int64_t sums[kScanned], total;
    for (int i = 0; i < kScanned; ++i) sums[i] = own + i < chunk.end ? ends[own + i] : 0;
    __syncthreads();
    Scan(storage).InclusiveSum(sums, sums, total);
    for (int i = 0; i < kScanned; ++i) {
      if (own + i < chunk.end) ends[own + i] = min(before + sums[i], int64_t{INT_MAX});
    }
    before += total;
  }
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) {
    bins.pairs[blockIdx.y] = min(before, bins.capacity);
    dropped[blockIdx.y] = min(max(before - bins.capacity, int64_t{0}), int64_t{INT_MAX});
  }
}

// The index of the first of `length` sorted values that is above `bound`, as std::upper_bound.
template <typename T>
__device__ int first_above(const T* sorted, int length, int64_t bound) {
  int low = 0;
  while (length > 0) {
    const int half = length / 2;
    const bool beyond = sorted[low + half] <= bound;
    low += beyond ? half + 1 : 0, length = beyond ? length - half - 1 : half;
  }
  return low;
}

// Each thread writes a fixed number of pairs, and finds their Gaussians by binary search. With a
// thread for each Gaussian, one that fills the screen would stall its whole warp.
__global__ void __launch_bounds__(kThreads) list_pairs(Binning bins, Lists pairs) {
  follow_previous_kernel();
  const int64_t first = global_thread() * kListed;
  int wanted = min(bins.pairs[blockIdx.y] - first, int64_t{kListed});
  if (first >= bins.pairs[blockIdx.y]) return;
  const int32_t* ends = bins.own(bins.ends);
  int rank = first_above(ends, bins.kept[blockIdx.y], first);
  int skip = first - (rank ? ends[rank - 1] : 0);
  int64_t slot = blockIdx.y * bins.slots + first;

  Ellipse ellipse;
  Range rows = {0, 0};
  for (int index = 0; wanted > 0; ++rows.begin) {
    if (rows.begin >= rows.end) {
      index = bins.own(bins.by_depth.values)[rank++];
      ellipse = Ellipse(bins.footprint(index));
      rows = tiles_of(ellipse.rows(), bins.image.height);
    }
    const Range tiles = tiles_in_row(ellipse, rows.begin, bins.image);
    const int skipped = min(skip, tiles.end - tiles.begin);
    skip -= skipped;
    for (int tile = tiles.begin + skipped; tile < tiles.end && wanted > 0; ++tile, --wanted) {
      pairs.keys[slot] = rows.begin * bins.image.tiles_across + tile;
      pairs.values[slot++] = index;
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    find_starts(Binning bins, Lists pairs, int32_t* starts) {
  follow_previous_kernel();
  const int64_t list = blockIdx.y * bins.slots, threads = int64_t{gridDim.x} * kThreads;
  const int length = bins.pairs[blockIdx.y], tiles = bins.image.tiles;
  for (int64_t tile = global_thread(); tile <= tiles; tile += threads) {
    starts[blockIdx.y * (tiles + int64_t{1}) + tile] =
        first_above(pairs.keys + list, length, tile - 1);
  }
  for (int64_t i = length + global_thread(); i < bins.slots; i += threads) {
    pairs.values[list + i] = -1;
  }
}

void splat_bin(Call& call) {
  const Tensor footprints = call.input("footprints"), ids = call.output("ids");
  const int64_t batch = call.batch(), gaussians = footprints.dim(-2), slots = ids.dim(-1);
  const auto take = [&](int64_t each) { return call.workspace.take<int32_t>(batch * each); };
  const auto take_keys = [&](int64_t each) { return call.workspace.take<uint32_t>(batch * each); };
  Binning bins = {Image(call), footprints.as<float>(), gaussians, call.integer("capacity"), slots};
  bins.by_depth = {take_keys(gaussians), take(gaussians)};
  bins.kept = take(1), bins.pairs = take(1), bins.counts = take(gaussians);
  bins.chunk_sums = call.workspace.take<int64_t>(batch * kMostChunks);
  const Lists spare = {take_keys(gaussians), take(gaussians)};
  bins.ends = spare.values;

  const auto covering = [&](int64_t threads) {
    return Grid{for_each_element(call, blocks_for(threads, kThreads)), kThreads};
  };
  launch(count_tiles, covering(gaussians), call.stream, bins);
  sort_lists(call, bins.by_depth, spare, bins.kept, gaussians, 32);  // 4 passes: back in by_depth
  const Grid chunks = overlapping({Chunk<kScanStep>::blocks(call, gaussians), kThreads});
  launch(sum_chunks, chunks, call.stream, bins);
  launch(scan_chunks, chunks, call.stream, bins, call.output("dropped").as<int32_t>());

  const int bits = bits_for(bins.image.tiles - 1);
  const Lists sorted = {take_keys(slots), ids.as<int32_t>()};
  Lists from = sorted, to = {take_keys(slots), take(slots)};
  if (sort_passes(bits) % 2) std::swap(from, to);
  launch(list_pairs, overlapping(covering(ceil_div(slots, kListed))), call.stream, bins, from);
  sort_lists(call, from, to, bins.pairs, slots, bits);
  const int64_t threads = std::max<int64_t>(bins.image.tiles + 1, slots / 32);
  launch(find_starts, overlapping(covering(threads)), call.stream, bins, sorted,
         call.output("starts").as<int32_t>());
}
JAX_EXT_HANDLER(splat_bin);

}  // namespace
}  // namespace jax_ext::splats
