// Binary search along one ray, for the two ops of a proposal network.
#pragma once

namespace jax_ext::rays {

// How many leading indices below `count` satisfy `holds`, which is true up to a point and false
// from there on. If it is not, the answer is still from 0 to `count`.
template <typename Predicate>
__device__ int count_leading(int count, Predicate holds) {
  int low = 0;
  while (count > 0) {
    const int half = count / 2;
    const bool beyond = holds(low + half);
    low += beyond ? half + 1 : 0;
    count = beyond ? count - half - 1 : half;
  }
  return low;
}

}  // namespace jax_ext::rays
