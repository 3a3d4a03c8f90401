// The convolution and its weight gradient for layers of very few channels, without tensor cores.
//
// A tensor-core kernel would pad such rows and weights, in launches of its own, and then wait for
// memory once for each tap. Here each op is one launch, whose threads divide the taps or the
// places. Sums are added in a fixed order.
#include "sparse/conv_call.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kColumns = 8;   // output channels of a block of the weight's gradient
constexpr int kTogether = 4;  // gathers that a thread has in flight
constexpr int kMostWarps = 16, kThreads = kMostWarps * kWarpSize;

// threadIdx.x picks one channel of one place, and threadIdx.y a share of the taps. With kInputs = 0
// the layer is depthwise, and otherwise it has at most so many input channels.
template <typename T, int kInputs>
__global__ void __launch_bounds__(kThreads)
    convolve_thin(const T* __restrict__ features, const T* __restrict__ weight, Orientation stored,
                  Route routes, T* out, LayerSizes sizes) {
  constexpr int kRead = std::max(kInputs, 1), kTaps = kRead == 1 ? 2 * kTogether : kTogether;
  __shared__ float shares[kThreads];
  const unsigned items = routes.rows * sizes.outputs, blocks = ceil_div(items, blockDim.x);
  const unsigned sample = blockIdx.x / blocks,
                 item = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  const unsigned place = min(item, items - 1) / sizes.outputs,
                 column = min(item, items - 1) % sizes.outputs;
  const Route route = routes.of_sample(sample);
  const int32_t row = route.order[place];
  const int matrix = kInputs ? sizes.inputs * sizes.outputs : sizes.outputs;
  const int input_stride = stored.is_transposed ? 1 : sizes.outputs;
  features += int64_t{sample} * sizes.sources * sizes.inputs + (kInputs ? 0 : column);
  weight += int64_t{sample / sizes.samples} * route.taps * matrix +
            column * (stored.is_transposed ? sizes.inputs : 1);
  const int tap_stride = stored.is_flipped ? -matrix : matrix;
  if (stored.is_flipped) weight += (route.taps - 1) * matrix;
  const int count = ceil_div(route.taps, blockDim.y), begin = threadIdx.y * count;
  const int32_t* table = route.sources(begin) + place;
  weight += begin * tap_stride;

  float sum = 0;
  for (int left = min(count, route.taps - begin); left > 0; left -= kTaps) {
    int32_t sources[kTaps];
    T values[kTaps][kRead], factors[kTaps][kRead];
#pragma unroll
    for (int i = 0; i < kTaps; ++i, table += route.rows) sources[i] = i < left ? *table : -1;
#pragma unroll
    for (int i = 0; i < kTaps; ++i, weight += tap_stride) {
      const T* from = features + unsigned(sources[i]) * sizes.inputs;
#pragma unroll
      for (int c = 0; c < kRead; ++c) {
        const bool exists = in_range(sources[i], sizes.sources) && (c == 0 || c < sizes.inputs);
        values[i][c] = exists ? from[c] : T(0.f);
        factors[i][c] = exists ? weight[c * input_stride] : T(0.f);
      }
    }
#pragma unroll
    for (int n = 0; n < kTaps * kRead; ++n) {
      sum += static_cast<float>(values[n / kRead][n % kRead]) *
             static_cast<float>(factors[n / kRead][n % kRead]);
    }
  }
  shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || item >= items || !in_range(row, route.rows)) return;
#pragma unroll 8
  for (int share = 1; share < blockDim.y; ++share) sum += shares[share * blockDim.x + threadIdx.x];
  out[(int64_t{sample} * route.rows + row) * sizes.outputs + column] = T(sum);
}

// A block sums one tap's gradient for one input channel, over all the places.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    sum_thin(const T* __restrict__ x, const T* __restrict__ y, Route routes, T* gradient,
             LayerSizes sizes) {
  __shared__ float of_warps[kMostWarps][kColumns];
  const int input = blockIdx.x % sizes.inputs, tap = blockIdx.x / sizes.inputs % routes.taps;
  const int64_t first_sample = int64_t{blockIdx.x / sizes.inputs / routes.taps} * sizes.samples;
  const int first_column = blockIdx.y * kColumns;
  const int columns = min(kColumns, sizes.outputs - first_column);
  float sums[kColumns] = {};
  for (int64_t sample = first_sample; sample < first_sample + sizes.samples; ++sample) {
    const Route route = routes.of_sample(sample);
    for (int first = threadIdx.x; first < route.rows; first += kTogether * blockDim.x) {
      int32_t sources[kTogether], rows[kTogether];
      T left[kTogether], right[kTogether][kColumns];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int place = first + i * blockDim.x;
        sources[i] = place < route.rows ? route.sources(tap)[place] : -1;
        rows[i] = place < route.rows ? route.order[place] : -1;
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const bool real = in_range(sources[i], sizes.sources) && in_range(rows[i], route.rows);
        const T* from = y + (sample * route.rows + rows[i]) * sizes.outputs + first_column;
        left[i] = real ? x[(sample * sizes.sources + sources[i]) * sizes.inputs + input] : T(0.f);
#pragma unroll
        for (int c = 0; c < kColumns; ++c) right[i][c] = real && c < columns ? from[c] : T(0.f);
      }
#pragma unroll
      for (int n = 0; n < kTogether * kColumns; ++n) {
        const int i = n / kColumns, c = n % kColumns;
        sums[c] += static_cast<float>(left[i]) * static_cast<float>(right[i][c]);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    for (int gap = 1; gap < kWarpSize; gap *= 2)
      sums[c] += __shfl_xor_sync(kFullMask, sums[c], gap);
    if (lane_id() == 0) of_warps[threadIdx.x / kWarpSize][c] = sums[c];
  }
  __syncthreads();
  if (threadIdx.x >= columns) return;
  float sum = 0;
  for (int w = 0; w < kMostWarps; ++w) sum += of_warps[w][threadIdx.x];
  gradient[int64_t{blockIdx.x} * sizes.outputs + first_column + threadIdx.x] = T(sum);
}

}  // namespace

bool try_thin_conv(Call& call, bool is_depthwise) {
  const Route route(call);
  const LayerSizes sizes(call, call.output("out"));
  const int64_t samples = call.batch() * call.rows(), each = int64_t{route.rows} * sizes.outputs;
  const int depth = is_depthwise ? 1 : sizes.inputs;
  // Beyond this many products, the other kernels repay their overhead, unless they would pad a lot.
  constexpr double kMostProducts = 2.5e7;
  const bool is_tiny = int64_t{depth} * sizes.outputs <= 4;
  const int64_t longest =
      std::max({each, int64_t{route.rows} * route.taps, int64_t{sizes.sources} * sizes.inputs});
  if (depth > 4 || longest > INT_MAX || sizes.outputs > 1024) return false;
  if (!is_tiny && 1.0 * samples * each * route.taps * depth > kMostProducts) return false;
  return try_in_float32(call, [&](auto tag) {
    using T = typename decltype(tag)::type;
    // The taps are divided until there are enough threads to fill the GPU.
    unsigned shares = 1;
    while (shares < 32 && shares * kTogether < route.taps && shares * samples * each < 1 << 17)
      shares *= 2;
    const unsigned items = kThreads / std::max(shares, 2u);
    const auto kernel = is_depthwise ? convolve_thin<T, 0>
                        : depth == 1 ? convolve_thin<T, 1>
                                     : convolve_thin<T, 4>;
    launch(kernel, {blocks_for(samples * ceil_div(each, items), 1), dim3(items, shares)},
           call.stream, call.input("features").as<T>(), call.input("weight").as<T>(),
           is_depthwise ? Orientation() : Orientation(call), route, call.output("out").as<T>(),
           sizes);
  });
}

bool try_thin_weight_gradient(Call& call) {
  constexpr int64_t kMostPlaces = 1 << 15, kMostBlocks = 1024, kMostGathers = 1 << 22;
  const Route route(call);
  const LayerSizes sizes(call, call.input("out"));
  const int64_t rows = call.batch() * route.taps * sizes.inputs;
  const int64_t tiles = ceil_div(sizes.outputs, kColumns), places = call.rows() * route.rows;
  if (places > kMostPlaces || call.rows() > 4 || rows * tiles > kMostBlocks) return false;
  if (rows * tiles * places > kMostGathers) return false;
  return try_in_float32(call, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(sum_thin<T>, {dim3(rows, tiles), kThreads}, call.stream, call.input("features").as<T>(),
           call.input("out").as<T>(), route, call.output("weight").as<T>(), sizes);
  });
}

}  // namespace jax_ext::sparse
