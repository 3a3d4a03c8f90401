// The convolution in one launch, for layers with few input channels and few places.
//
// The other tensor-core kernels pad the rows, pack the weight and may add up parts, each in a
// launch of its own. Here each lane gathers its operands of `mma` straight from the arrays, as
// TF32, which holds half precision exactly. A step is two channels of four taps. A block takes one
// group of places and a tile of output channels, and its warps divide the steps.
#include "common/ptx.cuh"
#include "sparse/conv_call.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kStepTaps = 4, kStepChannels = 2;
constexpr int kLanePlaces = 4;  // eight apart

template <int kColumns>
struct Tile {
  static constexpr int kMostWarps = 512 / kColumns;
  using WarpSums = float[kGroupRows][kColumns + 8];  // padded to avoid bank conflicts
};

template <typename T>
__device__ uint32_t operand(T value) {
  const uint32_t bits = __float_as_uint(static_cast<float>(value));
  return sizeof(T) == 4 ? ptx::to_tf32(bits) : bits;
}

// Lists the taps that a group uses, and returns their number. The whole block calls this.
__device__ int list_taps(const Route& route, int group, uint16_t (&list)[kMaxTaps]) {
  const int words = mask_words(route.taps);
  const uint32_t own = lane_id() < words ? route.used_taps(group, lane_id()) : 0;
  int count = 0;
  for (int word = 0; word < words; ++word) {
    const uint32_t mask = __shfl_sync(kFullMask, own, word);
    if (threadIdx.x < kWarpSize && mask >> lane_id() & 1)
      list[count + __popc(mask & ((1u << lane_id()) - 1))] = word * kMaskBits + lane_id();
    count += __popc(mask);
  }
  __syncthreads();
  return count;
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(Tile<kColumns>::kMostWarps* kWarpSize, kColumns / 32)
    convolve_patches(const T* __restrict__ features, const T* __restrict__ weight,
                     Orientation stored, Route routes, T* out, LayerSizes sizes) {
  __shared__ uint16_t used[kMaxTaps];
  __shared__ uint32_t with_source[Tile<kColumns>::kMostWarps];
  const unsigned groups = mask_groups(routes.rows), sample = blockIdx.x / groups;
  const int group = blockIdx.x % groups, first_column = blockIdx.y * kColumns;
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int g = lane_id() / kStepTaps, q = lane_id() % kStepTaps;
  const Route route = routes.of_sample(sample);
  const int places = route.rows - group * kGroupRows, columns = sizes.outputs - first_column;
  const int32_t own_row = lane_id() < places ? route.order[group * kGroupRows + lane_id()] : -1;
  const int taps = list_taps(route, group, used);

  const int matrix = sizes.inputs * sizes.outputs;
  const int input_stride = stored.is_transposed ? 1 : sizes.outputs;
  const int column_stride = stored.is_transposed ? sizes.inputs : 1;
  features += int64_t{sample} * sizes.sources * sizes.inputs;
  weight += int64_t{sample / sizes.samples} * route.taps * matrix;
  weight += (first_column + g) * column_stride;

  // The lane's own tap of four, and its sources. They are read one tap ahead.
  struct Links {
    int tap;
    int32_t sources[kLanePlaces];
  };
  const auto read_links = [&](int rank) {
    Links links = {rank + q < taps ? used[rank + q] : -1};
#pragma unroll
    for (int i = 0; i < kLanePlaces; ++i) {
      const bool exists = links.tap >= 0 && g + 8 * i < places;
      links.sources[i] = exists ? route.sources(links.tap)[group * kGroupRows + g + 8 * i] : -1;
    }
    return links;
  };

  const unsigned pairs = ceil_div(sizes.inputs, kStepChannels);
  const unsigned steps = ceil_div(taps, kStepTaps) * pairs, each = ceil_div(steps, warps);
  int rank = warp * each / pairs * kStepTaps, channel = warp * each % pairs * kStepChannels;
  float sums[2][kColumns / 8][4] = {};
  uint32_t found = 0;
  Links next = read_links(rank);
  for (int left = min(int(each), int(steps - warp * each)); left > 0; channel = 0) {
    const Links links = next;
    next = read_links(rank += kStepTaps);
    const T* own = weight + (stored.is_flipped ? route.taps - 1 - links.tap : links.tap) * matrix;
#pragma unroll
    for (int i = 0; i < kLanePlaces; ++i)
      found |= uint32_t{in_range(links.sources[i], sizes.sources)} << (g + 8 * i);
#pragma unroll 1
    for (; channel < sizes.inputs && left > 0; channel += kStepChannels, --left) {
      T values[kStepChannels][kLanePlaces], factors[kStepChannels][kColumns / 8];
#pragma unroll
      for (int c = 0; c < kStepChannels; ++c) {
        const bool is_real = channel + c < sizes.inputs;
#pragma unroll
        for (int i = 0; i < kLanePlaces; ++i) {
          const T* row = features + unsigned(links.sources[i]) * sizes.inputs + channel;
          values[c][i] = is_real && in_range(links.sources[i], sizes.sources) ? row[c] : T(0.f);
        }
        const int own_columns = is_real && links.tap >= 0 ? columns - g : 0;
        const T* from = own + (channel + c) * input_stride;
#pragma unroll
        for (int n = 0; n < kColumns / 8; ++n, from += 8 * column_stride)
          factors[c][n] = 8 * n < own_columns ? *from : T(0.f);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const ptx::Words rows = {operand(values[0][2 * half]), operand(values[0][2 * half + 1]),
                                 operand(values[1][2 * half]), operand(values[1][2 * half + 1])};
#pragma unroll
        for (int n = 0; n < kColumns / 8; ++n)
          ptx::mma<float>(sums[half][n], rows, operand(factors[0][n]), operand(factors[1][n]));
      }
    }
  }

  auto* of_warps = dynamic_shared<typename Tile<kColumns>::WarpSums>();
#pragma unroll
  for (int i = 0; i < kLanePlaces; ++i) {
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      const float* pair = sums[i / 2][n] + i % 2 * 2;
      store_vec(&of_warps[warp][g + 8 * i][8 * n + 2 * q], Vec<float, 2>{pair[0], pair[1]});
    }
  }
  found = __reduce_or_sync(kFullMask, found);
  if (lane_id() == 0) with_source[warp] = found;
  __syncthreads();
  found = __reduce_or_sync(kFullMask, lane_id() < warps ? with_source[lane_id()] : 0);

  // The warps' sums are added in order. A place with no source is zero, even under a NaN weight.
  out += int64_t{sample} * route.rows * sizes.outputs + first_column + lane_id();
#pragma unroll 4
  for (int place = warp; place < kGroupRows; place += warps) {
    const int32_t row = __shfl_sync(kFullMask, own_row, place);
    float totals[kColumns / kWarpSize] = {};
#pragma unroll 1
    for (int from = 0; from < warps; ++from) {
#pragma unroll
      for (int n = 0; n < kColumns; n += kWarpSize)
        totals[n / kWarpSize] += of_warps[from][place][n + lane_id()];
    }
#pragma unroll
    for (int n = 0; n < kColumns; n += kWarpSize) {
      if (in_range(row, route.rows) && n + lane_id() < columns)
        out[int64_t{row} * sizes.outputs + n] = T(found >> place & 1 ? totals[n / kWarpSize] : 0.f);
    }
  }
}

template <int kColumns>
bool try_tile(Call& call, const LayerSizes& sizes, int64_t groups) {
  const Route route(call);
  const int64_t tiles = ceil_div(sizes.outputs, kColumns);
  const int64_t steps = ceil_div(route.taps, kStepTaps) * ceil_div(sizes.inputs, kStepChannels);
  const bool has_many_taps = route.taps > kMaskBits;
  const int64_t wanted_warps = (has_many_taps ? 32 : 16) * kPlannedMultiprocessors;
  int warps = 1;
  while (warps < Tile<kColumns>::kMostWarps && 2 * warps <= steps &&
         2 * warps * groups * tiles <= wanted_warps) {
    warps *= 2;
  }
  // Beyond these, the other kernels repay their launches. They do so sooner if the taps are too few
  // to split and they can store whole vectors.
  const int64_t most_steps = !has_many_taps && sizes.outputs % 8 == 0 ? 20'000 : 100'000;
  const bool is_long = steps > 32 * warps || groups * tiles * steps > most_steps;
  // Split-K would pad a few channels to a whole step for each tap.
  const bool spares_padding =
      has_many_taps && sizes.inputs <= 8 && groups * tiles <= 8 * kPlannedMultiprocessors;
  if (is_long && !spares_padding) return false;
  return try_in_float32(call, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Grid grid = {dim3(groups, tiles), dim3(warps * kWarpSize),
                       warps * sizeof(typename Tile<kColumns>::WarpSums)};
    launch(convolve_patches<T, kColumns>, grid, call.stream, call.input("features").as<T>(),
           call.input("weight").as<T>(), Orientation(call), route, call.output("out").as<T>(),
           sizes);
  });
}

}  // namespace

bool try_patch_conv(Call& call) {
  const LayerSizes sizes(call, call.output("out"));
  if (!may_use(call, "patches") || forbids_tf32(call)) return false;
  if (sizes.inputs >= 32 || sizes.outputs > 4096 || int64_t{sizes.sources} * sizes.inputs > INT_MAX)
    return false;
  if (sizes.inputs * sizes.outputs <= 4) return false;  // for thin.cu
  const int64_t groups = groups_of(call);
  const bool is_wide =
      sizes.outputs > 32 && groups * ceil_div(sizes.outputs, 64) >= kPlannedMultiprocessors;
  return is_wide ? try_tile<64>(call, sizes, groups) : try_tile<32>(call, sizes, groups);
}

}  // namespace jax_ext::sparse
