// The product of each segment's values other than zeros, and the number of zeros. Python makes the
// whole product and its derivative from those.
#include "common/pieces.cuh"
#include "common/runs.cuh"
#include "scatter/narrow.h"
#include "scatter/terms.cuh"

namespace jax_ext::scatter {
namespace {

template <typename T, typename Pieces>
struct RunProduct {
  using A = Acc<T>;
  static constexpr int V = Pieces::kValues;
  using Item = int;
  using Loaded = Vec<T, V>;
  struct State {
    Vec<A, V> product;
    Vec<int, V> zeros;
  };
  Pieces pieces;
  const T* data;
  A* products;
  int32_t* zeros;

  __device__ Item stage(int row) const { return row; }
  __device__ Loaded load(int row, int piece) const { return pieces.load_once(data, row, piece); }
  __device__ State identity() const { return {repeat<V>(A(1)), {}}; }

  __device__ void add(State& state, const Loaded& values, int) const {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const A value = static_cast<A>(values[i]);
      state.product[i] *= value == 0 ? A(1) : value;
      state.zeros[i] += value == 0;
    }
  }

  __device__ State merge(State a, const State& b) const {
#pragma unroll
    for (int i = 0; i < V; ++i) a.product[i] *= b.product[i], a.zeros[i] += b.zeros[i];
    return a;
  }

  __device__ void store(int key, int piece, const State& state) const {
    pieces.store(products, key, piece, state.product);
    pieces.store(zeros, key, piece, state.zeros);
  }
};

template <typename T>
void multiply_runs(Call& call, const Runs& runs) {
  const Tensor data = call.input("data"), product = call.output("product");
  const Tensor zeros = call.output("zeros");
  constexpr int kVector = std::is_integral_v<T> ? 1 : kWidest<Acc<T>>;
  dispatch_pieces<kVector>(data.size() / runs.sorted.rows, {data, product, zeros},
                           [&](auto pieces) {
                             const RunProduct<T, decltype(pieces)> op{
                                 pieces, data.as<T>(), product.as<Acc<T>>(), zeros.as<int32_t>()};
                             reduce_runs(runs, pieces.count, op, call);
                           });
}

// The number of zeros above the bits of a float product, so that one atomic updates both.
using Factor = unsigned long long;
constexpr Factor kOne = 0x3f800000;

struct FactorOf {
  Values values;
  __device__ Vec<Factor, 1> operator()(uint32_t bits, uint32_t, int64_t) const {
    const float value = values.number(bits);
    return {value == 0 ? Factor{1} << 32 | kOne : __float_as_uint(value)};
  }
};

struct AtomicProduct {
  using Value = Factor;
  Factor identity = kOne;

  __device__ Factor combine(Factor a, Factor b) const {
    const float product = __uint_as_float(uint32_t(a)) * __uint_as_float(uint32_t(b));
    return ((a >> 32) + (b >> 32)) << 32 | __float_as_uint(product);
  }
  __device__ void update(Factor* to, Factor factor) const {
    update(to, {factor}, *static_cast<volatile Factor*>(to));
  }
  template <int V>
  __device__ Factor peek(const Factor* to) const {
    return __ldcg(to);
  }
  __device__ void update(Factor* to, const Vec<Factor, 1>& factor, Factor seen) const {
    for (Factor expected = ~seen; expected != seen;) {
      expected = seen;
      seen = atomicCAS(to, expected, combine(expected, factor[0]));
    }
  }
};

struct ReadFactors {
  const Factor* factors;
  float* products;
  int32_t* zeros;
  __device__ void operator()(int64_t i) const {
    const Factor factor = factors[i];
    products[i] = __uint_as_float(uint32_t(factor)), zeros[i] = factor >> 32;
  }
};

void multiply_atomically(Call& call, Gate gate) {
  constexpr int kQueue = 4;  // threads that compare and swap the same word make each other retry
  const Tensor product = call.output("product");
  Factor* factors = call.workspace.take<Factor>(product.size());
  for_each_result(call, product.size(), SetTo<Factor>{factors, kOne}, gate);
  reduce_terms<1>(call, factors, AtomicProduct{}, FactorOf{Values(call.input("data"))}, gate,
                  kQueue);
  for_each_result(call, product.size(),
                  ReadFactors{factors, product.as<float>(), call.output("zeros").as<int32_t>()},
                  gate);
}

// Signed integers wrap around just as unsigned ones do.
void segment_product(Call& call) {
  if (call.text("strategy") == "atomics") return multiply_atomically(call, {});
  const Runs runs = runs_or_fallback(call, multiply_atomically);
  const DType dtype = call.input("data").dtype;
  if (dtype == DType::kI32 || dtype == DType::kU32) return multiply_runs<unsigned>(call, runs);
  if (dtype == DType::kI64 || dtype == DType::kU64)
    return multiply_runs<unsigned long long>(call, runs);
  dispatch_float(dtype, [&](auto tag) { multiply_runs<typename decltype(tag)::type>(call, runs); });
}
JAX_EXT_HANDLER(segment_product);

}  // namespace
}  // namespace jax_ext::scatter
