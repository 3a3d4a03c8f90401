// The transpose of the hash encoding: each point adds to the corners of its cells.
//
// Each slice of L2 does atomic adds on about one sector in two clocks, and that rate limits the
// kernel. So a warp first sums its points' contributions to the same vertex in shared memory.
//
// A vertex's parity is whether each of its coordinates is odd. Every cell has exactly one corner of
// each parity, and each lane takes one parity of one slot. No two lanes then ever add to the same
// vertex, so the sums in shared memory need no atomics.
#include "fields/hash_grid.cuh"
#include "fields/hash_sums.cuh"

namespace jax_ext::fields {
namespace {

constexpr float kCellsPerPoint = 3;  // beyond which a warp's points share too few vertices

// More points share more vertices, but a small input must still make enough warps to fill the GPU.
int points_per_warp(int64_t points, int64_t warps_per_point) {
  constexpr int kFillingWarps = 1024;
  int count = points < 1 << 20 ? 128 : 256;
  while (count > 16 && points * warps_per_point < int64_t{count} * kFillingWarps) count /= 2;
  return count;
}

// What one point gives to one slot, for a vertex of either parity along each axis.
template <typename P, int D, int V>
struct Contribution {
  struct alignas(2 * sizeof(P)) Side {
    unsigned part;
    P factor;
  };
  Side sides[D][2];
  Vec<P, V> values;
  unsigned entries;     // two bits for each axis; those of odd vertices are a byte higher
  unsigned padding[3];  // keeps the slots in different banks
};

// A direct-mapped cache of each lane's sums for the vertices of its parity. It is 8 vertices wide
// along each axis, and wraps around. A vertex whose entry is taken evicts the other vertex, whose
// sum is then added to the table.
template <typename P, int V, typename Sums>
class Window {
 public:
  static constexpr int kLine = 4;  // entries along x
  static constexpr unsigned kFree = ~0u;

  __host__ __device__ static size_t shared_bytes(int entries) {
    return entries * kWarpSize * (sizeof(Vec<P, V>) + sizeof(unsigned));
  }

  __device__ Window(char* shared, int entries, Sums table, int64_t table_offset, int features)
      : sums_(reinterpret_cast<Vec<P, V>*>(shared)),
        rows_(reinterpret_cast<unsigned*>(sums_ + entries * kWarpSize)),
        table_(table),
        table_offset_(table_offset),
        features_(features) {
    for (int entry = 0; entry < entries; ++entry) rows_[entry * kWarpSize + lane_id()] = kFree;
    __syncwarp();
  }

  __device__ void add(unsigned entry, unsigned row, P weight, const Vec<P, V>& values) const {
    const int at = place(entry, lane_id());
    const unsigned held = rows_[at];
    Vec<P, V> sum = sums_[at];
    if (held != row && held != kFree) table_.add(table_offset_ + int64_t{held} * features_, sum);
#pragma unroll
    for (int f = 0; f < V; ++f) sum[f] = fma(weight, values[f], held == row ? sum[f] : P(0));
    rows_[at] = row, sums_[at] = sum;
  }

  // Flushes the cache. Eight lanes write a line along x together, so that each of its sectors takes
  // only one atomic access.
  __device__ void empty(int entries) const {
    __syncwarp();
    for (int turn = 0; turn < kLine; ++turn) {
      const int owner = (lane_id() & ~6) | turn << 1;
      const int64_t offset = __shfl_sync(kFullMask, table_offset_, owner);
#pragma unroll 4
      for (int line = 0; line < entries; line += kLine) {
        const int at = place(line + lane_id() / 2 % kLine, owner);
        const unsigned row = rows_[at];
        const Vec<P, V> sum = sums_[at];
        rows_[at] = kFree;
        if (row != kFree) table_.add(offset + int64_t{row} * features_, sum);
      }
    }
    __syncwarp();
  }

 private:
  // Free of bank conflicts both for a lane's own entries and for a line.
  __device__ static int place(unsigned entry, int lane) {
    return entry * kWarpSize + (lane ^ entry % kLine << 1);
  }

  Vec<P, V>* sums_;
  unsigned* rows_;
  Sums table_;
  int64_t table_offset_;
  int features_;
};

// A narrow window holds just the last cell, which serves where samples follow one another on a ray.
constexpr int kNarrow = 4;

// The entries of the windows of a block's two warps, which take a coarse and a fine group of
// levels.
struct Windows {
  int coarse, fine;
};

// Shared memory limits occupancy, so only levels whose points may share vertices get a wide window.
template <typename P, int D>
Windows choose_windows(const Layout& layout, const Points<P, D>& points, dim3 blocks) {
  if (!points.sorted) return {kNarrow, kNarrow};
  const int first_fine = (blocks.y << layout.group_bits) / layout.slots_per_level;
  const bool crowds = std::any_of(
      layout.resolutions + std::min(first_fine, layout.levels), layout.resolutions + layout.levels,
      [&](int resolution) { return std::pow(resolution, D) < kCellsPerPoint * points.count; });
  return {1 << 2 * D, crowds ? 1 << 2 * D : kNarrow};
}

// Whether these points are close enough together for a wide window to pay at this resolution.
template <typename P, int D, int V>
__device__ bool crowded(const Slot<V>& slot, const Points<P, D>& points, unsigned count) {
  if (!slot.exists) return false;
  const int bins = points.at(slot.table, slot.first_point + count - 1).bin() -
                   points.at(slot.table, slot.first_point).bin();
  float cells = (bins + 1.0f) / (1 << kBinBits);
  for (int axis = 0; axis < D; ++axis) cells *= slot.resolution;
  return cells < kCellsPerPoint * count;
}

template <typename P, int D, int V>
__device__ Contribution<P, D, V> contribution_of(const Slot<V>& slot, const Point<P, D>& point,
                                                 bool smooth, int derivative,
                                                 const Vec<P, V>& values) {
  const Cell<P, D> cell(point.position, slot.resolution);
  Contribution<P, D, V> contribution = {};
#pragma unroll
  for (int i = 0; i < 2 * D; ++i) {
    const int axis = i / 2, parity = i % 2;
    const unsigned high = (cell.low[axis] ^ parity) & 1, vertex = cell.low[axis] + high;
    contribution.sides[axis][parity] = {slot.part(axis, vertex),
                                        cell.factor(smooth, derivative, axis, high)};
    contribution.entries |= (vertex / 2 % 4) << (2 * axis + 8 * parity);
  }
  if (cell.is_number) contribution.values = values;
  return contribution;
}

// Each lane of a slot computes the contribution of one point. Then every lane adds its own parity's
// part of all those contributions. Without `kGeneral`, this is the transpose of the plain, linear
// encoding.
template <typename P, int D, int V, typename Sums, bool kGeneral>
__global__ void __launch_bounds__(2 * kWarpSize)
    spread(const __grid_constant__ Layout layout, Points<P, D> points,
           const P* __restrict__ encoded, Sums sums, Windows windows) {
  constexpr int kCorners = 1 << D, kSlots = kWarpSize / kCorners;
  __shared__ Contribution<P, D, V> all_contributions[2][kCorners][kSlots];
  const int half = threadIdx.x / kWarpSize, window_entries = half ? windows.fine : windows.coarse;
  auto& contributions = all_contributions[half];
  const int parities = lane_id() % kCorners, which = lane_id() / kCorners;
  const Slot<V> slot(layout, blockIdx.x, half, which);
  if (!__any_sync(kFullMask, slot.exists)) return;
  char* shared = dynamic_shared<char>() + half * Window<P, V, Sums>::shared_bytes(windows.coarse);
  const Window<P, V, Sums> window(shared, window_entries, sums, slot.table_offset, layout.features);
  unsigned selector = 0;  // of this lane's bits in `Contribution::entries`
#pragma unroll
  for (int axis = 0; axis < D; ++axis) selector |= 3 << (2 * axis + 8 * (parities >> axis & 1));

  // An item is one term of one point.
  const unsigned count = min(unsigned(layout.points_per_block), points.count - slot.first_point);
  const unsigned terms = kGeneral ? layout.terms : 1, items = count * terms;
  const auto point_of = [&](unsigned item) {
    return points.at(slot.table,
                     slot.first_point + min(terms == 1 ? item : item / terms, count - 1));
  };
  const auto term_of = [&](unsigned item) { return terms == 1 ? 0 : item % terms; };
  encoded += slot.table * points.count * terms * layout.width() + slot.column;
  const auto values_of = [&](unsigned item, const Point<P, D>& point) {
    const P* from = encoded + (int64_t{point.index} * terms + term_of(item)) * layout.width();
    return slot.exists && item < items ? load_vec<V>(from) : Vec<P, V>{};
  };

  // Software pipelining: points are loaded two iterations ahead, and their values one.
  Point<P, D> point = point_of(parities), next = point_of(parities + kCorners);
  Vec<P, V> values = values_of(parities, point);
  const bool wide = window_entries > kNarrow && crowded(slot, points, count);
  const unsigned mask = wide ? selector : 0;
  for (unsigned turn = 0; turn < items; turn += kCorners) {
    const unsigned item = turn + parities;
    __syncwarp();
    contributions[parities][which] =
        contribution_of(slot, point, kGeneral && layout.smooth,
                        kGeneral ? layout.derivatives[term_of(item)] : 0, values);
    __syncwarp();
    point = next;
    values = values_of(item + kCorners, point);
    next = point_of(item + 2 * kCorners);

    unsigned rows[kCorners], entries[kCorners];
    P weights[kCorners];
    Vec<P, V> given[kCorners];
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      const Contribution<P, D, V>& contribution = contributions[i][which];
      unsigned parts[D];
#pragma unroll
      for (int axis = 0; axis < D; ++axis) {
        const auto side = contribution.sides[axis][parities >> axis & 1];
        parts[axis] = side.part;
        weights[i] = axis ? weights[i] * side.factor : side.factor;
      }
      rows[i] = slot.row(layout, parts), given[i] = contribution.values;
      entries[i] = ((contribution.entries & mask) | (contribution.entries & mask) >> 8) & 0xff;
    }
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      // Padding and hidden samples have no gradient.
      if (given[i][0] != 0 || given[i][V - 1] != 0)
        window.add(entries[i], rows[i], weights[i], given[i]);
    }
  }
  window.empty(__any_sync(kFullMask, wide) ? window_entries : kNarrow);
}

template <typename P>
__global__ void to_floats(FixedPointSums<P> sums, int64_t count) {
  const int64_t at = global_thread();
  if (at < count) sums.largest[at] = sums.total(at);
}

template <typename P, int D, int V, typename Sums>
void add_to(Sums sums, const Tensor& table, Call& call) {
  const int64_t slots = call.integers("resolutions").size() * table.dim(-1) / V;
  const int count = points_per_warp(call.rows(), call.batch() * ceil_div(slots, kWarpSize >> D));
  Layout layout = make_layout(call, table, V, 5 - D, count);
  layout.mirrored = true;  // which measures 4% faster
  const Points<P, D> points = points_of<P, D>(call);
  const dim3 blocks = layout.blocks(call.batch(), 1);
  const Windows windows = choose_windows(layout, points, blocks);
  const size_t shared = Window<P, V, Sums>::shared_bytes(windows.coarse + windows.fine);
  launch(layout.is_general() ? spread<P, D, V, Sums, true> : spread<P, D, V, Sums, false>,
         {blocks, 2 * kWarpSize, shared}, call.stream, layout, points,
         call.input("encoded").as<P>(), sums, windows);
}

template <typename P, int D, int V>
void spread_into(const Tensor& table, Call& call) {
  fill_bytes(table.data, 0, table.bytes(), call.stream);
  const std::string_view strategy = call.text("strategy");
  if (strategy == "given" || strategy == "sorted") {
    return add_to<P, D, V>(AtomicSums<P>{table.as<P>()}, table, call);
  }

  // Every corner of every term of every point may land on one entry. Two bits are spare.
  const int64_t most = (call.rows() << D) * ceil_div(call.integers("derivatives").size(), 3);
  FixedPointSums<P> sums = {table.as<P>(), nullptr, 61 - bits_for(most)};
  add_to<P, D, V>(sums, table, call);
  sums.sums = call.workspace.take<unsigned long long>(table.size());
  fill_bytes(sums.sums, 0, table.size() * sizeof(*sums.sums), call.stream);
  // There is no vector atomic for integers, but L2 merges those of adjacent lanes.
  add_to<P, D, 1>(sums, table, call);
  launch(to_floats<P>, {blocks_for(table.size(), kThreads), kThreads}, call.stream, sums,
         table.size());
}

void hash_spread(Call& call) {
  const Tensor table = call.output("table");
  dispatch_shape<2>(call.input("positions").dim(-1), table, call.input("encoded"),
                    [&](auto d, auto v) {
                      constexpr int D = decltype(d)::value, V = decltype(v)::value;
                      table.dtype == DType::kF64 ? spread_into<double, D, V>(table, call)
                                                 : spread_into<float, D, V>(table, call);
                    });
}

JAX_EXT_HANDLER(hash_spread);

}  // namespace
}  // namespace jax_ext::fields
