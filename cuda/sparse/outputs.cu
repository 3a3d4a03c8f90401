// The distinct cells that a convolution reaches, in ascending order, cut to a capacity.
//
// A hash table removes repeats first, so that only `capacity` keys are sorted rather than one for
// every pair of a row and a tap. On an overflow, a radix select finds the lowest `capacity` keys.
// The host cannot know whether there is one, so those kernels are always launched, and return at
// once if there is none. A small scan sorts all its keys instead.
#include "common/dtypes.cuh"
#include "sparse/cells.cuh"

namespace jax_ext::sparse {
namespace {

using Key = unsigned __int128;  // batch, z, y and x side by side: up to 124 bits

constexpr int kBatchBits = 31;
constexpr int kSlotsPerThread = 16;
constexpr int kDigitBits = 12, kBins = 1 << kDigitBits;
constexpr int kSelectionBlocks = 128;
constexpr int kFewKeys = 4096;  // which take less time to sort than to select from

struct KeyFormat {
  int widths[3], bits = kBatchBits;

  explicit KeyFormat(const Shape& shape) {
    for (int i = 0; i < 3; ++i) bits += widths[i] = bits_for(std::max(shape.size[i] - 1, 0));
  }
  __device__ Key encode(const Cell& cell) const {
    Key key = cell.batch;
#pragma unroll
    for (int i = 0; i < 3; ++i) key = key << widths[i] | cell.at[i];
    return key;
  }
  __device__ Cell decode(Key key) const {
    Cell cell;
#pragma unroll
    for (int i = 2; i >= 0; key >>= widths[i--]) cell.at[i] = key & ((1u << widths[i]) - 1);
    cell.batch = key;
    return cell;
  }
};

// The state of the radix select for one sample. It starts as zeros.
struct SelectState {
  Key limit;                    // the digits found so far of the last key that fits
  alignas(16) uint32_t any[4];  // the bits that some key has, as the words of a Key
  int count;                    // of distinct keys
  int below;                    // keys whose leading digits are below those of `limit`
  int kept;                     // keys moved so far by `keep_lowest`
  int finished;                 // blocks that have counted the current digit
  int bins[kBins];
};

struct Keys {
  Key* all;                    // [samples, most], in no order
  int32_t* kept;               // [samples, capacity]: places in `all`; used only on an overflow
  SelectState* select_states;  // [samples]
  int most;
  int capacity;  // of the sort, which may exceed that of the result

  // The n-th of the keys that fit; past them, a key that a stable sort leaves last. It has no bit
  // that no key has, so the sort can skip those.
  __device__ Key fitting(int64_t sample, int n) const {
    const SelectState& state = select_states[sample];
    const int count = state.count;
    if (n >= count) return *reinterpret_cast<const Key*>(state.any);
    return all[sample * most + (count > capacity ? kept[sample * capacity + n] : n)];
  }
};

// An output's id is row * taps + tap, for a row and a tap that lead to it.
__device__ Cell cell_of_id(const Geometry& geometry, const Cell* cells, unsigned id) {
  if (geometry.is_identity) return cells[id];
  return geometry.output(cells[id / geometry.taps], id % geometry.taps);
}

// A thread inserts all the outputs of its row or, if the grid has a y axis, one of them.
__global__ void insert_outputs(const Cell* cells, int rows, Geometry geometry, CellTable tables) {
  const Item item = this_item(rows);
  if (item.index >= rows) return;
  cells += item.sample * rows;
  const Cell cell = cells[item.index];
  if (!geometry.shape.holds(cell)) return;
  const CellTable table = tables.of_sample(item.sample);
  const auto insert = [&](int tap, const Cell& target) {
    table.insert(target, item.index * geometry.taps + tap,
                 [&](int32_t id) { return cell_of_id(geometry, cells, id); });
  };
  if (geometry.is_identity) return insert(0, cell);
  if (gridDim.y == 1) return geometry.for_each_output(cell, insert);
  int seen = 0, own_tap = -1;
  Cell own;
  geometry.for_each_output(cell, [&](int tap, const Cell& target) {
    if (seen++ == blockIdx.y) own_tap = tap, own = target;
  });
  if (own_tap >= 0) insert(own_tap, own);
}

__global__ void collect_keys(const Cell* cells, int rows, Geometry geometry, CellTable tables,
                             KeyFormat format, Keys keys) {
  __shared__ int32_t ids[kItemThreads * kSlotsPerThread];
  __shared__ int found, start;
  const auto [sample, thread] = this_item(ceil_div(int64_t{tables.size()}, kSlotsPerThread));
  const CellTable table = tables.of_sample(sample);
  int32_t own[kSlotsPerThread];
  int count = 0;
#pragma unroll
  for (int i = 0; i < kSlotsPerThread; ++i) {
    const int64_t slot = (thread - threadIdx.x) * kSlotsPerThread + i * kItemThreads + threadIdx.x;
    own[i] = slot < table.size() ? table.id_in(slot) : -1;
    count += own[i] >= 0;
  }
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  int at = atomicAdd(&found, count);
#pragma unroll
  for (int i = 0; i < kSlotsPerThread; ++i) {
    if (own[i] >= 0) ids[at++] = own[i];
  }
  __syncthreads();
  if (threadIdx.x == 0) start = atomicAdd(&keys.select_states[sample].count, found);
  __syncthreads();
  Key any = 0;
  for (int i = threadIdx.x; i < found; i += kItemThreads) {
    const Key key = format.encode(cell_of_id(geometry, cells + sample * rows, ids[i]));
    keys.all[sample * keys.most + start + i] = key, any |= key;
  }
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const unsigned bits = __reduce_or_sync(kFullMask, static_cast<uint32_t>(any >> 32 * word));
    if (bits && lane_id() == 0) atomicOr(keys.select_states[sample].any + word, bits);
  }
}

// Finds the digit at `shift` of the last key that fits, given its higher digits.
__global__ void select_digit(Keys keys, int shift, int threads) {
  __shared__ int bins[kBins];
  const auto [sample, thread] = this_item(threads);
  SelectState& select_state = keys.select_states[sample];
  const int count = select_state.count;
  if (count <= keys.capacity) return;
  for (int bin = threadIdx.x; bin < kBins; bin += kItemThreads) bins[bin] = 0;
  __syncthreads();
  const Key limit = select_state.limit;
  for (int64_t i = thread; i < count; i += threads) {
    const Key difference = (keys.all[sample * keys.most + i] ^ limit) >> shift;
    if (difference < kBins) atomicAdd(bins + static_cast<int>(difference), 1);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kItemThreads) {
    if (bins[bin]) atomicAdd(select_state.bins + bin, bins[bin]);
  }
  __threadfence();
  __syncthreads();
  const bool last =
      threadIdx.x == 0 && atomicAdd(&select_state.finished, 1) == threads / kItemThreads - 1;
  if (!__syncthreads_or(last)) return;

  for (int bin = threadIdx.x; bin < kBins; bin += kItemThreads) {
    bins[bin] = atomicExch(select_state.bins + bin, 0);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  int digit = 0, below = select_state.below;
  while (below + bins[digit] < keys.capacity) below += bins[digit++];
  select_state.limit = limit | static_cast<Key>(digit) << shift;
  select_state.below = below;
  select_state.finished = 0;
}

__global__ void keep_lowest(Keys keys, int threads) {
  const auto [sample, thread] = this_item(threads);
  SelectState& select_state = keys.select_states[sample];
  const int count = select_state.count;
  if (count <= keys.capacity) return;
  for (int64_t i = thread; i < count; i += threads) {
    if (keys.all[sample * keys.most + i] <= select_state.limit) {
      keys.kept[sample * keys.capacity + atomicAdd(&select_state.kept, 1)] = i;
    }
  }
}

// The sort goes 64 bits at a time from the lowest, and last by sample.
enum class Part { kLow, kHigh, kSample };

// Entries are numbered sample * capacity + n. `sorted` is their order so far; null at first.
__global__ void read_part(Keys keys, Part part, const int32_t* sorted, int64_t count,
                          uint64_t* words, int32_t* entries) {
  const int64_t i = global_thread();
  if (i >= count) return;
  const int32_t entry = sorted ? sorted[i] : i, sample = entry / keys.capacity;
  entries[i] = entry;
  words[i] = part == Part::kSample
                 ? sample
                 : keys.fitting(sample, entry % keys.capacity) >> (part == Part::kHigh ? 64 : 0);
}

__global__ void write_cells(Keys keys, KeyFormat format, const int32_t* sorted, int capacity,
                            UnalignedVec<int32_t, 4>* cells, bool* valid, int32_t* dropped) {
  const auto [sample, row] = this_item(capacity);
  if (row >= capacity) return;
  const int64_t at = sample * capacity + row, first = sample * keys.capacity;
  const int count = keys.select_states[sample].count;
  valid[at] = row < count;
  const Cell cell = row < count ? format.decode(keys.fitting(sample, sorted[first + row] - first))
                                : Cell{-1, {-1, -1, -1}};
  cells[at] = Vec<int32_t, 4>{cell.batch, cell.at[0], cell.at[1], cell.at[2]};
  if (row == 0) dropped[sample] = max(count - capacity, 0);
}

void select_keys(const Call& call, const Keys& keys, int bits) {
  const int blocks = std::min<int64_t>(ceil_div(kSelectionBlocks, call.batch()),
                                       ceil_div(int64_t{keys.most}, kBins));
  const int threads = blocks * kItemThreads;
  const Grid grid = item_grid(call.batch(), threads);
  for (int shift = (bits - 1) / kDigitBits * kDigitBits; shift >= 0; shift -= kDigitBits) {
    launch(select_digit, grid, call.stream, keys, shift, threads);
  }
  launch(keep_lowest, grid, call.stream, keys, threads);
}

const int32_t* sort_keys(Call& call, const Keys& keys, int bits) {
  const int64_t count = call.batch() * keys.capacity;
  uint64_t* words = call.workspace.take<uint64_t>(count);
  uint64_t* sorted_words = call.workspace.take<uint64_t>(count);
  int32_t* entries = call.workspace.take<int32_t>(count);
  int32_t* sorted = call.workspace.take<int32_t>(count);
  auto sort_by = [&](Part part, int width) {
    launch(read_part, {blocks_for(count, kItemThreads), kItemThreads}, call.stream, keys, part,
           part == Part::kLow ? nullptr : sorted, count, words, entries);
    sort_pairs(words, sorted_words, entries, sorted, count, width, call.workspace, call.stream);
  };
  sort_by(Part::kLow, std::min(bits, 64));
  if (bits > 64) sort_by(Part::kHigh, bits - 64);
  if (call.batch() > 1) sort_by(Part::kSample, bits_for(call.batch() - 1));
  return sorted;
}

void sparse_outputs(Call& call) {
  const Geometry geometry(call);
  const KeyFormat format(geometry.out_shape);
  const Cell* cells = call.aligned_input("coords").as<Cell>();
  const int rows = call.input("coords").dim(-2), capacity = call.integer("capacity");
  const int most = rows * geometry.reach;
  const int64_t samples = call.batch();
  // At most half full without an overflow, and never full even if no two inputs share an output.
  const int64_t slots = std::max(int64_t{2} * std::min(most, capacity), int64_t{most} * 9 / 8 + 1);
  const bool is_small = samples * most <= kFewKeys;
  const CellTable table(call, is_small ? 4 * slots : slots, int64_t{rows} * geometry.taps);
  const int sorted = is_small ? std::max(most, capacity) : capacity;
  const Keys keys = {call.workspace.take<Key>(samples * most),
                     call.workspace.take<int32_t>(samples * sorted),
                     call.workspace.take<SelectState>(samples), most, sorted};
  fill_together(
      {table.emptying(call), {keys.select_states, samples * int64_t{sizeof(SelectState)}, 0}},
      call.stream);

  Grid inserting = item_grid(samples, rows);
  if (samples * most <= 1 << 18 && geometry.reach <= 64) inserting.blocks.y = geometry.reach;
  launch(insert_outputs, inserting, call.stream, cells, rows, geometry, table);
  launch(collect_keys, item_grid(samples, ceil_div(int64_t{table.size()}, kSlotsPerThread)),
         call.stream, cells, rows, geometry, table, format, keys);
  if (most > sorted) select_keys(call, keys, format.bits);
  launch(write_cells, item_grid(samples, capacity), call.stream, keys, format,
         sort_keys(call, keys, format.bits), capacity,
         call.output("out_coords").as<UnalignedVec<int32_t, 4>>(), call.output("valid").as<bool>(),
         call.output("dropped").as<int32_t>());
}
JAX_EXT_HANDLER(sparse_outputs);

}  // namespace
}  // namespace jax_ext::sparse
