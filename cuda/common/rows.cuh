// Kernels over rows with segment ids: which table row an id names, and how threads divide up rows.
#pragma once

#include <cstring>

#include "common/dtypes.cuh"
#include "common/launch.cuh"

namespace jax_ext {

constexpr int kNoKey = -1;

// Divides numbers from 0 to 2^31 - 1 by multiplying, since a GPU has no instruction that divides.
class Divisor {
 public:
  explicit Divisor(int32_t divisor) {
    while ((int64_t{1} << (shift_ - 31)) < divisor) ++shift_;
    factor_ = ceil_div(uint64_t{1} << shift_, divisor);
  }
  __device__ int divide(uint32_t number) const { return uint64_t{number} * factor_ >> shift_; }

 private:
  int shift_ = 31;
  uint32_t factor_;
};

// The ids of a whole batch. A row's key is its row in the batch's tables, laid end to end.
struct Ids {
  const int32_t* values;
  int32_t rows;       // in the whole batch
  int32_t rows_each;  // in one batch element
  int32_t segments;   // in one batch element
  Divisor by_rows_each;

  __device__ int element_of(int row) const { return by_rows_each.divide(row); }

  __device__ int key_for(int id, int row) const {
    const unsigned key = static_cast<unsigned>(element_of(row)) * segments + id;
    return static_cast<unsigned>(id) < static_cast<unsigned>(segments) ? int(key) : kNoKey;
  }

  __device__ int key(int64_t row) const { return row < rows ? key_for(values[row], row) : kNoKey; }

  __host__ __device__ int keys() const { return rows / rows_each * segments; }
};

inline Ids read_ids(const Call& call, std::string_view name = "ids") {
  const Tensor ids = call.input(name);
  const int32_t rows = ids.size(), rows_each = rows / call.batch(), segments = call.integer("size");
  return {ids.as<int32_t>(), rows, rows_each, segments, Divisor(rows_each)};
}

// `table` shares the buffer of `source`, except that XLA forgets this when it shards a call.
inline void start_from_source(const Call& call) {
  const Tensor source = call.input("source"), table = call.output("table");
  if (source.data != table.data) copy_bytes(table.data, source.data, table.bytes(), call.stream);
}

// A flag in device memory that makes a kernel exit at once. A handler may not wait for the device,
// so to choose between two sequences of kernels by the data, it launches both behind opposite
// gates.
struct Gate {
  const int* flag = nullptr;  // without one, the gate is open
  bool opens_if_set = false;

  __device__ bool closed() const { return flag && (*flag != 0) != opens_if_set; }
};

// A row is cut into pieces, one vector each. A group of `lanes` threads holds a slab of adjacent
// pieces of one row. A block holds `groups` of them, and covers one slab of one tile of rows.
struct RowLayout {
  int pieces, slabs, lanes, groups;
  Divisor by_slabs, by_lanes;

  RowLayout(int64_t pieces, int threads, int most_lanes)
      : pieces(pieces),
        slabs(ceil_div(pieces, most_lanes)),
        lanes(ceil_div(pieces, slabs)),
        groups(threads / lanes),
        by_slabs(slabs),
        by_lanes(lanes) {
    require(pieces < INT_MAX - threads, "a row has too many elements");
  }

  dim3 blocks(int64_t tiles) const { return blocks_for(tiles * slabs, 1); }
};

// Where in a layout the calling thread is.
struct RowPlace {
  int64_t tile;
  int group, lane, piece;
  bool active;

  __device__ explicit RowPlace(const RowLayout& layout)
      : tile(layout.by_slabs.divide(blockIdx.x)),
        group(layout.by_lanes.divide(threadIdx.x)),
        lane(threadIdx.x - group * layout.lanes) {
    piece = (blockIdx.x - static_cast<unsigned>(tile) * layout.slabs) * layout.lanes + lane;
    active = group < layout.groups && piece < layout.pieces;
  }
};

// Calls `fn(std::integral_constant<int, V>{})`, with V = kMost if that divides `width` and the
// `buffers` whose rows are moved V at a time are aligned. Otherwise V is 1.
template <int kMost, typename Fn>
void dispatch_vector(int64_t width, std::initializer_list<Tensor> buffers, Fn&& fn) {
  width % kMost == 0 && aligned(buffers) ? fn(std::integral_constant<int, kMost>{})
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

// The loads that each thread issues at once, so that enough bytes are in flight.
template <typename Map>
constexpr int kMapRows = sizeof(typename Map::Value) <= 4 ? 8 : 4;

template <typename Map>
__global__ void __launch_bounds__(kMapThreads) map_pieces(Ids ids, RowLayout layout, Map map) {
  constexpr int kRows = kMapRows<Map>;
  const RowPlace at(layout);
  if (!at.active) return;
  const unsigned first = at.tile * layout.groups * kRows + at.group;
  const auto offset = [&](int row) { return int64_t{row} * layout.pieces + at.piece; };
  // A load behind a branch would wait for the one before, so threads past the end repeat the last
  // row.
  int rows[kRows], keys[kRows];
  typename Map::Value values[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    rows[i] = min(first + i * layout.groups, ids.rows - 1u);
    keys[i] = ids.key_for(ids.values[rows[i]], rows[i]);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    values[i] = map.read(rows[i], offset(rows[i]), offset(max(keys[i], 0)));
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    map.write(offset(rows[i]), offset(keys[i]), keys[i] != kNoKey, values[i]);
  }
}

// Visits each piece of each row, along with the same piece of the table row that its id names.
//   Value read(row, in_rows, in_table)           gets table row 0 for a row that is not kept
//   void write(in_rows, in_table, kept, value)
// Both offsets count pieces.
template <typename Map>
void map_rows(const Ids& ids, int64_t pieces, const Map& map, cudaStream_t stream) {
  RowLayout layout(pieces, kMapThreads, kMapThreads);
  if (layout.groups > kWarpSize) layout.groups &= ~7;  // narrow rows then fill whole sectors
  const dim3 blocks = layout.blocks(ceil_div(int64_t{ids.rows}, layout.groups * kMapRows<Map>));
  launch(map_pieces<Map>, {blocks, kMapThreads}, stream, ids, layout, map);
}

}  // namespace jax_ext
