// The gradients of the projection. A thread sums one Gaussian's over all cameras, so there are no
// atomics, and no gradient for each camera is ever stored.
#include <cub/block/block_reduce.cuh>

#include "splats/projection.cuh"

namespace jax_ext::splats {
namespace {

constexpr int kWarps = kProjectThreads / kWarpSize, kSumThreads = 1024;

// Any of the cotangents and of the results may be null.
struct Operands {
  const int32_t* radii;
  const float *d_footprints, *d_colors;
  float *d_means, *d_quats, *d_scales, *d_opacities, *d_harmonics, *d_offsets;
  float* camera_parts;  // [view, kCameraFloats, block]
};

struct Gradient {
  Float3 mean, scale, rotation[3];
  float log_opacity;
};

// Adds what one footprint's cotangent `d` gives to the Gaussian, and gives the camera's part.
__device__ inline Camera pull_footprint(const World& world, const Camera& camera, const Gaussian& g,
                                        const Footprint& d, Gradient& sum) {
  const Projection p(g, camera, world);
  const float d_log_u = d.u * p.u + d.v * p.v;
  const float d_log_factor = world.antialiased ? d.log_opacity / 2 : 0;
  const float d_determinant = (-d_log_u / 2 - d_log_factor) / p.determinant;
  const float d_variance_x = kBlur * d_determinant;
  const float d_variance_y = (d_log_u / 2 - d.v * p.v - d.w * p.w / 2) * p.w * p.w + d_variance_x;
  const float d_covariance = -d.v * p.u * p.w * p.w;
  const float d_sharp =
      d_determinant + (world.antialiased ? d_log_factor / p.sharp_determinant : 0);
  const Float3 d_normal = p.normal * (2 * d_sharp);
  const Float3 d_mx = p.mx * (2 * d_variance_x) + p.my * d_covariance + cross(p.my, d_normal);
  const Float3 d_my = p.my * (2 * d_variance_y) + p.mx * d_covariance + cross(d_normal, p.mx);

  const Float3 ex = d_mx * p.inverse_z, ey = d_my * p.inverse_z;
  const Float3 d_scaled[3] = {ex * camera.fx, ey * camera.fy, ex * -p.clamped_x - ey * p.clamped_y};
  const float d_clamped_x = -dot(ex, p.axes[2] * g.scale),
              d_clamped_y = -dot(ey, p.axes[2] * g.scale);
  const bool free_x = p.clamped_x == p.x, free_y = p.clamped_y == p.y;
  const float d_x = d.x + (free_x ? d_clamped_x : 0), d_y = d.y + (free_y ? d_clamped_y : 0);

  Camera d_camera = {};
  d_camera.fx = dot(ex, p.axes[0] * g.scale) + d_x * p.point.x * p.inverse_z;
  d_camera.fy = dot(ey, p.axes[1] * g.scale) + d_y * p.point.y * p.inverse_z;
  d_camera.cx = d.x - (free_x ? 0 : d_clamped_x), d_camera.cy = d.y - (free_y ? 0 : d_clamped_y);
  const float d_point[3] = {
      d_x * camera.fx * p.inverse_z, d_y * camera.fy * p.inverse_z,
      d.depth - (d_x * p.x + d_y * p.y + dot(d_mx, p.mx) + dot(d_my, p.my)) * p.inverse_z};
  d_camera.translation = load3(d_point);
  sum.mean += combine(d_camera.translation, camera.rotation);
  sum.log_opacity += d.log_opacity;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Float3 d_axis = d_scaled[i] * g.scale, row = camera.rotation[i];
    sum.scale += d_scaled[i] * p.axes[i];
    sum.rotation[0] += d_axis * row.x, sum.rotation[1] += d_axis * row.y;
    sum.rotation[2] += d_axis * row.z;
    d_camera.rotation[i] = transform(g.rotation, d_axis) + g.mean * d_point[i];
  }
  return d_camera;
}

// Adds to `d_coefficients`, and gives the gradient of `ray`, from the camera to the Gaussian.
template <int kDegree>
__device__ Float3 pull_color(const float* coefficients, Float3 ray, Float3 d,
                             float* d_coefficients) {
  const Coefficients<kDegree> own(coefficients);
  const float inverse_length = rsqrtf(dot(ray, ray));
  const Float3 direction = ray * inverse_length, color = own.color(direction);
  d = {color.x > 0 ? d.x : 0, color.y > 0 ? d.y : 0, color.z > 0 ? d.z : 0};
  Float3 d_direction = {};
  for_each_harmonic<kDegree>(direction, [&](int index, float value, Float3 gradient) {
    (load3(d_coefficients + 3 * index) + d * value).store(d_coefficients + 3 * index);
    d_direction += gradient * dot(d, own[index]);
  });
  return (d_direction - direction * dot(d_direction, direction)) * inverse_length;
}

__device__ inline Vec<float, 4> pull_rotation(const Gaussian& g, const Float3 (&d)[3]) {
  const Float3 twist = {d[2].y - d[1].z, d[0].z - d[2].x, d[1].x - d[0].y};
  const float trace = d[0].x + d[1].y + d[2].z, d_w = dot(twist, g.axis);
  const Float3 d_axis =
      twist * g.w + transform(d, g.axis) + combine(g.axis, d) - g.axis * (2 * trace);
  const float radial = d_w * g.w + dot(d_axis, g.axis), scale = 2 * g.inverse_norm;
  const Float3 rest = (d_axis - g.axis * radial) * scale;
  return {(d_w - g.w * radial) * scale, rest.x, rest.y, rest.z};
}

// Sums the block's parts of one camera's gradient, in a fixed order.
__device__ inline void store_camera_part(const Camera& own, float* parts) {
  __shared__ float of_warps[kCameraFloats][kWarps];
  float values[kCameraFloats];
  memcpy(values, &own, sizeof(Camera));
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCameraFloats; ++i) {
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
      values[i] += __shfl_xor_sync(kFullMask, values[i], mask);
    }
    if (lane_id() == 0) of_warps[i][threadIdx.x / kWarpSize] = values[i];
  }
  __syncthreads();
  if (threadIdx.x >= kCameraFloats) return;
  float sum = 0;
  for (float part : of_warps[threadIdx.x]) sum += part;
  parts[int64_t{threadIdx.x} * gridDim.x + blockIdx.x] = sum;
}

template <int kDegree>
__global__ void __launch_bounds__(kProjectThreads) pull_gaussians(World world, Operands given) {
  // The coefficients' gradient goes through shared memory, so that its writes are coalesced.
  constexpr int kFloats = 3 * harmonics_up_to(kDegree);
  __shared__ float d_coefficients[kProjectThreads][kFloats | 1];
  for (int i = 0; i < kFloats; ++i) d_coefficients[threadIdx.x][i] = 0;

  const int64_t index = global_thread(), row = blockIdx.y * world.gaussians + index;
  const bool present = index < world.gaussians;
  Gaussian gaussian = {};
  Gradient sum = {};
  bool ever_seen = false;
  for (int64_t view = blockIdx.y * world.cameras; view < (blockIdx.y + 1) * world.cameras; ++view) {
    const int64_t out = view * world.gaussians + index;
    Footprint d = {};
    Camera d_camera = {};
    if (present && given.radii[2 * out] > 0) {
      if (!ever_seen) gaussian = world.gaussian(row);
      ever_seen = true;
      const Camera camera = world.camera[view];
      if (given.d_footprints) d = load_footprint(given.d_footprints, out);
      d_camera = pull_footprint(world, camera, gaussian, d, sum);
      if constexpr (kDegree != kPlainColors) {
        if (given.d_colors) {
          const Float3 d_ray = pull_color<kDegree>(
              world.harmonics + row * world.coefficient_floats, gaussian.mean - camera.eye,
              load3(given.d_colors + 3 * out), d_coefficients[threadIdx.x]);
          sum.mean += d_ray, d_camera.eye = d_ray * -1;
        }
      }
    }
    if (present && given.d_offsets) store_floats<2>(given.d_offsets + 2 * out, {d.x, d.y});
    if (given.camera_parts) {
      store_camera_part(d_camera, given.camera_parts + view * kCameraFloats * gridDim.x);
    }
  }

  if (present) {
    if (given.d_means) sum.mean.store(given.d_means + 3 * row);
    if (given.d_scales) sum.scale.store(given.d_scales + 3 * row);
    if (given.d_quats) store_floats(given.d_quats + 4 * row, pull_rotation(gaussian, sum.rotation));
    if (given.d_opacities) {
      given.d_opacities[row] = ever_seen ? sum.log_opacity / world.opacities[row] : 0;
    }
  }
  if (!given.d_harmonics) return;
  __syncwarp();
  const int floats = world.coefficient_floats, first = threadIdx.x - lane_id();
  const int owners = min(world.gaussians - (index - lane_id()), int64_t{kWarpSize});
  float* to = given.d_harmonics + (row - lane_id()) * floats;
  for (int column = lane_id(); column < floats; column += kWarpSize) {
#pragma unroll 8
    for (int owner = 0; owner < owners; ++owner) {
      to[owner * floats + column] = column < kFloats ? d_coefficients[first + owner][column] : 0;
    }
  }
}

// One block for each number of each camera.
__global__ void __launch_bounds__(kSumThreads)
    sum_parts(const float* parts, int count, float* sums) {
  using Sum = cub::BlockReduce<float, kSumThreads>;
  __shared__ Sum::TempStorage storage;
  float sum = 0;
  for (int i = threadIdx.x; i < count; i += kSumThreads) {
    sum += parts[int64_t{blockIdx.x} * count + i];
  }
  sum = Sum(storage).Sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

void splat_project_backward(Call& call) {
  const World world(call);
  const Grid grid = world.grid(call);
  const Tensor d_camera = call.output("d_camera");
  const auto output = [&](const char* name) { return call.output(name).as<float>(); };
  const Operands given = {
      call.input("radii").as<int32_t>(),
      call.input("d_footprints").as<float>(),
      call.input("d_colors").as<float>(),
      output("d_means"),
      output("d_quats"),
      output("d_scales"),
      output("d_opacities"),
      output("d_harmonics"),
      output("d_offsets"),
      d_camera ? call.workspace.take<float>(d_camera.size() * grid.blocks.x) : nullptr};
  dispatch_degree(call.integer("degree"), [&](auto degree) {
    launch(pull_gaussians<degree()>, grid, call.stream, world, given);
  });
  launch(sum_parts, {blocks_for(d_camera.size(), 1), kSumThreads}, call.stream, given.camera_parts,
         grid.blocks.x, d_camera.as<float>());
}
JAX_EXT_HANDLER(splat_project_backward);

}  // namespace
}  // namespace jax_ext::splats
