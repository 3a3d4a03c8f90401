// SSIM and its gradient. Both are a blur of four planes by an 11 x 11 Gaussian window, with
// arithmetic before and after. jax_ext/pixels/_ssim.py explains the planes, which are made of a + b
// and a - b.
//
// A thread walks down one column of one channel, four rows at a time, and blurs down the column in
// registers. The blur along the rows is bound by reads of shared memory, so for that the threads
// regroup: each blurs a run of four pixels, which share most of their reads.
#include <array>
#include <cub/block/block_reduce.cuh>

#include "common/intrinsics.cuh"
#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace jax_ext::pixels {
namespace {

constexpr int kWindow = 11, kHalo = kWindow - 1;
constexpr int kMostThreads = 256, kMostChannels = 4;  // of a block
constexpr int kFewThreads = 64;                       // of a block for narrow images of one channel
constexpr int kResidentThreads = 512;
constexpr int kRows = 4, kRun = 4;

// A block's pixels across, for a group of channels. With their halo they take one thread each, and
// without it those of a large block fit in seven warps.
__host__ __device__ constexpr int columns_for(int group, int threads) {
  return group < 4 && threads == kMostThreads ? (threads - kWarpSize) / group
                                              : threads / group - kHalo;
}

constexpr float kMeanFloor = 2 * 0.01f * 0.01f, kVarianceFloor = 2 * 0.03f * 0.03f;

__device__ constexpr float tap(int i) {
  constexpr float kTaps[] = {0.26601172486f, 0.21300553771f, 0.10936068951f,
                             0.03600077213f, 0.00759875814f, 0.00102838008f};
  return kTaps[i < 5 ? 5 - i : i - 5];
}

__device__ inline void add_scaled(float4& sum, float scale, float4 value) {
  sum.x += scale * value.x, sum.y += scale * value.y;
  sum.z += scale * value.z, sum.w += scale * value.w;
}

struct Size {
  int height, width;
};

// A blur from images of one size to those of another, with `margin` zeros before each axis.
struct Blur {
  Size from, to;
  int margin, channels;
  int group, rows;  // a block's channels and pixels down
  int threads;
  int groups, across, down;  // blocks along each axis

  Blur(Size from, Size to, int channels, int64_t images)
      : from(from), to(to), margin((to.width - from.width + kHalo) / 2), channels(channels) {
    // Tall strips repeat fewer rows. The images are cut into one wave of blocks.
    constexpr int kFewestRows = 14, kMostRows = 128;
    group = std::min(channels, kMostChannels), groups = ceil_div(channels, group);
    threads =
        group == 1 && to.width <= 3 * columns_for(1, kFewThreads) ? kFewThreads : kMostThreads;
    across = ceil_div(to.width, columns_for(group, threads));
    const int wave = kPlannedMultiprocessors * kResidentThreads / threads;
    const int wanted = std::max<int64_t>(wave / (images * groups * across), 1);
    rows = std::clamp(ceil_div(to.height, wanted), kFewestRows, kMostRows);
    down = ceil_div(to.height, rows);
  }

  int64_t blocks_per_image() const { return int64_t{groups} * across * down; }
  Grid grid(const Call& call) const {
    return {blocks_for(call.batch() * blocks_per_image(), 1), dim3(threads)};
  }

  // Its place in a list of the kernels for groups of 1 to 4 channels, after that for few threads.
  int kernel() const { return threads == kFewThreads ? 0 : group; }
};

// The part of the result that a block makes.
struct Strip {
  int first_channel, left, top;
  int64_t image;

  __device__ explicit Strip(const Blur& blur) {
    unsigned rest = blockIdx.x;
    first_channel = rest % blur.groups * blur.group, rest /= blur.groups;
    left = rest % blur.across * columns_for(blur.group, blur.threads), rest /= blur.across;
    top = rest % blur.down * blur.rows, image = rest / blur.down;
  }

  __device__ int64_t place(Size size, int channels, int y, int x, int channel) const {
    return ((image * size.height + y) * size.width + x) * channels + channel;
  }
};

struct Place {
  int64_t at;
  bool exists;
};

// The strip's rows of planes. The odd pitch spreads the lanes of `blur_rows` over the banks.
template <int kThreads>
using Staged = float4[kRows][kThreads + 17];

// In place. The whole block calls this.
template <int kGroup, int kThreads>
__device__ void blur_rows(Staged<kThreads>& staged) {
  constexpr int kRuns = ceil_div(columns_for(kGroup, kThreads), 2 * kRun) * 2;
  static_assert(kRows * kRuns * kGroup <= kThreads &&
                (kRuns * kRun + kHalo) * kGroup <= std::extent_v<Staged<kThreads>, 1>);
  const int run = threadIdx.x / kRows % kRuns, channel = threadIdx.x / kRows / kRuns;
  float4* own = staged[threadIdx.x % kRows] + run * kRun * kGroup + channel;
  float4 sums[kRun];
  __syncthreads();
  if (channel < kGroup) {
#pragma unroll
    for (int i = 0; i < kRun + kHalo; ++i) {
      const float4 value = own[i * kGroup];
#pragma unroll
      for (int j = max(i - kHalo, 0); j <= min(i, kRun - 1); ++j) {
        if (i == j) sums[j] = {-0.f, -0.f, -0.f, -0.f};
        add_scaled(sums[j], tap(i - j), value);
      }
    }
  }
  __syncthreads();
  if (channel < kGroup) {
#pragma unroll
    for (int j = 0; j < kRun; ++j) own[j * kGroup] = sums[j];
  }
  __syncthreads();
}

// For each row of the strip, with its halo, a thread calls in turn:
// - `fetch(slot, place)`, which starts copying its column of that row to one of kRows slots;
// - `fetch_under(slot, place)`, the same for what lies under the result that the row completes;
// - `planes(slot)`, which gives the planes to blur, once the first copy has landed;
// - `write(slot, at, blurred planes)`, if the row completes a result, once the second has.
template <int kGroup, int kThreads, typename Fetch, typename FetchUnder, typename Planes,
          typename Write>
__device__ void blur_strip(const Blur& blur, const Strip& strip, Fetch fetch,
                           FetchUnder fetch_under, Planes planes, Write write) {
  __shared__ Staged<kThreads> staged;
  const int column = threadIdx.x / kGroup, channel = strip.first_channel + threadIdx.x % kGroup;
  const int x = strip.left + column, top = strip.top - blur.margin;
  const bool writes =
      column < columns_for(kGroup, kThreads) && x < blur.to.width && channel < blur.channels;
  const bool reads = column < columns_for(kGroup, kThreads) + kHalo && x >= blur.margin &&
                     x - blur.margin < blur.from.width && channel < blur.channels;
  const int rows = min(blur.rows, blur.to.height - strip.top) + kHalo;
  const int64_t from_pitch = int64_t{blur.from.width} * blur.channels;
  const int64_t to_pitch = int64_t{blur.to.width} * blur.channels;
  int64_t from = strip.place(blur.from, blur.channels, top, x - blur.margin, channel);
  int64_t to = strip.place(blur.to, blur.channels, strip.top - kHalo, x, channel);
  const auto completes = [&](unsigned row) { return writes && row >= kHalo && row < rows; };
  const auto fetch_rows = [&](unsigned first) {
#pragma unroll
    for (unsigned i = 0, row = first; i < kRows; ++i, ++row, from += from_pitch) {
      fetch(i, Place{from, reads && top + row < blur.from.height && row < rows});
    }
    ptx::commit_copies();
  };

  constexpr int kKept = 3 * kRows;
  float4 recent[kKept] = {};
  fetch_rows(0);
  for (unsigned lap = 0; lap < rows; lap += kKept) {
#pragma unroll
    for (int k = 0; k < kKept; k += kRows) {
      const unsigned first = lap + k;
      if (first >= rows) break;
      ptx::await_copies<0>();
#pragma unroll
      for (int i = 0; i < kRows; ++i, to += to_pitch) {
        staged[i][threadIdx.x] = planes(i);
        fetch_under(i, Place{to, completes(first + i)});
      }
      to -= kRows * to_pitch;
      ptx::commit_copies();
      fetch_rows(first + kRows);
      blur_rows<kGroup, kThreads>(staged);
      ptx::await_copies<1>();
#pragma unroll
      for (int i = 0; i < kRows; ++i, to += to_pitch) {
        recent[k + i] = staged[i][threadIdx.x];
        if (!completes(first + i)) continue;
        float4 sum = {-0.f, -0.f, -0.f, -0.f};
#pragma unroll
        for (int j = 0; j < kWindow; ++j)
          add_scaled(sum, tap(j), recent[(k + i + kKept - j) % kKept]);
        write(i, to, sum);
      }
    }
  }
  ptx::await_copies<0>();
}

// Starts copying one value of each image.
__device__ void fetch_pair(float2& pair, const float* a, const float* b, Place place) {
  ptx::copy_through_l1<4>(&pair.x, a + place.at, place.exists),
      ptx::copy_through_l1<4>(&pair.y, b + place.at, place.exists);
}

// `slopes` are the derivatives of each window's score by its four blurred planes. It may be null.
template <int kGroup, int kThreads = kMostThreads>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    score_windows(Blur blur, const float* a, const float* b, float scale, float* slopes,
                  float* block_sums) {
  using Sum = cub::BlockReduce<float, kThreads>;
  __shared__ typename Sum::TempStorage storage;
  __shared__ float2 pixels[kRows][kThreads];
  const Strip strip(blur);
  // Moments cancel less about a value that is near.
  const int64_t middle =
      strip.place(blur.from, blur.channels, min(strip.top + blur.rows / 2, blur.from.height - 1),
                  min(strip.left + columns_for(kGroup, kThreads) / 2, blur.from.width - 1),
                  min(strip.first_channel + int(threadIdx.x % kGroup), blur.channels - 1));
  const float centre = (a[middle] + b[middle]) * scale;
  const bool aligned = reinterpret_cast<uintptr_t>(slopes) % sizeof(float4) == 0;

  float lost = 0;  // the sum of 1 - score, which stays accurate as the images become alike
  const auto fetch = [&](int slot, Place from) {
    fetch_pair(pixels[slot][threadIdx.x], a, b, from);
  };
  const auto planes = [&](int slot) {
    const auto [x, y] = pixels[slot][threadIdx.x];
    const float s = (x + y) * scale - centre, d = (x - y) * scale;
    return make_float4(s, d, s * s, d * d);
  };
  const auto nothing = [](int, Place) {};
  blur_strip<kGroup, kThreads>(
      blur, strip, fetch, nothing, planes, [&](int, int64_t at, float4 blurred) {
        const float mean_s = blurred.x + centre, mean_d = blurred.y;
        const float variance_s = blurred.z - blurred.x * blurred.x;
        const float variance_d = blurred.w - mean_d * mean_d;
        const float per_mean = 2 * reciprocal(mean_s * mean_s + mean_d * mean_d + kMeanFloor);
        const float per_variance = 2 * reciprocal(variance_s + variance_d + kVarianceFloor);
        const float dimmer = mean_d * mean_d * per_mean, rougher = variance_d * per_variance;
        lost += dimmer + rougher - dimmer * rougher;
        if (!slopes) return;
        const float by_mean = (1 - rougher) * per_mean, by_variance = (1 - dimmer) * per_variance;
        const float by_ss = by_variance * rougher / 2, by_dd = by_ss - by_variance;
        const float by_s = mean_s * (by_mean * dimmer - 2 * by_ss);
        const float by_d = mean_d * (by_mean * (dimmer - 2) - 2 * by_dd);
        if (aligned) {
          reinterpret_cast<float4*>(slopes)[at] = {by_s, by_d, by_ss, by_dd};
        } else {
          slopes[4 * at] = by_s, slopes[4 * at + 1] = by_d;
          slopes[4 * at + 2] = by_ss, slopes[4 * at + 3] = by_dd;
        }
      });
  lost = Sum(storage).Sum(lost);
  if (threadIdx.x == 0) block_sums[blockIdx.x] = lost;
}

// One block for each image.
__global__ void __launch_bounds__(kMostThreads)
    average_scores(const float* block_sums, int64_t blocks, float per_window, float* scores) {
  using Sum = cub::BlockReduce<float, kMostThreads>;
  __shared__ Sum::TempStorage storage;
  float lost = 0;
  for (int64_t i = threadIdx.x; i < blocks; i += kMostThreads)
    lost += block_sums[blockIdx.x * blocks + i];
  lost = Sum(storage).Sum(lost);
  if (threadIdx.x == 0) scores[blockIdx.x] = 1 - lost * per_window;
}

template <int kGroup, int kThreads = kMostThreads>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    spread_slopes(Blur blur, const float* __restrict__ a, const float* __restrict__ b, float scale,
                  const float* slopes, const float* d_scores, float per_window,
                  float* __restrict__ d_a, float* __restrict__ d_b) {
  __shared__ float4 fetched[kRows][kThreads];
  __shared__ float2 pixels[kRows][kThreads];
  const Strip strip(blur);
  const float factor = d_scores[strip.image] * per_window * scale;
  const bool aligned = reinterpret_cast<uintptr_t>(slopes) % sizeof(float4) == 0;
  const auto fetch = [&](int slot, Place from) {
    float* own = &fetched[slot][threadIdx.x].x;
    if (aligned) {
      ptx::copy16(own, slopes + 4 * from.at, from.exists);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::copy_through_l1<4>(own + i, slopes + 4 * from.at + i, from.exists);
    }
  };
  const auto under = [&](int slot, Place to) { fetch_pair(pixels[slot][threadIdx.x], a, b, to); };
  const auto planes = [&](int slot) { return fetched[slot][threadIdx.x]; };
  blur_strip<kGroup, kThreads>(
      blur, strip, fetch, under, planes, [&](int slot, int64_t at, float4 blurred) {
        const float2 pixel = pixels[slot][threadIdx.x];
        const float d_s = blurred.x + 2 * scale * (pixel.x + pixel.y) * blurred.z;
        const float d_d = blurred.y + 2 * scale * (pixel.x - pixel.y) * blurred.w;
        if (d_a) d_a[at] = factor * (d_s + d_d);
        if (d_b) d_b[at] = factor * (d_s - d_d);
      });
}

struct Images {
  const float *a, *b;
  Size pixels, windows;
  int channels;
  float scale, per_window;

  explicit Images(const Call& call)
      : a(call.input("a").as<float>()), b(call.input("b").as<float>()) {
    const Tensor image = call.input("a");
    const int lost = call.text("padding") == "valid" ? kHalo : 0;
    pixels = {static_cast<int>(image.dim(-3)), static_cast<int>(image.dim(-2))};
    windows = {pixels.height - lost, pixels.width - lost}, channels = image.dim(-1);
    scale = 1 / call.real("data_range");
    per_window = 1.0 / windows.height / windows.width / channels;
  }
};

void ssim(Call& call) {
  const Images images(call);
  const Blur blur(images.pixels, images.windows, images.channels, call.batch());
  float* block_sums = call.workspace.take<float>(call.batch() * blur.blocks_per_image());
  constexpr std::array kernels = {score_windows<1, kFewThreads>, score_windows<1>, score_windows<2>,
                                  score_windows<3>, score_windows<4>};
  launch(kernels[blur.kernel()], blur.grid(call), call.stream, blur, images.a, images.b,
         images.scale, call.output("slopes").as<float>(), block_sums);
  launch(average_scores, {blocks_for(call.batch(), 1), kMostThreads}, call.stream, block_sums,
         blur.blocks_per_image(), images.per_window, call.output("score").as<float>());
}
JAX_EXT_HANDLER(ssim);

void ssim_backward(Call& call) {
  const Images images(call);
  const Blur blur(images.windows, images.pixels, images.channels, call.batch());
  constexpr std::array kernels = {spread_slopes<1, kFewThreads>, spread_slopes<1>, spread_slopes<2>,
                                  spread_slopes<3>, spread_slopes<4>};
  launch(kernels[blur.kernel()], blur.grid(call), call.stream, blur, images.a, images.b,
         images.scale, call.input("slopes").as<float>(), call.input("d_score").as<float>(),
         images.per_window, call.output("d_a").as<float>(), call.output("d_b").as<float>());
}
JAX_EXT_HANDLER(ssim_backward);

}  // namespace
}  // namespace jax_ext::pixels
