// The main loop of the convolution: how weights are packed, and how a block walks its taps.
//
// In each step a block multiplies some input channels of one tap, while cp.async copies the rows
// and weights of the next steps to shared memory. route.cuh defines the terms.
#pragma once

#include "common/intrinsics.cuh"
#include "sparse/conv_call.cuh"
#include "sparse/conv_sums.cuh"

namespace jax_ext::sparse {
namespace {

template <typename Sums_, int kChunks_, int kStages_, int kBlocks_, int kWarps_ = 4>
struct Tiling {
  using Sums = Sums_;
  using T = typename Sums::T;
  static constexpr int kChunks = kChunks_;  // in a step
  static constexpr int kStages = kStages_;  // steps in shared memory
  static constexpr int kBlocks = kBlocks_;  // that the registers of a multiprocessor must hold
  static constexpr int kWarps = kWarps_, kThreads = kWarps * kWarpSize;  // a place for each thread
  static constexpr int kStepChannels = kChunks * kChunkVectors * kPerVector<T>;
  static constexpr int kChunkWeights = kChunkVectors * Sums::kColumns;  // in vectors
  static constexpr int kStepWeights = kChunks * kChunkWeights;

  struct Stage {
    Words weights[kStepWeights];
    GatheredRows<kChunks> rows[kWarps];
  };
};

struct Sizes {
  int in_channels, out_channels;
  unsigned tiles;  // of output channels
  unsigned steps;  // for one tap
  unsigned samples_per_weight;
};

// Lays the weights out as [batch, tap, tile, step, chunk, vector], padded with zeros. The columns
// are interleaved unless the output channels are a multiple of `kStored`.
template <typename Tile, int kStored, typename T = typename Tile::T>
__global__ void pack_weight(const T* weight, Orientation stored, Words* packed, int64_t vectors,
                            Sizes sizes) {
  using Sums = typename Tile::Sums;
  let_next_kernel_start();
  if (global_thread() >= vectors) return;
  const unsigned piece = global_thread() / Tile::kChunkWeights,
                 chunks = sizes.steps * Tile::kChunks;
  const int chunk = piece % chunks, tile = piece / chunks % sizes.tiles;
  unsigned matrix = piece / chunks / sizes.tiles;
  if (stored.is_flipped) matrix += stored.taps - 1 - 2 * (matrix % stored.taps);
  weight += int64_t{matrix} * sizes.in_channels * sizes.out_channels;
  const int64_t input_stride = stored.is_transposed ? 1 : sizes.out_channels;
  const int64_t output_stride = stored.is_transposed ? sizes.in_channels : 1;
  const auto index_of = [&](int i) -> WeightIndex {
    WeightIndex at = Sums::weight_at(global_thread() % Tile::kChunkWeights, i);
    if (sizes.out_channels % kStored) at.output = interleaved(at.output, kStored);
    return {chunk * kChunkVectors * kPerVector<T> + at.input, tile * Sums::kColumns + at.output};
  };
  const auto is_real = [&](WeightIndex at) {
    return at.input < sizes.in_channels && at.output < sizes.out_channels;
  };
  const auto address = [&](WeightIndex at) {
    return weight + at.input * input_stride + at.output * output_stride;
  };
  Vec<T, kPerVector<T>> values;
  const WeightIndex first = index_of(0), last = index_of(kPerVector<T> - 1);
  const bool is_one_row =
      first.output == last.output && last.input - first.input == kPerVector<T> - 1;
  if (stored.is_transposed && is_one_row && is_real(last) && is_aligned<Words>(address(first))) {
    values = load_vec<kPerVector<T>>(address(first));
  } else {
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i)
      values[i] = is_real(index_of(i)) ? *address(index_of(i)) : T(0.f);
  }
  Words words;
  memcpy(&words, &values, sizeof words);
  packed[global_thread()] = Sums::rounded(words);
}

// Walks the taps that a block uses, reading the source of the thread's place a tap ahead.
template <int kGroups, typename Taps>
class TapWalk {
 public:
  int tap = 0;          // -1 after the last
  int32_t source = -1;  // as the table has it

  __device__ TapWalk(const Taps& route, int first_place)
      : route_(route), group_(first_place / kGroupRows), place_(first_place + threadIdx.x) {
    look_ahead();
    advance();
  }

  __device__ void advance() {
    tap = next_tap_, source = next_source_;
    if (tap >= 0) look_ahead();
  }

 private:
  __device__ void look_ahead() {
    const bool real = in_range(place_, route_.rows);
    while (!left_ && ++word_ < mask_words(route_.taps)) {
      left_ = route_.template used_taps<kGroups>(group_, word_);
      if (real && left_ >> lane_id() & 1) {
        prefetch(route_.sources(word_ * kMaskBits + lane_id()) + place_);
      }
    }
    next_tap_ = left_ ? word_ * kMaskBits + lowest_bit(left_) : -1;
    next_source_ = left_ && real ? route_.sources(next_tap_)[place_] : -1;
    left_ &= left_ - 1;
  }

  const Taps& route_;
  const int group_, place_;
  int word_ = -1, next_tap_;
  uint32_t left_ = 0;
  int32_t next_source_;
};

// Starts copying a step's channels of the rows of a warp; each lane brings the source of its place.
template <bool kAligned, typename T, int kChunks>
__device__ void gather_rows(GatheredRows<kChunks>& to, const Rows<T>& features, int32_t own_source,
                            int first_channel) {
  constexpr int kLanes = GatheredRows<kChunks>::kVectors;  // that copy a row together
  const int vector = lane_id() % kLanes, channel = first_channel + vector * kPerVector<T>;
  const int count = channel < features.width ? features.count : 0;
  const char* from = reinterpret_cast<const char*>(features.data + channel);
  const uint32_t pitch = features.width * sizeof(T);
#pragma unroll(kAligned ? kLanes : 1)
  for (int first = 0; first < kWarpSize; first += kWarpSize / kLanes) {
    const int place = first + lane_id() / kLanes;
    const uint32_t source = __shfl_sync(kFullMask, own_source, place);
    fetch_vector<kAligned>(&to.at(place, vector),
                           reinterpret_cast<const T*>(from + uint64_t{source} * pitch),
                           in_range(source, count));
  }
}

template <typename Tile>
__device__ void copy_weights(Words* to, const Words* from) {
  if (Tile::kStepWeights < Tile::kThreads && threadIdx.x >= Tile::kStepWeights) return;
#pragma unroll
  for (int i = 0; i < Tile::kStepWeights; i += Tile::kThreads) {
    const bool is_ragged = i > 0 && i + Tile::kThreads > Tile::kStepWeights;
    if (is_ragged && threadIdx.x + i >= Tile::kStepWeights) return;
    ptx::copy16(to + threadIdx.x + i, from + threadIdx.x + i);
  }
}

// Adds to `sums` the taps that `route` has for the block's places, from `first` on. `packed` is the
// block's tile of the first tap. Returns which of the warp's places had a source.
template <typename Tile, bool kAligned, typename Taps, typename T = typename Tile::T>
__device__ __forceinline__ uint32_t add_taps(typename Tile::Sums& sums, const Rows<T>& features,
                                             const Words* packed, const Taps& route, int first,
                                             const Sizes& sizes) {
  constexpr int kStages = Tile::kStages;
  auto* stages = dynamic_shared<typename Tile::Stage>();
  const int warp = threadIdx.x / kWarpSize;
  TapWalk<Tile::kWarps, Taps> walk(route, first);
  int staged = 0, step_of_tap = 0;
  uint32_t with_source = 0;          // the warp's places that have had a source
  uint32_t in_flight[kStages] = {};  // those that have one, in each step from the current
  auto stage_step = [&] {
    auto& stage = stages[static_cast<unsigned>(staged++) % kStages];
    const unsigned packed_step = walk.tap * sizes.tiles * sizes.steps + step_of_tap;
    const uint32_t real = __ballot_sync(kFullMask, in_range(walk.source, features.count));
    if (real) {
      gather_rows<kAligned>(stage.rows[warp], features, walk.source,
                            step_of_tap * Tile::kStepChannels);
    }
    copy_weights<Tile>(stage.weights, packed + uint64_t{packed_step} * Tile::kStepWeights);
    if (++step_of_tap == sizes.steps) step_of_tap = 0, walk.advance();
    with_source |= real;
    return real;
  };

  wait_for_previous_kernel();  // which packs the weights
  for (int step = 1 - kStages; step < staged; ++step) {
    ptx::await_copies<kStages - 2>();
    __syncthreads();
#pragma unroll
    for (int i = 1; i < kStages; ++i) in_flight[i - 1] = in_flight[i];
    in_flight[kStages - 1] = walk.tap >= 0 ? stage_step() : 0;
    ptx::commit_copies();
    auto& stage = stages[static_cast<unsigned>(step) % kStages];
    if (in_flight[0]) sums.add(stage.weights, stage.rows[warp], in_flight[0]);
  }
  return with_source;
}

// A block sums all the taps of one run of places, for one tile of output channels.
template <typename Tile, bool kAligned, typename T = typename Tile::T>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    convolve(Rows<T> features, const Words* packed, Route routes, T* out, Sizes sizes) {
  const unsigned runs = ceil_div<unsigned>(routes.rows, Tile::kThreads);
  const unsigned tile = blockIdx.x % sizes.tiles, sample = blockIdx.x / sizes.tiles / runs;
  const int first = blockIdx.x / sizes.tiles % runs * Tile::kThreads;
  const Route route = routes.of_sample(sample);
  const int32_t row =
      in_range(first + threadIdx.x, route.rows) ? route.order[first + threadIdx.x] : -1;
  const int64_t first_tile =
      int64_t{sample / sizes.samples_per_weight} * route.taps * sizes.tiles + tile;
  packed += first_tile * sizes.steps * Tile::kStepWeights;
  features.data += int64_t{sample} * features.count * features.width;

  typename Tile::Sums sums;
  const uint32_t with_source =
      add_taps<Tile, kAligned>(sums, features, packed, route, first, sizes);
  sums.template store<kAligned>(out + int64_t{sample} * route.rows * sizes.out_channels,
                                in_range(row, route.rows) ? row : -1, with_source,
                                tile * sums.kColumns, sizes.out_channels);
}

template <typename Tile>
Sizes sizes_of(const Call& call) {
  const auto [in_channels, out_channels] = channels_of(call);
  return {in_channels, out_channels, ceil_div<unsigned>(out_channels, Tile::Sums::kColumns),
          ceil_div<unsigned>(in_channels, Tile::kStepChannels), static_cast<unsigned>(call.rows())};
}

// The call's weight, in the workspace. The next kernel may overlap this one.
template <typename Tile, int kStored = 1>
const Words* packed_weight(Call& call, const Sizes& sizes) {
  const Tensor weight = call.input("weight");
  const int64_t vectors =
      call.batch() * weight.dim(-3) * sizes.tiles * sizes.steps * Tile::kStepWeights;
  Words* packed = call.workspace.take<Words>(vectors);
  launch(pack_weight<Tile, kStored>, {blocks_for(vectors, 128), 128}, call.stream,
         weight.as<typename Tile::T>(), Orientation(call), packed, vectors, sizes);
  return packed;
}

// Packs the weight, and launches a block for each run of places and tile of channels.
template <typename Tile, typename Kernel, typename T = typename Tile::T>
void launch_runs(Kernel kernel, Call& call, const Rows<T>& features) {
  const Route route(call);
  const Sizes sizes = sizes_of<Tile>(call);
  const Words* packed = packed_weight<Tile, Tile::Sums::kStored>(call, sizes);
  const int64_t runs = call.batch() * call.rows() * ceil_div(int64_t{route.rows}, Tile::kThreads);
  const Grid grid = {blocks_for(runs * sizes.tiles, 1), Tile::kThreads,
                     Tile::kStages * sizeof(typename Tile::Stage)};
  launch(kernel, overlapping(grid), call.stream, features, packed, route,
         call.output("out").as<T>(), sizes);
}

// Without `kAnyAddress`, the features and the result must be aligned.
template <typename Tile, bool kAnyAddress = true, typename T = typename Tile::T>
void run(Call& call) {
  const Rows<T> features = whole_vector_rows<T>(call, call.input("features"));
  // Alignment is a template argument because a run-time test would make the kernel spill registers.
  const bool is_aligned = features.aligned && aligned({call.output("out")});
  launch_runs<Tile>(is_aligned ? convolve<Tile, true> : convolve<Tile, !kAnyAddress>, call,
                    features);
}

}  // namespace
}  // namespace jax_ext::sparse
