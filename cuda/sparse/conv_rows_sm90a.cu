// The convolution on Hopper for 33 to 128 channels, where one step takes a whole tap.
//
// Such a layer has too few products to hide the gatherers of conv_sm90a.cu behind. Here every warp
// gathers its own rows, and several small blocks on a multiprocessor wait for memory in turn. That
// measures faster than a second stage, which would leave room for fewer blocks.
#include "sparse/conv_steps.cuh"
#include "sparse/wgmma.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kPlaces = wgmma::kThreads;  // of a block: two slabs of 64, and one for each thread
using Panel = wgmma::Panel<kPlaces>;
constexpr int kPanelSlices = Panel::kChannels / wgmma::kDepth;

template <typename T_, int kColumns_, int kBlocks_>
struct WholeRows {
  using T = T_;
  static constexpr int kColumns = kColumns_;  // and input channels
  static constexpr int kBlocks = kBlocks_;    // on a multiprocessor
  static constexpr int kVectors = kColumns / kPerVector<T>, kSlices = kColumns / wgmma::kDepth;
  static constexpr int kPanels = kColumns > 96 ? 2 : 1;
  static constexpr int kTails = std::max(kSlices - kPanels * kPanelSlices, 0);
  using Packing =
      Tiling<WholeRows, ceil_div(kVectors, kChunkVectors), 1, 1>;  // for `packed_weight`
  using Sums = wgmma::Sums<T, kColumns>;

  struct Stage {
    Panel panels[kPanels];
    wgmma::Slice<kPlaces> tails[std::max(kTails, 1)];  // the channels after those
    Words weights[kVectors][kColumns];
  };
  union Shared {
    Stage stage;
    alignas(16) uint16_t results[kPlaces][kColumns + kPerVector<T>];
  };

  __device__ static WeightIndex weight_at(int vector, int element) {
    return {vector / kColumns * kPerVector<T> + element, vector % kColumns};
  }
  __device__ static Words rounded(Words words) { return words; }
};

// Starts copying as many channels as `to` holds of the warp's rows. Each lane brings the source of
// its own place.
template <typename Part, typename T>
__device__ void gather_part(Part& to, const Rows<T>& features, int32_t own_source,
                            int first_channel) {
  const int vector = lane_id() % Part::kVectors, channel = first_channel + vector * kPerVector<T>;
  const int count = channel < features.width ? features.count : 0;
  const char* from = reinterpret_cast<const char*>(features.data + channel);
  const uint32_t pitch = features.width * sizeof(T);
#pragma unroll
  for (int first = 0; first < kWarpSize; first += kWarpSize / Part::kVectors) {
    const int place = first + lane_id() / Part::kVectors;
    const uint32_t source = __shfl_sync(kFullMask, own_source, place);
    ptx::copy16(&to.at(threadIdx.x - lane_id() + place, vector), from + uint64_t{source} * pitch,
                in_range(source, count));
  }
}

template <typename Tile, typename T = typename Tile::T>
__device__ void fill_stage(typename Tile::Stage& stage, const Rows<T>& features, int32_t own_source,
                           const Words* weights) {
#pragma unroll
  for (int i = 0; i < Tile::kPanels; ++i)
    gather_part(stage.panels[i], features, own_source, i * Panel::kChannels);
#pragma unroll
  for (int i = 0; i < Tile::kTails; ++i)
    gather_part(stage.tails[i], features, own_source, Panel::kChannels + i * wgmma::kDepth);
  constexpr int kWeights = Tile::kVectors * Tile::kColumns;
#pragma unroll
  for (int i = 0; i < kWeights; i += kPlaces) {
    if (i + kPlaces > kWeights && i + threadIdx.x >= kWeights) break;
    ptx::copy16(&stage.weights[0][0] + i + threadIdx.x, weights + i + threadIdx.x);
  }
  ptx::commit_copies();
}

template <typename Tile>
__device__ void add_stage(typename Tile::Sums (&sums)[2], const typename Tile::Stage& stage) {
  sums[0].begin(), sums[1].begin();
#pragma unroll
  for (int i = 0; i < 2 * Tile::kSlices; ++i) {
    const int first = i % 2 * wgmma::kRows, panel = i / 2 / kPanelSlices,
              slice = i / 2 % kPanelSlices;
    sums[i % 2].add(panel < Tile::kPanels ? wgmma::along_rows(stage.panels[panel], first)
                                          : wgmma::along_rows(stage.tails[slice], first),
                    wgmma::along_rows(stage.weights + panel * Panel::kVectors, 0), slice);
  }
  sums[0].commit();
  sums[0].await(), sums[1].await();
}

// Through shared memory, so that a warp writes whole rows. Each lane brings the row of its own
// place. A place that had no source is exactly zero, even under a NaN weight.
template <typename Tile, typename T = typename Tile::T>
__device__ void store_rows(typename Tile::Shared& shared, const typename Tile::Sums (&sums)[2],
                           int32_t own_row, uint32_t with_source, T* out, int channels) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    auto& row = shared.results[i / 2 * wgmma::kRows + Tile::Sums::row(i % 2)];
#pragma unroll
    for (int n = 0; n < Tile::Sums::kOwn; n += 2) {
      *reinterpret_cast<uint32_t*>(row + Tile::Sums::column(n)) =
          ptx::pack<T>(sums[i / 2].at(i % 2, n), sums[i / 2].at(i % 2, n + 1));
    }
  }
  __syncthreads();
  const auto* results = shared.results + (threadIdx.x - lane_id());
  if (channels % kPerVector<T> == 0 && is_aligned(out)) {
#pragma unroll
    for (unsigned i = lane_id(); i < kWarpSize * Tile::kVectors; i += kWarpSize) {
      const int place = i / Tile::kVectors, vector = i % Tile::kVectors;
      const int32_t row = __shfl_sync(kFullMask, own_row, place);
      if (row < 0 || vector * kPerVector<T> >= channels) continue;
      const Words words = reinterpret_cast<const Words*>(results[place])[vector];
      reinterpret_cast<Words*>(out + int64_t{row} * channels)[vector] =
          with_source >> place & 1 ? words : Words{};
    }
    return;
  }
#pragma unroll 4
  for (int place = 0; place < kWarpSize; ++place) {
    const int32_t row = __shfl_sync(kFullMask, own_row, place);
    auto* to = reinterpret_cast<uint16_t*>(out + int64_t{row} * channels);
#pragma unroll
    for (int first = 0; first < Tile::kColumns; first += kWarpSize) {
      const int channel = first + lane_id();
      if (row >= 0 && channel < channels)
        to[channel] = with_source >> place & 1 ? results[place][channel] : 0;
    }
  }
}

template <typename Tile, typename T = typename Tile::T>
__global__ void __launch_bounds__(kPlaces, Tile::kBlocks)
    convolve_whole_rows(Rows<T> features, const Words* packed, Route routes, T* out, Sizes sizes) {
  constexpr int kTapWeights = Tile::Packing::kStepWeights;
  auto& shared = wgmma::aligned_shared<typename Tile::Shared>();
  const unsigned runs = ceil_div<unsigned>(routes.rows, kPlaces), sample = blockIdx.x / runs;
  const int first = blockIdx.x % runs * kPlaces;
  const Route route = routes.of_sample(sample);
  const int32_t row =
      in_range(first + threadIdx.x, route.rows) ? route.order[first + threadIdx.x] : -1;
  packed += int64_t{sample / sizes.samples_per_weight} * route.taps * kTapWeights;
  features.data += int64_t{sample} * features.count * features.width;

  TapWalk<kPlaces / kWarpSize, Route> walk(route, first);
  typename Tile::Sums sums[2];
  bool has_source = false;
  wait_for_previous_kernel();  // which packs the weights
  while (walk.tap >= 0) {
    has_source |= in_range(walk.source, features.count);
    fill_stage<Tile>(shared.stage, features, walk.source, packed + walk.tap * kTapWeights);
    walk.advance();
    ptx::await_copies<0>();
    wgmma::publish_writes();
    __syncthreads();
    add_stage<Tile>(sums, shared.stage);
    __syncthreads();
  }
  store_rows<Tile>(shared, sums, in_range(row, route.rows) ? row : -1,
                   __ballot_sync(kFullMask, has_source),
                   out + int64_t{sample} * route.rows * sizes.out_channels, sizes.out_channels);
}

template <typename Tile, typename T = typename Tile::T>
void run_rows(Call& call) {
  const Route route(call);
  const Sizes sizes = sizes_of<typename Tile::Packing>(call);
  const Rows<T> features = whole_vector_rows<T>(call, call.input("features"));
  const Words* packed = packed_weight<typename Tile::Packing>(call, sizes);
  const int64_t runs = call.batch() * call.rows() * ceil_div(int64_t{route.rows}, kPlaces);
  launch(convolve_whole_rows<Tile>,
         overlapping({blocks_for(runs, 1), kPlaces, wgmma::kSharedBytes<typename Tile::Shared>}),
         call.stream, features, packed, route, call.output("out").as<T>(), sizes);
}

}  // namespace

bool try_whole_rows_conv(Call& call) {
  const auto [inputs, outputs] = channels_of(call);
  const int narrower = std::min(inputs, outputs), wider = std::max(inputs, outputs);
  // A tile is square, so a layer that is far from that would mostly multiply zeros.
  if (wider > 128 || narrower <= (wider > 96 ? 64 : 32)) return false;
  if (!aligned({call.input("features")})) return false;
  if (places_of(call) < 2 * kPlannedMultiprocessors * kPlaces) return false;  // better split
  return wgmma::run_on_hopper(call, call.input("weight").dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (wider <= 48) return run_rows<WholeRows<T, 48, 6>>(call);
    if (wider <= 64) return run_rows<WholeRows<T, 64, 5>>(call);
    if (wider <= 80) return run_rows<WholeRows<T, 80, 4>>(call);
    if (wider <= 96) return run_rows<WholeRows<T, 96, 3>>(call);
    if (wider <= 112) return run_rows<WholeRows<T, 112, 3>>(call);
    run_rows<WholeRows<T, 128, 3>>(call);
  });
}

}  // namespace jax_ext::sparse
