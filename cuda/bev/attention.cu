// Deformable attention, and its gradients with respect to the locations and the weights. In each
// step, each of a query's eight lanes finds the taps of one sample, and then the lanes read the
// taps of all eight samples together. attention.cuh defines the terms.
#include "bev/attention.cuh"

namespace jax_ext::bev {
namespace {

// Lets the lanes of each query read what the others found. It lives in shared memory.
template <typename Item>
struct Exchange {
  // Queries are innermost, padded by one, so that neither writes nor reads have bank conflicts.
  Item items[kQueryLanes][kBlockQueries + 1];

  __device__ void put(const Item& item) {
    __syncwarp();
    items[threadIdx.x % kQueryLanes][threadIdx.x / kQueryLanes] = item;
    __syncwarp();
  }
  __device__ Item get(int lane) const { return items[lane][threadIdx.x / kQueryLanes]; }
};

// The rows of `value` that one lane reads.
template <typename T, bool kPacked>
struct Pixels {
  LaneChannels<kPacked> channels;
  const char* first;
  int stride;

  __device__ Pixels(const Sampling<Acc<T>>& s, const T* head, int slab_start)
      : channels(slab_start, s.channels),
        first(reinterpret_cast<const char*>(head + channels.first)),
        stride(s.heads * s.channels * int(sizeof(T))) {}

  __device__ Vec<Acc<T>, kLaneChannels> load(int pixel) const {
    return channels.load(reinterpret_cast<const T*>(first + int64_t{pixel} * stride), pixel >= 0);
  }
};

// Without the bound of one block for each multiprocessor, nvcc saves registers by keeping only one
// or two loads in flight.
template <typename T, bool kPacked>
__global__ void __launch_bounds__(kQueryThreads, 1)
    attend(const __grid_constant__ Sampling<Acc<T>> s, const T* value, T* out) {
  using A = Acc<T>;
  auto& pixels = *dynamic_shared<Exchange<Vec<int, 4>>>();
  auto& gains = *reinterpret_cast<Exchange<Vec<A, 4>>*>(&pixels + 1);
  const QueryTile tile(s, ceil_div(s.channels, kSlab));
  const Pixels<T, kPacked> rows(s, value + tile.value_start, tile.slab * kSlab);
  const int64_t row = tile.row(threadIdx.x / kQueryLanes);
  const int lane = threadIdx.x % kQueryLanes;

  Vec<A, kLaneChannels> sum = {};
  Sample<A> next = s.read(row, lane);
  for (int step = 0; step < s.samples; step += kQueryLanes) {
    const Taps<A> taps = s.locate(next, step + lane);
    next = s.read(row, step + kQueryLanes + lane);
    pixels.put(taps.pixels);
    gains.put({taps.gain(0), taps.gain(1), taps.gain(2), taps.gain(3)});
    const auto add = [&](int sample) {
      const Vec<int, 4> at = pixels.get(sample);
      const Vec<A, 4> gain = gains.get(sample);
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        const auto values = rows.load(at[tap]);
#pragma unroll
        for (int i = 0; i < kLaneChannels; ++i) sum[i] += gain[tap] * values[i];
      }
    };
    if (const int left = s.samples - step; left < kQueryLanes - 1) {
#pragma unroll 1
      for (int sample = 0; sample < left; sample += 2) add(sample), add(sample + 1);
      break;
    }
#pragma unroll
    for (int sample = 0; sample < kQueryLanes; ++sample) add(sample);
  }
  if (row >= 0) rows.channels.store(out + row * s.channels + rows.channels.first, sum);
}

// A reduce-scatter: sums `dots(sample)` over a query's lanes for kCount samples from `first`, and
// leaves each lane with the sum for its own sample. Halving the number of samples at each exchange
// takes 7 shuffles, where a separate reduction for each sample would take 24.
template <int kCount, typename Fn>
__device__ auto sum_for_own_sample(int first, Fn&& dots) {
  if constexpr (kCount == 1) {
    return dots(first);
  } else {
    constexpr int kHalf = kCount / 2;
    auto low = sum_for_own_sample<kHalf>(first, dots);
    const auto high = sum_for_own_sample<kHalf>(first + kHalf, dots);
    const bool is_high = threadIdx.x & kHalf;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto sent = is_high ? low[i] : high[i];
      low[i] = (is_high ? high[i] : low[i]) + __shfl_xor_sync(kFullMask, sent, kHalf);
    }
    return low;
  }
}

// Both follow from the dot product of each tap's row with `d_out`. Either result may be null.
template <typename T, bool kPacked>
__global__ void __launch_bounds__(kQueryThreads)
    differentiate_samples(const __grid_constant__ Sampling<Acc<T>> s, const T* value,
                          const T* d_out, Acc<T>* d_locations, Acc<T>* d_weights) {
  using A = Acc<T>;
  __shared__ Exchange<Vec<int, 4>> pixels;
  const QueryTile tile(s);
  const int64_t row = tile.row(threadIdx.x / kQueryLanes);
  const int lane = threadIdx.x % kQueryLanes;

  const int first = blockIdx.y * kQueryLanes, stride = s.shares * kQueryLanes;
  Sample<A> next = s.read(row, first + lane);
  for (int step = first; step < s.samples; step += stride) {
    const Taps<A> taps = s.locate(next, step + lane);
    next = s.read(row, step + stride + lane);
    pixels.put(taps.pixels);
    Vec<A, 4> dots = {};
    for (int slab_start = 0; slab_start < s.channels; slab_start += kSlab) {
      const Pixels<T, kPacked> rows(s, value + tile.value_start, slab_start);
      const auto g = rows.channels.load(d_out + row * s.channels + rows.channels.first, row >= 0);
      const Vec<A, 4> found = sum_for_own_sample<kQueryLanes>(0, [&](int sample) {
        const Vec<int, 4> at = pixels.get(sample);
        Vec<A, 4> part = {};
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) {
          const auto values = rows.load(at[tap]);
#pragma unroll
          for (int i = 0; i < kLaneChannels; ++i) part[tap] += g[i] * values[i];
        }
        return part;
      });
      const Vec<int, 4> own = pixels.get(lane);  // read again, to spare registers
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) dots[tap] += own[tap] >= 0 ? found[tap] : 0;
    }
    if (row < 0 || step + lane >= s.samples) continue;
    const int64_t at = row * s.samples + step + lane;
    const A top = dots[1] - dots[0], bottom = dots[3] - dots[2];
    const A above = dots[0] + taps.right * top, below = dots[2] + taps.right * bottom;
    if (d_weights) d_weights[at] = above + taps.down * (below - above);
    if (d_locations) {
      const auto level = s.level_of(step + lane);
      d_locations[2 * at] = taps.weight * level.width * (top + taps.down * (bottom - top));
      d_locations[2 * at + 1] = taps.weight * level.height * (below - above);
    }
  }
}

void deformable_attention(Call& call) {
  const Tensor value = call.input("value"), out = call.output("out");
  dispatch_channels(value, out, [&](auto tag, auto packed) {
    using T = typename decltype(tag)::type;
    Sampling<Acc<T>> s(call);
    const int slabs = ceil_div(s.channels, kSlab);
    s.spread_out(4 * multiprocessors(), slabs, false);
    const size_t shared = sizeof(Exchange<Vec<int, 4>>) + sizeof(Exchange<Vec<Acc<T>, 4>>);
    launch(attend<T, packed>, {s.blocks(slabs), s.threads(), shared}, call.stream, s, value.as<T>(),
           out.as<T>());
  });
}
JAX_EXT_HANDLER(deformable_attention);

void deformable_attention_backward(Call& call) {
  const Tensor value = call.input("value"), d_out = call.input("d_out");
  const Tensor d_locations = call.output("d_locations"), d_weights = call.output("d_weights");
  if (call.output("d_value")) find_value_gradient(call);
  if (!d_locations && !d_weights) return;
  dispatch_channels(value, d_out, [&](auto tag, auto packed) {
    using T = typename decltype(tag)::type;
    Sampling<Acc<T>> s(call);
    s.spread_out(4 * multiprocessors(), 1, true);
    launch(differentiate_samples<T, packed>, {s.blocks(1), s.threads()}, call.stream, s,
           value.as<T>(), d_out.as<T>(), d_locations.as<Acc<T>>(), d_weights.as<Acc<T>>());
  });
}
JAX_EXT_HANDLER(deformable_attention_backward);

}  // namespace
}  // namespace jax_ext::bev
