// One warp's rows on their way through the layers. They stay in registers, since the result of
// mma.sync has the layout that the next one needs.
#pragma once

#include "common/intrinsics.cuh"
#include "fields/mlp_network.h"

namespace jax_ext::fields {

// One tile of float32 sums, as two halves of 8 places. Word w of the tile as an operand holds the
// values `pair(w)`, of row g + 8 (w % 2).
struct Sums {
  float halves[2][4];

  __device__ float* pair(int word) { return halves[word / 2] + word % 2 * 2; }
};

// The activation of `z`, and its slope.
template <Activation kActivation>
__device__ float2 activate(float z) {
  if constexpr (kActivation == Activation::kSine) {
    return {__sinf(z), __cosf(z)};
  } else {
    const float small = __expf(-fabsf(z));
    const float sigmoid = (z < 0 ? small : 1) * reciprocal(1 + small);
    if constexpr (kActivation == Activation::kSilu) {
      return {z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))};
    }
    const float log = small < 0x1p-7f ? small * (1 - small / 2) : __logf(1 + small);
    return {fmaxf(z, 0) + log, sigmoid};
  }
}

// Calls `fn(Tag<T>{}, hidden tiles)`, the second as an integral constant.
template <typename Fn>
void dispatch_network(const Network& net, DType dtype, Fn&& fn) {
  dispatch_half(dtype, [&](auto tag) {
    if (net.hidden_tiles == 2) return fn(tag, std::integral_constant<int, 2>{});
    if (net.hidden_tiles == 4) return fn(tag, std::integral_constant<int, 4>{});
    fn(tag, std::integral_constant<int, kMostTiles>{});
  });
}

// `kGroups` groups of 16 rows of the network's input or output, in memory.
template <typename T, int kGroups>
class RowRange {
 public:
  static constexpr int kRows = kGroups * kTile;
  using Column = ptx::Words[kGroups];  // one tile of each group

  __device__ RowRange(int64_t row, int64_t rows)
      : first_(blockIdx.y * rows + row), count_(max(min(rows - row, int64_t{kRows}), int64_t{0})) {}

  __device__ void prefetch_from(const Matrix& from) const {
    const char* start = static_cast<const char*>(from.data) + first_ * from.row_bytes;
#pragma unroll 1
    for (int at = 128 * lane_id(); at < count_ * from.row_bytes; at += 128 * kWarpSize) {
      prefetch(start + at);
    }
  }

  // Reads `kCount` tiles from `tile` on. What lies outside the matrix is 0.
  template <int kCount>
  __device__ __forceinline__ void load(const Matrix& from, int tile, Column (&to)[kCount]) const {
    if (from.in_quads && count_ == kRows) {
      from.is_float ? load_as<float, true>(from, tile, to)
                    : load_as<uint16_t, true>(from, tile, to);
    } else {
      from.is_float ? load_as<float, false>(from, tile, to)
                    : load_as<uint16_t, false>(from, tile, to);
    }
  }

  __device__ __forceinline__ void store(const Matrix& to, int tile, Sums (&from)[kGroups]) const {
    if (to.in_quads && count_ == kRows) {
      to.is_float ? store_as<float, true>(to, tile, from)
                  : store_as<uint16_t, true>(to, tile, from);
    } else {
      to.is_float ? store_as<float, false>(to, tile, from)
                  : store_as<uint16_t, false>(to, tile, from);
    }
  }

 private:
  // Calls `fn(group, lower, address, columns)` for this lane's rows. From the address on, `columns`
  // values of the row exist, which may be none. `Raw` is float, or the bits of a 16-bit value.
  template <typename Raw, bool kAllRows, typename Fn>
  __device__ __forceinline__ void each_row(const Matrix& matrix, int tile, Fn&& fn) const {
    const int g = lane_id() / 4, column = tile * kTile + lane_id() % 4 * 4;
    char* at = static_cast<char*>(matrix.data) + first_ * matrix.row_bytes +
               (g * matrix.row_bytes + column * static_cast<int>(sizeof(Raw)));
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i, at += 8 * matrix.row_bytes) {
      const int columns = kAllRows || 8 * i + g < count_ ? matrix.width - column : 0;
      fn(i / 2, i % 2, reinterpret_cast<Raw*>(at), columns);
    }
  }

  template <typename Raw, bool kQuads, int kCount>
  __device__ __forceinline__ void load_as(const Matrix& from, int tile,
                                          Column (&to)[kCount]) const {
    each_row<Raw, kQuads>(from, tile, [&](int group, int lower, const Raw* at, int columns) {
#pragma unroll
      for (int t = 0; t < kCount; ++t, at += kTile, columns -= kTile) {
        uint32_t &left = to[t][group][lower], &right = to[t][group][2 + lower];
        if constexpr (kQuads && std::is_same_v<Raw, uint16_t>) {
          const uint2 quad = columns > 0 ? *reinterpret_cast<const uint2*>(at) : uint2{};
          // A load fills neighbouring registers, and mma.sync wants these two apart. Unless a real
          // instruction moves them, the assembler copies them again for every product.
          left = quad.x ^ from.zero, right = quad.y ^ from.zero;
        } else {
          Vec<Raw, 4> quad = {};
          if (kQuads && columns > 0) quad = load_vec<4>(at);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (!kQuads && i < columns) quad[i] = at[i];
          }
          if constexpr (std::is_same_v<Raw, float>) {
            left = ptx::pack<T>(quad[0], quad[1]), right = ptx::pack<T>(quad[2], quad[3]);
          } else {
            left = quad[0] | quad[1] << 16, right = quad[2] | quad[3] << 16;
          }
        }
      }
    });
  }

  template <typename Raw, bool kQuads>
  __device__ __forceinline__ void store_as(const Matrix& to, int tile,
                                           Sums (&from)[kGroups]) const {
    each_row<Raw, kQuads>(to, tile, [&](int group, int lower, Raw* at, int columns) {
      const float *left = from[group].pair(lower), *right = from[group].pair(2 + lower);
      const float quad[] = {left[0], left[1], right[0], right[1]};
      if constexpr (!kQuads) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i < columns)
            at[i] = std::is_same_v<Raw, float> ? Raw(quad[i]) : Raw(ptx::pack<T>(quad[i], 0));
        }
      } else if constexpr (std::is_same_v<Raw, float>) {
        if (columns > 0) *reinterpret_cast<float4*>(at) = {quad[0], quad[1], quad[2], quad[3]};
      } else if (columns > 0) {
        *reinterpret_cast<uint2*>(at) = {ptx::pack<T>(quad[0], quad[1]),
                                         ptx::pack<T>(quad[2], quad[3])};
      }
    });
  }

  int64_t first_;  // counting the rows of earlier networks of the batch
  int count_;      // of the rows that exist
};

// `kGroups` groups of 16 rows at a hidden layer of `kTiles` tiles. With `kBackward`, each product
// is with a layer's transposed weights, and has no biases.
template <typename T, int kTiles, int kGroups, bool kAllStaged>
struct Hidden {
  using Column = ptx::Words[kGroups];

  Sums sums[kTiles][kGroups];  // before the activation
  Column values[kTiles];       // and after it

  // Calls `fn(tile, group)`.
  template <typename Fn>
  __device__ __forceinline__ static void each(Fn&& fn) {
#pragma unroll
    for (int i = 0; i < kTiles * kGroups; ++i) fn(i / kGroups, i % kGroups);
  }

  // The sums from outside the network. `read(tile, columns)` gives two tiles of the rows.
  template <bool kBackward, typename Fn>
  __device__ __forceinline__ void enter(const Weights<kAllStaged>& all, int layer, Fn&& read) {
    const int tiles = all.net.tiles[layer + kBackward];
    const ptx::Words* weights = all.of(layer, kBackward);
    start_all<kBackward>(all, layer);
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile += 2, weights += 2 * kTiles * kWarpSize) {
      Column columns[2] = {};
      read(tile, columns);
      add_all(columns[0], weights);
      if (tile + 1 < tiles) add_all(columns[1], weights + kTiles * kWarpSize);
    }
  }

  // The sums from the values of the neighbouring hidden layer.
  template <bool kBackward>
  __device__ __forceinline__ void advance(const Weights<kAllStaged>& all, int layer) {
    const ptx::Words* weights = all.of(layer, kBackward);
    start_all<kBackward>(all, layer);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      add_all(values[tile], weights + tile * kTiles * kWarpSize);
    }
  }

  // Takes the values through the outermost layer, and out to memory.
  template <bool kBackward>
  __device__ __forceinline__ void leave(const Weights<kAllStaged>& all, int layer,
                                        const RowRange<T, kGroups>& rows, const Matrix& to) const {
    const int tiles = all.net.tiles[layer + !kBackward];
    const ptx::Words* weights = all.of(layer, kBackward);
#pragma unroll 1
    for (int tile = 0; tile * kTile < to.width; ++tile) {
      Sums outputs[kGroups];
      start<kBackward>(all, layer, tile, outputs);
#pragma unroll
      for (int k = 0; k < kTiles; ++k) {
        add(outputs, values[k], weights[(k * tiles + tile) * kWarpSize]);
      }
      rows.store(to, tile, outputs);
    }
  }

  // The values from the sums. Unless that is by ReLU, `keep(tile, group, slopes)` is called too.
  template <typename Fn>
  __device__ __forceinline__ void activate_all(Activation activation, Fn&& keep) {
    if (activation == Activation::kRelu) {
      each([&](int tile, int group) {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const float* z = sums[tile][group].pair(word);
          values[tile][group][word] = ptx::pack<T, true>(z[0], z[1]);
        }
      });
    } else if (activation == Activation::kSoftplus) {
      activate_by<Activation::kSoftplus>(keep);
    } else if (activation == Activation::kSilu) {
      activate_by<Activation::kSilu>(keep);
    } else {
      activate_by<Activation::kSine>(keep);
    }
  }

 private:
  template <bool kBackward>
  __device__ __forceinline__ static void start(const Weights<kAllStaged>& all, int layer, int tile,
                                               Sums (&to)[kGroups]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vec<float, 4> bias = {};
      if (!kBackward && all.net.with_biases) bias = all.biases_of(layer)[8 * tile + 4 * half];
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) to[i / 4].halves[half][i % 4] = bias[i % 4];
    }
  }

  template <bool kBackward>
  __device__ __forceinline__ void start_all(const Weights<kAllStaged>& all, int layer) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) start<kBackward>(all, layer, tile, sums[tile]);
  }

  __device__ __forceinline__ static void add(Sums (&to)[kGroups], const Column& column,
                                             ptx::Words weights) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      ptx::mma<T>(to[group].halves[0], column[group], weights[0], weights[1]);
      ptx::mma<T>(to[group].halves[1], column[group], weights[2], weights[3]);
    }
  }

  __device__ __forceinline__ void add_all(const Column& column, const ptx::Words* weights) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) add(sums[tile], column, weights[tile * kWarpSize]);
  }

  template <Activation kActivation, typename Fn>
  __device__ __forceinline__ void activate_by(Fn& keep) {
    each([&](int tile, int group) {
      ptx::Words slopes;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float* z = sums[tile][group].pair(word);
        const float2 low = activate<kActivation>(z[0]), high = activate<kActivation>(z[1]);
        values[tile][group][word] = ptx::pack<T>(low.x, high.x);
        slopes[word] = ptx::pack<T>(low.y, high.y);
      }
      keep(tile, group, slopes);
    });
  }
};

}  // namespace jax_ext::fields
