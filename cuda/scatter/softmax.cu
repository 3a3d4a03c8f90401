// Sums of exponentials, from which Python makes logsumexp and softmax.
//
// A segment's peak is the shift that keeps its exponentials in range, and its total is the sum of
// exp(value - peak).
#include <limits>

#include "scatter/narrow.h"
#include "scatter/strided.cuh"

namespace jax_ext::scatter {
namespace {

template <typename A>
constexpr A kLargest = std::numeric_limits<A>::max();

// The online softmax: each segment's peak and total in one pass. The peak is kept finite, to avoid
// inf - inf.
template <typename T, int V>
struct RunExponentials : RowReader<T, V> {
  using A = Acc<T>;
  struct State {
    Vec<A, V> peak, total;
  };
  A* peaks;
  A* totals;

  __device__ State identity() const { return {repeat<V>(-kLargest<A>), {}}; }

  __device__ static void include(A& peak, A& total, A other_peak, A other_total) {
    const A ratio = exp(-fabs(peak - other_peak));
    total = other_peak > peak ? total * ratio + other_total : total + other_total * ratio;
    peak = fmax(peak, other_peak);
  }

  __device__ void add(State& state, const Vec<T, V>& values, int) const {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const A value = static_cast<A>(values[i]);
      const A peak = fmin(fmax(value, -kLargest<A>), A(kLargest<A>));
      // The total is exp(value - peak): 0 for -inf, inf for inf and NaN for NaN.
      include(state.peak[i], state.total[i], peak, value == peak ? 1 : value < peak ? 0 : value);
    }
  }

  __device__ State merge(State a, const State& b) const {
#pragma unroll
    for (int i = 0; i < V; ++i) include(a.peak[i], a.total[i], b.peak[i], b.total[i]);
    return a;
  }

  __device__ void store(int key, int64_t piece, const State& state) const {
    store_vec(peaks + key * this->width + piece * V, state.peak);
    store_vec(totals + key * this->width + piece * V, state.total);
  }
};

void segment_exponentials(Call& call) {
  if (call.text("strategy") == "atomics") return add_exponentials(call);
  if (call.text("strategy") == "peaks") return add_exponentials_below_peaks(call, {});
  const Tensor data = call.input("data"), peak = call.output("peak"), total = call.output("total");
  const Runs runs = runs_or_fallback(call, add_exponentials_below_peaks);
  const int64_t width = data.size() / runs.sorted.rows;
  dispatch_float(data.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    using A = Acc<T>;
    dispatch_vector<kWidest<A>>(width, {data, peak, total}, [&](auto v) {
      const RunExponentials<T, v> op{{data.as<T>(), width}, peak.as<A>(), total.as<A>()};
      reduce_rows<T, v>(runs, width, op, call);
    });
  });
}
JAX_EXT_HANDLER(segment_exponentials);

// exp(value - peak) * scale, with the peak and scale of each row's segment.
template <typename T, int V>
struct Weigh {
  using Value = Vec<T, V>;
  using Wide = Vec<Acc<T>, V>;
  const Value* data;
  const Wide* peaks;
  const Wide* scales;
  Value* weights;

  __device__ Value read(int, int64_t in_rows, int64_t in_table) const {
    Wide values = cast_vec<Acc<T>>(Value(data[in_rows]));
    const Wide peak = peaks[in_table], scale = scales[in_table];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = exp(values[i] - peak[i]) * scale[i];
    return cast_vec<T>(values);
  }
  __device__ void write(int64_t in_rows, int64_t, bool kept, const Value& values) const {
    weights[in_rows] = kept ? values : Value{};
  }
};

void weigh(Call& call, const Tensor& scale, const Tensor& weights) {
  const Ids ids = read_ids(call);
  const Tensor data = call.input("data"), peak = call.input("peak");
  const int64_t width = weights.size() / ids.rows;
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    dispatch_vector<kWidest<Acc<T>>>(width, {data, peak, scale, weights}, [&](auto v) {
      using Value = Vec<T, v>;
      using Wide = Vec<Acc<T>, v>;
      const Weigh<T, v> map{data.as<Value>(), peak.as<Wide>(), scale.as<Wide>(),
                            weights.as<Value>()};
      map_any_rows(call, ids, width / v, map);
    });
  });
}

void segment_weigh(Call& call) { weigh(call, call.input("scale"), call.output("weights")); }
JAX_EXT_HANDLER(segment_weigh);

// The peak counts as a constant, since it cancels in everything that is made from the total.
void segment_exponentials_backward(Call& call) {
  weigh(call, call.input("d_total"), call.output("d_data"));
}
JAX_EXT_HANDLER(segment_exponentials_backward);

}  // namespace
}  // namespace jax_ext::scatter
