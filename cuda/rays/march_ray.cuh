// One ray's steps through an occupancy grid.
//
// To skip empty space, the grid is summarised in bricks of kBrick^3 cells. A march is one call of
// `rays.march`; under vmap there are several.
#pragma once

#include "common/launch.cuh"

namespace jax_ext::rays {

constexpr int kBrick = 8;                 // cells along each side of a brick
constexpr int kFewSteps = 6 * kWarpSize;  // of a ray, which cost less to test than its bricks

// A batch of grids. A brick's byte says whether any of its cells is occupied.
struct Grids {
  const uint8_t* cells;
  uint8_t* bricks;
  int levels;
  int size[3];

  __host__ __device__ int bricks_along(int axis) const { return ceil_div(size[axis], kBrick); }
  __host__ __device__ int64_t cell_count() const {
    return int64_t{levels} * size[0] * size[1] * size[2];
  }
  __host__ __device__ int brick_count() const {
    return levels * bricks_along(0) * bricks_along(1) * bricks_along(2);
  }
  __device__ Grids at(int64_t grid) const {
    Grids one = *this;
    one.cells += grid * cell_count();
    one.bricks += grid * brick_count();
    return one;
  }

  // Coordinates here run from -1 to 1 across level 0; `reach` is the largest in magnitude.
  template <typename P>
  __device__ int level_of(P reach) const {
    int level = 0;
    for (P bound = 1; level < levels - 1 && reach > bound; bound *= 2) ++level;
    return level;
  }

  template <typename P>
  __device__ int cell_of(P coordinate, int level, int axis) const {
    const P half = P(0.5) * size[axis];
    const P shrink = __int_as_float((127 - level) << 23);  // 2**-level
    return min(static_cast<int>(fmin(fmax(coordinate * shrink * half + half, P(0)), 2 * half)),
               size[axis] - 1);
  }

  template <typename P>
  __device__ bool occupied(const P (&p)[3]) const {
    const int level = level_of(fmax(fmax(fabs(p[0]), fabs(p[1])), fabs(p[2])));
    int index = level;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) index = index * size[axis] + cell_of(p[axis], level, axis);
    return cells[index];
  }

  // False only if no point of the box with corners `a` and `b` is occupied.
  template <typename P>
  __device__ bool may_be_occupied(const P (&a)[3], const P (&b)[3]) const {
    constexpr int kMostBricks = 32;  // beyond this, testing the steps themselves is cheaper
    P nearest = 0, farthest = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      nearest = fmax(nearest, fmax(fmin(a[axis], b[axis]), -fmax(a[axis], b[axis])));
      farthest = fmax(farthest, fmax(fabs(a[axis]), fabs(b[axis])));
    }
    bool any = false;
    for (int level = level_of(nearest), last = level_of(farthest); level <= last; ++level) {
      int low[3], high[3], count = 1;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        low[axis] = unsigned(cell_of(fmin(a[axis], b[axis]), level, axis)) / kBrick;
        high[axis] = unsigned(cell_of(fmax(a[axis], b[axis]), level, axis)) / kBrick;
        count *= high[axis] - low[axis] + 1;
      }
      if (count > kMostBricks) return true;
#pragma unroll 1
      for (int x = low[0]; x <= high[0]; ++x) {
#pragma unroll 1
        for (int y = low[1]; y <= high[1]; ++y) {
          const int line = ((level * bricks_along(0) + x) * bricks_along(1) + y) * bricks_along(2);
#pragma unroll 1
          for (int z = low[2]; z <= high[2]; ++z) any |= bricks[line + z];
        }
      }
    }
    return any;
  }
};

// The operands that describe the rays of a batch of marches. See `_schedule` in _march.py.
template <typename P>
struct Courses {
  const P* origins;  // these two in the grid's coordinates
  const P* directions;
  const P* start;
  const P* even_steps;  // null without a cone
  const int32_t* steps;
  const P* step_size;  // these two have one value for each march
  const P* cone_angle;
};

template <typename P>
struct Step {
  P middle, width;
};

template <typename P>
struct Ray {
  P origin[3], direction[3];
  P start, step_size;
  P even_steps = INFINITY, cone_angle = 0, growth = 0;
  int steps;

  __device__ Ray(const Courses<P>& courses, int64_t march, int64_t ray)
      : start(courses.start[ray]), step_size(courses.step_size[march]), steps(courses.steps[ray]) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      origin[axis] = courses.origins[ray * 3 + axis];
      direction[axis] = courses.directions[ray * 3 + axis];
    }
    if (courses.even_steps) {
      even_steps = courses.even_steps[ray];
      cone_angle = courses.cone_angle[march];
      growth = log1p(cone_angle);
    }
  }

  __device__ Step<P> step(int index) const {
    const P k = index;
    if (k < even_steps) return {start + (k + P(0.5)) * step_size, step_size};
    const P edge = (start + even_steps * step_size) * exp((k - even_steps) * growth);
    return {edge * (1 + cone_angle / 2), edge * cone_angle};
  }

  __device__ void locate(int index, P (&p)[3]) const {
    const P t = step(index).middle;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) p[axis] = origin[axis] + t * direction[axis];
  }

  // The whole warp calls `visit(first, kept)` for runs of 32 steps in order, with a bit for each
  // step that is kept, until it returns false. First each lane rules out one run by its bricks.
  // Rounding is monotonic, so the box around a run's ends holds all of its steps.
  template <typename Visit>
  __device__ void walk(const Grids& grid, Visit visit) const {
    for (int base = 0; base < steps; base += kWarpSize * kWarpSize) {
      const int own = base + lane_id() * kWarpSize;
      P a[3], b[3];
      bool is_kept = own < steps;
      if (steps > kFewSteps) {
        locate(own, a);
        locate(min(own + kWarpSize, steps) - 1, b);
        is_kept = is_kept && grid.may_be_occupied(a, b);
      }
      unsigned runs = __ballot_sync(kFullMask, is_kept);
      for (; runs; runs &= runs - 1) {
        const int first = base + (__ffs(runs) - 1) * kWarpSize;
        locate(first + lane_id(), a);
        const unsigned kept =
            __ballot_sync(kFullMask, first + lane_id() < steps && grid.occupied(a));
        if (kept && !visit(first, kept)) return;
      }
    }
  }
};

}  // namespace jax_ext::rays
