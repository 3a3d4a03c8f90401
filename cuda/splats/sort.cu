// A least-significant-digit radix sort. Each pass builds a histogram of the digits in every chunk,
// scans the histograms, and scatters the entries to their places.
#include <cub/block/block_scan.cuh>

#include "splats/sort.cuh"

namespace jax_ext::splats {
namespace {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kThreads = kDigits, kWarps = kThreads / kWarpSize;
constexpr int kEach = 8, kStep = kThreads * kEach;

struct Pass {
  Lists from, to;
  int64_t capacity;
  int shift;
  int32_t* lengths;         // [batch]
  int32_t* lengths_before;  // a copy, which stays while `lengths` is rewritten
  int32_t* counts;          // [batch, digit, chunk], and then their scan over chunks
  int32_t* totals;          // [batch, digit]

  __device__ int digit(uint32_t key) const { return key >> shift & (kDigits - 1); }
  __device__ int32_t& own_count() const {
    return counts[(int64_t{blockIdx.y} * kDigits + threadIdx.x) * gridDim.x + blockIdx.x];
  }
};

// A warp takes neighbouring entries, so that the order of (warp, item, lane) is that of the list.
__device__ inline int64_t entry_of(int64_t first, int item) {
  return first + (threadIdx.x / kWarpSize * kEach + item) * kWarpSize + lane_id();
}

__device__ inline Vec<uint32_t, kEach> load_keys(const Pass& pass, int64_t first, int64_t end) {
  Vec<uint32_t, kEach> keys;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int64_t entry = entry_of(first, i);
    keys[i] = entry < end ? pass.from.keys[blockIdx.y * pass.capacity + entry] : kNoKey;
  }
  return keys;
}

__global__ void __launch_bounds__(kThreads) count_digits(Pass pass) {
  __shared__ int counts[kDigits];
  follow_previous_kernel();
  const int length = pass.lengths[blockIdx.y];
  if (global_thread() == 0) pass.lengths_before[blockIdx.y] = length;
  const Chunk<kStep> chunk(length);
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (int64_t first = chunk.begin; first < chunk.end; first += kStep) {
    const auto keys = load_keys(pass, first, chunk.end);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (keys[i] != kNoKey) atomicAdd(counts + pass.digit(keys[i]), 1);
    }
  }
  __syncthreads();
  pass.own_count() = counts[threadIdx.x];
}

// One block for each digit.
__global__ void __launch_bounds__(kMostChunks) scan_counts(Pass pass, int chunks) {
  using Scan = cub::BlockScan<int, kMostChunks, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  follow_previous_kernel();
  const int64_t row = int64_t{blockIdx.y} * kDigits + blockIdx.x;
  int32_t* own = pass.counts + row * chunks + threadIdx.x;
  int count = threadIdx.x < chunks ? *own : 0, total;
  Scan(storage).ExclusiveSum(count, count, total);
  if (threadIdx.x < chunks) *own = count;
  if (threadIdx.x == 0) pass.totals[row] = total;
}

// The lanes that hold an entry with this digit. Ballots are faster than __match_any_sync.
__device__ inline unsigned lanes_alike(int digit, bool present) {
  unsigned alike = __ballot_sync(kFullMask, present);
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
    const bool set = digit >> bit & 1;
    const unsigned with_bit = __ballot_sync(kFullMask, set);
    alike &= set ? with_bit : ~with_bit;
  }
  return alike;
}

// The scatter. Thread d holds the output offset of digit d. Entries are ordered in shared memory
// first, so that the writes of each digit are coalesced.
__global__ void __launch_bounds__(kThreads) move_entries(Pass pass) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ int places[kWarps][kDigits], shifts[kDigits];
  __shared__ uint2 ordered[kStep];
  follow_previous_kernel();
  const Chunk<kStep> chunk(pass.lengths_before[blockIdx.y]);
  const int64_t list = blockIdx.y * pass.capacity;
  int* own_places = places[threadIdx.x / kWarpSize];

  int next = pass.totals[blockIdx.y * kDigits + threadIdx.x], length;
  Scan(storage).ExclusiveSum(next, next, length);
  next += pass.own_count();
  if (global_thread() == 0) pass.lengths[blockIdx.y] = length;

  for (int64_t first = chunk.begin; first < chunk.end; first += kStep) {
    const auto keys = load_keys(pass, first, chunk.end);
    int values[kEach], ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = keys[i] != kNoKey ? pass.from.values[list + entry_of(first, i)] : 0;
    }
    for (int digit = lane_id(); digit < kDigits; digit += kWarpSize) own_places[digit] = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int digit = pass.digit(keys[i]);
      const unsigned alike = lanes_alike(digit, keys[i] != kNoKey);
      __syncwarp();
      ranks[i] = own_places[digit] + __popc(alike & ((1u << lane_id()) - 1));
      __syncwarp();
      if (alike >> lane_id() == 1) own_places[digit] = ranks[i] + 1;  // the last such lane
    }
    __syncthreads();

    int count = 0, start, present;
    for (int warp = 0; warp < kWarps; ++warp) count += places[warp][threadIdx.x];
    Scan(storage).ExclusiveSum(count, start, present);
    shifts[threadIdx.x] = next - start;
    next += count;
    for (int warp = 0; warp < kWarps; ++warp) {
      const int in_warp = places[warp][threadIdx.x];
      places[warp][threadIdx.x] = start;
      start += in_warp;
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (keys[i] == kNoKey) continue;
      ordered[own_places[pass.digit(keys[i])] + ranks[i]] = make_uint2(keys[i], values[i]);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < present; i += kThreads) {
      const uint2 entry = ordered[i];
      const int64_t to = list + (shifts[pass.digit(entry.x)] + i);
      pass.to.keys[to] = entry.x, pass.to.values[to] = entry.y;
    }
  }
}

}  // namespace

void sort_lists(const Call& call, Lists from, Lists spare, int32_t* lengths, int64_t capacity,
                int bits) {
  Workspace workspace = call.workspace;
  const dim3 chunks = Chunk<kStep>::blocks(call, capacity);
  Pass pass = {from, spare, capacity, 0, lengths};
  pass.lengths_before = workspace.take<int32_t>(call.batch());
  pass.counts = workspace.take<int32_t>(call.batch() * kDigits * chunks.x);
  pass.totals = workspace.take<int32_t>(call.batch() * kDigits);
  for (; pass.shift < bits; pass.shift += kDigitBits) {
    launch(count_digits, overlapping({chunks, kThreads}), call.stream, pass);
    launch(scan_counts, overlapping({for_each_element(call, kDigits), kMostChunks}), call.stream,
           pass, chunks.x);
    launch(move_entries, overlapping({chunks, kThreads}), call.stream, pass);
    std::swap(pass.from, pass.to);
  }
}

}  // namespace jax_ext::splats
