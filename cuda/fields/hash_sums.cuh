// The ways for the threads of hash_spread.cu to add to the table. Each has `add(at, terms)`.
#pragma once

#include "fields/hash_points.cuh"

namespace jax_ext::fields {

template <typename P>
struct AtomicSums {
  P* table;

  template <int V>
  __device__ void add(int64_t at, const Vec<P, V>& terms) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (std::is_same_v<P, float> && V == 2) {
      atomicAdd(reinterpret_cast<float2*>(table + at), make_float2(terms[0], terms[1]));
    } else
#endif
    {
#pragma unroll
      for (int f = 0; f < V; ++f) atomicAdd(table + at + f, terms[f]);
    }
  }
};

// Sums that do not depend on the order of their terms. A first pass finds each entry's largest
// term, and a second adds the terms as 64-bit integers, in a unit that follows from it.
template <typename P>
struct FixedPointSums {
  using Bits = std::conditional_t<sizeof(P) == 4, unsigned, unsigned long long>;
  static constexpr unsigned long long kPlusInfinity = 1, kMinusInfinity = 2, kNotANumber = 3;

  P* largest;
  unsigned long long* sums;  // null in the first pass
  int precision;             // bits below the largest term's leading one

  __device__ int shift(P bound) const { return precision - ilogb(bound); }

  template <int V>
  __device__ void add(int64_t at, const Vec<P, V>& terms) const {
#pragma unroll
    for (int f = 0; f < V; ++f) {
      if (terms[f] != 0) add(at + f, terms[f]);
    }
  }

  __device__ void add(int64_t at, P term) const {
    if (!sums) {
      // Without their signs, floats order like their bits, with NaN above infinity.
      Bits bits;
      memcpy(&bits, &term, sizeof bits);
      atomicMax(reinterpret_cast<Bits*>(largest + at), bits << 1 >> 1);
    } else if (isfinite(largest[at])) {
      atomicAdd(sums + at,
                static_cast<unsigned long long>(llrint(ldexp(term, shift(largest[at])))));
    } else if (!isfinite(term)) {
      atomicOr(sums + at, term > 0 ? kPlusInfinity : term < 0 ? kMinusInfinity : kNotANumber);
    }
  }

  __device__ P total(int64_t at) const {
    const P bound = largest[at];
    if (bound == 0) return 0;
    if (isfinite(bound))
      return ldexp(static_cast<P>(static_cast<long long>(sums[at])), -shift(bound));
    return sums[at] == kPlusInfinity ? bound : sums[at] == kMinusInfinity ? -bound : P(NAN);
  }
};

}  // namespace jax_ext::fields
