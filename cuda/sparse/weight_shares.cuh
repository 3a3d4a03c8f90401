// Split-K for the gradient of the weight, whose sum runs over pairs of linked rows. A split, or
// share, is the work of one block, for one tile of channels. route.cuh defines the other terms.
//
// Each tap gets a number of splits in proportion to its pairs of rows. With n splits, a block takes
// every n-th group of its tap, so that all blocks sweep the rows together and find them in L2. It
// queues only the pairs that exist, and so multiplies no zeros. Partial sums are added in a fixed
// order, which gives the same bits on every launch.
#pragma once

#include "sparse/conv_call.cuh"
#include "sparse/rows.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kProbeThreads = 1024;
constexpr int kProbes = 2 * kProbeThreads;  // places sampled to estimate a tap's pairs
constexpr int kScanCost = kProbes / 6;      // of reading a tap's table, in sampled narrow pairs

struct Sizes {
  int in_channels, out_channels;
  int samples;  // that share a weight
  int splits;   // blocks for each tile of channels; at least one for each tap
  int scan_cost;
};

__global__ void __launch_bounds__(kProbeThreads)
    estimate_costs(Route routes, Sizes sizes, int32_t* costs) {
  const int tap = blockIdx.x % routes.taps;
  const int64_t first_sample = int64_t{blockIdx.x / routes.taps} * sizes.samples;
  int32_t sources[kProbes / kProbeThreads];
#pragma unroll
  for (int i = 0; i < kProbes / kProbeThreads; ++i) {
    const int at =
        int64_t{sizes.samples} * routes.rows * (i * kProbeThreads + threadIdx.x) / kProbes;
    sources[i] = routes.of_sample(first_sample + at / routes.rows).sources(tap)[at % routes.rows];
  }
  int cost = sizes.scan_cost;
  for (const int32_t source : sources) cost += __syncthreads_count(source >= 0);
  if (threadIdx.x == 0) costs[blockIdx.x] = cost;
}

// The first of the splits that belong to `tap`. A whole warp calls this.
__device__ int first_split(const int32_t* costs, int taps, int splits, int tap) {
  unsigned before = 0, total = 0;
  for (int t = lane_id(); t < taps; t += kWarpSize) {
    total += costs[t];
    before += t < tap ? costs[t] : 0;
  }
  before = __reduce_add_sync(kFullMask, before);
  return tap + uint64_t{before} * (splits - taps) / __reduce_add_sync(kFullMask, total);
}

struct TapSplit {
  int tap, index, count;  // this block is the index-th of the tap's count
};

// With no `costs`, each tap is a single split.
__device__ TapSplit tap_split_of(const int32_t* costs, int64_t batch, int taps, int splits,
                                 int split) {
  if (!costs) return {split, 0, 1};
  costs += batch * taps;
  int low = 0, high = taps, first = 0, end = splits;
  while (high - low > 1) {
    const int middle = (low + high) / 2, start = first_split(costs, taps, splits, middle);
    if (start <= split) {
      low = middle, first = start;
    } else {
      high = middle, end = start;
    }
  }
  return {low, split - first, end - first};
}

// The block's pairs of rows, counted across samples, in a ring in shared memory.
template <int kThreads>
class PairQueue {
 public:
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kReads = 4;  // places that a thread reads in one scan
  static constexpr int kCapacity = 2 * kReads * kThreads;
  struct Storage {
    int2 pairs[kCapacity];
    int found[kWarps];
  };

  __device__ PairQueue(Storage& storage, Route route, TapSplit tap_split, int samples, int sources)
      : storage_(storage),
        route_(route),
        tap_split_(tap_split),
        sources_(sources),
        groups_(samples * mask_groups(route.rows)),
        next_group_(tap_split.index) {
    read_ahead();
  }

  // Scans until `wanted` pairs wait or the table ends. Returns how many of them there are.
  __device__ int fill(int wanted) {
    while (static_cast<int>(tail_ - head_) < wanted && next_group_ < groups_) scan();
    return min(static_cast<int>(tail_ - head_), wanted);
  }
  __device__ int2 operator[](int i) const { return storage_.pairs[(head_ + i) % kCapacity]; }
  __device__ void pop(int count) { head_ += count; }

 private:
  __device__ void read_ahead() {
    const unsigned per_sample = mask_groups(route_.rows);
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      const unsigned group =
          next_group_ + (threadIdx.x / kWarpSize * kReads + i) * tap_split_.count;
      sample_[i] = per_sample == groups_ ? 0 : group / per_sample;
      const int place = (group - sample_[i] * per_sample) * kGroupRows + lane_id();
      source_[i] = row_[i] = -1;
      if (group < groups_ && place < route_.rows) {
        const Route route = route_.of_sample(sample_[i]);
        source_[i] = route.sources(tap_split_.tap)[place];
        row_[i] = route.order[place];
      }
    }
  }

  __device__ void scan() {
    const int warp = threadIdx.x / kWarpSize;
    unsigned real[kReads], found = 0;
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      real[i] = __ballot_sync(kFullMask,
                              in_range(source_[i], sources_) && in_range(row_[i], route_.rows));
      found += __popc(real[i]);
    }
    if (lane_id() == 0) storage_.found[warp] = found;
    __syncthreads();
    unsigned at = tail_;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      at += w < warp ? storage_.found[w] : 0;
      tail_ += storage_.found[w];
    }
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      if (real[i] >> lane_id() & 1) {
        storage_.pairs[(at + __popc(real[i] & ((1u << lane_id()) - 1))) % kCapacity] =
            make_int2(sample_[i] * sources_ + source_[i], sample_[i] * route_.rows + row_[i]);
      }
      at += __popc(real[i]);
    }
    next_group_ += kWarps * kReads * tap_split_.count;
    read_ahead();
    __syncthreads();
  }

  Storage& storage_;
  const Route route_;
  const TapSplit tap_split_;
  const int sources_;
  const unsigned groups_;
  unsigned next_group_, head_ = 0, tail_ = 0;
  int sample_[kReads], source_[kReads], row_[kReads];
};

// A thread adds kEach elements, a warp's width apart.
template <typename T, int kEach>
__global__ void add_shares(const Acc<T>* partials, const int32_t* costs, int taps, Sizes sizes,
                           T* gradient) {
  const int64_t elements = int64_t{sizes.in_channels} * sizes.out_channels;
  const auto [matrix, item] = this_item(ceil_div(elements, kEach * kWarpSize) * kWarpSize);
  const int64_t element = (item - lane_id()) * kEach + lane_id();
  const int batch = static_cast<int>(matrix) / taps, tap = static_cast<int>(matrix) % taps;
  const int first = first_split(costs + batch * taps, taps, sizes.splits, tap);
  const int end = first_split(costs + batch * taps, taps, sizes.splits, tap + 1);
  const auto has = [left = elements - element](int i) { return i * kWarpSize < left; };
  partials += int64_t{batch} * sizes.splits * elements + element;
  Acc<T> sums[kEach] = {};
#pragma unroll(16 / kEach)
  for (int split = first; split < end; ++split) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      sums[i] += has(i) ? partials[split * elements + i * kWarpSize] : 0;
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (has(i)) gradient[matrix * elements + element + i * kWarpSize] = T(sums[i]);
  }
}

// How many partial sums of the gradient the workspace holds.
template <typename T>
int64_t most_splits(const Call& call) {
  constexpr int64_t kMostSplits = 1024, kMostBytes = 64 << 20;
  const Route route(call);
  const int64_t elements = call.output("weight").dim(-2) * call.output("weight").dim(-1);
  // Fewer places are not worth a block of their own. A partial sum of 256 x 256 channels costs as
  // much traffic as 500 pairs of rows, and its tiles already give each split several blocks.
  const bool is_wide = elements >= 256 * 256 && may_use(call, "fitted");
  const int64_t places_per_split = is_wide ? 8192 : 1024;
  const int64_t split_bytes = call.batch() * elements * sizeof(Acc<T>);
  const int64_t affordable =
      std::max<int64_t>(std::min(kMostBytes / split_bytes, kMostSplits), 2 * route.taps);
  return std::min(affordable,
                  route.taps + call.rows() * route.taps * route.rows / places_per_split);
}

// Writes the call's gradient. `sum(costs, partials, sizes)` launches the kernel that sums the
// splits, in tiles of `tile` input channels. There are `wave` splits, if the workspace has room.
//
// With `few_places` or fewer, or few more splits than taps, two more kernels cost too much. Then
// there are no `costs`, and `sum` writes each tap straight to the gradient.
template <typename T, typename Sum>
void sum_in_shares(Call& call, int64_t wave, int tile, int few_places, Sum sum) {
  const Tensor gradient = call.output("weight");
  const Route route(call);
  const int in_channels = gradient.dim(-2), out_channels = gradient.dim(-1);
  const int samples = call.rows();
  const int64_t room = most_splits<T>(call);
  if (2 * room <= 3 * route.taps || call.rows() * route.rows <= few_places)
    return sum(nullptr, nullptr, {in_channels, out_channels, samples, route.taps});
  int32_t* costs = call.workspace.take<int32_t>(call.batch() * route.taps);
  const int splits = std::min(std::max<int64_t>(wave, 2 * route.taps), room);
  Acc<T>* partials = call.workspace.take<Acc<T>>(room * call.batch() * in_channels * out_channels);

  const Sizes sizes = {in_channels, out_channels, samples, splits,
                       kScanCost * 32 / std::max(32, tile / 2)};
  launch(estimate_costs, {blocks_for(call.batch() * route.taps, 1), kProbeThreads}, call.stream,
         route, sizes, costs);
  sum(costs, partials, sizes);
  const int64_t elements = int64_t{in_channels} * out_channels;
  const int each = elements >= 128 * 128 && splits <= 3 * route.taps ? 8 : 1;
  launch(each == 1 ? add_shares<T, 1> : add_shares<T, 8>,
         item_grid(call.batch() * route.taps, ceil_div(elements, each * kWarpSize) * kWarpSize),
         call.stream, partials, costs, route.taps, sizes, gradient.as<T>());
}

}  // namespace

}  // namespace jax_ext::sparse
