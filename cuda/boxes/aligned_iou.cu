// The IoU of given pairs and its gradient, a thread for each pair.
#include "boxes/box.cuh"

namespace jax_ext::boxes {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void measure(const T* a, const T* b, int64_t pairs, bool volume, T* iou) {
  const int64_t i = global_thread();
  if (i >= pairs) return;
  iou[i] = Overlap<T>(Box<T>::read(a + i * kFields), Box<T>::read(b + i * kFields), volume).iou();
}

// How much of a face at `place` counts as short of `limit`. A tie is shared.
template <typename T>
__device__ T share(T place, T limit) {
  return place < limit ? 1 : place == limit ? T(0.5) : 0;
}

// The part of a box's side that lies in another box, measured from the side's middle.
template <typename T>
struct Stretch {
  T from, to, weight = 1;

  // Keeps the t for which |middle + t * step| <= limit.
  __device__ void cut(T middle, T step, T limit) {
    if (abs(step) < T(1e-12)) {
      weight *= share(abs(middle), limit);
    } else {
      const T first = (-limit - middle) / step, second = (limit - middle) / step;
      from = max(from, min(first, second)), to = min(to, max(first, second));
    }
  }
  __device__ T length() const { return to > from ? weight * (to - from) : 0; }
  __device__ T moment() const { return to > from ? length() * (to + from) / 2 : 0; }
};

// Writes `scale` times the gradient of the IoU by `box`. As a side moves, the shared area grows by
// what the part of that side within `other` sweeps.
template <typename T>
__device__ void write_gradient(const Box<T>& box, const Box<T>& other, const Overlap<T>& overlap,
                               bool volume, T scale, T* gradient) {
  const Pose<T> at(box, other);
  T lengths[4], turn = 0;  // of the sides that face +x, +y, -x and -y
  T normal_x = at.cos, normal_y = at.sin;
#pragma unroll
  for (int side = 0; side < 4; ++side) {
    const T out = side % 2 ? box.half_y : box.half_x, along = side % 2 ? box.half_x : box.half_y;
    Stretch<T> stretch{-along, along};
    stretch.cut(at.x + out * normal_x, -normal_y, other.half_x);
    stretch.cut(at.y + out * normal_y, normal_x, other.half_y);
    lengths[side] = stretch.length(), turn -= stretch.moment();
    const T last_x = normal_x;
    normal_x = -normal_y, normal_y = last_x;
  }
  const T shared = overlap.area * overlap.height, whole = overlap.both - shared;
  const T by_shared = scale / whole * (overlap.both / whole),
          by_own = -scale / whole * (shared / whole);
  const T by_area = by_shared * overlap.height, by_height = volume ? by_shared * overlap.area : 0;
  const T rise = box.z - other.z, height = volume ? 2 * box.half_z : 1;
  const T top = share(box.half_z + rise, other.half_z),
          bottom = share(box.half_z - rise, other.half_z);
  const T forward = lengths[0] - lengths[2], left = lengths[1] - lengths[3];
  gradient[0] = by_area * (box.cos * forward - box.sin * left);
  gradient[1] = by_area * (box.sin * forward + box.cos * left);
  gradient[2] = by_height * (top - bottom);
  gradient[3] = by_area * (lengths[0] + lengths[2]) / 2 + by_own * 2 * box.half_y * height;
  gradient[4] = by_area * (lengths[1] + lengths[3]) / 2 + by_own * 2 * box.half_x * height;
  gradient[5] = volume ? by_height * (top + bottom) / 2 + by_own * box.area() : 0;
  gradient[6] = by_area * turn;
}

// `d_a` or `d_b` may be null.
template <typename T>
__global__ void differentiate(const T* a, const T* b, const T* d_iou, int64_t pairs, bool volume,
                              T* d_a, T* d_b) {
  const int64_t i = global_thread();
  if (i >= pairs) return;
  const Box<T> first = Box<T>::read(a + i * kFields), second = Box<T>::read(b + i * kFields);
  const Overlap<T> overlap(first, second, volume);
  const auto write = [&](const Box<T>& box, const Box<T>& other, T* gradient) {
    if (overlap.iou() > 0) return write_gradient(box, other, overlap, volume, d_iou[i], gradient);
    for (int field = 0; field < kFields; ++field) gradient[field] = 0;
  };
  if (d_a) write(first, second, d_a + i * kFields);
  if (d_b) write(second, first, d_b + i * kFields);
}

void aligned_iou(Call& call) {
  const Tensor iou = call.output("iou");
  dispatch_wide(iou.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(measure<T>, {blocks_for(iou.size(), kThreads), kThreads}, call.stream,
           call.input("a").as<T>(), call.input("b").as<T>(), iou.size(), call.flag("volume"),
           iou.as<T>());
  });
}
JAX_EXT_HANDLER(aligned_iou);

void aligned_iou_backward(Call& call) {
  const Tensor d_iou = call.input("d_iou");
  dispatch_wide(d_iou.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(differentiate<T>, {blocks_for(d_iou.size(), kThreads), kThreads}, call.stream,
           call.input("a").as<T>(), call.input("b").as<T>(), d_iou.as<T>(), d_iou.size(),
           call.flag("volume"), call.output("d_a").as<T>(), call.output("d_b").as<T>());
  });
}
JAX_EXT_HANDLER(aligned_iou_backward);

}  // namespace
}  // namespace jax_ext::boxes
