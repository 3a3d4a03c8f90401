// The neighbour table of a sparse convolution, as the kernels read it. Route in
// jax_ext/sparse/_route.py is the same layout in Python.
//
// The files of this folder use these terms:
//   tap     one offset of the convolution's kernel; a 3 x 3 x 3 kernel has 27
//   route   one direction of a kernel map: a neighbour table, its row order and its tap masks
//   place   a column of the neighbour table. Output rows are sorted so that rows which use the same
//           taps are adjacent, and a place is a position in that order.
//   source  the input row that a place reads through a tap, or -1 if that cell is empty
//   group   32 consecutive places, which share a bit mask of the taps that any of them uses
//   run     the consecutive places that one block handles
//   sample  one element of a vmap batch, which has its own rows and its own route
#pragma once

#include "common/launch.cuh"

namespace jax_ext::sparse {

constexpr int kGroupRows = kWarpSize;  // places that share a mask
constexpr int kMaskBits = 32;
constexpr int kMaxTaps = 1024;

__host__ __device__ inline int mask_words(int taps) { return ceil_div(taps, kMaskBits); }
__host__ __device__ inline int mask_groups(int rows) {
  return ceil_div<unsigned>(rows, kGroupRows);
}

// Any int32 may come from a caller's arrays, so each is tested before it is used as an index.
__device__ inline bool in_range(int index, int count) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(count);
}

// Whether a call may use a group of kernels; see jax_ext/sparse/_strategy.py.
inline bool may_use(const Call& call, std::string_view group) {
  return call.text("strategy").find(group) != std::string_view::npos;
}

struct Route {
  const int32_t* table;   // [samples, taps, rows]: the row that each place reads through each tap
  const int32_t* order;   // [samples, rows]: the row that each place writes
  const uint32_t* masks;  // [samples, groups, words]: the taps that a group of places uses
  int rows, taps;

  explicit Route(const Call& call, const std::string& prefix = "")
      : table(call.input(prefix + "table").as<int32_t>()),
        order(call.input(prefix + "order").as<int32_t>()),
        masks(call.input(prefix + "masks").as<uint32_t>()),
        rows(call.input(prefix + "table").dim(-1)),
        taps(call.input(prefix + "table").dim(-2)) {}

  __device__ Route of_sample(int64_t sample) const {
    Route own = *this;
    own.table += sample * taps * rows;
    own.order += sample * rows;
    own.masks += sample * mask_groups(rows) * mask_words(taps);
    return own;
  }

  __device__ const int32_t* sources(int tap) const { return table + int64_t{tap} * rows; }

  // Which of taps 32 * word to 32 * word + 31 any of kGroups groups uses.
  template <int kGroups = 1>
  __device__ uint32_t used_taps(int first_group, int word) const {
    uint32_t mask = 0;
#pragma unroll
    for (int group = first_group; group < first_group + kGroups; ++group) {
      if (group < mask_groups(rows)) mask |= masks[int64_t{group} * mask_words(taps) + word];
    }
    const int left = taps - word * kMaskBits;
    return left < kMaskBits ? mask & ((1u << left) - 1) : mask;
  }
};

// A 64-bit division takes several times as long, and is seldom needed.
__device__ inline int64_t quotient(int64_t number, unsigned divisor) {
  return number >> 32 ? number / divisor : unsigned(number) / divisor;
}

__device__ inline int lowest_bit(uint32_t mask) { return __ffs(mask) - 1; }

// Kernels with one thread for each item round each sample up to whole blocks, so that a block never
// spans two samples.
constexpr int kItemThreads = 256;

inline Grid item_grid(int64_t samples, int64_t items) {
  return {blocks_for(samples * ceil_div(items, kItemThreads), 1), kItemThreads};
}

struct Item {
  int64_t sample, index;  // `index` may be past the last item
};

__device__ inline Item this_item(int64_t items) {
  const unsigned blocks = ceil_div(items, kItemThreads);
  return {blockIdx.x / blocks, int64_t{blockIdx.x % blocks} * kItemThreads + threadIdx.x};
}

}  // namespace jax_ext::sparse
