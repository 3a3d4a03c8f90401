// The sizes of a lift-splat call.
#pragma once

#include "common/rows.cuh"

namespace jax_ext::bev {

// Points are [images, depths, height, width] and pixels are [images, height, width].
struct Frustum {
  int images, depths, height, width;
  int64_t channels;

  explicit Frustum(const Call& call) {
    const Tensor depth = call.input("depth");
    depths = depth.dim(-3), height = depth.dim(-2), width = depth.dim(-1);
    images = depth.size() / depths / height / width;
    channels = call.input("context").dim(-1);
  }

  __device__ int pixel_of(unsigned point) const {
    const unsigned area = height * width;
    return point / (depths * area) * area + point % area;
  }
};

// For rows of few channels, in lift_splat_narrow.cu. Each returns whether it ran the call.
bool try_narrow_splat(Call& call);
bool try_narrow_splat_backward(Call& call);

}  // namespace jax_ext::bev
