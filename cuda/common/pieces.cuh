// Cutting rows of any width into the pieces that threads hold, so that an odd width costs little
// more than a round one.
#pragma once

#include "common/rows.cuh"

namespace jax_ext {

// Each piece is V adjacent values, which move as one vector.
template <int V>
struct VectorPieces {
  static constexpr int kValues = V;
  int width, count;

  explicit VectorPieces(int64_t width) : width(width), count(width / V) {}

  template <typename T>
  __device__ Vec<T, V> load(const T* array, int64_t row, int piece) const {
    return load_vec<V>(array + row * width + piece * V);
  }
  template <typename T>
  __device__ Vec<T, V> load_once(const T* array, int64_t row, int piece) const {
    return jax_ext::load_once<V>(array + row * width + piece * V);
  }
  template <typename T>
  __device__ void store(T* array, int64_t row, int piece, const Vec<T, V>& values) const {
    store_vec(array + row * width + piece * V, values);
  }
  // Calls `fn(address, vector)` for each part of `values` that is contiguous in the array.
  template <typename T, typename Fn>
  __device__ void visit(T* array, int64_t row, int piece, const Vec<T, V>& values, Fn fn) const {
    fn(array + row * width + piece * V, values);
  }
};

// Piece p is the values p, p + count, p + 2 * count and so on, with zeros past the row's end. They
// move one by one, but adjacent threads move adjacent values, and each has several in flight.
struct StridedPieces {
  static constexpr int kValues = 4;
  int width, count;

  explicit StridedPieces(int64_t width) : width(width), count(ceil_div(width, kValues)) {}

  template <typename T>
  __device__ Vec<T, kValues> load(const T* array, int64_t row, int piece) const {
    const T* from = array + row * width + piece;
    Vec<T, kValues> values;
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = has(piece, i) ? from[i * count] : T{};
    return values;
  }
  // Neighbouring loads share sectors, so these stay in the cache.
  template <typename T>
  __device__ Vec<T, kValues> load_once(const T* array, int64_t row, int piece) const {
    return load(array, row, piece);
  }
  template <typename T>
  __device__ void store(T* array, int64_t row, int piece, const Vec<T, kValues>& values) const {
    visit(array, row, piece, values, [](T* to, const Vec<T, 1>& value) { *to = value[0]; });
  }
  template <typename T, typename Fn>
  __device__ void visit(T* array, int64_t row, int piece, const Vec<T, kValues>& values,
                        Fn fn) const {
    T* to = array + row * width + piece;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (has(piece, i)) fn(to + i * count, Vec<T, 1>{values[i]});
    }
  }

 private:
  __device__ bool has(int piece, int i) const { return piece + i * count < width; }
};

// Calls `fn(pieces)`: vectors of V where the width and the `buffers` allow, and else strided ones.
// V of 1 always gives strided ones.
template <int V, typename Fn>
void dispatch_pieces(int64_t width, std::initializer_list<Tensor> buffers, Fn&& fn) {
  require(width < INT_MAX - StridedPieces::kValues, "a row has too many elements");
  if constexpr (V > 1) {
    if (width % V == 0 && aligned(buffers)) return fn(VectorPieces<V>(width));
  }
  fn(StridedPieces(width));
}

}  // namespace jax_ext
