// Max and average pooling over a kernel map. Both directions gather, so neither needs atomics.
#include "common/intrinsics.cuh"
#include "common/pieces.cuh"
#include "sparse/route.cuh"

namespace jax_ext::sparse {
namespace {

// One thread's work: one piece of the row that one place of a route writes.
struct Slice {
  Route route;
  int64_t sample;
  int place, piece, row = -1;

  __device__ Slice(const Route& routes, int pieces) : route(routes) {
    const Item item = this_item(int64_t{routes.rows} * pieces);
    route = routes.of_sample(sample = item.sample);
    place = quotient(item.index, pieces);
    piece = item.index - int64_t{place} * pieces;
    if (place < route.rows) row = route.order[place];
  }
  __device__ bool real() const { return in_range(row, route.rows); }

  // Calls `visit(source, load(source))` for the source row of each tap that has one, in order. It
  // has kTogether gathers in flight.
  template <int kTogether, typename Load, typename Visit>
  __device__ void for_each_source(int count, Load load, Visit visit) const {
    for (int word = 0;
         (kTogether > 1 ? place < route.rows : real()) && word < mask_words(route.taps); ++word) {
      for (uint32_t left = route.used_taps(place / kGroupRows, word); left;) {
        int32_t sources[kTogether];
        decltype(load(0)) loaded[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i, left &= left - 1) {
          sources[i] = left ? route.sources(word * kMaskBits + lowest_bit(left))[place] : -1;
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (in_range(sources[i], count)) loaded[i] = load(sources[i]);
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (in_range(sources[i], count)) visit(sources[i], loaded[i]);
        }
      }
    }
  }
};

// NaN wins, and a tie goes to the lowest row. This has no branch, since lanes would diverge.
template <typename A>
__device__ bool beats(A value, int32_t row, A best, int32_t winner) {
  const bool was_nan = best != best, ties = (value == best) | (was_nan & (value != value));
  return (winner < 0) | (!was_nan & !(value <= best)) | (ties & (row < winner));
}

// `winners` [samples, rows, channels] is for max, `counts` [samples, rows] for mean; either is
// optional.
template <typename T, typename Pieces, bool kMax, int kTogether, int N = Pieces::kValues>
__global__ void __launch_bounds__(kItemThreads, kTogether == 1 && N * sizeof(Acc<T>) <= 16 ? 6 : 1)
    pool(const T* features, int sources, Pieces pieces, Route routes, T* out, int32_t* winners,
         int32_t* counts) {
  const Slice slice(routes, pieces.count);
  Vec<Acc<T>, N> result = {};
  auto winner = repeat<N>(-1);
  int count = 0;
  features += slice.sample * sources * pieces.width;
  const auto load = [&](int32_t source) { return pieces.load(features, source, slice.piece); };
  slice.for_each_source<kTogether>(sources, load, [&](int32_t source, const Vec<T, N>& loaded) {
    const auto values = cast_vec<Acc<T>>(loaded);
    ++count;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!kMax) {
        result[i] += values[i];
      } else {
        const bool wins = beats(values[i], source, result[i], winner[i]);
        result[i] = wins ? values[i] : result[i], winner[i] = wins ? source : winner[i];
      }
    }
  });
  if (!slice.real()) return;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] /= kMax ? 1 : max(count, 1);
  const int64_t row = slice.sample * routes.rows + slice.row;
  pieces.store(out, row, slice.piece, cast_vec<T>(result));
  if (winners) pieces.store(winners, row, slice.piece, winner);
  if (counts && slice.piece == 0) counts[row] = count;
}

template <typename T, typename Pieces, bool kMax, int kTogether, int N = Pieces::kValues>
__global__ void __launch_bounds__(kItemThreads, kTogether == 1 && N * sizeof(Acc<T>) <= 16 ? 6 : 1)
    unpool(const T* d_out, int sources, Pieces pieces, Route routes, T* d_features,
           const int32_t* winners, const int32_t* counts) {
  struct Loaded {
    Vec<T, N> values;
    std::conditional_t<kMax, Vec<int32_t, N>, int32_t> claims;  // the winners, or the count
  };
  const Slice slice(routes, pieces.count);
  const int64_t first = slice.sample * sources;
  d_out += first * pieces.width;
  const auto load = [&](int32_t source) -> Loaded {
    if constexpr (kMax) {
      return {pieces.load(d_out, source, slice.piece),
              pieces.load(winners + first * pieces.width, source, slice.piece)};
    } else {
      return {pieces.load(d_out, source, slice.piece), counts[first + source]};
    }
  };
  Vec<Acc<T>, N> sum = {};
  slice.for_each_source<kTogether>(sources, load, [&](int32_t, const Loaded& loaded) {
    const auto values = cast_vec<Acc<T>>(loaded.values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kMax) {
        sum[i] += loaded.claims[i] == slice.row ? values[i] : 0;
      } else {
        sum[i] += values[i] * reciprocal(Acc<T>(loaded.claims));
      }
    }
  });
  if (slice.real())
    pieces.store(d_features, slice.sample * routes.rows + slice.row, slice.piece, cast_vec<T>(sum));
}

template <bool kBackward>
void run(Call& call, const Route& route, const Tensor& from, const Tensor& to,
         const Tensor& winners, const Tensor& counts) {
  dispatch_float(from.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    dispatch_pieces<kWidest<T>>(from.dim(-1), {from, to, winners}, [&](auto pieces) {
      dispatch_bool(call.text("reduce") == "max", [&](auto is_max) {
        constexpr bool kMax = decltype(is_max)::value;
        auto start = [&](auto kernel) {
          launch(kernel, item_grid(call.batch(), int64_t{route.rows} * pieces.count), call.stream,
                 from.as<T>(), from.dim(-2), pieces, route, to.as<T>(), winners.as<int32_t>(),
                 counts.as<int32_t>());
        };
        // Threads too few to hide each other's latency have to hide their own.
        const bool is_few = call.batch() * route.rows * pieces.count < 256 * multiprocessors();
        using Pieces = decltype(pieces);
        if constexpr (kBackward) {
          start(is_few ? unpool<T, Pieces, kMax, 9> : unpool<T, Pieces, kMax, 1>);
        } else {
          start(is_few ? pool<T, Pieces, kMax, 9> : pool<T, Pieces, kMax, 1>);
        }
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
