// A stable radix sort whose length is read on the device. CUB's needs it on the host, so it would
// sort the whole capacity, and every dead or unseen Gaussian too.
#pragma once

#include "splats/footprint.cuh"

namespace jax_ext::splats {

constexpr uint32_t kNoKey = 0xffffffffu;

// One list for each batch element, `capacity` apart.
struct Lists {
  uint32_t* keys;
  int32_t* values;
};

inline int sort_passes(int bits) { return ceil_div(bits, 8); }

// Sorts the first `lengths[b]` entries of each list by the low `bits` bits of their keys. Each pass
// moves them to the other of `from` and `spare`. Entries whose key is kNoKey are removed, and
// `lengths` follows.
void sort_lists(const Call& call, Lists from, Lists spare, int32_t* lengths, int64_t capacity,
                int bits);

// A chunk is the part of a list that one block handles, in whole multiples of `kStep`. The host
// does not know the list's length, so the number of blocks is fixed and each works out its own
// range.
constexpr int kMostChunks = 512;

template <int kStep>
struct Chunk {
  int64_t begin, end;

  __device__ explicit Chunk(int length) {
    const int64_t size = int64_t{ceil_div(ceil_div(unsigned(length), kStep), gridDim.x)} * kStep;
    begin = blockIdx.x * size, end = min(begin + size, int64_t{length});
  }

  static dim3 blocks(const Call& call, int64_t capacity) {
    return for_each_element(call, std::min<int64_t>(ceil_div(capacity, kStep), kMostChunks));
  }
};

// The first statement of a kernel that is launched `overlapping` the one before.
__device__ inline void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

}  // namespace jax_ext::splats
