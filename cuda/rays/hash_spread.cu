// The transpose of the hash encoding: each point adds to the corners of its cells.
#include "common/sort.h"
#include "rays/hash_grid.cuh"

namespace jax_ext {
namespace {

using namespace hash_grid;

constexpr int kPointsPerThread = 8;
constexpr int kGroupWidth = 8;

template <typename P>
struct FloatSums {
  P* table;

  template <int V>
  __device__ void add(int64_t at, const Vec<P, V>& terms) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (std::is_same_v<P, float> && V > 1) {
      using Wide = std::conditional_t<V == 2, float2, float4>;
      atomicAdd(reinterpret_cast<Wide*>(table + at), reinterpret_cast<const Wide&>(terms));
      return;
    }
#endif
#pragma unroll
    for (int f = 0; f < V; ++f) atomicAdd(table + at + f, terms[f]);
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

template <typename P>
__global__ void to_floats(FixedPointSums<P> sums, int64_t count) {
  const int64_t at = global_thread();
  if (at < count) sums.largest[at] = sums.total(at);
}

// A thread takes consecutive points, and sums in registers for as long as they stay in one cell, as
// the samples of a ray do at the coarse levels.
template <typename P, int D, int V, bool kDifferentiated, typename Sums>
__global__ void __launch_bounds__(kThreads)
    spread(const __grid_constant__ Layout layout, const P* __restrict__ positions,
           const P* __restrict__ encoded, Sums sums) {
  constexpr int kCorners = Cell<P, D>::kCorners;
  const Slot<V> slot(layout);
  if (!slot.exists) return;
  const int terms = kDifferentiated ? layout.terms : 1;
  const int64_t first = slot.block_point + slot.pair * layout.points_per_thread;
  const int64_t end = min(first + layout.points_per_thread, layout.points);

  Cell<P, D> held = {};
  Vec<P, V> corners[kCorners] = {};
  bool holding = false;
  const auto flush = [&] {
#pragma unroll
    for (int c = 0; c < kCorners; ++c) {
      const int64_t row = held.row(layout, slot.resolution, slot.side, c);
      sums.add(slot.table_offset + row * layout.features, corners[c]);
      corners[c] = {};
    }
    holding = false;
  };

  for (int64_t point = slot.batch_point + first; point < slot.batch_point + end; ++point) {
    const Cell<P, D> cell(positions + point * D, slot.resolution);
    if (holding && !cell.same_as(held)) flush();
    held = cell;
    for (int term = 0; term < terms; ++term) {
      const auto values =
          load_vec<V>(encoded + (point * terms + term) * layout.width() + slot.column);
      // Padding and hidden samples have no gradient, and all padding is in one cell.
      bool any = false;
#pragma unroll
      for (int f = 0; f < V; ++f) any |= values[f] != 0;
      if (!any || !cell.is_number) continue;
      holding = true;
#pragma unroll
      for (int c = 0; c < kCorners; ++c) {
        const P weight = cell.weight(kDifferentiated ? layout.derivatives[term] : 0, slot.side, c);
#pragma unroll
        for (int f = 0; f < V; ++f) corners[c][f] += weight * values[f];
      }
    }
  }
  if (holding) flush();
}

template <typename P, int D, int V>
void spread_into(const Tensor& table, Call& call) {
  const Layout layout =
      make_layout(call, table, V, tune("HBG", kGroupWidth), tune("HBP", kPointsPerThread));
  const auto run = [&](auto kernel, auto sums) {
    launch(kernel, grid_for(layout, call.batch()), call.stream, layout,
           call.input("positions").as<P>(), call.input("encoded").as<P>(), sums);
  };
  fill_bytes(table.data, 0, table.bytes(), call.stream);
  if (!call.flag("deterministic")) {
    using Sums = FloatSums<P>;
    return run(layout.derivatives[0] ? spread<P, D, V, true, Sums> : spread<P, D, V, false, Sums>,
               Sums{table.as<P>()});
  }
  // Every corner of every point may land on one entry.
  FixedPointSums<P> sums = {table.as<P>(), nullptr, 61 - bits_for(layout.points << D)};
  run(spread<P, D, V, true, FixedPointSums<P>>, sums);
  sums.sums = call.workspace.take<unsigned long long>(table.size());
  fill_bytes(sums.sums, 0, table.size() * sizeof(*sums.sums), call.stream);
  run(spread<P, D, V, true, FixedPointSums<P>>, sums);
  launch(to_floats<P>, {blocks_for(table.size(), kThreads), kThreads}, call.stream, sums,
         table.size());
}

void hash_spread(Call& call) {
  const Tensor table = call.output("table");
  dispatch_shape(call.input("positions").dim(-1), table.dim(-1), [&](auto d, auto v) {
    constexpr int D = decltype(d)::value, V = decltype(v)::value;
    table.dtype == DType::kF64 ? spread_into<double, D, V>(table, call)
                               : spread_into<float, D, V>(table, call);
  });
}

JAX_EXT_HANDLER(hash_spread);

}  // namespace
}  // namespace jax_ext
