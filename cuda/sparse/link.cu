// Building the neighbour tables (routes) of a kernel map, given the cells of its input and output.
//
// A Bloom filter first tells each row which taps may have a source. The rows are sorted by that bit
// mask, so that the rows of a group use nearly the same taps. Only those taps are then looked up in
// the hash table, in the sorted order. So each neighbour table is written once, with coalesced
// stores.
#include <cstdlib>

#include "sparse/cells.cuh"

namespace jax_ext::sparse {
namespace {

// Rows are sorted within windows, whose features stay in L2 while the convolution gathers them.
constexpr int kWindowRows = 1 << 18;
constexpr int kTogether = 3;  // look-ups along x that a thread has in flight
// Up to these counts, a thread for each row would leave most of the GPU idle.
constexpr int kMostRowsByWarps = 1 << 13, kMostRowsByMasks = 1 << 15;

// One direction of the map: `geometry` leads from each row's cell to the `sources` that it reads.
struct Direction {
  const Cell* cells;
  const bool* valid;  // null if the cells are distinct
  int rows;
  RowIndex sources;
  Geometry geometry;
  int own_tap = -1;  // through which a row reads itself, and needs no look-up
};

// A row's sort key: its sample and window, then one bit for each tap, or for several if many.
struct KeyLayout {
  int window_rows, windows, tap_bits, bits;
  uint8_t bit_of_tap[kMaxTaps];

  KeyLayout(const Geometry& geometry, int64_t samples, int rows, bool may_shorten) {
    windows = ceil_div(int64_t{rows}, kWindowRows);
    window_rows = ceil_div(int64_t{rows}, windows);
    const int window_bits = samples * windows > 1 ? bits_for(samples * windows - 1) : 0;
    tap_bits = std::min({geometry.taps, 32 - window_bits, 31});
    bits = window_bits + tap_bits;

    // The taps far from the centre are the rarest, so grouping their rows saves the most work.
    auto distance = [&](int tap) {
      int sum = 0;
      for (int i = 2; i >= 0; tap /= geometry.axes[i--].kernel) {
        const int size = geometry.axes[i].kernel;
        sum += std::abs(tap % size * 2 - size + 1) * (i == 0 ? 3 : 2);  // scenes are mostly level
      }
      return sum;
    };
    std::vector<int> taps(geometry.taps);
    std::iota(taps.begin(), taps.end(), 0);
    std::stable_sort(taps.begin(), taps.end(),
                     [&](int a, int b) { return distance(a) < distance(b); });
    for (int rank = 0; rank < geometry.taps; ++rank) {
      bit_of_tap[taps[rank]] = rank * tap_bits / geometry.taps;
    }

    // The radix sort takes a pass for every 8 bits, so 27 taps would need four. To fit in three,
    // the key leaves out the centre of a submanifold kernel, which every row uses, and the farthest
    // taps share bits in pairs, which does not make groups use more taps. The centre's bit lies
    // beyond the sorted ones.
    constexpr int kShortBits = 24, kMostPairs = 4;
    const int pairs = geometry.taps - 1 + window_bits - kShortBits;
    if (!may_shorten || pairs < 0 || pairs > kMostPairs || 2 * pairs >= geometry.taps) return;
    bits = kShortBits, tap_bits = bits - window_bits;
    bit_of_tap[taps[0]] = tap_bits;
    for (int rank = 1, single = tap_bits - pairs; rank < geometry.taps; ++rank) {
      bit_of_tap[taps[rank]] = rank <= single ? rank - 1 : single + (rank - 1 - single) / 2;
    }
  }

  // In the order of the Gray code, neighbours differ in fewer taps than in plain binary. Descending
  // order leaves the cheapest rows for the end of a launch.
  __device__ uint32_t key(int64_t sample, int row, uint32_t used) const {
    for (int shift = 1; shift < 32; shift *= 2) used ^= used >> shift;
    const uint32_t window = sample * windows + row / window_rows;
    return window << tap_bits | (~used & ((1u << tap_bits) - 1));
  }
  __device__ uint32_t used(uint32_t key) const {
    const uint32_t rank = ~key & ((1u << tap_bits) - 1);
    return rank ^ rank >> 1;
  }
};

// The key bits of the taps through which `cell` may have a source.
__device__ uint32_t likely_taps(const Geometry& geometry, const CellFilter& filter,
                                const KeyLayout& layout, const Cell& cell) {
  const Axis& x = geometry.axes[2];
  uint32_t used = 0;
  // With no branch, so that the loads overlap. `write_route` rules out what is off the grid.
  const auto mark = [&](int first_tap, int tap, uint32_t likely) {
    used |= (likely & (tap < x.kernel)) << layout.bit_of_tap[first_tap + min(tap, x.kernel - 1)];
  };
  geometry.for_each_line(cell, [&](int first_tap, const Cell& line, Axis::Link link) {
    if (x.out_step == 1 || x.out_step == -1) {
      // Three adjacent cells lie in the filter's words for the first and the last of them.
      static_assert(kTogether <= 5);
#pragma unroll 1
      while (link.tap < x.kernel) {
        const uint32_t low = x.out_step > 0 ? link.out : link.out - (kTogether - 1);
        const uint32_t near = filter.may_hold_four(line.with_x(low)) & 15;
        const uint32_t far = filter.may_hold_four(line.with_x(low + kTogether - 1));
        const uint32_t cells = (far << 4 | near) >> low % 4;
#pragma unroll
        for (int i = 0; i < kTogether; ++i, link.tap += x.tap_step, link.out += x.out_step) {
          mark(first_tap, link.tap, cells >> (link.out - low));
        }
      }
    }
#pragma unroll 1
    while (link.tap < x.kernel) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i, link.tap += x.tap_step, link.out += x.out_step) {
        mark(first_tap, link.tap, filter.may_hold_four(line.with_x(link.out)) >> link.out % 4);
      }
    }
  });
  return used;
}

// The same from a warp, whose lanes take a tap each.
__device__ uint32_t likely_taps_of_warp(const Geometry& geometry, const CellFilter& filter,
                                        const KeyLayout& layout, const Cell& cell) {
  uint32_t used = 0;
#pragma unroll 2
  for (int tap = lane_id(); tap < geometry.taps; tap += kWarpSize) {
    const Cell source = geometry.output(cell, tap);
    const uint32_t likely = filter.may_hold_four(source) >> (source.at[2] & 3);
    used |= (likely & geometry.out_shape.holds(source)) << layout.bit_of_tap[tap];
  }
  return __reduce_or_sync(kFullMask, used);
}

// `kLanes` threads take a row: one, or a warp where the rows are too few to fill the GPU.
template <int kLanes>
__global__ void __launch_bounds__(kItemThreads, 4)
    make_keys(Direction direction, const __grid_constant__ KeyLayout layout, uint32_t* keys,
              int32_t* rows) {
  wait_for_previous_kernel();  // which indexes the sources
  Item item = this_item(int64_t{direction.rows} * kLanes);
  item.index /= kLanes;
  if (item.index >= direction.rows) return;
  const int64_t at = item.sample * direction.rows + item.index;
  const Cell cell = direction.cells[at];
  const bool valid = direction.valid ? direction.valid[at] : direction.geometry.shape.holds(cell);
  const CellFilter filter = direction.sources.filter.of_sample(item.sample);
  uint32_t used = !valid       ? 0
                  : kLanes > 1 ? likely_taps_of_warp(direction.geometry, filter, layout, cell)
                               : likely_taps(direction.geometry, filter, layout, cell);
  if (threadIdx.x % kLanes) return;
  used &= (1u << layout.tap_bits) - 1;
  keys[at] = layout.key(item.sample, item.index, used);
  rows[at] = item.index;
}

// The row that the sort put in a place, and the key bits of the taps to look up for it.
struct Place {
  uint32_t used;
  int32_t row;

  __device__ Place(const Direction& direction, const KeyLayout& layout, const uint32_t* keys,
                   const int32_t* order, int64_t sample, int64_t place) {
    const bool real = place < direction.rows;
    const int64_t first = sample * direction.rows;
    used = real ? layout.used(keys[first + place]) : 0;
    // Under a short key, a row with no neighbour looks like padding.
    if (real && !used && direction.own_tap >= 0 && direction.valid[first + order[first + place]]) {
      used = 1u << layout.bit_of_tap[direction.own_tap];
    }
    row = used ? order[first + place] : 0;
  }
};

// `kWidth` is the kernel's size along x, or 0 for any.
template <int kWidth>
__global__ void __launch_bounds__(kItemThreads, 4)
    write_route(Direction direction, const __grid_constant__ KeyLayout layout, const uint32_t* keys,
                const int32_t* order, int32_t* table, uint32_t* masks) {
  wait_for_previous_kernel();  // the last of the sort
  const int rows = direction.rows, taps = direction.geometry.taps;
  const auto [sample, place] = this_item(rows);
  if (place - lane_id() >= rows) return;
  const bool real = place < rows;
  const int64_t first = sample * rows;
  const auto [used, row] = Place(direction, layout, keys, order, sample, place);
  const Cell cell = direction.cells[first + row];
  const CellTable index = direction.sources.table.of_sample(sample);
  const Cell* cells = direction.sources.cells + sample * direction.sources.count;
  table += first * taps + place;
  masks += (sample * mask_groups(rows) + place / kGroupRows) * mask_words(taps);

  uint64_t found = 0;  // a bit for each tap with a source, from the start of the current mask
  unsigned tap = 0;
  const auto write_mask = [&] {
    const uint32_t mask = __reduce_or_sync(kFullMask, static_cast<uint32_t>(found));
    if (lane_id() == 0) *masks = mask;
    ++masks, found >>= kMaskBits;
  };

  const Axis(&axes)[3] = direction.geometry.axes;
  const int width = kWidth ? kWidth : axes[2].kernel;
  for (int tz = 0; tz < axes[0].kernel; ++tz) {
    const int32_t z = axes[0].output(cell.at[0], tz);
    for (int ty = 0; ty < axes[1].kernel; ++ty) {
#pragma unroll 1
      for (int tx = 0; tx < width; tx += kTogether) {
        bool wanted[kTogether], any = false;
        int32_t sources[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          wanted[i] = tx + i < width && used >> layout.bit_of_tap[tap + i] & 1;
          wanted[i] &= tap + i != direction.own_tap;
          sources[i] = -1;
          any |= wanted[i];
        }
        if (any) {
          // No row is indexed under a coordinate of -1.
          const Cell line = {cell.batch, {z, axes[1].output(cell.at[1], ty), 0}};
          Cell queries[kTogether];
#pragma unroll
          for (int i = 0; i < kTogether; ++i)
            queries[i] = line.with_x(axes[2].output(cell.at[2], tx + i));
          index.find_each(queries, wanted, cells, sources);
        }
        const int count = min(kTogether, width - tx);
        uint32_t bits = 0;
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (i >= count) break;
          if (tap + i == direction.own_tap && used) sources[i] = row;
          if (real) __stcs(table, sources[i]);
          table += rows;
          bits |= uint32_t{sources[i] >= 0} << i;
        }
        found |= uint64_t{bits} << tap % kMaskBits;
        if (tap % kMaskBits + count >= kMaskBits) write_mask();
        tap += count;
      }
    }
  }
  if (tap % kMaskBits) write_mask();
}

// The same for few rows. A block takes one mask, and its warps divide that mask's taps.
__global__ void __launch_bounds__(kItemThreads)
    write_route_by_masks(Direction direction, const __grid_constant__ KeyLayout layout,
                         const uint32_t* keys, const int32_t* order, int32_t* table,
                         uint32_t* masks) {
  constexpr int kWarps = kItemThreads / kWarpSize, kOwn = kMaskBits / kWarps;
  __shared__ uint32_t of_warps[kWarps];
  const int rows = direction.rows, taps = direction.geometry.taps, warp = threadIdx.x / kWarpSize;
  const unsigned groups = mask_groups(rows), sample = blockIdx.x / groups;
  const int place = blockIdx.x % groups * kGroupRows + lane_id();
  const int first_tap = blockIdx.y * kMaskBits + warp * kOwn;
  wait_for_previous_kernel();  // the last of the sort
  const auto [used, row] = Place(direction, layout, keys, order, sample, place);
  const Cell cell = direction.cells[int64_t{sample} * rows + row];

  bool wanted[kOwn];
  Cell queries[kOwn];
  int32_t sources[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int tap = first_tap + i;
    wanted[i] = tap < taps && tap != direction.own_tap && used >> layout.bit_of_tap[tap] & 1;
    queries[i] = wanted[i] ? direction.geometry.output(cell, tap) : cell;
  }
  const RowIndex& index = direction.sources;
  index.table.of_sample(sample).find_each(queries, wanted,
                                          index.cells + int64_t{sample} * index.count, sources);
  uint32_t found = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int tap = first_tap + i;
    if (tap == direction.own_tap && used) sources[i] = row;
    if (tap < taps && place < rows)
      table[(int64_t{sample} * taps + tap) * rows + place] = sources[i];
    found |= uint32_t{sources[i] >= 0} << tap % kMaskBits;
  }
  found = __reduce_or_sync(kFullMask, found);
  if (lane_id() == 0) of_warps[warp] = found;
  __syncthreads();
  found = __reduce_or_sync(kFullMask, of_warps[lane_id() % kWarps]);
  if (threadIdx.x == 0) masks[int64_t{blockIdx.x} * gridDim.y + blockIdx.y] = found;
}

void build_route(Call& call, const Direction& direction, const std::string& prefix) {
  require(direction.geometry.taps <= kMaxTaps, "the kernel has too many taps");
  Workspace scratch = call.workspace;
  const int64_t count = call.batch() * direction.rows;
  uint32_t *keys = scratch.take<uint32_t>(count), *sorted_keys = scratch.take<uint32_t>(count);
  int32_t *rows = scratch.take<int32_t>(count),
          *order = call.output(prefix + "order").as<int32_t>();
  const KeyLayout layout(direction.geometry, call.batch(), direction.rows, direction.own_tap >= 0);
  const int lanes = count <= kMostRowsByWarps ? kWarpSize : 1;
  launch(lanes > 1 ? make_keys<kWarpSize> : make_keys<1>,
         overlapping(item_grid(call.batch(), int64_t{direction.rows} * lanes)), call.stream,
         direction, layout, keys, rows);
  sort_pairs(keys, sorted_keys, rows, order, count, layout.bits, scratch, call.stream);
  const auto write = [&](auto kernel, const Grid& grid) {
    launch(kernel, overlapping(grid), call.stream, direction, layout, sorted_keys, order,
           call.output(prefix + "table").as<int32_t>(),
           call.output(prefix + "masks").as<uint32_t>());
  };
  if (count <= kMostRowsByMasks) {
    const dim3 blocks(call.batch() * mask_groups(direction.rows),
                      mask_words(direction.geometry.taps));
    return write(write_route_by_masks, {blocks, kItemThreads});
  }
  write(direction.geometry.axes[2].kernel == 3 ? write_route<3> : write_route<0>,
        item_grid(call.batch(), direction.rows));
}

void sparse_link(Call& call) {
  const Geometry reversed(call, true);
  const RowValidity validity = {call.output("valid").as<bool>(),
                                call.output("duplicates").as<int32_t>()};
  const Tensor coords = call.aligned_input("coords"), out_coords = call.aligned_input("out_coords");
  const auto inputs = index_rows(call, coords, reversed.out_shape, validity);
  if (out_coords) {
    const int rows = out_coords.dim(-2);
    build_route(call, {out_coords.as<Cell>(), nullptr, rows, inputs, reversed}, "");
  } else {
    const int centre = reversed.taps / 2;
    build_route(call, {inputs.cells, validity.valid, inputs.count, inputs, reversed, centre}, "");
  }
}
JAX_EXT_HANDLER(sparse_link);

void sparse_link_back(Call& call) {
  const Tensor coords = call.aligned_input("coords"), out_coords = call.aligned_input("out_coords");
  const Geometry onward(call);
  const auto outputs = index_rows(call, out_coords, onward.out_shape);
  const int rows = coords.dim(-2);
  build_route(call, {coords.as<Cell>(), call.input("valid").as<bool>(), rows, outputs, onward},
              "back_");
}
JAX_EXT_HANDLER(sparse_link_back);

}  // namespace
}  // namespace jax_ext::sparse
