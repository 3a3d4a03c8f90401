// The curve runs through a grid. A grid over the bounding box would put a whole cloud in one cell
// if a single point lay far away. So each axis gets a ruler, whose marks are a sorted sample of the
// cloud. It keeps lengths as they are, except that it shortens a gap that is far above the median.
#include "points/sorted.cuh"

#include "common/sort.h"
#include "points/curves.cuh"

namespace jax_ext::points {
namespace {

constexpr int kThreads = 256;
constexpr int kMostMarks = 256;
constexpr float kLongestGap = 128;  // in medians
constexpr int kBlockSortBits = 11;  // one block sorts a cloud of up to 2^11 points

template <typename T>
struct Mark {
  T coordinate;  // infinite for a sample that is padding
  float place;   // from 0 to 1 on the longest axis
};

template <typename T>
struct Rulers {
  Mark<T>* marks;  // [clouds, 3, size]
  int size;        // a power of two
};

// One block of `3 * rulers.size` threads for each cloud.
template <typename T>
__global__ void __launch_bounds__(3 * kMostMarks) make_rulers(Clouds<T> clouds, Rulers<T> rulers) {
  __shared__ T samples[3][kMostMarks], sorted[3][kMostMarks];
  __shared__ float gaps[3][kMostMarks], lengths[3];
  const int size = rulers.size, axis = threadIdx.x / size, i = threadIdx.x % size;

  // One sample from each stretch of rows, at an irregular place, since sensors write in patterns.
  const uint32_t stretch = clouds.size / size;
  const int row = i * clouds.size / size + __umulhi(i * 0x9e3779b9u, stretch);
  const T sample = samples[axis][i] = clouds.point(blockIdx.x, row)[axis];
  __syncthreads();
  int rank = 0;
#pragma unroll 8
  for (int j = 0; j < size; ++j)
    rank += j < i ? samples[axis][j] <= sample : samples[axis][j] < sample;
  sorted[axis][rank] = sample;
  __syncthreads();

  const T coordinate = sorted[axis][i];
  const float gap = i > 0 && isfinite(coordinate) ? coordinate - sorted[axis][i - 1] : 0;
  // The median of the gaps that are not 0, over all axes, rounded down to a power of two.
  const int half = __syncthreads_count(gap > 0) / 2;
  uint32_t median = 0;
  for (uint32_t bit = 1u << 30; bit >= 1u << 23; bit /= 2) {
    if (__syncthreads_count(__float_as_uint(gap) >= (median | bit)) > half) median |= bit;
  }
  gaps[axis][i] = gap > 0 ? fminf(gap / __uint_as_float(median), kLongestGap) : 0;
  __syncthreads();
  float place = 0;
#pragma unroll 8
  for (int j = 0; j <= i; ++j) place += gaps[axis][j];
  if (i == size - 1) lengths[axis] = place;
  __syncthreads();
  place /= fmaxf(fmaxf(lengths[0], lengths[1]), fmaxf(lengths[2], 1));
  rulers.marks[global_thread()] = {coordinate, place};
}

template <typename T>
__device__ float place_on(const Mark<T>* marks, int size, T x) {
  int i = 0;
  for (int step = size / 2; step > 0; step /= 2) i += marks[i + step].coordinate <= x ? step : 0;
  const Mark<T> a = marks[i], b = marks[min(i + 1, size - 1)];
  const float part = __fdividef(x - a.coordinate, b.coordinate - a.coordinate);
  return a.place + fminf(fmaxf(part, 0), 1) * (b.place - a.place);  // NaN counts as 0
}

// From the top, a key holds the cloud, a flag for padding, the id and the place along the curve.
struct KeyBits {
  int cloud, id, axis;
  __host__ __device__ int within_cloud() const { return 1 + id + 3 * axis; }
};

template <typename T>
__global__ void make_keys(Clouds<T> clouds, Rulers<T> rulers, KeyBits bits, uint64_t* keys,
                          int* rows) {
  const int64_t at = global_thread();
  if (at >= clouds.count * clouds.size) return;
  const int64_t cloud = static_cast<int>(at) / static_cast<int>(clouds.size);
  const int row = at - cloud * clouds.size;
  const Point<T> p = clouds.point(cloud, row);
  uint64_t key = uint64_t{1} << (bits.within_cloud() - 1);
  if (p.index != kNoIndex) {
    uint32_t cell[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const Mark<T>* marks = rulers.marks + (cloud * 3 + axis) * rulers.size;
      const float place = bits.axis ? place_on(marks, rulers.size, p[axis]) : 0;
      cell[axis] = min(static_cast<uint32_t>(place * (1 << bits.axis)), (1u << bits.axis) - 1);
    }
    const uint64_t id = clouds.id(at) & ((1u << bits.id) - 1);
    key = id << 3 * bits.axis | hilbert_code(cell, bits.axis);
  }
  keys[at] = bits.cloud ? key | static_cast<uint64_t>(cloud) << bits.within_cloud() : key;
  rows[at] = row;
}

// A bitonic sort by one block for each cloud, which has a thread for every two keys.
__global__ void __launch_bounds__(1024) sort_in_block(const uint64_t* keys, int size, int* order) {
  __shared__ uint64_t items[1 << kBlockSortBits];
  const int64_t first = static_cast<int64_t>(blockIdx.x) * size;
  const int padded = 2 * blockDim.x, t = threadIdx.x;
  for (int i = t; i < padded; i += blockDim.x) {
    items[i] = i < size ? keys[first + i] << kBlockSortBits | i : ~uint64_t{0};
  }
  __syncthreads();
  for (int run = 2; run <= padded; run *= 2) {
    for (int step = run / 2; step > 0; step /= 2) {
      const int i = 2 * t - (t & (step - 1));
      const uint64_t a = items[i], b = items[i + step];
      if ((a > b) == !(i & run)) items[i] = b, items[i + step] = a;
      // Steps of up to 32 stay within the 64 keys of a warp.
      const int next = step > 1 ? step / 2 : run;
      max(step, next) > kWarpSize ? __syncthreads() : __syncwarp();
    }
  }
  __syncthreads();
  for (int i = t; i < size; i += blockDim.x) order[first + i] = items[i] % (1 << kBlockSortBits);
}

template <typename T>
__global__ void rearrange(Clouds<T> clouds, const int* order, SortedClouds<T> sorted) {
  const int64_t at = global_thread(), cloud = at / sorted.stride, i = at % sorted.stride;
  if (cloud >= clouds.count) return;
  const int64_t first = cloud * clouds.size;
  const Point<T> p = i < clouds.size ? clouds.point(cloud, order[first + i]) : Point<T>::padding();
  sorted.points[at] = p;
  if (sorted.ids) sorted.ids[at] = p.index == kNoIndex ? -1 : clouds.ids[first + p.index];
}

}  // namespace

template <typename T>
SortedClouds<T> sort_clouds(Call& call, const Clouds<T>& clouds, int id_bits) {
  const int64_t total = clouds.count * clouds.size;
  const int64_t stride = ceil_div(clouds.size, kWarpSize) * kWarpSize;
  const SortedClouds<T> sorted = {
      call.workspace.take<Point<T>>(clouds.count * stride),
      id_bits ? call.workspace.take<int>(clouds.count * stride) : nullptr, stride};

  const int size_bits = bits_for(clouds.size - 1);
  const bool in_block = size_bits <= kBlockSortBits;
  KeyBits bits = {in_block || clouds.count == 1 ? 0 : bits_for(clouds.count - 1), id_bits, 0};
  if (clouds.size > 2 * kWarpSize) {
    // A surface has about a point to a cell at half of `size_bits`. The rest is for uneven density.
    const int room = 63 - id_bits - (in_block ? kBlockSortBits : bits.cloud);
    bits.axis = std::min(size_bits / 2 + 6, room / 3);
  }

  Workspace scratch = call.workspace;
  Rulers<T> rulers = {nullptr, clouds.size > 1 << 14 ? kMostMarks : 2 * kWarpSize};
  if (bits.axis) {
    rulers.marks = scratch.take<Mark<T>>(clouds.count * 3 * rulers.size);
    launch(make_rulers<T>, {blocks_for(clouds.count, 1), 3u * rulers.size}, call.stream, clouds,
           rulers);
  }
  auto* keys = scratch.take<uint64_t>(total);
  int *rows = scratch.take<int>(total), *order = scratch.take<int>(total);
  launch(make_keys<T>, {blocks_for(total, kThreads), kThreads}, call.stream, clouds, rulers, bits,
         keys, rows);
  if (in_block) {
    const unsigned threads = std::max(kWarpSize, 1 << (size_bits - 1));
    launch(sort_in_block, {blocks_for(clouds.count, 1), threads}, call.stream, keys, clouds.size,
           order);
  } else {
    auto* sorted_keys = scratch.take<uint64_t>(total);
    sort_pairs(keys, sorted_keys, rows, order, total, bits.cloud + bits.within_cloud(), scratch,
               call.stream);
  }
  launch(rearrange<T>, {blocks_for(clouds.count * stride, kThreads), kThreads}, call.stream, clouds,
         order, sorted);
  return sorted;
}

template SortedClouds<float> sort_clouds(Call&, const Clouds<float>&, int);
template SortedClouds<double> sort_clouds(Call&, const Clouds<double>&, int);

}  // namespace jax_ext::points
