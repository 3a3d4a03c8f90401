// Projecting Gaussians and evaluating their colours. A culled Gaussian returns early, so its
// remaining arrays are never read.
#include "splats/projection.cuh"

namespace jax_ext::splats {
namespace {

constexpr float kMostSigmas = 3.33f, kMostRadius = 1 << 30;

struct Results {
  float *footprints, *colors;
  int32_t* radii;
};

template <int kDegree>
__global__ void __launch_bounds__(kProjectThreads)
    project_gaussians(World world, const float* offsets, float near, Results results) {
  const int64_t index = global_thread(), row = blockIdx.y * world.gaussians + index;
  if (index >= world.gaussians) return;
  const float opacity = world.opacities[row];
  const bool alive = opacity >= kLeastAlpha && isfinite(opacity);
  const Gaussian gaussian = alive ? world.gaussian(row) : Gaussian{};

  for (int64_t view = blockIdx.y * world.cameras; view < (blockIdx.y + 1) * world.cameras; ++view) {
    const int64_t out = view * world.gaussians + index;
    Vec<float, kFootprintFloats> footprint = {0, 0, 0, 0, 0, kUnseen};
    Float3 color = {};
    int radius_x = 0, radius_y = 0;
    [&] {
      if (!alive) return;
      const Camera camera = world.camera[view];
      const Projection p(gaussian, camera, world);
      if (!(p.point.z >= near && gaussian.inverse_norm > 0 && isfinite(p.determinant))) return;
      const float factor = world.antialiased ? sqrtf(p.sharp_determinant / p.determinant) : 1;
      if (!(opacity * factor >= kLeastAlpha && p.point.finite())) return;
      const float log_opacity = logf(opacity * factor);
      const float sigmas = fminf(kMostSigmas, sqrtf(fmaxf(2 * (log_opacity - kLogLeastAlpha), 0)));
      const float rx = ceilf(sigmas * sqrtf(p.variance_x)),
                  ry = ceilf(sigmas * sqrtf(p.variance_y));
      float x = p.x + camera.cx, y = p.y + camera.cy;
      if (offsets) x += offsets[2 * out], y += offsets[2 * out + 1];
      if (!(rx > 0 && x + rx > 0 && x - rx < world.width && y + ry > 0 && y - ry < world.height)) {
        return;
      }
      if constexpr (kDegree != kPlainColors) {
        const Float3 ray = gaussian.mean - camera.eye;
        const Coefficients<kDegree> own(world.harmonics + row * world.coefficient_floats);
        const Float3 sum = own.color(ray * rsqrtf(dot(ray, ray)));
        if (!sum.finite()) return;
        color = {fmaxf(sum.x, 0), fmaxf(sum.y, 0), fmaxf(sum.z, 0)};
      }
      footprint = {x, y, p.u, p.v, p.w, log_opacity, p.point.z};
      radius_x = fminf(rx, kMostRadius), radius_y = fminf(ry, kMostRadius);
    }();
    store_floats(results.footprints + out * kFootprintFloats, footprint);
    if (results.colors) color.store(results.colors + 3 * out);
    results.radii[2 * out] = radius_x, results.radii[2 * out + 1] = radius_y;
  }
}

void splat_project(Call& call) {
  const World world(call);
  const Results results = {call.output("footprints").as<float>(), call.output("colors").as<float>(),
                           call.output("radii").as<int32_t>()};
  dispatch_degree(call.integer("degree"), [&](auto degree) {
    launch(project_gaussians<degree()>, world.grid(call), call.stream, world,
           call.input("offsets").as<float>(), call.real("near"), results);
  });
}
JAX_EXT_HANDLER(splat_project);

}  // namespace
}  // namespace jax_ext::splats
