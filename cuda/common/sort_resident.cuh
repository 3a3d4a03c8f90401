// A radix sort in one cooperative launch, for as many keys as the GPU's blocks can hold at once.
//
// At these sizes CUB's device-wide sort spends most of its time between kernels. This one also
// skips the bits that are the same in every key, such as the high bits of a batch index.
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_scan.cuh>

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext::resident {

constexpr int kThreads = 512, kEach = 8, kTile = kThreads * kEach;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kMostBlocks = kPlannedMultiprocessors;

template <typename Key>
struct Pairs {
  Key* keys;
  std::conditional_t<std::is_const_v<Key>, const int32_t, int32_t>* values;
};

// What a block tells the others in a pass.
struct Report {
  Vec<uint16_t, kDigits> counts;
  uint64_t varying;  // the bits in which one of its keys differs from the first key of all
};

struct Digits {
  int shift;
  uint32_t mask;

  __device__ Digits(int shift, int bits)
      : shift(shift), mask((1u << min(kDigitBits, bits - shift)) - 1) {}

  template <typename Key>
  __device__ uint32_t Digit(Key key) const {  // the name that CUB calls
    return key >> shift & mask;
  }
};

// Where the digit after the one at `shift` starts, or -1 if no higher bit varies.
__device__ inline int next_shift(uint64_t varying, int shift) {
  shift += kDigitBits;
  return shift < 64 && varying >> shift ? shift + __ffsll(varying >> shift) - 1 : -1;
}

template <typename Key>
struct Shared {
  using Rank = cub::BlockRadixRankMatch<kThreads, kDigitBits, false>;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  union {
    typename Rank::TempStorage rank;
    Vec<int2, kDigits> sums[kThreads / kWarpSize];  // counts in earlier blocks, and in all
  };
  typename Scan::TempStorage scan;
  Key keys[kTile];  // in the order of this pass's digit
  int32_t values[kTile];
  int starts[kDigits + 1];  // of each digit among those, and then their distance from the result's
  unsigned long long varying;
};

// A whole warp calls this.
template <typename Key>
__device__ void note_varying(Shared<Key>& shared, uint64_t bits) {
  bits = uint64_t{__reduce_or_sync(kFullMask, uint32_t(bits >> 32))} << 32 |
         __reduce_or_sync(kFullMask, uint32_t(bits));
  if (bits && lane_id() == 0) atomicOr(&shared.varying, bits);
}

// Adds up the counts of all blocks, of which each warp reads some. Digit d goes to thread d.
template <typename Key>
__device__ int2 count_digits(Shared<Key>& shared, const Report* reports) {
  constexpr int kWarps = kThreads / kWarpSize, kOwn = kDigits / kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  Vec<int2, kOwn> own = {};
  uint4 words[ceil_div(kMostBlocks, kWarps)];
#pragma unroll
  for (int block = 0; block < kMostBlocks; block += kWarps) {
    const Report& report = reports[min(block + warp, gridDim.x - 1)];
    words[block / kWarps] = __ldcg(reinterpret_cast<const uint4*>(&report.counts) + lane_id());
  }
#pragma unroll
  for (int block = 0; block < kMostBlocks; block += kWarps) {
    if (block + warp >= gridDim.x) break;
    Vec<uint16_t, kOwn> counts;
    memcpy(&counts, words + block / kWarps, sizeof counts);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      own[i].x += block + warp < blockIdx.x ? counts[i] : 0, own[i].y += counts[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) shared.sums[warp][i * kWarpSize + (lane_id() ^ 2 * i)] = own[i];
  __syncthreads();
  int2 sum = {};
  if (threadIdx.x >= kDigits) return sum;
  const int i = threadIdx.x % kOwn, lane = threadIdx.x / kOwn;
  for (int w = 0; w < min(kWarps, gridDim.x); ++w) {
    const int2 part = shared.sums[w][i * kWarpSize + (lane ^ 2 * i)];
    sum.x += part.x, sum.y += part.y;
  }
  return sum;
}

template <typename Key>
__global__ void __launch_bounds__(kThreads)
    sort_resident(Pairs<const Key> given, Pairs<Key> sorted, Pairs<Key> spare, Report* reports,
                  int count, int bits) {
  auto& shared = *dynamic_shared<Shared<Key>>();
  const auto grid = cooperative_groups::this_grid();
  const int first = blockIdx.x * kTile, held = min(kTile, count - first);
  const int own = threadIdx.x / kWarpSize * kWarpSize * kEach + lane_id();
  if (threadIdx.x == 0) shared.varying = 0;
  __syncthreads();
  bool to_sorted = true;
  for (int shift = 0;;) {
    // Places past the end rank last, after any real key with the highest digit.
    Key keys[kEach];
    int32_t values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int at = first + min(own + i * kWarpSize, held - 1);
      keys[i] = __ldcg(given.keys + at), values[i] = __ldcg(given.values + at);
    }
    if (shift == 0) {
      uint64_t varying = 0;
#pragma unroll
      for (const Key key : keys) varying |= key ^ given.keys[0];
      note_varying(shared, varying & ~uint64_t{0} >> (64 - bits));
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = own + i * kWarpSize < held ? keys[i] : ~Key{0};

    const Digits digits(shift, bits);
    int ranks[kEach], start[1];
    typename Shared<Key>::Rank(shared.rank).RankKeys(keys, ranks, digits, start);
    if (threadIdx.x <= kDigits)
      shared.starts[threadIdx.x] = threadIdx.x < kDigits ? min(start[0], held) : held;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      shared.keys[ranks[i]] = keys[i], shared.values[ranks[i]] = values[i];
    __syncthreads();
    if (threadIdx.x < kDigits) {
      reports[blockIdx.x].counts[threadIdx.x] =
          shared.starts[threadIdx.x + 1] - shared.starts[threadIdx.x];
    }
    if (threadIdx.x == 0) reports[blockIdx.x].varying = shared.varying;
    grid.sync();

    const bool reads_varying = shift == 0 && threadIdx.x < gridDim.x;
    const uint64_t varying = reads_varying ? __ldcg(&reports[threadIdx.x].varying) : 0;
    const int2 counted = count_digits(shared, reports);
    note_varying(shared, varying);
    int below;
    typename Shared<Key>::Scan(shared.scan).ExclusiveSum(counted.y, below);
    if (threadIdx.x < kDigits)
      shared.starts[threadIdx.x] = below + counted.x - shared.starts[threadIdx.x];
    __syncthreads();

    // The passes alternate between the two buffers, and the last one writes `sorted`.
    for (int later = 0; shift == 0 && (later = next_shift(shared.varying, later)) >= 0;)
      to_sorted = !to_sorted;
    const Pairs<Key> to = to_sorted ? sorted : spare;
#pragma unroll
    for (int i = threadIdx.x; i < kTile; i += kThreads) {
      if (i >= held) break;
      const int at = i + shared.starts[digits.Digit(shared.keys[i])];
      to.keys[at] = shared.keys[i], to.values[at] = shared.values[i];
    }
    if ((shift = next_shift(shared.varying, shift)) < 0) return;
    given = {to.keys, to.values}, to_sorted = !to_sorted;
    grid.sync();
  }
}

}  // namespace jax_ext::resident
