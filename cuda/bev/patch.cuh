// What the backward kernels of lift-splat share: a block takes a patch of pixels, at every depth.
#pragma once

#include "bev/frustum.cuh"

namespace jax_ext::bev {

constexpr int kPatch = 4;  // a block covers kPatch x kPatch pixels
constexpr int kPixels = kPatch * kPatch;
constexpr int kLanes = kWarpSize / kPatch;  // for each pixel
constexpr int kThreads = kPixels * kLanes;

template <typename T>
struct Gradients {
  const T* depth;
  const T* context;
  const T* d_pooled;
  T* d_depth;       // may be null
  T* d_context;     // may be null
  Acc<T>* partial;  // d_depth over the channels of the passes so far

  // Adds one pass's part of a point's gradient.
  __device__ void add_to_depth(int point, Acc<T> dot, bool first_pass, bool last_pass) const {
    dot += first_pass ? Acc<T>(0) : partial[point];
    if (!last_pass) {
      partial[point] = dot;
    } else {
      d_depth[point] = static_cast<T>(dot);
    }
  }
};

// The pixels of the calling block, numbered down the columns.
struct Patch {
  Frustum frustum;
  int image, top, left;

  static dim3 blocks(const Frustum& frustum) {
    const int64_t each =
        int64_t{ceil_div(frustum.height, kPatch)} * ceil_div(frustum.width, kPatch);
    return blocks_for(frustum.images * each, 1);
  }

  __device__ explicit Patch(const Frustum& frustum) : frustum(frustum) {
    const int across = ceil_div(frustum.width, kPatch), down = ceil_div(frustum.height, kPatch);
    left = blockIdx.x % across * kPatch;
    top = blockIdx.x / across % down * kPatch;
    image = blockIdx.x / across / down;
  }

  // The place of a pixel in plane `plane` of an array of [height, width] planes; -1 outside.
  __device__ int place(int plane, int pixel) const {
    const int y = top + pixel % kPatch, x = left + pixel / kPatch;
    const bool inside = y < frustum.height && x < frustum.width;
    return inside ? (plane * frustum.height + y) * frustum.width + x : -1;
  }

  // The pixel whose points this thread stages, so that adjacent threads take adjacent points.
  __device__ static int staged_pixel() {
    return threadIdx.x % kPatch * kPatch + threadIdx.x / kPatch % kPatch;
  }
};

// For float32 or half precision. `is_aligned` is about the arrays of rows.
template <typename T>
void pull_back_columns(const Call& call, const Frustum& frustum, const Gradients<T>& g,
                       bool is_aligned);

}  // namespace jax_ext::bev
