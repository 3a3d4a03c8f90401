// The largest or smallest value of each segment, the first row that holds it, and its gradient.
#include "scatter/extrema.cuh"
#include "scatter/narrow.h"
#include "scatter/strided.cuh"

namespace jax_ext::scatter {
namespace {

template <typename T, int V>
struct RunExtremum : RowReader<T, V> {
  using A = Acc<T>;
  static constexpr int kNoRow = INT_MAX;
  struct State {
    Vec<A, V> value;
    Vec<int, V> row;
  };
  T* best;
  int32_t* arg;
  int rows_each;
  bool smallest;

  __device__ State identity() const { return {repeat<V>(A(kLowest<A>)), repeat<V>(int{kNoRow})}; }

  __device__ void add(State& state, const Vec<T, V>& values, int row) const {
    const bool first = state.row[0] == kNoRow;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const A value = reverse_if(smallest, static_cast<A>(values[i]));
      if (first || beats(value, state.value[i])) state.value[i] = value, state.row[i] = row;
    }
  }

  __device__ State merge(State a, const State& b) const {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (b.row[i] < a.row[i] ? !beats(a.value[i], b.value[i]) : beats(b.value[i], a.value[i])) {
        a.value[i] = b.value[i], a.row[i] = b.row[i];
      }
    }
    return a;
  }

  __device__ void store(int key, int64_t piece, State state) const {
    const int first_row = state.row[0] / rows_each * rows_each;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      state.value[i] = reverse_if(smallest, state.value[i]);
      state.row[i] = state.row[i] == kNoRow ? -1 : state.row[i] - first_row;
    }
    const int64_t offset = key * this->width + piece * V;
    if (best) store_vec(best + offset, cast_vec<T>(state.value));
    if (arg) store_vec(arg + offset, state.row);
  }
};

template <typename T>
void find_atomically(Call& call, Gate gate) {
  using A = Acc<T>;
  const Tensor data = call.input("data"), best = call.output("best");
  const int64_t width = data.size() / call.input("ids").size();
  const bool smallest = call.flag("smallest"), screened = call.text("strategy") == "screened";
  require(!call.output("arg"), "atomics cannot tell which row holds an extremum");
  const AtomicExtremum<A> op{reverse_if(smallest, A(kLowest<A>)), smallest};
  const auto update = [&](A* table) {
    dispatch_vector<kWidest<A>>(width, {data, best}, [&](auto v) {
      update_rows<v>(call, data.as<T>(), width, table, op, gate, screened && v > 1);
    });
  };
  with_accumulators<T>(call, best, op.identity, update, gate);
}

template <typename T>
void find_extrema(Call& call) {
  using A = Acc<T>;
  const std::string_view strategy = call.text("strategy");
  if (strategy == "screened" || strategy == "atomics") return find_atomically<T>(call, {});
  const Ids ids = read_ids(call);
  const Tensor data = call.input("data"), best = call.output("best"), arg = call.output("arg");
  const int64_t width = data.size() / ids.rows;
  const bool smallest = call.flag("smallest");
  const Runs runs = runs_or_fallback(call, arg ? rank_atomically : find_atomically<T>);
  dispatch_vector<kWidest<A>>(width, {data, best, arg}, [&](auto v) {
    const RunExtremum<T, v> op{
        {data.as<T>(), width}, best.as<T>(), arg.as<int32_t>(), ids.rows_each, smallest};
    reduce_rows<T, v>(runs, width, op, call);
  });
}

void segment_extremum(Call& call) {
  if (call.text("strategy") == "ranks") return rank_atomically(call, {});
  const DType dtype = call.input("data").dtype;
  if (dtype == DType::kI32) return find_extrema<int>(call);
  if (dtype == DType::kI64) return find_extrema<long long>(call);
  dispatch_float(dtype, [&](auto tag) { find_extrema<typename decltype(tag)::type>(call); });
}
JAX_EXT_HANDLER(segment_extremum);

// Each table value goes to the row that `arg` names for it; the other rows get zero.
template <typename Bits, int V>
struct SelectGradient {
  using Value = Vec<Bits, V>;
  const Value* table;
  const Vec<int32_t, V>* arg;
  Value* data;
  Ids ids;

  __device__ Value read(int row, int64_t, int64_t in_table) const {
    const int own_row = row - ids.element_of(row) * ids.rows_each;
    const auto chosen = arg[in_table];
    Value values = table[in_table];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = chosen[i] == own_row ? values[i] : Bits{0};
    return values;
  }
  __device__ void write(int64_t in_rows, int64_t, bool kept, const Value& values) const {
    data[in_rows] = kept ? values : Value{};
  }
};

// The same from the table's side, into zeros. A thread takes one value of the table.
template <typename Bits>
__global__ void place_gradient(const Bits* table, const int32_t* arg, Bits* data, Ids ids,
                               int width) {
  const int64_t i = global_thread();
  if (i >= int64_t{ids.keys()} * width) return;
  const unsigned key = i / width, row = arg[i];
  if (row >= ids.rows_each) return;
  data[int64_t{key / ids.segments * ids.rows_each + row} * width + (i - int64_t{key} * width)] =
      table[i];
}

template <typename Bits>
void select_gradient(Call& call) {
  const Ids ids = read_ids(call);
  const Tensor data = call.output("d_data"), best = call.input("d_best"), arg = call.input("arg");
  const int64_t width = data.size() / ids.rows;
  // A narrow row would spend two whole sectors on reading the table.
  if (width <= 2 && ids.segments <= ids.rows_each / 4) {
    fill_bytes(data.data, 0, data.bytes(), call.stream);
    return launch(place_gradient<Bits>, {blocks_for(best.size(), 256), 256}, call.stream,
                  best.as<Bits>(), arg.as<int32_t>(), data.as<Bits>(), ids, width);
  }
  dispatch_vector<4>(width, {data, best, arg}, [&](auto v) {
    using Value = Vec<Bits, v>;
    const SelectGradient<Bits, v> map{best.as<Value>(), arg.as<Vec<int32_t, v>>(), data.as<Value>(),
                                      ids};
    map_any_rows(call, ids, width / v, map);
  });
}

void segment_extremum_backward(Call& call) {
  const int64_t bytes = call.input("d_best").item_bytes();
  bytes == 2   ? select_gradient<uint16_t>(call)
  : bytes == 4 ? select_gradient<uint32_t>(call)
               : select_gradient<uint64_t>(call);
}
JAX_EXT_HANDLER(segment_extremum_backward);

}  // namespace
}  // namespace jax_ext::scatter
