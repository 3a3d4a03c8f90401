// Compositing each tile's Gaussians from front to back.
#include "splats/patch.cuh"

namespace jax_ext::splats {
namespace {

struct Results {
  float *color, *depth, *transmittance;
  int32_t* passed;  // how many entries of its tile's list each pixel passed before it stopped
};

template <int kChannels>
__global__ void __launch_bounds__(kBlendThreads) blend_patches(Scene scene, Results results) {
  const Patch patch(scene, blockIdx.x, threadIdx.x / kWarpSize);
  float color[kPixels][kChannels] = {}, depth[kPixels] = {}, transmittance[kPixels];
  float least_alpha[kPixels];  // infinite once the pixel has stopped
  int passed[kPixels];
  for (int i = 0; i < kPixels; ++i) {
    transmittance[i] = 1, passed[i] = patch.length;
    least_alpha[i] = patch.pixel[i] < 0 ? INFINITY : kLeastAlpha;
  }

  const auto composite = [&](const Splat<kChannels>& splat) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const float alpha = fminf(Sample(splat, patch.x, patch.y[i]).alpha, kMostAlpha);
      const float after = __fmaf_rn(-alpha, transmittance[i], transmittance[i]);
      const bool hit = alpha >= least_alpha[i], stops = hit && after <= kLeastTransmittance;
      const float weight = hit && !stops ? alpha * transmittance[i] : 0;
      least_alpha[i] = stops ? INFINITY : least_alpha[i];
      passed[i] = stops ? splat.place : passed[i];
      transmittance[i] = hit && !stops ? after : transmittance[i];
      depth[i] += weight * splat.depth;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) color[i][c] += weight * splat.color[c];
    }
  };
  walk<1, kChannels>(scene, patch, patch.length, composite,
                     [&] { return fminf(least_alpha[0], least_alpha[1]) < 1; });

#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    const int64_t pixel = patch.pixel[i];
    if (pixel < 0) continue;
    float* to = results.color + pixel * scene.all_channels + scene.first_channel;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (c < scene.channels) to[c] = color[i][c];
    }
    if (scene.first_channel > 0) continue;
    results.transmittance[pixel] = transmittance[i];
    if (results.depth) results.depth[pixel] = depth[i];
    if (results.passed) results.passed[pixel] = passed[i];
  }
}

void splat_blend(Call& call) {
  const Results results = {call.output("color").as<float>(), call.output("depth").as<float>(),
                           call.output("transmittance").as<float>(),
                           call.output("passed").as<int32_t>()};
  for_each_channel_group(Scene(call), [&](const Scene& scene, auto channels) {
    launch(blend_patches<channels()>, {for_each_element(call, scene.image.tiles), kBlendThreads},
           call.stream, scene, results);
  });
}
JAX_EXT_HANDLER(splat_blend);

}  // namespace
}  // namespace jax_ext::splats
