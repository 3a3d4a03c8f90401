// The convolution and its weight gradient for layers of very few channels, without tensor cores.
//
// A tensor-core kernel would pad such rows and weights, in launches of its own, and then wait for
// memory once for each tap. Here each op is one launch, in which a lane takes a place and the warps
// divide the taps or the places. Sums are added in a fixed order.
#include "common/dtypes.cuh"
#include "sparse/conv_call.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kColumns = 8;   // output channels of a block
constexpr int kTogether = 4;  // gathers that a thread has in flight
constexpr int kMostWarps = 16;

struct Sizes {
  int sources, inputs, outputs;
  unsigned samples;  // that share a weight
};

using WarpSums = float[kColumns][kWarpSize + 1];

// A block sums one group of places. With kInputs = 0 the layer is depthwise, and otherwise it has
// at most so many input channels.
template <typename T, int kInputs>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    convolve_thin(const T* __restrict__ features, const T* __restrict__ weight, Orientation stored,
                  Route routes, T* out, Sizes sizes) {
  constexpr int kRead = kInputs ? kInputs : kColumns;
  WarpSums* of_warps = dynamic_shared<WarpSums>();
  const unsigned groups = mask_groups(routes.rows), sample = blockIdx.x / groups;
  const int first_place = blockIdx.x % groups * kGroupRows, first_column = blockIdx.y * kColumns;
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const Route route = routes.of_sample(sample);
  const int matrix = kInputs ? sizes.inputs * sizes.outputs : sizes.outputs;
  const int input_stride = stored.is_transposed ? 1 : sizes.outputs;
  const int output_stride = stored.is_transposed ? sizes.inputs : 1;
  const int columns = min(kColumns, sizes.outputs - first_column);
  const int read = kInputs ? sizes.inputs : columns;
  const bool has_place = lane_id() < route.rows - first_place;
  features += int64_t{sample} * sizes.sources * sizes.inputs + (kInputs ? 0 : first_column);
  weight += int64_t{sample / sizes.samples} * route.taps * matrix + first_column * output_stride;

  float sums[kColumns] = {};
  for (int first = warp * kTogether; first < route.taps; first += warps * kTogether) {
    int32_t sources[kTogether];
    T values[kTogether][kRead];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const bool exists = has_place && first + i < route.taps;
      sources[i] = exists ? route.sources(first + i)[first_place + lane_id()] : -1;
    }
#pragma unroll
    for (int n = 0; n < kTogether * kRead; ++n) {
      const int i = n / kRead, c = n % kRead;
      const bool exists = in_range(sources[i], sizes.sources) && c < read;
      values[i][c] = exists ? features[int64_t{sources[i]} * sizes.inputs + c] : T(0.f);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (!in_range(sources[i], sizes.sources)) continue;
      const int tap = stored.is_flipped ? route.taps - 1 - (first + i) : first + i;
#pragma unroll
      for (int n = 0; n < std::max(kInputs, 1) * kColumns; ++n) {
        const int c = n / kColumns, column = n % kColumns;
        if (c >= sizes.inputs || column >= columns) continue;
        const float factor = weight[tap * matrix + c * input_stride + column * output_stride];
        sums[column] += static_cast<float>(values[i][kInputs ? c : column]) * factor;
      }
    }
  }

#pragma unroll
  for (int column = 0; column < kColumns; ++column)
    of_warps[warp][column][lane_id()] = sums[column];
  __syncthreads();
  for (int item = threadIdx.x; item < kGroupRows * columns; item += blockDim.x) {
    const int place = item / columns, column = item % columns;
    const int32_t row = place < route.rows - first_place ? route.order[first_place + place] : -1;
    float sum = 0;
    for (int w = 0; w < warps; ++w) sum += of_warps[w][column][place];
    if (in_range(row, route.rows)) {
      out[(int64_t{sample} * route.rows + row) * sizes.outputs + first_column + column] = T(sum);
    }
  }
}

// A block sums one tap's gradient for one input channel, over all the places.
template <typename T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    sum_thin(const T* __restrict__ x, const T* __restrict__ y, Route routes, T* gradient,
             Sizes sizes) {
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

// Calls `fn(Tag<T>{})` unless the call has float64 or asks for the plain kernels.
template <typename Fn>
bool try_dtype(Call& call, Fn fn) {
  const DType dtype = call.input("features").dtype;
  if (strategy_of(call) == "plain" || dtype == DType::kF64) return false;
  dtype == DType::kF32 ? fn(Tag<float>{}) : dispatch_half(dtype, fn);
  return true;
}

Sizes sizes_of(const Call& call, int64_t outputs) {
  const Tensor features = call.input("features");
  return {static_cast<int>(features.dim(-2)), static_cast<int>(features.dim(-1)),
          static_cast<int>(outputs), static_cast<unsigned>(call.rows())};
}

}  // namespace

bool try_thin_conv(Call& call, bool is_depthwise) {
  const Route route(call);
  const Sizes sizes = sizes_of(call, call.output("out").dim(-1));
  const int64_t groups = call.batch() * call.rows() * mask_groups(route.rows);
  const int tiles = ceil_div(sizes.outputs, kColumns), depth = is_depthwise ? 1 : sizes.inputs;
  // Beyond this many products of a warp by a tile, the other kernels repay their overhead.
  constexpr double kMostProducts = 3e5;
  const bool is_tiny = !is_depthwise && depth <= 2 && tiles == 1;
  if (depth > 4 || tiles > 32) return false;
  if (!is_tiny && 1.0 * groups * route.taps * tiles * depth > kMostProducts) return false;
  return try_dtype(call, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const int most = std::min(ceil_div(route.taps, kTogether), kMostWarps);
    const unsigned warps = std::clamp<int64_t>(8192 / (groups * tiles), std::min(most, 2), most);
    const auto kernel = is_depthwise ? convolve_thin<T, 0>
                        : depth <= 2 ? convolve_thin<T, 2>
                                     : convolve_thin<T, 4>;
    launch(kernel,
           {dim3(blocks_for(groups, 1).x, tiles), warps * kWarpSize, warps * sizeof(WarpSums)},
           call.stream, call.input("features").as<T>(), call.input("weight").as<T>(),
           Orientation(call), route, call.output("out").as<T>(), sizes);
  });
}

bool try_thin_weight_gradient(Call& call) {
  constexpr int64_t kMostPlaces = 1 << 14, kMostBlocks = 1024;
  const Route route(call);
  const Sizes sizes = sizes_of(call, call.input("out").dim(-1));
  const int64_t rows = call.batch() * route.taps * sizes.inputs;
  const int64_t tiles = ceil_div(sizes.outputs, kColumns), places = call.rows() * route.rows;
  if (places > kMostPlaces || call.rows() > 4 || rows * tiles > kMostBlocks) return false;
  if (rows * tiles * places > kMostPlaces * kMostBlocks / 4) return false;
  return try_dtype(call, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(sum_thin<T>, {dim3(rows, tiles), kMostWarps * kWarpSize}, call.stream,
           call.input("features").as<T>(), call.input("out").as<T>(), route,
           call.output("weight").as<T>(), sizes);
  });
}

}  // namespace jax_ext::sparse
