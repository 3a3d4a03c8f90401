// What the scatter kernels share: which table row an id names, and how threads divide up rows.
#pragma once

#include <cstdlib>
#include <cstring>

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext {

inline int TUNE(const char* name, int usual) { const char* v = getenv(name); return v ? atoi(v) : usual; }

constexpr int kNoKey = -1;

// The ids of a whole batch. A row's key is its row in the batch's tables, laid end to end.
struct Ids {
  const int32_t* values;
  int32_t rows;       // in the whole batch
  int32_t rows_each;  // in one batch element
  int32_t segments;   // in one batch element

  __device__ int element_of(int row) const { return row < rows_each ? 0 : row / rows_each; }

  __device__ int key_for(int id, int row) const {
    return static_cast<unsigned>(id) < static_cast<unsigned>(segments)
               ? element_of(row) * segments + id
               : kNoKey;
  }

  __device__ int key(int64_t row) const { return row < rows ? key_for(values[row], row) : kNoKey; }

  __host__ __device__ int keys() const { return rows / rows_each * segments; }
};

inline Ids read_ids(const Call& call, std::string_view name = "ids") {
  const Tensor ids = call.input(name);
  return {ids.as<int32_t>(), static_cast<int32_t>(ids.size()),
          static_cast<int32_t>(ids.size() / call.batch()),
          static_cast<int32_t>(call.integer("size"))};
}

// `table` shares the buffer of `source`, except that XLA forgets this when it shards a call.
inline void start_from_source(const Call& call) {
  const Tensor source = call.input("source"), table = call.output("table");
  if (source.data == table.data) return;
  check(cudaMemcpyAsync(table.data, source.data, table.bytes(), cudaMemcpyDeviceToDevice,
                        call.stream));
}

// Lets the device choose between two sequences of kernels, since the host may not wait to ask it.
struct Gate {
  const int* flag = nullptr;  // without one, the gate is open
  bool opens_if_set = false;

  __device__ bool closed() const { return flag && (*flag != 0) != opens_if_set; }
};

// A row is cut into pieces, one vector each. A group of `lanes` threads holds a slab of adjacent
// pieces of one row. A block holds `groups` of them, and covers one slab of one tile of rows.
struct Layout {
  int64_t pieces;
  int slabs, lanes, groups;

  Layout(int64_t pieces, int threads, int most_lanes)
      : pieces(pieces),
        slabs(ceil_div(pieces, most_lanes)),
        lanes(ceil_div(pieces, slabs)),
        groups(threads / lanes) {}

  dim3 blocks(int64_t tiles) const { return blocks_for(tiles * slabs, 1); }
};

// Where in a layout the calling thread is.
struct Place {
  int64_t tile, piece;
  int group, lane;
  bool active;

  __device__ explicit Place(const Layout& layout)
      : tile(blockIdx.x / layout.slabs),
        group(threadIdx.x / layout.lanes),
        lane(threadIdx.x % layout.lanes) {
    piece = static_cast<int64_t>(blockIdx.x % layout.slabs) * layout.lanes + lane;
    active = group < layout.groups && piece < layout.pieces;
  }
};

// Calls `fn(std::integral_constant<int, V>{})`, with V = kMost where that divides `width`, else 1.
template <int kMost, typename Fn>
void dispatch_vector(int64_t width, Fn&& fn) {
  width % kMost == 0 ? fn(std::integral_constant<int, kMost>{})
                     : fn(std::integral_constant<int, 1>{});
}

// Values in the widest load. Eight-byte types go one by one, which spares compiling them twice.
template <typename T>
constexpr int kWidest = sizeof(T) == 8 ? 1 : 16 / sizeof(T);

template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, unsigned, unsigned short>>>;

// For data that is read only once: it leaves the caches first, so tables stay in them.
template <int N, typename T>
__device__ Vec<T, N> load_once(const T* from) {
  const auto word = __ldcs(reinterpret_cast<const Word<sizeof(T) * N>*>(from));
  Vec<T, N> values;
  memcpy(&values, &word, sizeof values);
  return values;
}

template <int N, typename T>
__device__ Vec<T, N> repeat(T value) {
  Vec<T, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = value;
  return values;
}

constexpr int kMapThreads = 256;

// For each thread, so that enough bytes are in flight.
template <typename Map>
constexpr int kMapRows = sizeof(typename Map::Value) <= 4 ? 8 : 4;

template <typename Map>
__global__ void __launch_bounds__(kMapThreads) map_pieces(Ids ids, Layout layout, Map map) {
  constexpr int kRows = kMapRows<Map>;
  const Place at(layout);
  if (!at.active) return;
  const int64_t first = at.tile * layout.groups * kRows + at.group;
  int keys[kRows];
  typename Map::Value values[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) keys[i] = ids.key(first + i * layout.groups);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = first + i * layout.groups;
    values[i] = {};
    if (keys[i] != kNoKey) {
      values[i] = map.read(row, row * layout.pieces + at.piece, keys[i] * layout.pieces + at.piece);
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = first + i * layout.groups;
    if (row < ids.rows) {
      map.write(row * layout.pieces + at.piece,
                keys[i] == kNoKey ? kNoKey : keys[i] * layout.pieces + at.piece, values[i]);
    }
  }
}

// Visits each piece of each row, along with the same piece of the table row that its id names.
//   Value read(row, in_rows, in_table)     is skipped for a dropped row, whose value is zero;
//   void write(in_rows, in_table, value)   gets kNoKey as `in_table` for it.
// Both offsets count pieces.
template <typename Map>
void map_rows(const Ids& ids, int64_t pieces, const Map& map, cudaStream_t stream) {
  Layout layout(pieces, kMapThreads, kMapThreads);
  if (layout.groups > kWarpSize) layout.groups &= ~7;  // narrow rows then fill whole sectors
  const dim3 blocks = layout.blocks(ceil_div(int64_t{ids.rows}, layout.groups * kMapRows<Map>));
  launch(map_pieces<Map>, {blocks, kMapThreads}, stream, ids, layout, map);
}

}  // namespace jax_ext
