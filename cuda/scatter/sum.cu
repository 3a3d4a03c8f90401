// Adding rows into a table: a new one (segment_sum) or one that is given (spread_add).
#include "scatter/atomics.cuh"
#include "scatter/runs.cuh"

namespace jax_ext {
namespace {

template <typename A>
struct AtomicAdd {
  using Value = A;
  A identity = 0;

  __device__ A combine(A a, A b) const { return a + b; }
  __device__ void update(A* to, A value) const { atomicAdd(to, value); }

  template <int V>
  __device__ void update(A* to, const Vec<A, V>& values) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (std::is_same_v<A, float> && V % 4 == 0) {
#pragma unroll
      for (int i = 0; i < V; i += 4) {
        atomicAdd(reinterpret_cast<float4*>(to + i),
                  make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]));
      }
      return;
    }
#endif
#pragma unroll
    for (int i = 0; i < V; ++i) atomicAdd(to + i, values[i]);
  }
};

template <typename T, int V>
struct RunSum : RowReader<T, V>, Summing<T, V> {
  using State = typename Summing<T, V>::State;
  void* table;
  bool unrounded;  // the table holds Acc<T>
  bool onto_table;

  __device__ void add(State& state, const Vec<T, V>& values, int) const {
    state = this->merge(state, cast_vec<Acc<T>>(values));
  }

  __device__ void store(int key, int64_t piece, State state) const {
    const int64_t offset = key * this->width + piece * V;
    if (sizeof(T) < sizeof(Acc<T>) && unrounded) {
      return store_vec(static_cast<Acc<T>*>(table) + offset, state);
    }
    T* to = static_cast<T*>(table) + offset;
    if (onto_table) add(state, load_vec<V>(to), 0);
    store_vec(to, cast_vec<T>(state));
  }
};

template <typename T>
void add_rows(Call& call, bool onto_table) {
  const Ids ids = read_ids(call);
  const Tensor data = call.input("data"), table = call.output("table");
  const int64_t width = data.size() / ids.rows;
  const std::string_view strategy = call.text("strategy");

  if (strategy == "sort" || strategy == "plan") {
    const Runs runs = find_runs(call);
    if (!onto_table) fill_bytes(table.data, 0, table.bytes(), call.stream);
    return dispatch_vector<kWidest<T>>(width, [&](auto v) {
      const RunSum<T, v> op{
          {data.as<T>(), width}, {}, table.data, table.dtype != data.dtype, onto_table};
      reduce_runs(runs, width / v, op, call.workspace, call.stream);
    });
  }

  const auto update = [&](Acc<T>* sums) {
    // Only floats have vector atomics.
    constexpr int kVector = std::is_same_v<Acc<T>, float> ? 4 : 1;
    const AtomicAdd<Acc<T>> op;
    if (strategy == "walk") {
      return dispatch_vector<kWidest<T>>(width, [&](auto v) {
        update_sorted_rows<v>(ids, data.as<T>(), width, sums, op, call.stream);
      });
    }
    dispatch_vector<kVector>(width, [&](auto v) {
      update_any_rows<v>(ids, data.as<T>(), width, sums, op, call.stream);
    });
  };
  if (!onto_table) return with_accumulators<T>(call, table, 0, update);
  require(sizeof(T) == sizeof(Acc<T>), "atomics cannot add onto a table in half precision");
  update(table.as<Acc<T>>());
}

// Signed integers wrap around just as unsigned ones do.
void add_rows(Call& call, bool onto_table) {
  const DType dtype = call.input("data").dtype;
  if (dtype == DType::kI32 || dtype == DType::kU32) return add_rows<unsigned>(call, onto_table);
  if (dtype == DType::kI64 || dtype == DType::kU64) {
    return add_rows<unsigned long long>(call, onto_table);
  }
  dispatch_float(dtype, [&](auto tag) { add_rows<typename decltype(tag)::type>(call, onto_table); });
}

void segment_sum(Call& call) { add_rows(call, false); }
JAX_EXT_HANDLER(segment_sum);

void spread_add(Call& call) {
  start_from_source(call);
  add_rows(call, true);
}
JAX_EXT_HANDLER(spread_add);

}  // namespace
}  // namespace jax_ext
