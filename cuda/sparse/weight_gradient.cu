// The gradient of the weight: for each tap, the sum of x^T y over the pairs of rows that it links.
//
// The sum is split among blocks, each tap getting a share of them in proportion to its pairs. A
// block takes every n-th group of its tap, so that all blocks sweep the rows together and find them
// in L2. It queues only the pairs that exist, and so multiplies no zeros. Partial sums are added in
// a fixed order, which makes the result the same on every run.
#include "sparse/outer_products.cuh"
#include "sparse/route.cuh"
#include "sparse/rows.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kThreads = kProductThreads;
constexpr int kWarps = kThreads / kWarpSize;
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

struct Share {
  int tap, index, count;  // this block is the index-th of the tap's count
};

__device__ Share share_of(const int32_t* costs, int taps, int splits, int split) {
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
class PairQueue {
 public:
  static constexpr int kReads = 4;  // places that a thread reads in one scan
  static constexpr int kCapacity = 2 * kReads * kThreads;
  struct Storage {
    int2 pairs[kCapacity];
    int found[kWarps];
  };

  __device__ PairQueue(Storage& storage, Route route, Share share, int samples, int sources)
      : storage_(storage),
        route_(route),
        share_(share),
        sources_(sources),
        groups_(samples * mask_groups(route.rows)),
        next_group_(share.index) {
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
      const unsigned group = next_group_ + (threadIdx.x / kWarpSize * kReads + i) * share_.count;
      sample_[i] = per_sample == groups_ ? 0 : group / per_sample;
      const int place = (group - sample_[i] * per_sample) * kGroupRows + lane_id();
      source_[i] = row_[i] = -1;
      if (group < groups_ && place < route_.rows) {
        const Route route = route_.of_sample(sample_[i]);
        source_[i] = route.sources(share_.tap)[place];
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
    next_group_ += kWarps * kReads * share_.count;
    read_ahead();
    __syncthreads();
  }

  Storage& storage_;
  const Route route_;
  const Share share_;
  const int sources_;
  const unsigned groups_;
  unsigned next_group_, head_ = 0, tail_ = 0;
  int sample_[kReads], source_[kReads], row_[kReads];
};

template <typename Product, int kStages, int kBytes>
struct Staging {
  using T = typename Product::T;
  static constexpr int kPairs = kBytes / 2 / (Product::kTile * sizeof(T));  // in a stage
  static_assert(kPairs <= PairQueue::kCapacity / 2 && kPairs % Product::kDepth == 0);
  alignas(16) T x[kStages][kPairs][Product::kPitch];
  alignas(16) T y[kStages][kPairs][Product::kPitch];
  PairQueue::Storage queue;
};

template <typename Product, int kBlocks, int kStages, int kBytes, typename T = typename Product::T>
__global__ void __launch_bounds__(kThreads, kBlocks)
    sum_shares(Rows<T> x, Rows<T> y, Route routes, const int32_t* costs, Acc<T>* partials,
               Sizes sizes) {
  using Shared = Staging<Product, kStages, kBytes>;
  constexpr int kTile = Product::kTile, kPairs = Shared::kPairs, kLanes = kTile / kPerVector<T>;
  Shared& shared = *dynamic_shared<Shared>();
  const unsigned across = ceil_div(sizes.out_channels, kTile);
  const unsigned tiles = across * ceil_div(sizes.in_channels, kTile);
  const int first_x = blockIdx.x % tiles / across * kTile, first_y = blockIdx.x % across * kTile;
  const int64_t partial = blockIdx.x / tiles, batch = blockIdx.x / tiles / sizes.splits;
  const Share share = share_of(costs + batch * routes.taps, routes.taps, sizes.splits,
                               partial - batch * sizes.splits);
  PairQueue queue(shared.queue, routes.of_sample(batch * sizes.samples), share, sizes.samples,
                  x.count);

  const int column = threadIdx.x % kLanes * kPerVector<T>;
  const bool has_x = first_x + column < x.width, has_y = first_y + column < y.width;
  x.data += batch * sizes.samples * x.count * x.width + (has_x ? first_x + column : 0);
  y.data += batch * sizes.samples * y.count * y.width + (has_y ? first_y + column : 0);
  int staged = 0;
  auto fetch_pairs = [&](auto aligned, int stage, int count) {
    constexpr bool kAligned = decltype(aligned)::value;
#pragma unroll(kAligned ? kPairs : 1)
    for (int first = 0; first < kPairs; first += kThreads / kLanes) {
      const int i = first + threadIdx.x / kLanes;
      const int2 pair = queue[min(i, count - 1)];
      fetch_vector<kAligned>(&shared.x[stage][i][column], x.data + int64_t{pair.x} * x.width,
                             i < count && has_x);
      fetch_vector<kAligned>(&shared.y[stage][i][column], y.data + int64_t{pair.y} * y.width,
                             i < count && has_y);
    }
  };
  auto stage_pairs = [&] {
    if (const int count = queue.fill(kPairs)) {
      const int stage = staged++ % kStages;
      __builtin_expect(x.aligned && y.aligned, 1) ? fetch_pairs(std::true_type{}, stage, count)
                                                  : fetch_pairs(std::false_type{}, stage, count);
      queue.pop(count);
    }
    ptx::commit_copies();
  };

  Product product;
  for (int step = 1 - kStages; step < staged; ++step) {
    ptx::await_copies<kStages - 2>();
    __syncthreads();
    stage_pairs();
    if (step < 0) continue;
#pragma unroll 8
    for (int i = 0; i < kPairs; i += Product::kDepth) {
      product.add(shared.x[step % kStages][i], shared.y[step % kStages][i]);
    }
  }

  partials += partial * sizes.in_channels * sizes.out_channels;
  product.each([&](int i, int o, Acc<T> sum) {
    if (first_x + i < sizes.in_channels && first_y + o < sizes.out_channels) {
      partials[int64_t{first_x + i} * sizes.out_channels + first_y + o] = sum;
    }
  });
}

template <typename T>
__global__ void add_shares(const Acc<T>* partials, const int32_t* costs, int taps, Sizes sizes,
                           T* gradient) {
  const int64_t elements = int64_t{sizes.in_channels} * sizes.out_channels;
  const auto [matrix, element] = this_item(elements);
  const int batch = static_cast<int>(matrix) / taps, tap = static_cast<int>(matrix) % taps;
  const int first = first_split(costs + batch * taps, taps, sizes.splits, tap);
  const int end = first_split(costs + batch * taps, taps, sizes.splits, tap + 1);
  if (element >= elements) return;
  partials += int64_t{batch} * sizes.splits * elements + element;
  Acc<T> sum = 0;
#pragma unroll 16
  for (int split = first; split < end; ++split) sum += partials[split * elements];
  gradient[matrix * elements + element] = T(sum);
}

// How many partial sums, of so many bytes each, the workspace holds.
int64_t most_splits(const Call& call, const Route& route, int64_t split_bytes) {
  constexpr int64_t kMostSplits = 1024, kMostBytes = 64 << 20;
  constexpr int64_t kPlacesPerSplit = 1024;  // fewer are not worth a block of their own
  const int64_t affordable =
      std::max<int64_t>(std::min(kMostBytes / split_bytes, kMostSplits), 2 * route.taps);
  return std::min(affordable, route.taps + call.rows() * route.taps * route.rows / kPlacesPerSplit);
}

template <typename Product, int kBlocks = 3, int kStages = 3, int kBytes = 16384,
          typename T = typename Product::T>
void run(Call& call) {
  const Tensor gradient = call.output("weight");
  const Route route(call);
  const Rows<T> x = whole_vector_rows<T>(call, call.input("features"));
  const Rows<T> y = whole_vector_rows<T>(call, call.input("out"));
  const int in_channels = gradient.dim(-2), out_channels = gradient.dim(-1);
  const int64_t tiles =
      ceil_div(in_channels, Product::kTile) * ceil_div(out_channels, Product::kTile);
  int32_t* costs = call.workspace.take<int32_t>(call.batch() * route.taps);

  // One wave of blocks, or as many as the workspace has room for.
  constexpr size_t kShared = sizeof(Staging<Product, kStages, kBytes>);
  const auto kernel = sum_shares<Product, kBlocks, kStages, kBytes>;
  const int64_t per_split = call.batch() * in_channels * out_channels;
  const int64_t wave = multiprocessors() * std::min<int>(kBlocks, shared_memory_limit() / kShared);
  const int64_t room = most_splits(call, route, per_split * sizeof(Acc<T>));
  const int splits = std::min(std::max<int64_t>(wave, 2 * route.taps), room);
  Acc<T>* partials = call.workspace.take<Acc<T>>(room * per_split);

  const Sizes sizes = {in_channels, out_channels, static_cast<int>(call.rows()), splits,
                       kScanCost * 32 / std::max(32, Product::kTile / 2)};
  launch(estimate_costs, {blocks_for(call.batch() * route.taps, 1), kProbeThreads}, call.stream,
         route, sizes, costs);
  launch(kernel, {blocks_for(call.batch() * splits * tiles, 1), kThreads, kShared}, call.stream, x,
         y, route, costs, partials, sizes);
  launch(add_shares<T>, item_grid(call.batch() * route.taps, int64_t{in_channels} * out_channels),
         call.stream, partials, costs, route.taps, sizes, gradient.as<T>());
}

void sparse_weight_gradient(Call& call) {
  const Tensor gradient = call.output("weight");
  const int64_t narrower = std::min(gradient.dim(-2), gradient.dim(-1));
  dispatch_float(gradient.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) >= 4) {
      if (sizeof(T) == 8 || call.flag("exact")) {
        return narrower <= 32 ? run<ExactProduct<T, 32>>(call) : run<ExactProduct<T, 64>>(call);
      }
    }
    if constexpr (sizeof(T) <= 4) {
      if (narrower <= 32) return run<TensorProduct<T, 32>, 6, 2, 8192>(call);
      if (narrower <= 64) return run<TensorProduct<T, 64>, 4, 2, 16384>(call);
      run<TensorProduct<T, 128>, 2, 2, 32768>(call);
    }
  });
}
JAX_EXT_HANDLER(sparse_weight_gradient);

}  // namespace
}  // namespace jax_ext::sparse
