// Stacks of images in device memory, and how their pixels are divided among threads.
#pragma once

#include "common/dtypes.cuh"
#include "common/intrinsics.cuh"
#include "common/launch.cuh"

namespace jax_ext::pixels {

struct Extent {
  int height, width;

  int64_t pixels() const { return static_cast<int64_t>(height) * width; }
  __host__ __device__ Extent halved() const { return {(height + 1) / 2, (width + 1) / 2}; }
  __device__ bool has_row(int y) const {
    return static_cast<unsigned>(y) < static_cast<unsigned>(height);
  }
};

// The size of the images in `tensor`, whose rows run along `width_axis`.
inline Extent extent_of(const Tensor& tensor, int width_axis = -1) {
  return {static_cast<int>(tensor.dim(width_axis - 1)), static_cast<int>(tensor.dim(width_axis))};
}

// `x` modulo `size`, for rows that wrap around.
__device__ inline int wrapped(int x, int size) {
  if (x >= 0 && x < size) return x;
  x %= size;
  return x < 0 ? x + size : x;
}

// Where N neighbouring columns are stored. Those beyond an edge that does not wrap are negative.
template <int N>
struct Columns {
  int at[N];

  __device__ Columns(int first, int width, bool wrap) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      at[i] = wrap ? wrapped(first + i, width) : first + i < width ? first + i : -1;
    }
  }
};

// Images of one size that lie back to back.
template <typename Pixel>
struct Stack {
  Pixel* data;
  Extent extent;

  // Rows are counted in 32 bits, and so are the bytes of one: the offset is a single wide product.
  __device__ Pixel* row(int image, int y) const {
    const uint32_t line = image * extent.height + y, pitch = extent.width * sizeof(Pixel);
    return reinterpret_cast<Pixel*>(reinterpret_cast<char*>(data) + uint64_t{line} * pitch);
  }

  // Whether N pixels that start at a multiple of N columns can move as one vector.
  template <int N>
  __host__ __device__ bool holds_runs() const {
    return extent.width % N == 0 && is_aligned<Vec<Pixel, N>>(data);
  }

  // Pixels outside the image have all bits 0, which no format takes for solid. `kAligned` promises
  // `holds_runs<N>`, and that N divides the first column.
  template <bool kAligned = false, int N>
  __device__ Vec<Pixel, N> load(int image, int y, const Columns<N>& columns) const {
    const Pixel* from = row(image, y);
    Vec<Pixel, N> run = {};
    if constexpr (kAligned) {
      if (extent.has_row(y) && columns.at[0] >= 0) run = load_vec<N>(from + columns.at[0]);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (extent.has_row(y) && columns.at[i] >= 0) run[i] = from[columns.at[i]];
      }
    }
    return run;
  }

  // Asks for kRows rows from (y, x), or the nearest ones that exist, ahead of their use.
  template <int kRows>
  __device__ void prefetch(int image, int y, int x) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      jax_ext::prefetch(row(image, min(y + i, extent.height - 1)) + x);
  }

  // Leaves out what lies below or to the right of the image. N must divide `x`.
  template <int N>
  __device__ void store(int image, int y, int x, const Vec<Pixel, N>& run) const {
    if (y >= extent.height || x >= extent.width) return;
    Pixel* to = row(image, y) + x;
    if (holds_runs<N>()) return store_vec(to, run);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (x + i < extent.width) to[i] = run[i];
    }
  }
};

template <typename Pixel>
Stack<Pixel> stack_of(const Tensor& tensor, int width_axis = -1) {
  return {tensor.as<Pixel>(), extent_of(tensor, width_axis)};
}

template <typename Pixel>
Stack<Pixel> take_stack(Workspace& workspace, int64_t images, Extent extent) {
  return {workspace.take<Pixel>(images * extent.pixels()), extent};
}

// The small levels of a pyramid take less time than a launch does, so each launch overlaps the one
// before. Every kernel on such a grid must begin with `wait_for_previous_kernel`.
inline Grid chained_grid(dim3 blocks, int threads) { return overlapping({blocks, dim3(threads)}); }

struct Place {
  int image, y, x;
};

// Gives each thread a patch of kHeight x kWidth pixels, and each warp a row of patches.
template <int kHeight, int kWidth>
struct Patches {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarpSize;
  unsigned across, down;

  explicit Patches(Extent extent)
      : across(ceil_div(extent.width, kWarpSize * kWidth)),
        down(ceil_div(extent.height, kWarps * kHeight)) {}

  Grid grid(int64_t images) const {
    return chained_grid(blocks_for(images * across * down, 1), kThreads);
  }

  // The top left corner of this thread's patch, which may lie outside the image.
  __device__ Place mine() const {
    const unsigned line = blockIdx.x / across;
    const int y = (line % down * kWarps + threadIdx.x / kWarpSize) * kHeight;
    const int x = (blockIdx.x % across * kWarpSize + lane_id()) * kWidth;
    return {static_cast<int>(line / down), y, x};
  }
};

}  // namespace jax_ext::pixels
