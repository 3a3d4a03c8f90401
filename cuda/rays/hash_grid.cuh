// How the threads of the hash encoding find their rows of the table.
//
// Two neighbouring lanes share a point and a level, and take the cell's low and high side in x. The
// hash leaves x unscrambled, so their rows mostly lie in one 32-byte sector, and the memory system
// sees one request for the two. Blocks go through the levels a few at a time, which keeps the rows
// in use within L2.
#pragma once

#include <cmath>
#include <cstdlib>

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext::hash_grid {

constexpr int kThreads = 256;
constexpr int kMaxLevels = 256;
constexpr int kMaxTerms = 3;

inline int tune(const char* name, int value) {
  const char* s = getenv(name);
  return s ? atoi(s) : value;
}  // TUNE

// A slot is as many features of one level as a thread moves at once.
struct Layout {
  int64_t points;  // for each table of the batch
  unsigned rows;
  int levels, features;
  int slots_per_level;
  int group_bits;  // a block works on 2**group_bits slots
  int points_per_thread;
  unsigned blocks_per_table;
  int largest_dense;  // resolution
  int terms;
  int derivatives[kMaxTerms];  // for each term, a bit for each axis that it is differentiated along
  int resolutions[kMaxLevels];

  __host__ __device__ int width() const { return levels * features; }
  __host__ __device__ int pairs_per_slot() const { return kThreads / 2 >> group_bits; }
};

// Calls `fn(dimensions, features per slot)`, both as integral constants.
template <typename Fn>
void dispatch_shape(int64_t dimensions, int64_t features, Fn&& fn) {
  const auto with = [&](auto d) {
    if (tune("HV", 0)) return fn(d, std::integral_constant<int, 1>{});  // TUNE
    if (features % 4 == 0) return fn(d, std::integral_constant<int, 4>{});
    if (features % 2 == 0) return fn(d, std::integral_constant<int, 2>{});
    fn(d, std::integral_constant<int, 1>{});
  };
  dimensions == 2 ? with(std::integral_constant<int, 2>{}) : with(std::integral_constant<int, 3>{});
}

inline Layout make_layout(const Call& call, const Tensor& table, int slot_width, int group_width,
                          int points_per_thread) {
  const auto resolutions = call.integers("resolutions"), derivatives = call.integers("derivatives");
  require(resolutions.size() <= kMaxLevels && derivatives.size() <= kMaxTerms, "too many levels");
  Layout layout = {};
  layout.points = call.rows();
  layout.rows = table.dim(-2);
  layout.levels = table.dim(-3);
  layout.features = table.dim(-1);
  layout.slots_per_level = layout.features / slot_width;
  while ((slot_width << layout.group_bits) < std::min(group_width, layout.width())) {
    ++layout.group_bits;
  }
  layout.points_per_thread = points_per_thread;
  layout.blocks_per_table =
      blocks_for(layout.points, layout.pairs_per_slot() * points_per_thread).x;
  layout.terms = derivatives.size();
  std::copy(derivatives.begin(), derivatives.end(), layout.derivatives);
  std::copy(resolutions.begin(), resolutions.end(), layout.resolutions);
  for (const int resolution : resolutions) {
    if (std::pow(resolution + 1.0, call.input("positions").dim(-1)) < layout.rows + 0.5) {
      layout.largest_dense = std::max(layout.largest_dense, resolution);
    }
  }
  return layout;
}

inline Grid grid_for(const Layout& layout, int64_t tables) {
  dim3 blocks = blocks_for(tables * layout.blocks_per_table, 1);
  blocks.y = ceil_div(layout.levels * layout.slots_per_level, 1 << layout.group_bits);
  return {blocks, kThreads};
}

// What one thread works on.
template <int V>
struct Slot {
  int side;  // in x: 0 or 1
  int pair;  // among those of the block that have this slot
  bool exists;
  int resolution;
  int column;            // of the encoding
  int64_t table_offset;  // of row 0
  int64_t batch_point;   // the first point that reads this table
  int64_t block_point;   // the block's first point, counted from there

  __device__ explicit Slot(const Layout& layout) {
    side = threadIdx.x & 1;
    pair = threadIdx.x >> (1 + layout.group_bits);
    const int index =
        (blockIdx.y << layout.group_bits) + (threadIdx.x >> 1) - (pair << layout.group_bits);
    column = index * V;
    exists = column < layout.width();
    const int level = !exists                       ? 0
                      : layout.slots_per_level == 1 ? index
                                                    : index / layout.slots_per_level;
    resolution = layout.resolutions[level];
    const unsigned table = blockIdx.x / layout.blocks_per_table;
    table_offset = (int64_t{table} * layout.levels + level) * layout.rows * layout.features +
                   (column - level * layout.features);
    batch_point = table * layout.points;
    block_point = int64_t{blockIdx.x - table * layout.blocks_per_table} *
                  (layout.pairs_per_slot() * layout.points_per_thread);
  }
};

// A point's cell at one level. Bit a - 1 of `corner` picks the side along axis a; x has `side`.
template <typename P, int D>
struct Cell {
  static constexpr int kCorners = 1 << (D - 1);
  unsigned low[D];
  P fraction[D];
  P slope[D];  // of the fraction: 0 where the position is clipped
  bool is_number;

  Cell() = default;
  __device__ Cell(const P* position, int resolution) : is_number(true) {
    const P scale = resolution;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      const P given = position[axis], p = fmin(fmax(given, P(0)), P(1));
      is_number &= given == given;
      P vertex = fmin(floor(p * scale), scale - 1);
      if (fma(p, scale, -vertex) < 0) vertex -= 1;  // the product was rounded up to a vertex
      low[axis] = static_cast<unsigned>(vertex);
      fraction[axis] = fma(p, scale, -vertex);
      slope[axis] = p == given ? scale : 0;
    }
  }

  __device__ bool same_as(const Cell& other) const {
    return low[0] == other.low[0] && low[1] == other.low[1] && low[D - 1] == other.low[D - 1];
  }

  __device__ unsigned row(const Layout& layout, int resolution, int side, int corner) const {
    const unsigned x = low[0] + side, y = low[1] + (corner & 1);
    const unsigned z = D == 3 ? low[D - 1] + (corner >> 1) : 0;
    if (resolution <= layout.largest_dense)
      return x + (resolution + 1) * (y + (resolution + 1) * z);
    const unsigned hash = x ^ y * 2654435761u ^ z * 805459861u;
    return layout.rows & (layout.rows - 1) ? hash % layout.rows : hash & (layout.rows - 1);
  }

  __device__ P weight(int derivative, int side, int corner) const {
    P product = 1;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      const bool high = axis == 0 ? side : corner >> (axis - 1) & 1;
      product *= derivative >> axis & 1 ? (high ? slope[axis] : -slope[axis])
                                        : (high ? fraction[axis] : 1 - fraction[axis]);
    }
    return product;
  }
};

}  // namespace jax_ext::hash_grid
