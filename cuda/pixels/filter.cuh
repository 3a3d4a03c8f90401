// Halving and doubling images with the 1-4-6-4-1 filter, in registers.
#pragma once

#include "pixels/formats.cuh"
#include "pixels/image.cuh"

namespace jax_ext {

// The values of one pixel that are filtered alike.
template <typename T, int N>
struct Channels {
  T v[N];

  __device__ T& operator[](int i) { return v[i]; }
  __device__ const T& operator[](int i) const { return v[i]; }

  friend __device__ Channels operator+(Channels a, const Channels& b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] += b[i];
    return a;
  }
  friend __device__ Channels operator-(Channels a, const Channels& b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] -= b[i];
    return a;
  }
  friend __device__ Channels operator*(T factor, Channels a) {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] *= factor;
    return a;
  }
};

// The channels of the lane `offset` places to the right.
template <typename T, int N>
__device__ Channels<T, N> from_lane(int offset, Channels<T, N> c) {
#pragma unroll
  for (int i = 0; i < N; ++i) c[i] = __shfl_sync(kFullMask, c[i], lane_id() + offset);
  return c;
}

// An "rgba" pixel as 16-bit fields, (R, B) and (G, 1), or zeros if it is not solid. The filter's
// taps total 256, so no field overflows, and one integer operation filters two of them.
__device__ inline Channels<uint32_t, 2> widen(uint32_t pixel) {
  if (!Rgba::solid(pixel)) return {};
  return {pixel & 0x00ff00ffu, __byte_perm(pixel, 1, 0x5451)};
}

// Halving ----------------------------------------------------------------------------------------

// Gives each warp a strip of an image to walk down, with kRun columns in each lane. The first and
// last lanes only supply their neighbours, so strips overlap a little and warps never meet.
template <int kRun>
struct Strips {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWidth = (kWarpSize - 2) * kRun;
  int64_t count;
  int across, down;
  int rows;  // of the halved image, in each strip

  Strips(int64_t images, Extent fine) : across(ceil_div(fine.width, kWidth)) {
    // Tall strips repeat fewer rows, but small images need short ones to fill the GPU.
    const int height = fine.halved().height;
    const int64_t warps = multiprocessors() * 64;
    rows = static_cast<int>(std::clamp<int64_t>(images * across * height / warps, 2, 16));
    down = ceil_div(height, rows);
    count = images * across * down;
    require(count <= INT_MAX, "the input needs more warps than one launch can hold");
  }

  Grid grid() const { return {blocks_for(count, kWarps), kThreads}; }

  static __device__ unsigned index() { return blockIdx.x * kWarps + threadIdx.x / kWarpSize; }
  static __device__ bool lane_has_output() { return lane_id() > 0 && lane_id() < kWarpSize - 1; }
  __device__ bool warp_has_work() const { return index() < count; }

  // This strip's first row in the halved image, and this lane's first column in the whole one.
  __device__ Place mine() const {
    const unsigned line = index() / across;
    const int y = line % down * rows;
    const int x = static_cast<int>(index() % across) * kWidth + (lane_id() - 1) * kRun;
    return {static_cast<int>(line / down), y, x};
  }
};

// Filters a row that is spread over a warp, keeping the even columns.
template <typename Sums, int kRun>
__device__ void halve_row(const Sums (&run)[kRun], Sums (&halved)[kRun / 2]) {
  Sums before = from_lane(-1, run[kRun - 2] + 4 * run[kRun - 1]);
  const Sums after = from_lane(1, run[0]);
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    halved[i / 2] =
        before + 6 * run[i] + 4 * run[i + 1] + (i + 2 < kRun ? run[(i + 2) % kRun] : after);
    before = run[i] + 4 * run[i + 1];
  }
}

// Calls `emit(y, sums)` for rows `first` to `last - 1` of the halved image, with this lane's
// kRun / 2 filtered pixels, scaled by 256. `load(y)` fetches the lane's part of a row, and
// `decode(run, i)` gives the channels of one of its pixels. The whole warp must take part.
template <int kRun, typename Load, typename Decode, typename Emit>
__device__ void halve_strip(int first, int last, Load load, Decode decode, Emit emit) {
  using Sums = decltype(decode(load(0), 0));
  const auto halve = [&](const auto& fetched, Sums(&halved)[kRun / 2]) {
    Sums run[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = decode(fetched, i);
    halve_row(run, halved);
  };
  auto odd = load(2 * first - 1), even = load(2 * first);
  Sums centre[kRun / 2], partial[kRun / 2] = {};
  halve(load(2 * first - 2), centre);
  for (int y = first - 1; y < last; ++y) {
    Sums near[kRun / 2], far[kRun / 2], sums[kRun / 2];
    halve(odd, near);
    halve(even, far);
    if (y + 1 < last) odd = load(2 * y + 3), even = load(2 * y + 4);
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      sums[i] = partial[i] + 6 * centre[i] + 4 * near[i] + far[i];
      partial[i] = centre[i] + 4 * near[i];
      centre[i] = far[i];
    }
    if (y >= first) emit(y, sums);
  }
}

// Doubling ---------------------------------------------------------------------------------------

// The taps that give the pixel at (y, x) are 1-6-1 along an even axis and 1-1 along an odd one.
// They total 2 to this power.
__device__ constexpr int doubling_bits(int y, int x) { return (y % 2 ? 1 : 3) + (x % 2 ? 1 : 3); }

// The sums for the 2 x kRun pixels under the middle of 3 x (kRun / 2 + 2) coarse ones.
template <typename Sums, int kRun>
__device__ void double_patch(const Sums (&coarse)[3][kRun / 2 + 2], Sums (&fine)[2][kRun]) {
  Sums even[kRun / 2 + 2], odd[kRun / 2 + 2];
#pragma unroll
  for (int i = 0; i < kRun / 2 + 2; ++i) {
    even[i] = coarse[0][i] + 6 * coarse[1][i] + coarse[2][i];
    odd[i] = coarse[1][i] + coarse[2][i];
  }
#pragma unroll
  for (int i = 0; i < kRun / 2; ++i) {
    fine[0][2 * i] = even[i] + 6 * even[i + 1] + even[i + 2];
    fine[0][2 * i + 1] = even[i + 1] + even[i + 2];
    fine[1][2 * i] = odd[i] + 6 * odd[i + 1] + odd[i + 2];
    fine[1][2 * i + 1] = odd[i + 1] + odd[i + 2];
  }
}

}  // namespace jax_ext
