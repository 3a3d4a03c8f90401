// Copying rows out of a table. Rows are just bytes here.
#include "scatter/strided.cuh"

namespace jax_ext::scatter {
namespace {

template <typename W>
struct CopyOut {
  using Value = W;
  const W* table;
  W* data;

  __device__ W read(int, int64_t, int64_t in_table) const { return __ldg(table + in_table); }
  // A streaming store, so that the table stays in the cache.
  __device__ void write(int64_t in_rows, int64_t, bool kept, W word) const {
    __stcs(data + in_rows, kept ? word : W{});
  }
};

// Rows that are not whole vectors. A thread writes one aligned vector of the result, which holds
// the end of one row and maybe the start of the next, and reads each part at any even address.
struct RaggedRows {
  static constexpr int kThreads = 256, kBlockBytes = 32 << 10;
  const char *table, *table_end;
  char* data;
  int row_bytes;
  int block_rows;  // a multiple of 8, so that each block starts at a vector
  Divisor by_row_bytes;

  // Whatever lies outside the table is unspecified.
  __device__ Vec<uint32_t, 4> read(const char* from) const {
    const unsigned skew = reinterpret_cast<uintptr_t>(from) % kVectorBytes;
    const char* low = from - skew;
    Vec<uint32_t, 4> result;
    if (low < table || low + 2 * kVectorBytes > table_end) {
      Vec<uint16_t, 8> halves;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        halves[i] =
            *reinterpret_cast<const uint16_t*>(std::clamp(from + 2 * i, table, table_end - 2));
      }
      memcpy(&result, &halves, sizeof result);
      return result;
    }
    auto words = load_vec<8>(reinterpret_cast<const uint32_t*>(low));
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = skew & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = skew & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) result[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
    return result;
  }
};

__global__ void __launch_bounds__(RaggedRows::kThreads) gather_ragged(Ids ids, RaggedRows rows) {
  __shared__ const char* sources[RaggedRows::kThreads + 1];  // less the row's offset in the block
  const int64_t first = int64_t{blockIdx.x} * rows.block_rows;
  const int count = min(int64_t{rows.block_rows}, ids.rows - first), bytes = count * rows.row_bytes;
  const int key = threadIdx.x < count ? ids.key(first + threadIdx.x) : kNoKey;
  sources[threadIdx.x] =
      key == kNoKey ? nullptr : rows.table + (int64_t{key} - threadIdx.x) * rows.row_bytes;
  if (threadIdx.x == 0) sources[rows.kThreads] = nullptr;
  __syncthreads();
  char* to = rows.data + first * rows.row_bytes;
  for (int at = threadIdx.x * kVectorBytes; at < bytes; at += rows.kThreads * kVectorBytes) {
    const int row = rows.by_row_bytes.divide(at), left = (row + 1) * rows.row_bytes - at;
    Vec<uint32_t, 4> words = {};
    if (sources[row]) words = rows.read(sources[row] + at);
    if (left < kVectorBytes) {
      const auto next = sources[row + 1] ? rows.read(sources[row + 1] + at) : Vec<uint32_t, 4>{};
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const uint32_t own = __funnelshift_lc(~0u, 0, max(8 * left - 32 * w, 0));
        words[w] = words[w] & own | next[w] & ~own;
      }
    }
    if (at + kVectorBytes <= bytes) {
      __stcs(reinterpret_cast<uint4*>(to + at), uint4{words[0], words[1], words[2], words[3]});
      continue;
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (at + 2 * n < bytes) reinterpret_cast<uint16_t*>(to + at)[n] = words[n / 2] >> n % 2 * 16;
    }
  }
}

void gather(Call& call) {
  const Ids ids = read_ids(call);
  const Tensor table = call.input("table"), data = call.output("data");
  const int64_t row_bytes = data.bytes() / ids.rows;
  // Rows of 8-byte words, or of a few 4-byte ones, move faster as those.
  const bool is_ragged = row_bytes % 4 == 2 ? row_bytes > kVectorBytes
                                            : row_bytes % 8 == 4 && row_bytes > 3 * kVectorBytes;
  if (is_ragged && row_bytes <= RaggedRows::kBlockBytes / 8 && table.bytes() && aligned({data}) &&
      alignment_of({table}) >= 2) {
    // A thread's vectors move one after another, so a small result takes smaller blocks.
    const int64_t block_bytes =
        std::clamp<int64_t>(data.bytes() / (8 * multiprocessors()),
                            RaggedRows::kThreads * kVectorBytes, RaggedRows::kBlockBytes);
    const int block_rows =
        std::clamp<int>(block_bytes / row_bytes / 8 * 8, 8, RaggedRows::kThreads);
    const RaggedRows rows = {table.as<char>(), table.as<char>() + table.bytes(),
                             data.as<char>(),  int(row_bytes),
                             block_rows,       Divisor(row_bytes)};
    return launch(gather_ragged, {blocks_for(ids.rows, block_rows), rows.kThreads}, call.stream,
                  ids, rows);
  }
  dispatch_word(row_bytes, {data, table}, [&](auto tag) {
    using W = typename decltype(tag)::type;
    const CopyOut<W> map{table.as<W>(), data.as<W>()};
    map_any_rows(call, ids, row_bytes / sizeof(W), map);
  });
}
JAX_EXT_HANDLER(gather);

}  // namespace
}  // namespace jax_ext::scatter
