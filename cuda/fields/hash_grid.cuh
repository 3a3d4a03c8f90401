// How the threads of the hash encoding find their rows of the table.
//
// Blocks go through the levels a few at a time, which keeps the rows in use within L2. A group of
// coarse levels runs beside a group of fine ones, since the first is bound by arithmetic and the
// second by memory.
//
// Terms used in the hash_* files:
// - term: the encoding itself, or one of its partial derivatives by the position.
// - slot: as many features of one level as a thread loads or stores at once.
// - sector: 32 aligned bytes, the unit in which L2 is accessed.
#pragma once

#include <cmath>

#include "common/sort.h"
#include "fields/hash_points.cuh"

namespace jax_ext::fields {

constexpr int kMaxLevels = 256;
constexpr int kMaxTerms = 44;  // the sixth derivatives of smoothstep in four dimensions

// A slot is as many features of one level as a thread moves at once.
struct Layout {
  unsigned rows;        // of a hashed level
  unsigned table_rows;  // of all levels
  int levels, features;
  int slots_per_level;
  int group_bits;  // a block works on 2**group_bits slots
  int points_per_block;
  unsigned blocks_per_table;
  int largest_dense;  // resolution
  bool smooth;
  bool mirrored;  // whether blocks take the coarse half of the levels backwards
  int terms;
  uint8_t derivatives[kMaxTerms];  // for each term and axis, two bits for the derivative's order
  int resolutions[kMaxLevels];
  unsigned starts[kMaxLevels];  // each level's first row

  __host__ __device__ int width() const { return levels * features; }

  bool is_general() const { return smooth || derivatives[0]; }

  // `halves` is 2 where the coarse and the fine half of the groups get blocks of their own.
  dim3 blocks(int64_t tables, int halves) const {
    dim3 blocks = blocks_for(halves * tables * blocks_per_table, 1);
    blocks.y = ceil_div(levels * slots_per_level, 2 << group_bits);
    return blocks;
  }
};

// Calls `fn(dimensions, features per slot)`, both as integral constants. Buffers that are not
// aligned get one feature for each slot.
template <int kWidest, typename Fn>
void dispatch_shape(int64_t dimensions, const Tensor& table, const Tensor& encoded, Fn&& fn) {
  const int64_t features = aligned({table, encoded}) ? table.dim(-1) : 1;
  const auto with = [&](auto d) {
    if (features % kWidest == 0) return fn(d, std::integral_constant<int, kWidest>{});
    if (features % 2 == 0) return fn(d, std::integral_constant<int, 2>{});
    fn(d, std::integral_constant<int, 1>{});
  };
  if (dimensions == 2) return with(std::integral_constant<int, 2>{});
  if (dimensions == 3) return with(std::integral_constant<int, 3>{});
  with(std::integral_constant<int, 4>{});
}

inline Layout make_layout(const Call& call, const Tensor& table, int slot_width, int group_bits,
                          int points_per_block) {
  const auto resolutions = call.integers("resolutions"), derivatives = call.integers("derivatives");
  require(resolutions.size() <= kMaxLevels && derivatives.size() <= kMaxTerms, "too many levels");
  Layout layout = {};
  layout.rows = call.integer("rows");
  layout.table_rows = table.dim(-2);
  layout.levels = resolutions.size();
  layout.smooth = call.text("interpolation") == "smoothstep";
  layout.features = table.dim(-1);
  layout.slots_per_level = layout.features / slot_width;
  layout.group_bits = group_bits;
  layout.points_per_block = points_per_block;
  layout.blocks_per_table = blocks_for(call.rows(), points_per_block).x;
  layout.terms = derivatives.size();
  std::copy(derivatives.begin(), derivatives.end(), layout.derivatives);
  std::copy(resolutions.begin(), resolutions.end(), layout.resolutions);
  std::copy_n(call.integers("starts").begin(), layout.levels, layout.starts);
  for (const int resolution : resolutions) {
    if (std::pow(resolution + 1.0, call.input("positions").dim(-1)) < layout.rows + 0.5) {
      layout.largest_dense = std::max(layout.largest_dense, resolution);
    }
  }
  return layout;
}

// One of a block's slots.
template <int V>
struct Slot {
  bool exists, dense;
  int resolution;
  int column;            // of the encoding
  int64_t table_offset;  // of row 0
  int64_t table;         // of the batch
  unsigned first_point;  // the block's

  // `block` numbers the blocks of points. Only the low bits of `which` count.
  __device__ Slot(const Layout& layout, unsigned block, int half, int which) {
    const int group =
        half * gridDim.y + (layout.mirrored && !half ? gridDim.y - 1 - blockIdx.y : blockIdx.y);
    const int index = group << layout.group_bits | (which & ((1 << layout.group_bits) - 1));
    column = index * V;
    exists = column < layout.width();
    const int level = !exists                       ? 0
                      : layout.slots_per_level == 1 ? index
                                                    : index / layout.slots_per_level;
    resolution = layout.resolutions[level];
    dense = resolution <= layout.largest_dense;
    table = block / layout.blocks_per_table;
    table_offset = (table * layout.table_rows + layout.starts[level]) * layout.features +
                   (column - level * layout.features);
    first_point = (block - table * layout.blocks_per_table) * layout.points_per_block;
  }

  // What one coordinate of a vertex gives to its row.
  __device__ unsigned part(int axis, unsigned coordinate) const {
    const unsigned side = resolution + 1;
    if (axis == 0) return coordinate;
    if (axis == 1) return coordinate * (dense ? side : 2654435761u);
    if (axis == 2) return coordinate * (dense ? side * side : 805459861u);
    return coordinate * (dense ? side * side * side : 3674653429u);
  }

  template <int D>
  __device__ unsigned row(const Layout& layout, const unsigned (&parts)[D]) const {
    unsigned hash = 0, sum = 0;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) hash ^= parts[axis], sum += parts[axis];
    const unsigned hashed =
        layout.rows & (layout.rows - 1) ? hash % layout.rows : hash & (layout.rows - 1);
    return dense ? sum : hashed;
  }
};

// A point's cell at one level.
template <typename P, int D>
struct Cell {
  unsigned low[D];
  P fraction[D];
  P slope[D];  // of the fraction: 0 where the position is clipped
  bool is_number = true;

  __device__ Cell(const P* position, int resolution) {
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

  // A corner's weight is the product of these over the axes.
  __device__ P factor(bool smooth, int derivative, int axis, bool high) const {
    const int order = derivative >> 2 * axis & 3;
    const P f = fraction[axis], s = slope[axis];
    P rise = order ? s : f;  // of the high side
    if (smooth) {
      rise = order == 0   ? f * f * (3 - 2 * f)
             : order == 1 ? 6 * f * (1 - f) * s
             : order == 2 ? (6 - 12 * f) * s * s
                          : -12 * s * s * s;
    }
    return high ? rise : P(order == 0) - rise;
  }
};

}  // namespace jax_ext::fields
