// The gradient of the weight on Hopper, with wgmma.
//
// Each tile of channels gathers the pairs of rows again, so tiles are as large as the registers
// allow: two warpgroups, each with 64 input channels by up to 256 output channels. While they
// multiply one stage, the same threads scan the map and gather another.
#include "sparse/weight_shares.cuh"
#include "sparse/wgmma.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kWarpgroups = 2, kThreads = kWarpgroups * wgmma::kThreads;
constexpr int kTileInputs = kWarpgroups * wgmma::kRows;
constexpr int kPairs = 32;  // in a stage, with eight threads for each
using Queue = PairQueue<kThreads>;
using Panel = wgmma::Panel<kPairs>;

template <int kColumns>
struct Staging {
  static constexpr int kBlocks = kColumns <= 128 ? 2 : 1;  // on a multiprocessor
  static constexpr int kStages = kBlocks == 2 ? 5 : 8;
  Panel x[kStages][kWarpgroups];
  Panel y[kStages][kColumns / Panel::kChannels];
  Queue::Storage queue;
};

// Starts copying the thread's vector of a row into each panel, or zeros.
template <typename T, int kPanels>
__device__ void fetch_row(Panel (&panels)[kPanels], const Rows<T>& rows, int row, bool is_real,
                          int first) {
  const int vector = threadIdx.x % Panel::kVectors, channel = first + vector * kPerVector<T>;
  const T* from = rows.data + int64_t{row} * rows.width + channel;
#pragma unroll
  for (int i = 0; i < kPanels; ++i) {
    ptx::copy16(&panels[i].at(threadIdx.x / Panel::kVectors, vector), from + i * Panel::kChannels,
                is_real && channel + i * Panel::kChannels < rows.width);
  }
}

template <typename Sums, typename Out>
__device__ __forceinline__ void store_tile(const Sums& sums, Out* matrix, int first_x, int first_y,
                                           const Sizes& sizes) {
  const bool has_pairs = sizes.out_channels % 2 == 0 && is_aligned<Vec<Out, 2>>(matrix);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (first_x + sums.row(side) >= sizes.in_channels) continue;
    Out* row = matrix + int64_t{first_x + sums.row(side)} * sizes.out_channels;
#pragma unroll
    for (int n = 0; n < Sums::kOwn; n += 2) {
      const int column = first_y + sums.column(n);
      const Vec<Out, 2> values = {Out(sums.at(side, n)), Out(sums.at(side, n + 1))};
      if (column >= sizes.out_channels) continue;
      if (has_pairs) {
        store_vec(row + column, values);
      } else {
        row[column] = values[0];
        if (column + 1 < sizes.out_channels) row[column + 1] = values[1];
      }
    }
  }
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads, Staging<kColumns>::kBlocks)
    sum_shares_on_hopper(Rows<T> x, Rows<T> y, Route routes, const int32_t* costs, float* partials,
                         T* gradient, Sizes sizes) {
  constexpr int kStages = Staging<kColumns>::kStages;
  auto& shared = wgmma::aligned_shared<Staging<kColumns>>();
  const unsigned across = ceil_div(sizes.out_channels, kColumns);
  const unsigned tiles = across * ceil_div(sizes.in_channels, kTileInputs);
  const int first_x = blockIdx.x % tiles / across * kTileInputs,
            first_y = blockIdx.x % across * kColumns;
  const int split = blockIdx.x / tiles % sizes.splits;
  const int64_t batch = blockIdx.x / tiles / sizes.splits;
  const TapSplit tap_split = tap_split_of(costs, batch, routes.taps, sizes.splits, split);
  Queue queue(shared.queue, routes.of_sample(batch * sizes.samples), tap_split, sizes.samples,
              x.count);
  x.data += batch * sizes.samples * x.count * x.width;
  y.data += batch * sizes.samples * y.count * y.width;

  int staged = 0;
  auto stage_pairs = [&] {
    if (const int count = queue.fill(kPairs)) {
      const int stage = staged++ % kStages, own = threadIdx.x / Panel::kVectors;
      const int2 pair = queue[min(own, count - 1)];
      fetch_row(shared.x[stage], x, pair.x, own < count, first_x);
      fetch_row(shared.y[stage], y, pair.y, own < count, first_y);
      queue.pop(count);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 1; step < kStages; ++step) stage_pairs();

  const int warpgroup = __shfl_sync(kFullMask, threadIdx.x / wgmma::kThreads, 0);
  wgmma::Sums<T, kColumns> sums;
  for (int step = 0; step < staged; ++step) {
    ptx::await_copies<kStages - 2>();
    wgmma::publish_writes();
    __syncthreads();
    sums.begin();
#pragma unroll
    for (int slice = 0; slice < kPairs / wgmma::kDepth; ++slice) {
      sums.template add<wgmma::Down::kBoth>(wgmma::down_rows(shared.x[step % kStages] + warpgroup),
                                            wgmma::down_rows(shared.y[step % kStages]), slice);
    }
    sums.commit();
    stage_pairs();
    sums.await();
  }

  const int64_t offset = int64_t{blockIdx.x / tiles} * sizes.in_channels * sizes.out_channels;
  const int own_x = first_x + warpgroup * wgmma::kRows;
  costs ? store_tile(sums, partials + offset, own_x, first_y, sizes)
        : store_tile(sums, gradient + offset, own_x, first_y, sizes);
}

template <typename T, int kColumns>
void run(Call& call) {
  const Tensor gradient = call.output("weight");
  const Route route(call);
  const Rows<T> x = whole_vector_rows<T>(call, call.input("features"));
  const Rows<T> y = whole_vector_rows<T>(call, call.input("out"));
  auto sum = [&](int32_t* costs, float* partials, Sizes sizes) {
    const int64_t tiles =
        ceil_div(sizes.in_channels, kTileInputs) * ceil_div(sizes.out_channels, kColumns);
    const Grid grid = {blocks_for(call.batch() * sizes.splits * tiles, 1), kThreads,
                       wgmma::kSharedBytes<Staging<kColumns>>};
    launch(sum_shares_on_hopper<T, kColumns>, grid, call.stream, x, y, route, costs, partials,
           gradient.as<T>(), sizes);
  };
  // A tap gets a whole number of splits, so with fewer than this the load would be badly balanced.
  sum_in_shares<T>(call, 2 * multiprocessors(), kTileInputs, 2048, sum);
}

}  // namespace

bool try_wgmma_weight_gradient(Call& call) {
  const Tensor gradient = call.output("weight");
  const int64_t inputs = gradient.dim(-2), outputs = gradient.dim(-1);
  if (std::min(inputs, outputs) <= 64 || !aligned({call.input("features"), call.input("out")}))
    return false;
  return wgmma::run_on_hopper(call, gradient.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    // With a block for each tap, wide tiles may leave most of the GPU idle.
    const int64_t narrow_tiles = ceil_div(inputs, kTileInputs) * ceil_div(outputs, 128);
    const bool is_small =
        call.batch() * most_splits<T>(call) * narrow_tiles <= kPlannedMultiprocessors;
    const int64_t columns = is_small ? 128 : ceil_div(outputs, ceil_div(outputs, 256));
    if (columns <= 128) return run<T, 128>(call);
    columns <= 192 ? run<T, 192>(call) : run<T, 256>(call);
  });
}

}  // namespace jax_ext::sparse
