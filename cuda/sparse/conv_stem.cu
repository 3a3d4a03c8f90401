// The convolution of rows that fit one vector, as in the first layer of a network.
//
// Such a row would fill only a quarter of a step. So each of a step's four vectors comes from a tap
// of its own, in the rows and in the weights alike, and thread t copies those of tap t % 4.
#include "sparse/conv_steps.cuh"

namespace jax_ext::sparse {
namespace {

// Walks the taps that a block uses, four at a time, with the sources of the thread's own tap.
template <int kGroups>
struct QuadWalk {
  static constexpr int kPlaces = kChunkVectors, kApart = kWarpSize / kPlaces;  // of a lane
  bool has_taps;
  int tap;  // -1 if fewer are left
  int32_t sources[kPlaces];

  __device__ QuadWalk(const Route& route, int first_place) : route_(route), first_(first_place) {
    advance();
  }

  __device__ static int place(int i) { return i * kApart + lane_id() / kChunkVectors; }

  __device__ void advance() {
    has_taps = false, tap = -1;
#pragma unroll
    for (int turn = 0; turn < kChunkVectors; ++turn, left_ &= left_ - 1) {
      while (!left_ && word_ + 1 < mask_words(route_.taps))
        left_ = route_.used_taps<kGroups>(first_ / kGroupRows, ++word_);
      has_taps |= left_ != 0;
      if (left_ && turn == threadIdx.x % kChunkVectors) tap = word_ * kMaskBits + lowest_bit(left_);
    }
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      const int own = first_ + threadIdx.x - lane_id() + place(i);
      sources[i] = tap >= 0 && in_range(own, route_.rows) ? route_.sources(tap)[own] : -1;
    }
  }

 private:
  const Route& route_;
  const int first_;
  int word_ = -1;
  uint32_t left_ = 0;
};

template <typename Tile, typename T = typename Tile::T>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    convolve_stem(Rows<T> features, const Words* packed, Route routes, T* out, Sizes sizes) {
  using Walk = QuadWalk<Tile::kWarps>;
  static_assert(Tile::kStages == 2 && Tile::kStepWeights % Tile::kThreads == 0);
  auto* stages = dynamic_shared<typename Tile::Stage>();
  const unsigned runs = ceil_div<unsigned>(routes.rows, Tile::kThreads);
  const unsigned tile = blockIdx.x % sizes.tiles, sample = blockIdx.x / sizes.tiles / runs;
  const int first = blockIdx.x / sizes.tiles % runs * Tile::kThreads;
  const int warp = threadIdx.x / kWarpSize, vector = threadIdx.x % kChunkVectors;
  const Route route = routes.of_sample(sample);
  const int32_t row =
      in_range(first + threadIdx.x, route.rows) ? route.order[first + threadIdx.x] : -1;
  // The real channels' weights are those that were packed for the first lane of each four.
  packed += (int64_t{sample / sizes.samples_per_weight} * route.taps * sizes.tiles + tile) *
                Tile::kStepWeights +
            (threadIdx.x - vector);
  features.data += int64_t{sample} * features.count * features.width;

  Walk walk(route, first);
  uint32_t found = 0;  // a bit for each of the lane's places that has had a source
  const auto fill = [&](typename Tile::Stage& stage) {
#pragma unroll
    for (int i = 0; i < Walk::kPlaces; ++i) {
      const bool exists = in_range(walk.sources[i], features.count);
      ptx::copy16(&stage.rows[warp].at(Walk::place(i), vector),
                  features.data + int64_t{walk.sources[i]} * kPerVector<T>, exists);
      found |= exists << i;
    }
    const Words* weights = packed + int64_t{max(walk.tap, 0)} * sizes.tiles * Tile::kStepWeights;
#pragma unroll
    for (int i = 0; i < Tile::kStepWeights; i += Tile::kThreads)
      ptx::copy16(stage.weights + i + threadIdx.x, weights + i, walk.tap >= 0);
    ptx::commit_copies();
    walk.advance();
  };

  typename Tile::Sums sums;
  wait_for_previous_kernel();  // which packs the weights
  bool is_staged = walk.has_taps;
  if (is_staged) fill(stages[0]);
  for (int at = 0; is_staged; at ^= 1) {
    ptx::await_copies<0>();
    __syncthreads();
    if ((is_staged = walk.has_taps)) fill(stages[at ^ 1]);
    sums.add(stages[at].weights, stages[at].rows[warp], kFullMask);
  }

  found |= __shfl_xor_sync(kFullMask, found, 1);
  found |= __shfl_xor_sync(kFullMask, found, 2);
  found = __shfl_sync(kFullMask, found, lane_id() % Walk::kApart * kChunkVectors);
  sums.template store<true>(out + int64_t{sample} * route.rows * sizes.out_channels,
                            in_range(row, route.rows) ? row : -1,
                            __ballot_sync(kFullMask, found >> lane_id() / Walk::kApart & 1),
                            tile * sums.kColumns, sizes.out_channels);
}

template <typename T, int kColumns, int kBlocks>
void run_stem(Call& call) {
  using Tile = Tiling<TensorSums<T, kColumns>, 1, 2, kBlocks>;
  launch_runs<Tile>(convolve_stem<Tile>, call, whole_vector_rows<T>(call, call.input("features")));
}

}  // namespace

bool try_stem_conv(Call& call) {
  const Tensor features = call.input("features");
  const int outputs = channels_of(call).second;
  if (features.dim(-1) * features.item_bytes() > kVectorBytes) return false;
  if (!aligned({features, call.output("out")})) return false;
  // With fewer places, wide tiles would leave multiprocessors idle.
  const bool is_wide = outputs > 64 && places_of(call) >= 1024 * kPlannedMultiprocessors;
  const auto run = [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (outputs <= 32) return run_stem<T, 32, 5>(call);
    is_wide ? run_stem<T, 128, 3>(call) : run_stem<T, 64, 4>(call);
  };
  features.dtype == DType::kF32 ? run(Tag<float>{}) : dispatch_half(features.dtype, run);
  return true;
}

}  // namespace jax_ext::sparse
