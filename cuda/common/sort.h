// A device-wide sort and scan, compiled once for all families. Both borrow workspace.
#pragma once

#include "common/call.h"

namespace jax_ext {

// A stable sort by the low `bits` bits of each key. The inputs are left as they were.
// Key is uint32_t or uint64_t.
template <typename Key>
void sort_pairs(const Key* keys, Key* sorted_keys, const int32_t* values, int32_t* sorted_values,
                int32_t count, int bits, Workspace workspace, cudaStream_t stream);

// `sums` may be `values`.
void exclusive_sum(const int32_t* values, int32_t* sums, int32_t count, Workspace workspace,
                   cudaStream_t stream);

// How many bits hold every value from 0 to `largest`.
inline int bits_for(uint64_t largest) {
  int bits = 1;
  while (largest >>= 1) ++bits;
  return bits;
}

}  // namespace jax_ext
