// SSIM and its gradient. Both are a blur of four planes by an 11 x 11 Gaussian window, with
// arithmetic before and after. jax_ext/pixels/_ssim.py explains the planes, which are made of a + b
// and a - b.
//
// A thread walks down one column of one channel. It blurs along the row from shared memory, and
// down the column in registers.
#include <cub/block/block_reduce.cuh>

#include "common/intrinsics.cuh"
#include "common/launch.cuh"

namespace jax_ext::pixels {
namespace {

constexpr int kWindow = 11, kHalo = kWindow - 1;
constexpr int kThreads = 128, kMostChannels = 4;  // of a block
constexpr int kRounds = 5, kRows = kRounds * kWindow - kHalo;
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
  int group, columns;        // a block's channels and pixels across
  int groups, across, down;  // blocks along each axis

  Blur(Size from, Size to, int channels)
      : from(from), to(to), margin((to.width - from.width + kHalo) / 2), channels(channels) {
    group = std::min(channels, kMostChannels), columns = kThreads / group;
    groups = ceil_div(channels, group);
    across = ceil_div(to.width, columns), down = ceil_div(to.height, kRows);
  }

  int64_t blocks_per_image() const { return int64_t{groups} * across * down; }
  Grid grid(const Call& call) const {
    return {blocks_for(call.batch() * blocks_per_image(), 1), kThreads};
  }
};

// The part of the result that a block makes.
struct Strip {
  int first_channel, left, top;
  int64_t image;

  __device__ explicit Strip(const Blur& blur) {
    unsigned rest = blockIdx.x;
    first_channel = rest % blur.groups * blur.group, rest /= blur.groups;
    left = rest % blur.across * blur.columns, rest /= blur.across;
    top = rest % blur.down * kRows, image = rest / blur.down;
  }

  __device__ int64_t place(Size size, int channels, int y, int x, int channel) const {
    return ((image * size.height + y) * size.width + x) * channels + channel;
  }
};

// `read(present, place, channel in the group)` gives the planes; the margin is not present.
// `write(place, blurred planes)` takes each result.
template <typename Read, typename Write>
__device__ void blur_strip(const Blur& blur, const Strip& strip, Read&& read, Write&& write) {
  __shared__ float4 staged[kWindow][kThreads + kHalo * kMostChannels];
  const int own_x = strip.left + threadIdx.x / blur.group;
  const int own_channel = strip.first_channel + threadIdx.x % blur.group;
  const bool writes = threadIdx.x < blur.columns * blur.group && own_x < blur.to.width &&
                      own_channel < blur.channels;
  const int rows = min(kRows, blur.to.height - strip.top);
  const int64_t own = strip.place(blur.to, blur.channels, strip.top, own_x, own_channel);
  float4 recent[kWindow] = {};

  for (int first = 0; first < rows + kHalo; first += kWindow) {
    __syncthreads();
    for (int i = threadIdx.x; i < (blur.columns + kHalo) * blur.group; i += kThreads) {
      const int x = strip.left + i / blur.group - blur.margin, lane = i % blur.group;
      const int top = strip.top + first - blur.margin, channel = strip.first_channel + lane;
      const bool inside = x >= 0 && x < blur.from.width && channel < blur.channels;
      const int64_t start = strip.place(blur.from, blur.channels, top, x, channel);
#pragma unroll
      for (int row = 0; row < kWindow; ++row) {
        const bool present = inside && top + row >= 0 && top + row < blur.from.height;
        staged[row][i] =
            read(present, start + int64_t{row} * blur.from.width * blur.channels, lane);
      }
    }
    __syncthreads();
    if (!writes) continue;
#pragma unroll
    for (int row = 0; row < kWindow; ++row) {
      recent[row] = {-0.f, -0.f, -0.f, -0.f};
#pragma unroll
      for (int i = 0; i < kWindow; ++i) {
        add_scaled(recent[row], tap(i), staged[row][threadIdx.x + i * blur.group]);
      }
      const int y = first + row - kHalo;
      if (y < 0 || y >= rows) continue;
      float4 sum = {-0.f, -0.f, -0.f, -0.f};
#pragma unroll
      for (int i = 0; i < kWindow; ++i) add_scaled(sum, tap(i), recent[(row + 1 + i) % kWindow]);
      write(own + int64_t{y} * blur.to.width * blur.channels, sum);
    }
  }
}

using Sum = cub::BlockReduce<float, kThreads>;

// `slopes` are the derivatives of each window's score by its four blurred planes. It may be null.
__global__ void __launch_bounds__(kThreads)
    score_windows(Blur blur, const float* a, const float* b, float scale, float* slopes,
                  float* block_sums) {
  __shared__ Sum::TempStorage storage;
  __shared__ float centres[kMostChannels];  // moments cancel less about a value that is near
  const Strip strip(blur);
  if (threadIdx.x < kMostChannels) {
    const int64_t at =
        strip.place(blur.from, blur.channels, min(strip.top + kRows / 2, blur.from.height - 1),
                    min(strip.left + blur.columns / 2, blur.from.width - 1),
                    min(strip.first_channel + static_cast<int>(threadIdx.x), blur.channels - 1));
    centres[threadIdx.x] = (a[at] + b[at]) * scale;
  }
  __syncthreads();
  const float centre = centres[threadIdx.x % blur.group];
  const bool aligned = reinterpret_cast<uintptr_t>(slopes) % sizeof(float4) == 0;

  float lost = 0;  // the sum of 1 - score, which stays accurate as the images become alike
  const auto read = [&](bool present, int64_t at, int lane) {
    const float x = present ? a[at] : 0, y = present ? b[at] : 0;
    const float s = (x + y) * scale - centres[lane], d = (x - y) * scale;
    return make_float4(s, d, s * s, d * d);
  };
  blur_strip(blur, strip, read, [&](int64_t at, float4 blurred) {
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
__global__ void __launch_bounds__(kThreads)
    average_scores(const float* block_sums, int64_t blocks, float per_window, float* scores) {
  __shared__ Sum::TempStorage storage;
  float lost = 0;
  for (int64_t i = threadIdx.x; i < blocks; i += kThreads)
    lost += block_sums[blockIdx.x * blocks + i];
  lost = Sum(storage).Sum(lost);
  if (threadIdx.x == 0) scores[blockIdx.x] = 1 - lost * per_window;
}

__global__ void __launch_bounds__(kThreads)
    spread_slopes(Blur blur, const float* __restrict__ a, const float* __restrict__ b, float scale,
                  const float* slopes, const float* d_scores, float per_window,
                  float* __restrict__ d_a, float* __restrict__ d_b) {
  const Strip strip(blur);
  const float factor = d_scores[strip.image] * per_window * scale;
  const bool aligned = reinterpret_cast<uintptr_t>(slopes) % sizeof(float4) == 0;
  const auto read = [&](bool present, int64_t at, int) -> float4 {
    if (!present) return {};
    if (aligned) return reinterpret_cast<const float4*>(slopes)[at];
    return {slopes[4 * at], slopes[4 * at + 1], slopes[4 * at + 2], slopes[4 * at + 3]};
  };
  blur_strip(blur, strip, read, [&](int64_t at, float4 blurred) {
    const float d_s = blurred.x + 2 * scale * (a[at] + b[at]) * blurred.z;
    const float d_d = blurred.y + 2 * scale * (a[at] - b[at]) * blurred.w;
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
  const Blur blur(images.pixels, images.windows, images.channels);
  float* block_sums = call.workspace.take<float>(call.batch() * blur.blocks_per_image());
  launch(score_windows, blur.grid(call), call.stream, blur, images.a, images.b, images.scale,
         call.output("slopes").as<float>(), block_sums);
  launch(average_scores, {blocks_for(call.batch(), 1), kThreads}, call.stream, block_sums,
         blur.blocks_per_image(), images.per_window, call.output("score").as<float>());
}
JAX_EXT_HANDLER(ssim);

void ssim_backward(Call& call) {
  const Images images(call);
  const Blur blur(images.windows, images.pixels, images.channels);
  launch(spread_slopes, blur.grid(call), call.stream, blur, images.a, images.b, images.scale,
         call.input("slopes").as<float>(), call.input("d_score").as<float>(), images.per_window,
         call.output("d_a").as<float>(), call.output("d_b").as<float>());
}
JAX_EXT_HANDLER(ssim_backward);

}  // namespace
}  // namespace jax_ext::pixels
