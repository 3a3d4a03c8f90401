// The convolution for few places, as in the deep layers of a U-Net.
//
// With one block for each run of places and tile of channels, most of the GPU would idle while a
// few blocks walk all 27 taps. Here a block takes only a part of the taps: see conv_parts.cuh.
#include "sparse/conv_parts.cuh"
#include "sparse/conv_steps.cuh"

namespace jax_ext::sparse {
namespace {

// A view of a route that shows only some of the taps that a run uses: those whose rank among them
// is at least `first` and below `end`.
struct PartOfRoute : Route {
  int first, end;

  template <int kGroups>
  __device__ uint32_t used_taps(int group, int word) const {
    int before = 0;
    for (int w = 0; w < word; ++w) before += __popc(Route::used_taps<kGroups>(group, w));
    const uint32_t all = Route::used_taps<kGroups>(group, word);
    const int rank = before + __popc(all & ((1u << lane_id()) - 1));  // of the lane's own tap
    return all & __ballot_sync(kFullMask, first <= rank && rank < end);
  }
};

template <typename Tile, typename T = typename Tile::T>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    sum_parts(Rows<T> features, const Words* packed, Route routes, float* partials, Sizes sizes,
              Split split) {
  using Sums = typename Tile::Sums;
  static_assert(Sums::kStored % 4 == 0);
  // Parts vary slowest, so that those which some runs lack come last in the launch.
  const unsigned patch = blockIdx.x % split.patches, part = blockIdx.x / split.patches;
  const auto [sample, run, tile] = split.patch(patch);
  const Route whole = routes.of_sample(sample);
  const unsigned taps = split.count_taps(whole, run);
  const PartOfRoute route = {whole, split.first_of(part, taps), split.first_of(part + 1, taps)};
  if (route.first == route.end) return wait_for_previous_kernel();
  const int64_t first_tile =
      int64_t{sample / sizes.samples_per_weight} * route.taps * sizes.tiles + tile;
  packed += first_tile * sizes.steps * Tile::kStepWeights;
  features.data += int64_t{sample} * features.count * features.width;

  Sums sums;
  const uint32_t with_source =
      add_taps<Tile, true>(sums, features, packed, route, run * Tile::kThreads, sizes);
  let_next_kernel_start();
  partials += split.offset(patch, part) + (threadIdx.x - lane_id()) * Sums::kColumns;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int r = i / 2, side = i % 2, place = 8 * r + lane_id() % 4 * 2 + side;
#pragma unroll
    for (int n = 0; n < Sums::kOwn; n += 4) {
      Vec<float, 4> values;  // a place with no source is exactly zero, even under a NaN weight
#pragma unroll
      for (int k = 0; k < 4; ++k)
        values[k] = with_source >> place & 1 ? sums.at(r, side, n + k) : 0;
      store_vec(partials + place * Sums::kColumns + Sums::column(lane_id() / 4, n), values);
    }
  }
}

constexpr int kAddingThreads = 256;  // divides a patch's threads

// threadIdx.x picks four columns of one place, and threadIdx.y a share of their parts.
template <typename T>
__global__ void __launch_bounds__(kAddingThreads)
    add_in_order(const float* partials, Route routes, T* out, int channels, Split split,
                 bool has_vectors) {
  constexpr int kTogether = 4;  // loads that a thread has in flight
  __shared__ Vec<float, 4> shares[kAddingThreads];
  const unsigned size = split.places * split.columns, blocks = size / 4 / blockDim.x;
  const unsigned patch = blockIdx.x / blocks,
                 own = (blockIdx.x % blocks * blockDim.x + threadIdx.x) * 4;
  const auto [sample, run, tile] = split.patch(patch);
  const int place = run * split.places + own / split.columns;
  const int column = tile * split.columns + own % split.columns;
  const Route route = routes.of_sample(sample);
  const int32_t row = in_range(place, route.rows) ? route.order[place] : -1;
  const int parts = ceil_div(split.count_taps(route, run), split.taps_per_part);
  const bool is_real = in_range(row, route.rows) && column < channels;
  wait_for_previous_kernel();

  partials += split.offset(patch, 0) + own;
  Vec<float, 4> sum = {};
  const auto add = [&](const Vec<float, 4>& values) {
#pragma unroll
    for (int k = 0; k < 4; ++k) sum[k] += values[k];
  };
  for (int first = threadIdx.y; is_real && first < parts; first += kTogether * blockDim.y) {
    Vec<float, 4> values[kTogether] = {};
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int part = first + i * blockDim.y;
      if (part < parts) values[i] = load_vec<4>(partials + int64_t{part} * size);
    }
#pragma unroll
    for (const auto& part : values) add(part);
  }
  if (blockDim.y > 1) {
    shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
    __syncthreads();
  }
  if (!is_real || threadIdx.y > 0) return;
  for (int share = 1; share < blockDim.y; ++share) add(shares[share * blockDim.x + threadIdx.x]);
  out += (int64_t{sample} * route.rows + row) * channels + column;
  if (has_vectors) return store_vec(out, cast_vec<T>(sum));
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (column + k < channels) out[k] = T(sum[k]);
  }
}

template <typename Tile, typename T = typename Tile::T>
bool try_split(Call& call, unsigned least_parts = 2) {
  const Sizes sizes = sizes_of<Tile>(call);
  Split split(call, Tile::kThreads, Tile::Sums::kColumns);
  split.divide(ceil_div(kPlannedMultiprocessors * Tile::kBlocks, split.patches), sizes.steps);
  if (split.parts < least_parts) return false;

  const Rows<T> features = whole_vector_rows<T>(call, call.aligned_input("features"));
  float* partials = call.workspace.take<float>(split.offset(split.patches, 0));
  const Words* packed = packed_weight<Tile>(call, sizes);
  const Grid grid = {split.patches * split.parts, Tile::kThreads,
                     Tile::kStages * sizeof(typename Tile::Stage)};
  launch(sum_parts<Tile>, overlapping(grid), call.stream, features, packed, Route(call), partials,
         sizes, split);
  add_parts(call, partials, split);
  return true;
}

}  // namespace

void add_parts(Call& call, const float* partials, const Split& split) {
  const Tensor out = call.output("out");
  const int64_t threads = int64_t{split.patches} * split.places * split.columns / 4;
  // Few threads with many parts would wait for one load after another.
  const bool is_shared = split.parts > 8 && threads <= 1 << 15;
  const dim3 block = is_shared ? dim3(kWarpSize, kAddingThreads / kWarpSize) : kAddingThreads;
  dispatch_float(out.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) <= 4) {
      launch(add_in_order<T>, overlapping({blocks_for(threads, block.x), block}), call.stream,
             partials, Route(call), out.as<T>(), out.dim(-1), split,
             aligned({out}) && out.dim(-1) % 4 == 0);
    }
  });
}

bool try_split_conv(Call& call) {
  bool is_done = false;
  dispatch_float(call.input("weight").dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) <= 4) {
      const auto [inputs, outputs] = channels_of(call);
      // A narrow layer's steps are so short that two parts would not repay a second kernel.
      if (outputs <= 32 || inputs <= kChunkVectors * kPerVector<T>) {
        is_done = outputs <= 32 ? try_split<Tiling<TensorSums<T, 32>, 1, 3, 4>>(call, 3)
                                : try_split<Tiling<TensorSums<T, 64>, 1, 3, 4>>(call, 3);
        return;
      }
      // With few blocks, a third stage hides more latency than room for another block would.
      is_done = outputs <= 64 ? try_split<Tiling<TensorSums<T, 64>, 2, 3, 3>>(call)
                              : try_split<Tiling<TensorSums<T, 128>, 2, 3, 2>>(call);
    }
  });
  return is_done;
}

}  // namespace jax_ext::sparse
