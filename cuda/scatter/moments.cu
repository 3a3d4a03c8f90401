// The count, mean and variance of each segment. Equal values have a variance of exactly 0, and a
// large mean costs no digits.
#include "common/intrinsics.cuh"
#include "common/pieces.cuh"
#include "common/runs.cuh"
#include "scatter/narrow.h"
#include "scatter/terms.cuh"

namespace jax_ext::scatter {
namespace {

template <typename A>
struct Results {
  A *variance, *mean, *count;  // the last two may be null
  A ddof;

  explicit Results(const Call& call)
      : variance(call.output("variance").as<A>()),
        mean(call.output("mean").as<A>()),
        count(call.output("count").as<A>()),
        ddof(call.integer("ddof")) {}

  __device__ A scale(A rows) const { return rows > ddof ? 1 / (rows - ddof) : 0; }
};

// Welford's update and Chan's merge, on the values minus the first one.
template <typename T, typename Pieces>
struct RunMoments {
  using A = Acc<T>;
  static constexpr int V = Pieces::kValues;
  using Item = int;
  using Loaded = Vec<T, V>;
  struct alignas(8) State {
    A first[V], mean[V], squares[V];
    int count;
  };
  Pieces pieces;
  const T* data;
  Results<A> out;

  __device__ Item stage(int row) const { return row; }
  __device__ Loaded load(int row, int piece) const { return pieces.load_once(data, row, piece); }
  __device__ State identity() const { return {}; }

  __device__ void add(State& state, const Loaded& values, int) const {
    const A share = reciprocal(A(++state.count));
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (state.count == 1) state.first[i] = static_cast<A>(values[i]);
      const A value = static_cast<A>(values[i]) - state.first[i], gap = value - state.mean[i];
      state.mean[i] += gap * share;
      state.squares[i] += gap * (value - state.mean[i]);
    }
  }

  __device__ State merge(State a, const State& b) const {
    if (a.count == 0 || b.count == 0) return a.count ? a : b;
    const A share = b.count * reciprocal(A(a.count + b.count)), pairs = a.count * share;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const A gap = (b.first[i] - a.first[i]) + (b.mean[i] - a.mean[i]);
      a.mean[i] += gap * share;
      a.squares[i] += b.squares[i] + gap * gap * pairs;
    }
    a.count += b.count;
    return a;
  }

  __device__ void store(int key, int piece, const State& state) const {
    const A scale = out.scale(state.count);
    Vec<A, V> variance, mean;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      variance[i] = state.squares[i] * scale, mean[i] = state.first[i] + state.mean[i];
    }
    pieces.store(out.variance, key, piece, variance);
    if (out.mean) pieces.store(out.mean, key, piece, mean);
    if (out.count) pieces.store(out.count, key, piece, repeat<V>(A(state.count)));
  }
};

// With atomics, one pass sums (1, value), and the next (gap, gap^2) about the mean from the first.
// The sum of the gaps corrects for that mean's rounding.
using Pair = Vec<float, 2>;
constexpr float kNoise = 1.f / 1024;  // as in jax_ext/scatter/_deviation.py

struct AddPairs : AtomicAdd<float> {
  using AtomicAdd<float>::update;
  __device__ void update(float* to, const Pair& pair, int) const {
#if __CUDA_ARCH__ >= 900
    atomicAdd(reinterpret_cast<float2*>(to), make_float2(pair[0], pair[1]));
#else
    atomicAdd(to, pair[0]), atomicAdd(to + 1, pair[1]);
#endif
  }
};

struct Powers {
  Values values;
  const Pair* sums;  // null in the first pass

  __device__ Pair operator()(uint32_t bits, uint32_t, int64_t in_table) const {
    const float value = values.number(bits);
    if (!sums) return {1, value};
    const float gap = value - rough_mean(sums[in_table]);
    return {gap, gap * gap};
  }
  __device__ static float rough_mean(Pair sum) {
    return __fmul_rn(sum[1], reciprocal(fmaxf(sum[0], 1)));  // never fused, so always the same
  }
};

struct ReadPowers {
  const Pair *sums, *gaps;
  Results<float> out;

  __device__ void operator()(int64_t i) const {
    const Pair sum = sums[i], gap = gaps[i];
    const float shift = gap[0] / fmaxf(sum[0], 1), squares = gap[1] - gap[0] * shift;
    out.variance[i] = (squares < kNoise * gap[1] ? 0 : squares) * out.scale(sum[0]);
    if (out.mean) out.mean[i] = Powers::rough_mean(sum) + shift;
    if (out.count) out.count[i] = sum[0];
  }
};

void add_powers(Call& call, Gate gate) {
  const Values values(call.input("data"));
  const int64_t count = call.output("variance").size();
  Pair *sums = call.workspace.take<Pair>(2 * count), *gaps = sums + count;
  for_each_result(call, 2 * count, SetTo<Pair>{sums, {}}, gate);
  reduce_terms<2>(call, reinterpret_cast<float*>(sums), AddPairs{}, Powers{values, nullptr}, gate);
  reduce_terms<2>(call, reinterpret_cast<float*>(gaps), AddPairs{}, Powers{values, sums}, gate);
  for_each_result(call, count, ReadPowers{sums, gaps, Results<float>(call)}, gate);
}

void segment_moments(Call& call) {
  if (call.text("strategy") == "atomics") return add_powers(call, {});
  const Tensor data = call.input("data");
  const Runs runs = runs_or_fallback(call, add_powers);
  dispatch_float(data.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto buffers = {data, call.output("variance"), call.output("mean"), call.output("count")};
    dispatch_pieces<kWidest<Acc<T>>>(data.size() / runs.sorted.rows, buffers, [&](auto pieces) {
      const RunMoments<T, decltype(pieces)> op{pieces, data.as<T>(), Results<Acc<T>>(call)};
      reduce_runs(runs, pieces.count, op, call);
    });
  });
}
JAX_EXT_HANDLER(segment_moments);

}  // namespace
}  // namespace jax_ext::scatter
