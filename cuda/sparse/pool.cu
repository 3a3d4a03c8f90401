// Max and average pooling over a kernel map. Both directions gather, so neither needs atomics.
#include "common/dtypes.cuh"
#include "sparse/route.cuh"

namespace jax_ext::sparse {
namespace {

// One thread's work: N adjacent channels of the row that one place of a route writes.
template <int N>
struct Slice {
  Route route;
  int64_t sample;
  int place, channel, row = -1;

  __device__ Slice(const Route& routes, int channels) : route(routes) {
    const int per_row = channels / N;
    const Item item = this_item(int64_t{routes.rows} * per_row);
    route = routes.of_sample(sample = item.sample);
    place = item.index / per_row;
    channel = (item.index - int64_t{place} * per_row) * N;
    if (place < route.rows) row = route.order[place];
  }
  __device__ bool real() const { return in_range(row, route.rows); }

  // Calls `visit(source row)` for each tap that has one.
  template <typename Fn>
  __device__ void for_each_source(int sources, Fn visit) const {
    for (int word = 0; word < mask_words(route.taps); ++word) {
      for (uint32_t left = route.used_taps(place / kGroupRows, word); left; left &= left - 1) {
        const int32_t source = route.sources(word * kMaskBits + lowest_bit(left))[place];
        if (in_range(source, sources)) visit(source);
      }
    }
  }
};

// NaN wins, and a tie goes to the lowest row.
template <typename A>
__device__ bool beats(A value, int32_t row, A best, int32_t winner) {
  if (winner < 0) return true;
  if (best != best) return value != value && row < winner;
  return !(value <= best) || (value == best && row < winner);
}

// `winners` [samples, rows, channels] is for max, `counts` [samples, rows] for mean; either is
// optional.
template <typename T, int N, bool kMax>
__global__ void pool(const T* features, int sources, int channels, Route routes, T* out,
                     int32_t* winners, int32_t* counts) {
  const Slice<N> slice(routes, channels);
  if (!slice.real()) return;
  features += slice.sample * sources * channels + slice.channel;
  Vec<Acc<T>, N> result = {};
  Vec<int32_t, N> winner;
#pragma unroll
  for (int i = 0; i < N; ++i) winner[i] = -1;
  int count = 0;
  slice.for_each_source(sources, [&](int32_t source) {
    const auto values = cast_vec<Acc<T>>(load_vec<N>(features + int64_t{source} * channels));
    ++count;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!kMax) {
        result[i] += values[i];
      } else if (beats(values[i], source, result[i], winner[i])) {
        result[i] = values[i], winner[i] = source;
      }
    }
  });
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] /= kMax ? 1 : max(count, 1);
  const int64_t row = slice.sample * routes.rows + slice.row;
  store_vec(out + row * channels + slice.channel, cast_vec<T>(result));
  if (winners) store_vec(winners + row * channels + slice.channel, winner);
  if (counts && slice.channel == 0) counts[row] = count;
}

template <typename T, int N, bool kMax>
__global__ void unpool(const T* d_out, int sources, int channels, Route routes, T* d_features,
                       const int32_t* winners, const int32_t* counts) {
  const Slice<N> slice(routes, channels);
  if (!slice.real()) return;
  Vec<Acc<T>, N> sum = {};
  slice.for_each_source(sources, [&](int32_t source) {
    const int64_t row = slice.sample * sources + source, at = row * channels + slice.channel;
    const auto values = cast_vec<Acc<T>>(load_vec<N>(d_out + at));
    if constexpr (kMax) {
      const auto winner = load_vec<N>(winners + at);
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += winner[i] == slice.row ? values[i] : 0;
    } else {
      const Acc<T> share = Acc<T>(1) / counts[row];
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += values[i] * share;
    }
  });
  const int64_t row = slice.sample * routes.rows + slice.row;
  store_vec(d_features + row * channels + slice.channel, cast_vec<T>(sum));
}

template <bool kBackward>
void run(Call& call, const Route& route, const Tensor& from, const Tensor& to,
         const Tensor& winners, const Tensor& counts) {
  const int channels = from.dim(-1);
  dispatch_float(from.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    dispatch_bool(channels % (16 / sizeof(T)) == 0 && aligned({from, to, winners}), [&](auto wide) {
      dispatch_bool(call.text("reduce") == "max", [&](auto is_max) {
        constexpr int N = decltype(wide)::value ? 16 / sizeof(T) : 1;
        constexpr bool kMax = decltype(is_max)::value;
        auto start = [&](auto kernel) {
          launch(kernel, item_grid(call.batch(), int64_t{route.rows} * (channels / N)), call.stream,
                 from.as<T>(), from.dim(-2), channels, route, to.as<T>(), winners.as<int32_t>(),
                 counts.as<int32_t>());
        };
        kBackward ? start(unpool<T, N, kMax>) : start(pool<T, N, kMax>);
      });
    });
  });
}

void sparse_pool(Call& call) {
  run<false>(call, Route(call), call.input("features"), call.output("out"), call.output("winners"),
             call.output("counts"));
}
JAX_EXT_HANDLER(sparse_pool);

void sparse_pool_backward(Call& call) {
  const Route back(call, call.input("back_table") ? "back_" : "");
  run<true>(call, back, call.input("d_out"), call.output("d_features"), call.input("winners"),
            call.input("counts"));
}
JAX_EXT_HANDLER(sparse_pool_backward);

}  // namespace
}  // namespace jax_ext::sparse
