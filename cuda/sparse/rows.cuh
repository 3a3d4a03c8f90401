// Feature rows that can be read 16 bytes at a time, whatever their channel count.
#pragma once

#include "common/dtypes.cuh"
#include "common/ptx.cuh"
#include "sparse/route.cuh"

namespace jax_ext::sparse {

template <typename T>
constexpr int kPerVector = 16 / sizeof(T);

template <typename T>
struct Rows {
  const T* data;  // [samples, count, width]
  int count;
  int width;  // a multiple of kPerVector; channels past the real ones are zero
  bool aligned;
};

// Starts copying one vector of a row to shared memory, or zeros unless it is `wanted`. Rows that
// are not aligned cannot be copied asynchronously, and go through registers.
template <bool kAligned, typename T>
__device__ void fetch_vector(void* to, const T* from, bool wanted) {
  if constexpr (kAligned) {
    ptx::copy16(to, from, wanted);
  } else {
#pragma unroll 1
    for (int i = 0; i < kPerVector<T>; ++i) static_cast<T*>(to)[i] = wanted ? from[i] : T(0.f);
  }
}

// Each file needs its own copy, since some are compiled for one architecture alone.
namespace {

template <typename T>
__global__ void pad_rows(const T* from, T* to, int64_t vectors, int channels) {
  const int64_t vector = global_thread();
  if (vector >= vectors) return;
  const int per_row = ceil_div(channels, kPerVector<T>);
  const int64_t line = quotient(vector, per_row);
  const int first = (vector - line * per_row) * kPerVector<T>;
  const T* row = from + line * channels;
  Vec<T, kPerVector<T>> values;
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i)
    values[i] = first + i < channels ? row[first + i] : T(0.f);
  store_vec(to + vector * kPerVector<T>, values);
}

// Each row is gathered many times, so one padded copy costs less than narrow loads would.
template <typename T>
Rows<T> whole_vector_rows(Call& call, const Tensor& features) {
  const int count = features.dim(-2), channels = features.dim(-1);
  const int width = ceil_div(channels, kPerVector<T>) * kPerVector<T>;
  if (width == channels) return {features.as<T>(), count, width, aligned({features})};
  const int64_t size = features.size() / channels * width, vectors = size / kPerVector<T>;
  T* padded = call.workspace.take<T>(size);
  launch(pad_rows<T>, {blocks_for(vectors, 256), 256}, call.stream, features.as<T>(), padded,
         vectors, channels);
  return {padded, count, width, true};
}

}  // namespace
}  // namespace jax_ext::sparse
