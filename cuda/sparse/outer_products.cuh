// Two ways for a block of four warps to sum x^T y over rows of x and y in shared memory.
// Each holds a square tile of channels; `each` visits the sums of one thread.
#pragma once

#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace jax_ext::sparse {

constexpr int kProductThreads = 128;
constexpr int kRowPadding =
    8;  // elements; puts the rows that a warp reads at once in distinct banks

// Warps form a 2 x 2 grid over the tile.
template <typename T_, int kTile_>
struct TensorProduct {
  using T = T_;
  static constexpr int kTile = kTile_, kPitch = kTile + kRowPadding;
  static constexpr int kDepth = 32 / sizeof(T);  // rows that one `add` takes
  static constexpr int kBlocks = kTile / 32;     // of 16 channels, along each side of a warp's part
  float sums[kBlocks][2 * kBlocks][4] = {};

  __device__ static int first_x() { return threadIdx.x / kWarpSize / 2 * (kTile / 2); }
  __device__ static int first_y() { return threadIdx.x / kWarpSize % 2 * (kTile / 2); }

  // Of 16 channels and kDepth rows: the lower and upper channels of the first rows, then of the
  // rest.
  __device__ static ptx::Words fragment(const T* corner) {
    const int lane = lane_id();
    if constexpr (sizeof(T) == 2) {
      return ptx::load_transposed(corner + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 8);
    } else {
      ptx::Words words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value = corner[(lane % 4 + i / 2 * 4) * kPitch + lane / 4 + i % 2 * 8];
        words[i] = ptx::to_tf32(__float_as_uint(value));
      }
      return words;
    }
  }

  __device__ void add(const T* x, const T* y) {
    ptx::Words left[kBlocks];
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) left[m] = fragment(x + first_x() + 16 * m);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      const ptx::Words right = fragment(y + first_y() + 16 * n);
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
        ptx::mma<T>(sums[m][2 * n], left[m], right[0], right[2]);
        ptx::mma<T>(sums[m][2 * n + 1], left[m], right[1], right[3]);
      }
    }
  }

  template <typename Fn>
  __device__ void each(Fn visit) const {
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) {
#pragma unroll
      for (int i = 0; i < 8 * kBlocks; ++i) {
        visit(first_x() + 16 * m + i / 2 % 2 * 8 + lane_id() / 4,
              first_y() + i / 4 * 8 + lane_id() % 4 * 2 + i % 2, sums[m][i / 4][i % 4]);
      }
    }
  }
};

// Full float32 or float64. Threads form an 8 x 16 grid over the tile.
template <typename T_, int kTile_>
struct ExactProduct {
  using T = T_;
  static constexpr int kTile = kTile_, kPitch = kTile + kRowPadding, kDepth = 1;
  static constexpr int kDown = kTile / 8, kAcross = kTile / 16;
  T sums[kDown][kAcross] = {};

  __device__ static int first_x() { return threadIdx.x / 16 * kDown; }
  __device__ static int first_y() { return threadIdx.x % 16 * kAcross; }

  __device__ void add(const T* x, const T* y) {
    const auto left = load_vec<kDown>(x + first_x());
    const auto right = load_vec<kAcross>(y + first_y());
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      sums[i / kAcross][i % kAcross] += left[i / kAcross] * right[i % kAcross];
    }
  }

  template <typename Fn>
  __device__ void each(Fn visit) const {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      visit(first_x() + i / kAcross, first_y() + i % kAcross, sums[i / kAcross][i % kAcross]);
    }
  }
};

}  // namespace jax_ext::sparse
