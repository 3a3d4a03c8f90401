// The order in which values compete to be an extremum, and the atomic update that follows it.
#pragma once

#include <limits>

#include "common/atomics.cuh"

namespace jax_ext::scatter {

template <typename A>
constexpr A kLowest =
    std::is_integral_v<A> ? std::numeric_limits<A>::lowest() : -std::numeric_limits<A>::infinity();

// A minimum is the maximum in the reversed order. This is its own inverse.
template <typename A>
__host__ __device__ A reverse_if(bool reversed, A value) {
  if constexpr (std::is_integral_v<A>) {
    return reversed ? ~value : value;
  } else {
    return reversed ? -value : value;
  }
}

// NaN beats every number.
template <typename A>
__device__ bool beats(A a, A b) {
  return !(a <= b) && b == b;
}

template <typename A>
struct AtomicExtremum {
  using Value = A;
  using Signed = std::conditional_t<sizeof(A) == 4, int, long long>;
  using Unsigned = std::make_unsigned_t<Signed>;
  A identity;
  bool smallest;

  __device__ A combine(A a, A b) const {
    return beats(reverse_if(smallest, b), reverse_if(smallest, a)) ? b : a;
  }

  // The bits of positive floats order as signed integers, and those of negative ones order
  // backwards as unsigned integers. NaN gets the bits that win either way.
  __device__ void update(A* to, A value) const {
    Signed bits;
    memcpy(&bits, &value, sizeof bits);
    if (value != value) bits = smallest ? -1 : std::numeric_limits<Signed>::max();
    if (std::is_integral_v<A> || bits >= 0) {
      auto* word = reinterpret_cast<Signed*>(to);
      smallest ? atomicMin(word, bits) : atomicMax(word, bits);
    } else {
      auto* word = reinterpret_cast<Unsigned*>(to);
      smallest ? atomicMax(word, Unsigned(bits)) : atomicMin(word, Unsigned(bits));
    }
  }

  // There is no vector atomic for this. But the current extremum is read first, and most values do
  // not beat it, so they need no atomic.
  template <int V>
  __device__ Vec<A, V> peek(const A* to) const {
    const auto word = __ldcg(reinterpret_cast<const Word<sizeof(A) * V>*>(to));
    Vec<A, V> found;
    memcpy(&found, &word, sizeof found);
    return found;
  }

  template <int V>
  __device__ void update(A* to, const Vec<A, V>& values, const Vec<A, V>& found) const {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const bool loses = beats(reverse_if(smallest, found[i]), reverse_if(smallest, values[i]));
      if (!loses) update(to + i, values[i]);
    }
  }
};

}  // namespace jax_ext::scatter
