// Weighted sums of wide rows along rays. A ray's samples are adjacent, so once each sample knows
// its ray this is a reduction over runs, with no sort. The whole batch has fewer than 2^31 samples
// and rays.
#include "rays/wide.h"

#include "common/pieces.cuh"
#include "common/ptx.cuh"
#include "common/runs.cuh"
#include "rays/tile.cuh"

namespace jax_ext::rays {
namespace {

// Each sample's ray, counted over the batch, or kNoKey for padding.
__global__ void __launch_bounds__(kThreads)
    find_owners(const __grid_constant__ Layout layout, int* owners) {
  Tile tile(layout, false);
  if (!tile.find_rays()) return;
  Vec<int, kItems> found;
  tile.with_ray_values([](int64_t ray) { return static_cast<int>(ray); },
                       [&](int i, int ray) { found[i] = tile.owned >> i & 1 ? ray : kNoKey; });
  const int first = threadIdx.x * kItems;
  if (first >= tile.low && first + kItems <= tile.high) {
    return store_vec(owners + tile.first_sample, found);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (first + i >= tile.low && first + i < tile.high) owners[tile.first_sample + i] = found[i];
  }
}

Ids owners_of(Call& call, const Layout& layout) {
  int* owners = call.workspace.take<int>(layout.size);
  launch_tiles(find_owners, layout, call.stream, owners);
  const int samples = layout.size, rays = layout.batch * layout.rays;
  return {owners, samples, samples, rays, Divisor(samples)};
}

template <typename T, typename Pieces>
struct WeightedSum : Summing<T, Pieces::kValues> {
  using State = Vec<Acc<T>, Pieces::kValues>;
  using Loaded = Vec<T, Pieces::kValues>;
  struct alignas(8) Item {
    Acc<T> weight;
    int sample;
  };
  Pieces pieces;
  const T *weights, *values;
  T* totals;

  __device__ Item stage(int sample) const { return {static_cast<Acc<T>>(weights[sample]), sample}; }
  __device__ Loaded load(const Item& item, int piece) const {
    return pieces.load_once(values, item.sample, piece);
  }
  __device__ void add(State& state, const Loaded& row, const Item& item) const {
#pragma unroll
    for (int i = 0; i < Pieces::kValues; ++i) state[i] += item.weight * static_cast<Acc<T>>(row[i]);
  }
  __device__ void store(int ray, int piece, const State& state) const {
    pieces.store(totals, ray, piece, cast_vec<T>(state));
  }
};

constexpr int kInFlight = 4;  // rows for each thread

// Short dense rays need no table of each sample's ray. `sharers` groups of threads, a power of two,
// take the samples of one ray in turn.
template <typename Op>
__global__ void __launch_bounds__(kThreads, 4)
    sum_dense_rays(Op op, RowLayout layout, int rays, int samples, int sharers) {
  __shared__ typename Op::State parts[kThreads];
  const RowPlace at(layout);
  const int turn = at.group & (sharers - 1);
  const int64_t ray = at.tile * (layout.groups / sharers) + at.group / sharers;
  const bool active = at.active && ray < rays;
  auto sum = op.identity();
  for (int first = turn; active && first < samples; first += kInFlight * sharers) {
    typename Op::Item items[kInFlight];
    typename Op::Loaded rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      items[i] = op.stage(int(ray) * samples + min(first + i * sharers, samples - 1));
      rows[i] = op.load(items[i], at.piece);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * sharers < samples) op.add(sum, rows[i], items[i]);
    }
  }
  for (int step = 1; step < sharers; step *= 2) {
    if ((turn & (2 * step - 1)) == step) parts[threadIdx.x] = sum;
    __syncthreads();
    if (active && (turn & (2 * step - 1)) == 0) {
      sum = op.merge(sum, parts[threadIdx.x + step * layout.lanes]);
    }
  }
  if (active && turn == 0) op.store(ray, at.piece, sum);
}

template <typename Op>
void sum_dense(const Call& call, const Op& op, int samples) {
  RowLayout layout(op.pieces.count, kThreads, kWarpSize);
  // Enough for a warp to read adjacent rows, and for few rays to fill the GPU.
  const int64_t threads = call.batch() * op.pieces.count;
  int sharers = 1;
  while (2 * sharers <= layout.groups && 2 * sharers * kInFlight <= samples &&
         (sharers * layout.lanes < kWarpSize || sharers * threads < 1 << 20)) {
    sharers *= 2;
  }
  layout.groups -= layout.groups % sharers;
  const dim3 blocks = layout.blocks(ceil_div(call.batch(), layout.groups / sharers));
  launch(sum_dense_rays<Op>, {blocks, kThreads}, call.stream, op, layout, call.batch(), samples,
         sharers);
}

template <typename T>
struct Gradients {
  const T *weights, *values, *d_totals;
  T *d_weights, *d_values;  // either may be null
};

// 2^lane_bits neighbouring threads share a sample. Dense rays have no `owners`.
template <typename T, typename Pieces>
__global__ void __launch_bounds__(kThreads, occupancy<T>(3))
    pull_back_rows(Pieces pieces, Gradients<T> g, const int* owners, Divisor by_samples,
                   unsigned size, int lane_bits) {
  using A = Acc<T>;
  constexpr int V = Pieces::kValues;
  const int lanes = 1 << lane_bits, groups = kThreads >> lane_bits;
  const int lane = threadIdx.x & (lanes - 1);
  const unsigned first = blockIdx.x * groups * kInFlight + (threadIdx.x >> lane_bits);
  // Threads past the end repeat the last sample, so that no load needs a branch.
  int samples[kInFlight], rays[kInFlight];
  A weights[kInFlight], dots[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    samples[i] = min(first + i * groups, size - 1);
    rays[i] = owners ? owners[samples[i]] : by_samples.divide(samples[i]);
    weights[i] = static_cast<A>(g.weights[samples[i]]);
  }
#pragma unroll 1
  for (int piece = lane; piece < pieces.count; piece += lanes) {
    Vec<T, V> rows[kInFlight] = {}, cotangents[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (g.d_weights) rows[i] = pieces.load_once(g.values, samples[i], piece);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      cotangents[i] = pieces.load(g.d_totals, max(rays[i], 0), piece);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      Vec<A, V> d_row = cast_vec<A>(cotangents[i]);
#pragma unroll
      for (int c = 0; c < V; ++c) {
        if (d_row[c] != 0) dots[i] += d_row[c] * static_cast<A>(rows[i][c]);
        d_row[c] *= weights[i];
      }
      const Vec<T, V> result = rays[i] < 0 ? Vec<T, V>{} : cast_vec<T>(d_row);
      if (g.d_values && first + i * groups < size)
        pieces.store(g.d_values, samples[i], piece, result);
    }
  }
  if (!g.d_weights) return;
#pragma unroll 1
  for (int step = lanes / 2; step; step /= 2) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) dots[i] += __shfl_xor_sync(kFullMask, dots[i], step);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (lane == 0 && first + i * groups < size) {
      g.d_weights[samples[i]] = static_cast<T>(rays[i] < 0 ? A(0) : dots[i]);
    }
  }
}

// For rows that are not multiples of 64 bytes. A block's rows are adjacent, so together they move
// through shared memory as vectors. Their gradients take their place there.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    pull_back_staged(int width, Gradients<T> g, const int* owners, Divisor by_samples,
                     unsigned size, int lane_bits) {
  using A = Acc<T>;
  constexpr int V = kVectorBytes / sizeof(T);
  T* staged = dynamic_shared<T>();
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1),
            group = threadIdx.x >> lane_bits;
  const unsigned first = blockIdx.x * (kThreads >> lane_bits),
                 sample = min(first + group, size - 1);
  const int count = min(unsigned(kThreads >> lane_bits), size - first) * width,
            whole = count / V * V;
  const int64_t offset = int64_t{first} * width;
  if (g.d_weights) {
    for (int i = threadIdx.x * V; i < whole; i += kThreads * V)
      ptx::copy16(staged + i, g.values + offset + i);
    if (whole + threadIdx.x < count)
      staged[whole + threadIdx.x] = g.values[offset + whole + threadIdx.x];
  }
  ptx::commit_copies();
  const int ray = owners ? owners[sample] : by_samples.divide(sample);
  const A weight = static_cast<A>(g.weights[sample]);
  const T* cotangents = g.d_totals + int64_t{max(ray, 0)} * width;
  prefetch_to_l1(cotangents + min(lane * 2 * V, width - 1));
  ptx::await_copies<0>();
  __syncthreads();

  A dot = 0;
  T* row = staged + group * width;
#pragma unroll 8
  for (int c = lane; c < width; c += lanes) {
    const A cotangent = static_cast<A>(__ldg(cotangents + c));
    if (cotangent != 0) dot += cotangent * static_cast<A>(row[c]);
    row[c] = static_cast<T>(ray < 0 ? A(0) : cotangent * weight);
  }
  for (int step = lanes / 2; step; step /= 2) dot += __shfl_xor_sync(kFullMask, dot, step);
  if (g.d_weights && lane == 0 && first + group < size)
    g.d_weights[sample] = static_cast<T>(ray < 0 ? A(0) : dot);
  if (!g.d_values) return;
  __syncthreads();
  for (int i = threadIdx.x * V; i < whole; i += kThreads * V)
    store_vec(g.d_values + offset + i, load_vec<V>(staged + i));
  if (whole + threadIdx.x < count)
    g.d_values[offset + whole + threadIdx.x] = staged[whole + threadIdx.x];
}

// As many lanes as leave at least three quarters of them busy, and a whole sector to each load.
int lane_bits_for(int pieces, int piece_bytes) {
  int bits = 5;
  const auto idle = [&] { return 4 * pieces < 3 * (ceil_div(pieces, 1 << bits) << bits); };
  while (bits > 0 && idle() && (piece_bytes << bits > 32 || 2 * pieces <= 1 << bits)) --bits;
  return bits;
}

}  // namespace

void accumulate_wide(Call& call) {
  const Tensor weights = call.input("weights"), values = call.input("values");
  const Tensor totals = call.output("totals");
  const bool short_and_dense = !call.output("plan");
  Runs runs{{nullptr, 0, 0, 0, Divisor(1)}, nullptr, true};
  if (!short_and_dense) runs.sorted = owners_of(call, plan_tiles(call, weights, {totals}));
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    dispatch_pieces<kWidest<T>>(values.dim(-1), {values, totals}, [&](auto pieces) {
      const WeightedSum<T, decltype(pieces)> op{
          {}, pieces, weights.as<T>(), values.as<T>(), totals.as<T>()};
      if (short_and_dense) return sum_dense(call, op, weights.dim(-1));
      reduce_runs(runs, pieces.count, op, call, Empty::kLeftAlone);
    });
  });
}

void accumulate_wide_backward(Call& call) {
  const Tensor weights = call.input("weights"), values = call.input("values");
  const Tensor d_totals = call.input("d_totals"), d_values = call.output("d_values");
  const int* owners =
      call.input("starts") ? owners_of(call, reuse_tiles(call, weights, false)).values : nullptr;
  dispatch_float(weights.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Gradients<T> g{weights.as<T>(), values.as<T>(), d_totals.as<T>(),
                         call.output("d_weights").as<T>(), d_values.as<T>()};
    constexpr int kStagedBytes = 24 * 1024, kFewestRows = kThreads / kWarpSize;
    const int64_t row_bytes = values.dim(-1) * sizeof(T);
    if (row_bytes % 64 && row_bytes <= kStagedBytes / kFewestRows && aligned({values, d_values})) {
      int bits = 0;
      while ((kThreads >> bits) * row_bytes > kStagedBytes) ++bits;
      const int rows = kThreads >> bits;
      return launch(pull_back_staged<T>,
                    {blocks_for(weights.size(), rows), kThreads, size_t(rows * row_bytes)},
                    call.stream, values.dim(-1), g, owners, Divisor(weights.dim(-1)),
                    weights.size(), bits);
    }
    dispatch_pieces<kWidest<T>>(values.dim(-1), {values, d_totals, d_values}, [&](auto pieces) {
      constexpr bool kStrided = std::is_same_v<decltype(pieces), StridedPieces>;
      const int bits = lane_bits_for(pieces.count, kStrided ? sizeof(T) : kVectorBytes);
      launch(pull_back_rows<T, decltype(pieces)>,
             {blocks_for(weights.size(), (kThreads >> bits) * kInFlight), kThreads}, call.stream,
             pieces, g, owners, Divisor(weights.dim(-1)), weights.size(), bits);
    });
  });
}

}  // namespace jax_ext::rays
