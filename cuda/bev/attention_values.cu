// The gradient of deformable attention with respect to `value`. Each tap adds `gain * d_out` to its
// pixel, where the gain is the attention weight times the bilinear weight.
#include <cub/block/block_scan.cuh>

#include "bev/attention.cuh"
#include "common/atomics.cuh"
#include "common/runs.cuh"

namespace jax_ext::bev {
namespace {

// One atomic for each tap would be bound by L2. So a block sorts the taps of a step by pixel, with
// a counting sort in shared memory, and adds each run of them at once. Pixels that share a bucket
// may come interleaved, which only makes the runs shorter.
constexpr int kThreads = 512;
constexpr int kGroups = kThreads / kQueryLanes;
constexpr int kOwnQueries = kBlockQueries / kGroups;  // in which a thread has a sample
constexpr int kBuckets = 8192;
constexpr int kOwnBuckets = kBuckets / kThreads;
constexpr int64_t kMostPixels = (int64_t{1} << 32) / kBlockQueries;

struct alignas(8) SortedTap {
  uint32_t key;  // pixel * kBlockQueries + query
  float gain;
};

struct BlockSort {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  Vec<float, kLaneChannels> d_out[kBlockQueries][kQueryLanes];
  Vec<int, 4> buckets[kBuckets / 4];  // counts, and then starts
  SortedTap taps[kQueryThreads * 4];
  Scan::TempStorage scan;

  __device__ int& bucket(int pixel) {
    return reinterpret_cast<int*>(buckets)[pixel & (kBuckets - 1)];
  }

  // The order of the buckets does not matter, so they are assigned to avoid bank conflicts.
  __device__ Vec<int, 4>& own_buckets(int i) { return buckets[i * kThreads + threadIdx.x]; }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kOwnBuckets / 4; ++i) own_buckets(i) = {};
  }

  // Returns the number of taps.
  __device__ int counts_to_starts() {
    Vec<int, 4> counts[kOwnBuckets / 4];
    int start = 0, total;
#pragma unroll
    for (int i = 0; i < kOwnBuckets / 4; ++i) {
      counts[i] = own_buckets(i);
      start += counts[i][0] + counts[i][1] + counts[i][2] + counts[i][3];
    }
    Scan(scan).ExclusiveSum(start, start, total);
#pragma unroll
    for (int i = 0; i < kOwnBuckets / 4; ++i) {
      Vec<int, 4> starts;
#pragma unroll
      for (int j = 0; j < 4; ++j) starts[j] = start, start += counts[i][j];
      own_buckets(i) = starts;
    }
    return total;
  }
};

// Each group of lanes walks an equal share of the sorted taps. `sums` points at a lane's channels.
template <bool kPacked>
__device__ void add_runs(const BlockSort& sort, int total, const LaneChannels<kPacked>& channels,
                         float* sums, int stride) {
  const int each = ceil_div(total, kGroups) | 1;  // odd, to spread the groups over the banks
  const int begin = threadIdx.x / kQueryLanes * each, end = min(begin + each, total);
  if (begin >= end || channels.left <= 0) return;
  Vec<float, kLaneChannels> sum = {};
  SortedTap tap = sort.taps[begin];
#pragma unroll 4
  for (int at = begin + 1; at <= end; ++at) {
    const SortedTap next = at < end ? sort.taps[at] : SortedTap{~tap.key};
    const auto g = sort.d_out[tap.key % kBlockQueries][threadIdx.x % kQueryLanes];
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) sum[i] += tap.gain * g[i];
    if ((next.key ^ tap.key) >= kBlockQueries) {
      float* to = sums + int64_t{int(tap.key / kBlockQueries)} * stride;
      if constexpr (kPacked) {
        AtomicAdd<float>{}.update(to, sum);
      } else {
#pragma unroll
        for (int i = 0; i < kLaneChannels; ++i) {
          if (i * channels.kStep < channels.left) atomicAdd(to + i * channels.kStep, sum[i]);
        }
      }
      sum = {};
    }
    tap = next;
  }
}

template <typename T, bool kPacked>
__global__ void __launch_bounds__(kThreads, 2)
    add_taps(const __grid_constant__ Sampling<float> s, const T* d_out, float* sums) {
  BlockSort& sort = *dynamic_shared<BlockSort>();
  const QueryTile tile(s, ceil_div(s.channels, kSlab));
  const LaneChannels<kPacked> channels(tile.slab * kSlab, s.channels);
  const int lane = threadIdx.x % kQueryLanes;
  const auto query = [](int i) { return i * kGroups + threadIdx.x / kQueryLanes; };

  const int first = blockIdx.y * kQueryLanes, stride = s.shares * kQueryLanes;
  Sample<float> next[kOwnQueries];
#pragma unroll
  for (int i = 0; i < kOwnQueries; ++i) {
    const int64_t row = tile.row(query(i));
    next[i] = s.read(row, first + lane);
    sort.d_out[query(i)][lane] = channels.load(d_out + row * s.channels + channels.first, row >= 0);
  }
  sort.clear();
  for (int step = first; step < s.samples; step += stride) {
    __syncthreads();
    Taps<float> taps[kOwnQueries];
    int places[kOwnQueries][4];  // within the bucket
#pragma unroll
    for (int i = 0; i < kOwnQueries; ++i) {
      taps[i] = s.locate(next[i], step + lane);
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        const int pixel = taps[i].pixels[tap];
        places[i][tap] = pixel >= 0 ? atomicAdd(&sort.bucket(pixel), 1) : 0;
      }
    }
    __syncthreads();
    const int total = sort.counts_to_starts();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnQueries; ++i) {
      next[i] = s.read(tile.row(query(i)), step + stride + lane);
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        const int pixel = taps[i].pixels[tap];
        if (pixel < 0) continue;
        sort.taps[sort.bucket(pixel) + places[i][tap]] = {
            uint32_t(pixel) * kBlockQueries + query(i), taps[i].gain(tap)};
      }
    }
    __syncthreads();
    sort.clear();
    add_runs(sort, total, channels, sums + tile.value_start + channels.first, s.heads * s.channels);
  }
}

// The deterministic way sorts all the taps, and sums each pixel's run in a fixed order.
template <typename A>
__global__ void list_taps(const __grid_constant__ Sampling<A> s, int count, Vec<int, 4>* ids,
                          Vec<A, 4>* gains) {
  if (global_thread() >= count) return;
  const int at = global_thread(), row = at / s.samples, sample = at % s.samples;
  const int element = row / s.heads / s.queries, head = row % s.heads;
  const Taps<A> taps = s.locate(s.read(row, sample), sample);
  Vec<int, 4> own;
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const int pixel = taps.pixels[tap];
    own[tap] = pixel < 0 ? kNoKey : (element * s.pixels + pixel) * s.heads + head;
  }
  ids[at] = own;
  gains[at] = {taps.gain(0), taps.gain(1), taps.gain(2), taps.gain(3)};
}

template <typename T, int V>
struct SumOfTaps : Summing<T, V> {
  using State = typename Summing<T, V>::State;
  using Loaded = Vec<T, V>;
  struct alignas(8) Item {
    Acc<T> gain;
    int row;
  };
  Divisor by_taps;  // of a row
  int64_t channels;
  const Acc<T>* gains;
  const T* d_out;
  T* d_value;

  __device__ Item stage(int tap) const { return {gains[tap], by_taps.divide(tap)}; }
  __device__ Loaded load(const Item& item, int64_t piece) const {
    return load_vec<V>(d_out + item.row * channels + piece * V);
  }
  __device__ void add(State& state, const Loaded& values, const Item& item) const {
#pragma unroll
    for (int i = 0; i < V; ++i) state[i] += item.gain * static_cast<Acc<T>>(values[i]);
  }
  __device__ void store(int id, int64_t piece, const State& state) const {
    store_vec(d_value + id * channels + piece * V, cast_vec<T>(state));
  }
};

template <int V, typename T>
void sum_sorted_taps(Call& call, const Sampling<Acc<T>>& s, const T* d_out, T* d_value) {
  const int64_t count = 4 * call.input("weights").size();
  require(count <= INT_MAX,
          "a deterministic or float64 gradient needs fewer than 2**29 samples; split the batch");
  auto* listed = call.workspace.take<Vec<int, 4>>(count / 4);
  auto* gains = call.workspace.take<Vec<Acc<T>, 4>>(count / 4);
  auto* order = call.workspace.take<int32_t>(count);
  launch(list_taps<Acc<T>>, {blocks_for(count / 4, 256), 256}, call.stream, s, count / 4, listed,
         gains);
  auto* keys = reinterpret_cast<int32_t*>(listed);
  const Ids ids{keys, int(count), int(count), s.batch * s.pixels * s.heads, Divisor(count)};
  sort_rows(ids, 0, keys, order, call.workspace, call.stream);  // it copies the ids first
  const SumOfTaps<T, V> op{
      {}, Divisor(4 * s.samples), s.channels, reinterpret_cast<Acc<T>*>(gains), d_out, d_value};
  reduce_runs({ids, order, false}, s.channels / V, op, call);
}

}  // namespace

void find_value_gradient(Call& call) {
  const Tensor d_value = call.output("d_value"), d_out = call.input("d_out");
  dispatch_channels(d_value, d_out, [&](auto tag, auto packed) {
    using T = typename decltype(tag)::type;
    constexpr bool kPacked = packed;
    Sampling<Acc<T>> s(call);
    if constexpr (std::is_same_v<Acc<T>, float>) {
      if (!call.flag("deterministic") && s.pixels <= kMostPixels) {
        const int slabs = ceil_div(s.channels, kSlab);
        // Fewer blocks are wanted here, since each runs a whole sort.
        s.spread_out(multiprocessors() * 3 / 4, slabs, true);
        const Grid grid{s.blocks(slabs), kThreads, sizeof(BlockSort)};
        return with_accumulators<T>(call, d_value, 0, [&](float* sums) {
          launch(add_taps<T, kPacked>, grid, call.stream, s, d_out.as<T>(), sums);
        });
      }
    }
    sum_sorted_taps<kPacked ? kLaneChannels : 1>(call, s, d_out.as<T>(), d_value.as<T>());
  });
}

}  // namespace jax_ext::bev
