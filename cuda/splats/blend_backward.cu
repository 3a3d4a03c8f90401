// The backward pass of compositing, from back to front. A warp sums a Gaussian's gradients over its
// 64 pixels, leaves each sum in a different lane, and adds them all with one atomic instruction.
#include "common/fill.h"
#include "splats/patch.cuh"

namespace jax_ext::splats {
namespace {

constexpr int kGeometry = 7;  // the gradients of a footprint, in its own order

struct Operands {
  const float *transmittance, *d_color, *d_depth, *d_transmittance;
  const int32_t* passed;
  float *d_footprints, *d_colors;
};

// A warp reduce-scatter: sums each of N values over the warp, and gives every lane one of the sums.
// At each step two lanes swap halves of what they hold, so this takes about N shuffles where N
// plain reductions take 5 N.
template <int kMask = kWarpSize / 2, int N>
__device__ float scatter_sums(const float (&values)[N]) {
  if constexpr (kMask == 0) {
    return values[0];
  } else {
    const bool upper = lane_id() & kMask;
    float halves[(N + 1) / 2];
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float even = values[i], odd = values[i + 1 < N ? i + 1 : i];
      halves[i / 2] = (upper ? odd : even) + __shfl_xor_sync(kFullMask, upper ? even : odd, kMask);
    }
    return scatter_sums<kMask / 2>(halves);
  }
}

// The index of the sum that scatter_sums leaves in this lane. If it is N or more, the lane holds a
// copy of another.
__device__ inline int own_sum() { return __brev(lane_id()) >> 27; }

// With `in_turn`, one warp takes all four patches of a tile, which fixes the order of their sums.
template <int kChannels>
__global__ void __launch_bounds__(kBlendThreads)
    differentiate_patches(Scene scene, Operands given, bool in_turn) {
  const int warp = threadIdx.x / kWarpSize, own = own_sum();
  const int tile = in_turn ? blockIdx.x * kPatches + warp : blockIdx.x;
  if (tile >= scene.image.tiles) return;

  // Where this lane adds its sum. The factors undo the scaling of a Splat.
  float* target = nullptr;
  int stride = kFootprintFloats;
  if (own < kGeometry && given.d_footprints) {
    target = given.d_footprints + scene.row_of(0) * stride + own;
  } else if (own >= kGeometry && own - kGeometry < scene.channels && given.d_colors) {
    stride = scene.all_channels;
    target = given.d_colors + scene.row_of(0) * stride + scene.first_channel + (own - kGeometry);
  }
  const float factor = own < 2 ? 2 / kLog2E : own < 5 ? -1 / kFactorScale : 1;

  for (int quarter = in_turn ? 0 : warp; quarter < (in_turn ? kPatches : warp + 1); ++quarter) {
    const Patch patch(scene, tile, quarter);
    float d_color[kPixels][kChannels] = {}, d_depth[kPixels] = {}, transmittance[kPixels] = {};
    float behind[kPixels] = {};  // the Gaussians behind this one, dotted with the cotangents
    int passed[kPixels] = {};
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const int64_t pixel = patch.pixel[i];
      if (pixel < 0) continue;
      transmittance[i] = given.transmittance[pixel], passed[i] = given.passed[pixel];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (!given.d_color || c >= scene.channels) continue;
        d_color[i][c] = given.d_color[pixel * scene.all_channels + scene.first_channel + c];
      }
      if (scene.first_channel > 0) continue;
      if (given.d_depth) d_depth[i] = given.d_depth[pixel];
      if (given.d_transmittance) behind[i] = given.d_transmittance[pixel] * transmittance[i];
    }

    const auto differentiate = [&](const Splat<kChannels>& splat) {
      float sums[kGeometry + kChannels];
#pragma unroll
      for (float& sum : sums) sum = -0.f;  // -0 + x is x, so the first add compiles away
      float across = -0.f, along = -0.f, dx;
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const Sample at(splat, patch.x, patch.y[i]);
        const bool drawn = at.alpha >= kLeastAlpha && splat.place < passed[i];
        const float alpha = drawn ? fminf(at.alpha, kMostAlpha) : 0;
        const float unblocked = reciprocal(1 - alpha);
        transmittance[i] *= unblocked;
        const float weight = alpha * transmittance[i];
        float worth = d_depth[i] * splat.depth;
        sums[6] += weight * d_depth[i];
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          worth += d_color[i][c] * splat.color[c];
          sums[kGeometry + c] += weight * d_color[i][c];
        }
        const float d_alpha = transmittance[i] * worth - behind[i] * unblocked;
        const float d_log = at.alpha <= kMostAlpha ? alpha * d_alpha : 0;
        behind[i] += weight * worth;
        const float d_across = d_log * at.across, d_along = d_log * at.along;
        across += d_across, along += d_along, dx = at.dx;
        sums[3] += d_across * at.dy, sums[4] += d_along * at.dy, sums[5] += d_log;
      }
      sums[0] = across * splat.u, sums[1] = across * splat.v + along * splat.w;
      sums[2] = across * dx;
      const float sum = scatter_sums(sums);
      if (target && sum != 0) atomicAdd(target + int64_t{splat.id} * stride, sum * factor);
    };
    const int length = __reduce_max_sync(kFullMask, max(passed[0], passed[1]));
    walk<-1, kChannels>(scene, patch, length, differentiate, [] { return true; });
  }
}

void splat_blend_backward(Call& call) {
  const Tensor d_footprints = call.output("d_footprints"), d_colors = call.output("d_colors");
  const auto input = [&](const char* name) { return call.input(name).as<float>(); };
  const Operands given = {input("transmittance"),
                          input("d_color"),
                          input("d_depth"),
                          input("d_transmittance"),
                          call.input("passed").as<int32_t>(),
                          d_footprints.as<float>(),
                          d_colors.as<float>()};
  fill_together(
      {{d_footprints.data, d_footprints.bytes(), 0}, {d_colors.data, d_colors.bytes(), 0}},
      call.stream);
  const bool in_turn = call.flag("deterministic");
  for_each_channel_group(Scene(call), [&](const Scene& scene, auto channels) {
    const dim3 blocks = blocks_for(scene.image.tiles, in_turn ? kPatches : 1);
    launch(differentiate_patches<channels()>, {for_each_element(call, blocks), kBlendThreads},
           call.stream, scene, given, in_turn);
  });
}
JAX_EXT_HANDLER(splat_blend_backward);

}  // namespace
}  // namespace jax_ext::splats
