// Downsampling and upsampling by two with the 1-4-6-4-1 filter, in registers. This folder calls
// them halving and doubling; they are Burt and Adelson's REDUCE and EXPAND. A pixel is solid if its
// alpha is not 0, and a run is the adjacent pixels of a row that one thread holds.
#pragma once

#include "pixels/formats.cuh"
#include "pixels/image.cuh"

namespace jax_ext::pixels {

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

// Gives each warp a strip of an image to walk down and halve kDepth times, with kRun columns in
// each lane. The outer lanes hold only a halo for their neighbours, so strips overlap and warps
// need not communicate.
template <int kRun, int kDepth = 1>
struct Strips {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWidth = (kWarpSize - 1 - kDepth) * kRun;
  int64_t count;
  int across, down;
  int rows;  // of the smallest image, in each strip

  Strips(int64_t images, Extent fine) : across(ceil_div(fine.width, kWidth)) {
    // Tall strips repeat fewer rows, but small images need short ones to fill the GPU.
    const int height = ceil_div(fine.height, 1 << kDepth);
    const int64_t warps = multiprocessors() * 48;
    rows = static_cast<int>(std::clamp<int64_t>(images * across * height / warps, 2, 16));
    down = ceil_div(height, rows);
    count = images * across * down;
    require(count <= INT_MAX, "the input needs more warps than one launch can hold");
  }

  Grid grid() const { return chained_grid(blocks_for(count, kWarps), kThreads); }

  static __device__ unsigned index() { return blockIdx.x * kWarps + threadIdx.x / kWarpSize; }
  static __device__ bool lane_has_output() {
    return lane_id() >= kDepth && lane_id() < kWarpSize - 1;
  }
  __device__ bool warp_has_work() const { return index() < count; }

  // This strip's first row in the smallest image, and this lane's first column in the whole one.
  __device__ Place mine() const {
    const unsigned line = index() / across;
    const int y = line % down * rows;
    const int x = static_cast<int>(index() % across) * kWidth + (lane_id() - kDepth) * kRun;
    return {static_cast<int>(line / down), y, x};
  }
};

// Halves rows that are spread over a warp and come in order, from an even one. The whole warp must
// take part. `pixel(i)` gives the channels of one of this lane's kRun pixels.
template <typename Sums, int kRun>
class Halver {
 public:
  using Row = Vec<Sums, kRun / 2>;

  template <typename Pixel>
  __device__ void add_odd(Pixel pixel) {
    const Row row = across(pixel);
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      current_[i] = current_[i] + 4 * row[i];
      next_[i] = next_[i] + 4 * row[i];
    }
  }

  // Row 2 * y + 2 completes row y of the halved image, scaled by 256.
  template <typename Pixel>
  __device__ Row add_even(Pixel pixel) {
    const Row row = across(pixel);
    Row complete;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      complete[i] = current_[i] + row[i];
      current_[i] = next_[i] + 6 * row[i];
    }
    next_ = row;
    return complete;
  }

 private:
  template <typename Pixel>
  static __device__ Row across(Pixel pixel) {
    Sums run[kRun + 1];
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = pixel(i);
    run[kRun] = from_lane(1, run[0]);
    Sums before = from_lane(-1, run[kRun - 2] + 4 * run[kRun - 1]);
    Row row;
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      row[i / 2] = before + 6 * run[i] + 4 * run[i + 1] + run[i + 2];
      before = run[i] + 4 * run[i + 1];
    }
    return row;
  }

  Row current_ = {}, next_ = {};
};

// Calls `emit(y, sums)` for rows `first` to `last - 1` of the halved image. `load(y)` fetches this
// lane's part of a row, and `decode(run, i)` gives the channels of one of its pixels.
template <int kRun, typename Load, typename Decode, typename Emit>
__device__ void halve_strip(int first, int last, Load load, Decode decode, Emit emit) {
  Halver<decltype(decode(load(0), 0)), kRun> halver;
  const auto start = load(2 * first - 2);
  auto odd = load(2 * first - 1), even = load(2 * first);
  halver.add_even([&](int i) { return decode(start, i); });
  for (int y = first - 1; y < last; ++y) {
    halver.add_odd([&](int i) { return decode(odd, i); });
    const auto sums = halver.add_even([&](int i) { return decode(even, i); });
    if (y + 1 < last) odd = load(2 * y + 3), even = load(2 * y + 4);  // in flight during `emit`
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

}  // namespace jax_ext::pixels
