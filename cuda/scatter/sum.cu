// Adding rows into a table: a new one (segment_sum) or one that is given (spread_add).
#include "common/atomics.cuh"
#include "scatter/strided.cuh"

namespace jax_ext::scatter {
namespace {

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
void add_runs(Call& call, const Runs& runs, bool onto_table) {
  const Tensor data = call.input("data"), table = call.output("table");
  const int64_t width = data.size() / runs.sorted.rows;
  const auto add = [&](auto v) {
    const RunSum<T, v> op{
        {data.as<T>(), width}, {}, table.data, table.dtype != data.dtype, onto_table};
    reduce_rows<T, v>(runs, width, op, call, onto_table ? Empty::kLeftAlone : Empty::kCleared);
  };
  if constexpr (sizeof(T) == 2) {
    const bool has_pairs = width % 2 == 0 && width % kWidest<T> && aligned({data, table});
    if (has_pairs) return add(std::integral_constant<int, 2>{});
  }
  dispatch_vector<kWidest<T>>(width, {data, table}, add);
}

template <typename T>
void add_atomically(Call& call, bool onto_table, Gate gate = {}) {
  const Tensor data = call.input("data"), table = call.output("table");
  const int64_t width = data.size() / call.input("ids").size();
  const auto update = [&](Acc<T>* sums) {
    dispatch_vector<kAddedAtOnce<T>>(width, {data, table}, [&](auto v) {
      update_rows<v>(call, data.as<T>(), width, sums, AtomicAdd<Acc<T>>{}, gate);
    });
  };
  with_accumulators<T>(call, table, onto_table ? std::nullopt : std::optional(Acc<T>(0)), update,
                       gate);
}

template <typename T>
void add_rows(Call& call, bool onto_table) {
  const std::string_view strategy = call.text("strategy");
  if (strategy == "atomics") return add_atomically<T>(call, onto_table);
  if (strategy != "presorted") return add_runs<T>(call, find_runs(call), onto_table);
  const Runs runs = runs_if_sorted(call);
  add_runs<T>(call, runs, onto_table);
  add_atomically<T>(call, onto_table, {runs.gate.flag, true});
}

// Signed integers wrap around just as unsigned ones do.
void add_rows(Call& call, bool onto_table) {
  const DType dtype = call.input("data").dtype;
  if (dtype == DType::kI32 || dtype == DType::kU32) return add_rows<unsigned>(call, onto_table);
  if (dtype == DType::kI64 || dtype == DType::kU64) {
    return add_rows<unsigned long long>(call, onto_table);
  }
  dispatch_float(dtype,
                 [&](auto tag) { add_rows<typename decltype(tag)::type>(call, onto_table); });
}

void segment_sum(Call& call) { add_rows(call, false); }
JAX_EXT_HANDLER(segment_sum);

void spread_add(Call& call) {
  start_from_source(call);
  add_rows(call, true);
}
JAX_EXT_HANDLER(spread_add);

}  // namespace
}  // namespace jax_ext::scatter
