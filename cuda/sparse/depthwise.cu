// Convolution in groups of W = 1, 2 or 4 channels, which are too narrow for tensor cores, and the
// gradient of its weight, [taps, W, channels]. W = 1 is depthwise. With the route reversed, the
// convolution is also the gradient of the features.
//
// Both only gather, and add in a fixed order, so their results are the same on every run. A thread
// takes N adjacent channels: at least 16 bytes where rows allow it, and otherwise one group.
#include "common/ptx.cuh"
#include "sparse/conv_call.cuh"
#include "sparse/rows.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kTogether = 4;  // gathers that a thread has in flight

// A thread's channels, and how they lie in memory.
template <typename T_, int W_, bool kWide>
struct Channels {
  using T = T_;
  static constexpr int W = W_, N = kWide ? std::max<int>(W, kVectorBytes / sizeof(T)) : W;
  // Stored as 32-bit words. Otherwise each 16-bit value would occupy a register while it loads.
  using Stored = std::conditional_t<kWide, Vec<uint32_t, N * sizeof(T) / 4>, UnalignedVec<T, N>>;

  __device__ static Stored load(const T* from) { return *reinterpret_cast<const Stored*>(from); }

  __device__ static void store(T* to, const Vec<T, N>& values) {
    Stored stored;
    memcpy(&stored, &values, sizeof stored);
    *reinterpret_cast<Stored*>(to) = stored;
  }

  // Multiplies the `j`-th channel of each group on the left by all the group's on the right.
  __device__ static void add_products(Vec<Acc<T>, N>& sums, const Stored& left, int j,
                                      const Stored& right) {
    Vec<T, N> x, b;
    memcpy(&x, &left, sizeof x), memcpy(&b, &right, sizeof b);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += Acc<T>(x[i / W * W + j]) * Acc<T>(b[i]);
  }
};

// For one place and one word of taps: the sources that exist, and last, a mask of their taps. The
// odd length avoids bank conflicts.
using List = int32_t[kMaskBits + 1];

// A block takes a run of places. It first lists each one's sources in shared memory, so that all
// its reads of the neighbour table are in flight together. A thread then sums its channels of one
// place at a time, and spends nothing on the taps that have no source.
template <typename Own, typename T = typename Own::T, int N = Own::N, int W = Own::W>
__global__ void __launch_bounds__(kItemThreads, W == 1 ? 5 : 2)
    convolve_channels(const T* __restrict__ features, const T* __restrict__ weight, Route routes,
                      T* __restrict__ out, LayerSizes sizes, unsigned places) {
  List* lists = dynamic_shared<List>();
  __shared__ int32_t rows[kItemThreads];
  const unsigned runs = ceil_div(routes.rows, places), sample = blockIdx.x / runs;
  const unsigned first = blockIdx.x % runs * places, words = mask_words(routes.taps);
  const Route route = routes.of_sample(sample);
  places = min(places, route.rows - first);
  if (threadIdx.x < places * words) {
    const unsigned word = threadIdx.x / places, place = first + threadIdx.x % places;
    const uint32_t used = route.used_taps(place / kGroupRows, word);
    const int32_t* from = route.sources(word * kMaskBits) + place;
    int32_t* list = lists[threadIdx.x];
    int count = 0;
    for (uint32_t left = used; left; left &= left - 1) {
      ptx::copy_through_l1<4>(list + count++, from + int64_t{lowest_bit(left)} * route.rows);
    }
    ptx::commit_copies();
    rows[threadIdx.x] = route.order[place];
    ptx::await_copies<0>();
    uint32_t taps = 0;
    int read = count = 0;
    for (uint32_t left = used; left; left &= left - 1) {
      const int32_t source = list[read++];
      if (in_range(source, sizes.sources)) list[count++] = source, taps |= left & -left;
    }
    list[kMaskBits] = taps;
  }
  __syncthreads();

  const unsigned per_row = sizes.inputs / N;
  const uint32_t pitch = sizes.inputs;
  features += int64_t{sample} * sizes.sources * sizes.inputs;
  weight += sample / sizes.samples * int64_t{route.taps} * W * sizes.inputs;
  out += int64_t{sample} * route.rows * sizes.outputs;
  for (unsigned item = threadIdx.x; item < places * per_row; item += kItemThreads) {
    const unsigned place = item / per_row, channel = item % per_row * N;
    Vec<Acc<T>, N> sums = {};
    for (unsigned word = 0; word < words; ++word) {
      const int32_t* list = lists[word * places + place];
      for (uint32_t left = list[kMaskBits]; left; list += kTogether) {
        const int count = __popc(left);
        typename Own::Stored values[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (i < count)
            values[i] = Own::load(features + channel + uint64_t(unsigned(list[i])) * pitch);
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i, left &= left - 1) {
          if (!left) break;
          const unsigned tap = word * kMaskBits + lowest_bit(left);
#pragma unroll
          for (int j = 0; j < W; ++j) {
            Own::add_products(sums, values[i], j,
                              Own::load(weight + channel + uint64_t{tap * W + j} * pitch));
          }
        }
      }
    }
    if (!in_range(rows[place], route.rows)) continue;
    T* to = out + int64_t{rows[place]} * sizes.outputs + channel;
    if (sizes.outputs == sizes.inputs) {
      Own::store(to, cast_vec<T>(sums));
      continue;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (channel + i < sizes.outputs) to[i] = T(sums[i]);
    }
  }
}

constexpr int kWarps = 8;

// How the weight's gradient is cut up. A block sums one tap and one tile of channels over a run of
// the groups of places. Neighbouring blocks take the same run, and so find its rows in L2.
struct Split {
  int lanes;  // that share a pair of rows; a power of two
  unsigned tiles, runs;
  int64_t groups, groups_per_run;  // counted across the samples that share a weight
};

template <typename Own, typename T = typename Own::T, int N = Own::N, int W = Own::W>
__global__ void __launch_bounds__(kWarps* kWarpSize, W == 1 ? 3 : 1)
    sum_runs(const T* __restrict__ x, const T* __restrict__ y, Route routes, Acc<T>* partials,
             LayerSizes sizes, Split split) {
  __shared__ Vec<Acc<T>, N> of_warps[kWarps][kWarpSize];
  __shared__ int2 queues[kWarps][kWarpSize];  // the pairs of rows in each warp's current group
  const int warp = threadIdx.x / kWarpSize, lane = lane_id();
  const int tap = blockIdx.x % routes.taps, tile = blockIdx.x / routes.taps % split.tiles;
  const unsigned partial = blockIdx.x / routes.taps / split.tiles;
  const int64_t first_sample = int64_t{partial / split.runs} * sizes.samples;
  const int channel = (tile * split.lanes + lane % split.lanes) * N;
  const int slot = lane / split.lanes, slots = kWarpSize / split.lanes;
  const unsigned per_sample = mask_groups(routes.rows);
  x += first_sample * sizes.sources * sizes.inputs + channel;
  y += first_sample * routes.rows * sizes.inputs + channel;

  Vec<Acc<T>, N> sums[W] = {};
  const int64_t first = partial % split.runs * split.groups_per_run;
  const int64_t end = min(first + split.groups_per_run, split.groups);
  // Each lane reads the mask of one group, and the warp then visits those that use the tap.
  for (int64_t base = first + warp; base < end; base += kWarps * kWarpSize) {
    const int64_t own = base + lane * kWarps;
    const unsigned own_sample = static_cast<unsigned>(own) / per_sample;
    const unsigned own_group = own - own_sample * per_sample;
    const bool used =
        own < end &&
        routes.of_sample(first_sample + own_sample).used_taps(own_group, tap / kMaskBits) >>
                tap % kMaskBits &
            1;
    for (uint32_t left = __ballot_sync(kFullMask, used); left; left &= left - 1) {
      const int sample = __shfl_sync(kFullMask, own_sample, lowest_bit(left));
      const unsigned place =
          __shfl_sync(kFullMask, own_group, lowest_bit(left)) * kGroupRows + lane;
      const Route route = routes.of_sample(first_sample + sample);
      const bool inside = place < route.rows;
      const int32_t source = inside ? route.sources(tap)[place] : -1;
      const int32_t row = inside ? route.order[place] : -1;
      const bool real = in_range(source, sizes.sources) && in_range(row, route.rows);
      const uint32_t pairs = __ballot_sync(kFullMask, real);
      if (real) {
        queues[warp][__popc(pairs & ((1u << lane) - 1))] =
            make_int2(sample * sizes.sources + source, sample * route.rows + row);
      }
      __syncwarp();
      const int count = channel < sizes.inputs ? __popc(pairs) : 0;
      for (int at = slot; at < count; at += kTogether * slots) {
        typename Own::Stored a[kTogether], b[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (at + i * slots >= count) continue;
          const int2 pair = queues[warp][at + i * slots];
          a[i] = Own::load(x + int64_t{pair.x} * sizes.inputs);
          b[i] = Own::load(y + int64_t{pair.y} * sizes.inputs);
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (at + i * slots >= count) continue;
#pragma unroll
          for (int j = 0; j < W; ++j) Own::add_products(sums[j], a[i], j, b[i]);
        }
      }
      __syncwarp();
    }
  }

  const int column = tile * split.lanes * N + threadIdx.x;
#pragma unroll
  for (int j = 0; j < W; ++j) {
    for (int step = split.lanes; step < kWarpSize; step *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[j][i] += __shfl_xor_sync(kFullMask, sums[j][i], step);
    }
    if (j > 0) __syncthreads();
    of_warps[warp][lane] = sums[j];
    __syncthreads();
    if (threadIdx.x >= split.lanes * N || column >= sizes.outputs) continue;
    Acc<T> sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += of_warps[w][threadIdx.x / N][threadIdx.x % N];
    partials[((int64_t{partial} * routes.taps + tap) * W + j) * sizes.outputs + column] = sum;
  }
}

// A block adds the runs of 32 elements of the gradient, each warp taking a share of the runs.
template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    add_runs(const Acc<T>* partials, int runs, int64_t elements, T* gradient) {
  __shared__ Acc<T> of_warps[kWarps][kWarpSize];
  const unsigned blocks = ceil_div(elements, kWarpSize);
  const int64_t batch = blockIdx.x / blocks;
  const int64_t element = int64_t{blockIdx.x % blocks} * kWarpSize + lane_id();
  const int warp = threadIdx.x / kWarpSize;
  Acc<T> sum = 0;
#pragma unroll 8
  for (int run = warp; run < (element < elements ? runs : 0); run += kWarps) {
    sum += partials[(batch * runs + run) * elements + element];
  }
  of_warps[warp][lane_id()] = sum;
  __syncthreads();
  if (warp > 0 || element >= elements) return;
  for (int w = 1; w < kWarps; ++w) sum += of_warps[w][lane_id()];
  gradient[batch * elements + element] = T(sum);
}

// Calls `fn` with the widest `Channels` that the weight's shape and the addresses allow.
template <typename Fn>
void dispatch_channels(const Tensor& weight, int channels, bool is_aligned, Fn fn) {
  dispatch_float(weight.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const bool is_wide = is_aligned && channels * sizeof(T) % kVectorBytes == 0;
    dispatch_bool(is_wide, [&](auto wide) {
      constexpr bool kWide = decltype(wide)::value;
      if (weight.dim(-2) == 1) return fn(Channels<T, 1, kWide>{});
      if (weight.dim(-2) == 2) return fn(Channels<T, 2, kWide>{});
      require(weight.dim(-2) == 4, "the kernel needs groups of 1, 2 or 4 channels");
      fn(Channels<T, 4, kWide>{});
    });
  });
}

// Each row is read many times, so one that is not whole vectors is first padded in a copy, unless
// it is shorter than one. The kernels then read `sizes.inputs` channels, and write fewer.
Tensor padded(Call& call, Tensor rows, LayerSizes& sizes) {
  if (rows.dim(-1) * rows.item_bytes() < kVectorBytes) return rows;
  dispatch_float(rows.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Rows<T> whole = whole_vector_rows<T>(call, rows);
    rows.data = const_cast<T*>(whole.data), sizes.inputs = whole.width;
  });
  return rows;
}

void sparse_depthwise(Call& call) {
  if (call.input("weight").dim(-2) == 1 && try_thin_conv(call, true)) return;
  const Tensor out = call.output("out");
  LayerSizes sizes(call, out);
  const Tensor features = padded(call, call.input("features"), sizes);
  const Tensor weight = padded(call, call.aligned_input("weight"), sizes);
  const Route route(call);
  const bool is_aligned = aligned({features}) && (sizes.inputs > sizes.outputs || aligned({out}));
  dispatch_channels(weight, sizes.inputs, is_aligned, [&](auto own) {
    using Own = decltype(own);
    using T = typename Own::T;
    constexpr int N = Own::N;
    // Each thread takes several items, if that leaves enough blocks to fill the GPU.
    const int64_t samples = call.batch() * call.rows(), per_row = sizes.inputs / N;
    const int64_t items = std::clamp<int64_t>(
        samples * route.rows * per_row / (8 * multiprocessors()), kItemThreads, 6 * kItemThreads);
    const int64_t places =
        std::clamp<int64_t>(items / per_row, 1, kItemThreads / mask_words(route.taps));
    launch(convolve_channels<Own>,
           {blocks_for(samples * ceil_div(route.rows, places), 1), kItemThreads,
            places * mask_words(route.taps) * sizeof(List)},
           call.stream, features.as<T>(), weight.as<T>(), route, out.as<T>(), sizes, places);
  });
}
JAX_EXT_HANDLER(sparse_depthwise);

void sparse_depthwise_gradient(Call& call) {
  constexpr int64_t kMostRuns = 192, kMostPartials = 16 << 20;
  LayerSizes sizes(call, call.input("out"));
  const Tensor x = padded(call, call.input("features"), sizes),
               y = padded(call, call.input("out"), sizes);
  const Tensor gradient = call.output("weight");
  const Route route(call);
  const int64_t elements = route.taps * gradient.dim(-2) * sizes.outputs;
  Split split = {.groups = call.rows() * mask_groups(route.rows)};
  const int64_t most_runs =
      std::clamp<int64_t>(kMostPartials / (call.batch() * elements), 1, kMostRuns);
  split.groups_per_run = ceil_div(split.groups, most_runs * kWarps) * kWarps;
  split.runs = ceil_div(split.groups, split.groups_per_run);
  dispatch_channels(gradient, sizes.inputs, aligned({x, y}), [&](auto own) {
    using Own = decltype(own);
    using T = typename Own::T;
    constexpr int N = Own::N;
    for (split.lanes = 1; split.lanes < kWarpSize && split.lanes * N < sizes.inputs;) {
      split.lanes *= 2;
    }
    split.tiles = ceil_div(sizes.inputs, split.lanes * N);
    Acc<T>* partials = call.workspace.take<Acc<T>>(call.batch() * split.runs * elements);
    const int64_t blocks = call.batch() * split.runs * split.tiles * route.taps;
    launch(sum_runs<Own>, {blocks_for(blocks, 1), kWarps * kWarpSize}, call.stream, x.as<T>(),
           y.as<T>(), route, partials, sizes, split);
    launch(add_runs<T>,
           {blocks_for(call.batch() * ceil_div(elements, kWarpSize), 1), kWarps * kWarpSize},
           call.stream, partials, split.runs, elements, gradient.as<T>());
  });
}
JAX_EXT_HANDLER(sparse_depthwise_gradient);

}  // namespace
}  // namespace jax_ext::sparse
