// From a Gaussian in the world to its footprint. jax_ext/splats/_project.py has the same steps.
#pragma once

#include "splats/harmonics.cuh"

namespace jax_ext::splats {

constexpr int kProjectThreads = 128;
constexpr float kBlur = 0.3f;     // added to the diagonal of the 2D covariance
constexpr float kMargin = 0.15f;  // of the image's size, beyond which the Jacobian is clamped

// The layout of the operand "camera", and of its gradient.
struct Camera {
  Float3 rotation[3], translation, eye;
  float fx, fy, cx, cy;
};
constexpr int kCameraFloats = sizeof(Camera) / sizeof(float);

struct Gaussian {
  Float3 mean, scale;
  float w;  // with `axis`, the unit quaternion
  Float3 axis;
  float inverse_norm;
  Float3 rotation[3];
};

// The Gaussians of a batch element are shared by its `cameras`, which are the call's rows.
struct World {
  const float *means, *quats, *scales, *opacities, *harmonics;
  const Camera* camera;
  int64_t gaussians, cameras;
  int coefficient_floats, width, height;
  bool antialiased;

  explicit World(const Call& call)
      : means(call.input("means").as<float>()),
        quats(call.input("quats").as<float>()),
        scales(call.input("scales").as<float>()),
        opacities(call.input("opacities").as<float>()),
        harmonics(call.input("harmonics").as<float>()),
        camera(call.input("camera").as<Camera>()),
        gaussians(call.input("opacities").dim(-1)),
        cameras(call.rows()),
        coefficient_floats(harmonics ? 3 * call.input("harmonics").dim(-2) : 0),
        width(call.integer("width")),
        height(call.integer("height")),
        antialiased(call.flag("antialiased")) {}

  Grid grid(const Call& call) const {
    return {for_each_element(call, blocks_for(gaussians, kProjectThreads)), kProjectThreads};
  }

  __device__ Gaussian gaussian(int64_t row) const {
    Gaussian g = {load3(means + 3 * row), load3(scales + 3 * row)};
    const auto q = load_floats<4>(quats + 4 * row);
    g.inverse_norm = rsqrtf(q[0] * q[0] + q[1] * q[1] + q[2] * q[2] + q[3] * q[3]);
    g.w = q[0] * g.inverse_norm, g.axis = load3(&q[1]) * g.inverse_norm;
    const float w = g.w, x = g.axis.x, y = g.axis.y, z = g.axis.z;
    g.rotation[0] = {1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)};
    g.rotation[1] = {2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)};
    g.rotation[2] = {2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)};
    return g;
  }
};

// The row vector `a` times a matrix of `rows`.
__device__ inline Float3 combine(Float3 a, const Float3 (&rows)[3]) {
  return rows[0] * a.x + rows[1] * a.y + rows[2] * a.z;
}

// A matrix of `rows` times the column vector `a`.
__device__ inline Float3 transform(const Float3 (&rows)[3], Float3 a) {
  return {dot(rows[0], a), dot(rows[1], a), dot(rows[2], a)};
}

// The 2D covariance is M M', where M has the rows `mx` and `my`.
struct Projection {
  Float3 point, axes[3];  // in the camera's frame; the axes are not yet scaled
  float inverse_z, x, y;  // from the principal point, in pixels
  float clamped_x, clamped_y;
  Float3 mx, my, normal;
  float variance_x, variance_y, sharp_determinant, determinant, u, v, w;

  __device__ Projection(const Gaussian& g, const Camera& camera, const World& world) {
    point = transform(camera.rotation, g.mean) + camera.translation;
    for (int i = 0; i < 3; ++i) axes[i] = combine(camera.rotation[i], g.rotation);
    inverse_z = 1 / point.z;
    x = camera.fx * point.x * inverse_z, y = camera.fy * point.y * inverse_z;
    const auto clamp = [](float value, float centre, int size) {
      return fminf(fmaxf(value, -kMargin * size - centre), (1 + kMargin) * size - centre);
    };
    clamped_x = clamp(x, camera.cx, world.width), clamped_y = clamp(y, camera.cy, world.height);
    mx = (axes[0] * camera.fx - axes[2] * clamped_x) * g.scale * inverse_z;
    my = (axes[1] * camera.fy - axes[2] * clamped_y) * g.scale * inverse_z;
    normal = cross(mx, my);
    variance_x = dot(mx, mx) + kBlur, variance_y = dot(my, my) + kBlur;
    sharp_determinant = dot(normal, normal);
    determinant = sharp_determinant + kBlur * (variance_x + variance_y - kBlur);
    w = rsqrtf(variance_y);
    const float scale = w * rsqrtf(determinant);
    u = variance_y * scale, v = -dot(mx, my) * scale;
  }
};

}  // namespace jax_ext::splats
