// The first box that holds each point. A block stages boxes in shared memory, and each thread tests
// a few points against all of them. With too few points to fill the GPU, several blocks divide the
// boxes.
#include "boxes/box.cuh"

namespace jax_ext::boxes {
namespace {

constexpr int kThreads = 128;
constexpr int kPoints = 2;  // for each thread

template <typename T>
__global__ void __launch_bounds__(kThreads)
    find_holders(const T* points, const T* boxes, int64_t count, int box_count, int share,
                 int32_t* holders) {
  __shared__ __align__(kVectorBytes) Box<T> staged[kThreads];
  const unsigned blocks_each = ceil_div(count, kThreads * kPoints);
  const int64_t element = blockIdx.x / blocks_each;
  const int64_t first = int64_t{blockIdx.x % blocks_each} * kThreads * kPoints + threadIdx.x;
  boxes += element * box_count * kFields;
  T x[kPoints], y[kPoints], z[kPoints];
  int holder[kPoints];
#pragma unroll
  for (int i = 0; i < kPoints; ++i) {
    const T* point = points + (element * count + min(first + i * kThreads, count - 1)) * 3;
    x[i] = point[0], y[i] = point[1], z[i] = point[2], holder[i] = -1;
  }

  // From the last box to the first, so that the first to hold a point has the last word.
  const int lowest = blockIdx.y * share;
  for (int end = lowest + min(share, box_count - lowest); end > lowest; end -= kThreads) {
    const int begin = max(end - kThreads, lowest), own = begin + threadIdx.x;
    __syncthreads();
    if (own < end) staged[threadIdx.x] = Box<T>::read(boxes + int64_t{own} * kFields);
    __syncthreads();
#pragma unroll 4
    for (int index = end - 1; index >= begin; --index) {
      const Box<T> box = staged[index - begin];
#pragma unroll
      for (int i = 0; i < kPoints; ++i) {
        const T dx = x[i] - box.x, dy = y[i] - box.y;
        const bool inside = (abs(box.cos * dx + box.sin * dy) <= box.half_x) &
                            (abs(box.cos * dy - box.sin * dx) <= box.half_y) &
                            (abs(z[i] - box.z) <= box.half_z);
        if (inside) holder[i] = index;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kPoints; ++i) {
    if (first + i * kThreads >= count) continue;
    int32_t* own = holders + element * count + first + i * kThreads;
    if (gridDim.y == 1) {
      *own = holder[i];
    } else if (holder[i] >= 0) {
      atomicMin(reinterpret_cast<unsigned*>(own), holder[i]);
    }
  }
}

void points_in_boxes(Call& call) {
  const Tensor points = call.input("points"), boxes = call.input("boxes");
  const int64_t count = points.dim(-2), blocks = call.batch() * ceil_div(count, kThreads * kPoints);
  const Tensor holders = call.output("holders");
  constexpr int kLeastShare = 32;
  const int box_count = boxes.dim(-2);
  const int share =
      std::max<int>(ceil_div(box_count, ceil_div(4 * multiprocessors(), blocks)), kLeastShare);
  dim3 grid = blocks_for(blocks, 1);
  grid.y = std::max(ceil_div(box_count, share), 1);
  if (grid.y > 1) fill_bytes(holders.data, 0xff, holders.bytes(), call.stream);
  dispatch_wide(points.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(find_holders<T>, {grid, kThreads}, call.stream, points.as<T>(), boxes.as<T>(), count,
           box_count, share, holders.as<int32_t>());
  });
}
JAX_EXT_HANDLER(points_in_boxes);

}  // namespace
}  // namespace jax_ext::boxes
