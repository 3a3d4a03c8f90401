// Marching rays through an occupancy grid, in three stages: count each ray's samples, find each
// ray's offset with a prefix sum, and walk the rays again to write the samples. One warp walks one
// ray, so its stores are coalesced.
#include <cub/block/block_scan.cuh>

#include "common/dtypes.cuh"
#include "rays/march_ray.cuh"

namespace jax_ext::rays {
namespace {

constexpr int kThreads = 128;
constexpr int kRaysPerBlock = kThreads / kWarpSize;
constexpr int kGroup = 512;  // rays whose samples are totalled together

struct Sizes {
  int64_t marches;
  unsigned marches_per_grid;
  int rays, capacity;  // of each march

  __host__ __device__ unsigned groups() const { return ceil_div(unsigned(rays), kGroup); }
};

struct Runs {
  int32_t* starts;
  int32_t* counts;
  bool* fits;
  int32_t* dropped;
  unsigned long long* group_totals;
};

// Any of the results may be null.
template <typename P>
struct Samples {
  P* ts;
  P* deltas;
  int32_t* ray_ids;
  bool* valid;
  P* positions;
  P* directions;

  __device__ void put(int64_t at, Step<P> step, int ray, const P* position,
                      const P* direction) const {
    if (ts) ts[at] = step.middle;
    if (deltas) deltas[at] = step.width;
    if (ray_ids) ray_ids[at] = ray;
    if (valid) valid[at] = ray >= 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (positions) positions[at * 3 + axis] = position[axis];
      if (directions) directions[at * 3 + axis] = direction[axis];
    }
  }
};

// Which march a block works on, and which of that march's `per_march` blocks it is.
struct Place {
  int64_t march;
  unsigned block;
  __device__ explicit Place(unsigned per_march)
      : march(blockIdx.x / per_march), block(blockIdx.x % per_march) {}
};

// A warp for each brick. This first kernel also clears the totals.
__global__ void find_bricks(Grids grids, int64_t bricks, unsigned long long* totals,
                            int64_t total_count) {
  for (int64_t i = global_thread(); i < total_count; i += int64_t{gridDim.x} * kThreads) {
    totals[i] = 0;
  }
  const int64_t brick = global_thread() / kWarpSize;
  if (brick >= bricks) return;
  int64_t level = brick;  // counted through all grids
  int low[3];
  for (int axis = 2; axis >= 0; --axis) {
    low[axis] = level % grids.bricks_along(axis) * kBrick;
    level /= grids.bricks_along(axis);
  }
  bool any = false;
  for (int line = lane_id(); line < kBrick * kBrick; line += kWarpSize) {
    const int x = low[0] + line / kBrick, y = low[1] + line % kBrick;
    if (x >= grids.size[0] || y >= grids.size[1]) continue;
    const uint8_t* cells =
        grids.cells + ((level * grids.size[0] + x) * grids.size[1] + y) * grids.size[2] + low[2];
    if (grids.size[2] % kBrick == 0 && is_aligned<uint64_t>(grids.cells)) {
      any |= *reinterpret_cast<const uint64_t*>(cells) != 0;
    } else {
      for (int z = 0; z < min(kBrick, grids.size[2] - low[2]); ++z) any |= cells[z];
    }
  }
  any = __any_sync(kFullMask, any);
  if (lane_id() == 0) grids.bricks[brick] = any;
}

template <typename P>
__global__ void __launch_bounds__(kThreads)
    count_samples(Sizes sizes, Grids grids, Courses<P> courses, Runs runs) {
  const Place place(ceil_div(unsigned(sizes.rays), kRaysPerBlock));
  const unsigned id = place.block * kRaysPerBlock + threadIdx.x / kWarpSize;
  if (id >= sizes.rays) return;
  const int64_t ray = place.march * sizes.rays + id;
  int count = 0;
  Ray<P>(courses, place.march, ray)
      .walk(grids.at(unsigned(place.march) / sizes.marches_per_grid), [&](int, unsigned kept) {
        count += __popc(kept);
        return true;
      });
  if (lane_id() != 0) return;
  runs.counts[ray] = count;
  if (count) atomicAdd(runs.group_totals + place.march * sizes.groups() + id / kGroup, count);
}

// A block for each group turns its counts into runs, cut at the capacity.
__global__ void __launch_bounds__(kGroup) place_rays(Sizes sizes, Runs runs) {
  using Scan = cub::BlockScan<int64_t, kGroup>;
  __shared__ Scan::TempStorage storage[2];
  const Place place(sizes.groups());
  int64_t part = 0, before_group, start;
  for (unsigned group = threadIdx.x; group < place.block; group += kGroup) {
    part += runs.group_totals[place.march * sizes.groups() + group];
  }
  Scan(storage[0]).ExclusiveSum(part, part, before_group);

  const unsigned id = place.block * kGroup + threadIdx.x;
  const int64_t ray = place.march * sizes.rays + id, capacity = sizes.capacity;
  const int64_t count = id < sizes.rays ? runs.counts[ray] : 0;
  Scan(storage[1]).ExclusiveSum(count, start);
  if (id >= sizes.rays) return;
  start += before_group;
  const int64_t stored = min(start + count, capacity) - min(start, capacity);
  runs.starts[ray] = min(start, capacity);
  runs.counts[ray] = stored;
  runs.fits[ray] = stored == count;
  if (id == sizes.rays - 1) {
    runs.dropped[place.march] = min(max(start + count - capacity, int64_t{0}), int64_t{INT_MAX});
  }
}

template <typename P>
__global__ void __launch_bounds__(kThreads)
    write_samples(Sizes sizes, Grids grids, Courses<P> courses, Runs runs, const P* origins,
                  const P* directions, Samples<P> samples) {
  const Place place(ceil_div(unsigned(sizes.rays), kRaysPerBlock));
  const unsigned id = place.block * kRaysPerBlock + threadIdx.x / kWarpSize;
  if (id >= sizes.rays) return;
  const int64_t ray = place.march * sizes.rays + id;
  int left = runs.counts[ray];
  if (left == 0) return;
  int64_t next = place.march * sizes.capacity + runs.starts[ray];
  P origin[3], direction[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    origin[axis] = origins[ray * 3 + axis];
    direction[axis] = directions[ray * 3 + axis];
  }
  const Ray<P> course(courses, place.march, ray);
  const Grids grid = grids.at(unsigned(place.march) / sizes.marches_per_grid);
  course.walk(grid, [&](int first, unsigned kept) {
    const int rank = __popc(kept & ((1u << lane_id()) - 1));
    if (kept >> lane_id() & 1 && rank < left) {
      const Step<P> step = course.step(first + lane_id());
      P position[3];
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        position[axis] = origin[axis] + step.middle * direction[axis];
      }
      samples.put(next + rank, step, id, position, direction);
    }
    next += __popc(kept);
    left -= __popc(kept);
    return left > 0;
  });
}

// Padding repeats the first sample, or else looks along z from `centres`.
template <typename P>
__global__ void write_padding(Sizes sizes, Runs runs, const P* centres, Samples<P> samples) {
  const Place place(ceil_div(unsigned(sizes.capacity), kGroup));
  const int64_t last_ray = (place.march + 1) * sizes.rays - 1, base = place.march * sizes.capacity;
  const unsigned used = runs.starts[last_ray] + runs.counts[last_ray];
  const unsigned end = min((place.block + 1) * kGroup, unsigned(sizes.capacity));
  if (end <= used) return;
  P position[3], direction[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    position[axis] = used && samples.positions ? samples.positions[base * 3 + axis]
                                               : centres[place.march * 3 + axis];
    direction[axis] = used && samples.directions ? samples.directions[base * 3 + axis] : axis == 2;
  }
  for (unsigned at = place.block * kGroup + threadIdx.x; at < end; at += kThreads) {
    if (at >= used) samples.put(base + at, {0, 0}, -1, position, direction);
  }
}

template <typename P>
void march_as(Call& call) {
  const auto in = [&](const char* name) { return call.input(name).as<P>(); };
  const auto out = [&](const char* name) { return call.output(name).as<P>(); };
  const Tensor mask = call.input("mask");
  const Sizes sizes = {call.batch() * call.rows(), unsigned(call.rows()),
                       int(call.input("steps").dim(-1)), int(call.integer("capacity"))};
  Grids grids = {mask.as<uint8_t>(),
                 nullptr,
                 int(mask.dim(-4)),
                 {int(mask.dim(-3)), int(mask.dim(-2)), int(mask.dim(-1))}};
  const int64_t bricks = call.batch() * grids.brick_count(),
                groups = sizes.marches * sizes.groups();
  grids.bricks = call.workspace.take<uint8_t>(bricks);
  const Courses<P> courses = {in("grid_origins"),
                              in("grid_directions"),
                              in("start"),
                              in("even_steps"),
                              call.input("steps").as<int32_t>(),
                              in("step_size"),
                              in("cone_angle")};
  const Runs runs = {call.output("starts").as<int32_t>(), call.output("counts").as<int32_t>(),
                     call.output("fits").as<bool>(), call.output("dropped").as<int32_t>(),
                     call.workspace.take<unsigned long long>(groups)};
  const Samples<P> samples = {out("ts"),
                              out("deltas"),
                              call.output("ray_ids").as<int32_t>(),
                              call.output("valid").as<bool>(),
                              out("positions"),
                              out("sample_directions")};

  const auto each_march = [&](int64_t items, int per_block) {
    return Grid{blocks_for(sizes.marches * ceil_div(items, per_block), 1), kThreads};
  };
  launch(find_bricks, {blocks_for(bricks * kWarpSize, kThreads), kThreads}, call.stream, grids,
         bricks, runs.group_totals, groups);
  launch(count_samples<P>, each_march(sizes.rays, kRaysPerBlock), call.stream, sizes, grids,
         courses, runs);
  launch(place_rays, {blocks_for(groups, 1), kGroup}, call.stream, sizes, runs);
  launch(write_samples<P>, each_march(sizes.rays, kRaysPerBlock), call.stream, sizes, grids,
         courses, runs, in("origins"), in("directions"), samples);
  launch(write_padding<P>, each_march(sizes.capacity, kGroup), call.stream, sizes, runs,
         in("centre"), samples);
}

void march(Call& call) {
  call.input("origins").dtype == DType::kF64 ? march_as<double>(call) : march_as<float>(call);
}

JAX_EXT_HANDLER(march);

}  // namespace
}  // namespace jax_ext::rays
