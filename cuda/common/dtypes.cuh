// From run-time dtypes and flags to template arguments, and wide loads and stores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numeric>
#include <type_traits>

#include "common/call.h"

namespace jax_ext {

template <typename T>
struct Tag {
  using type = T;
};

// The type that sums of T accumulate in.
template <typename T>
using Acc =
    std::conditional_t<std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>, float, T>;

// Calls `fn(Tag<T>{})`.
template <typename Fn>
void dispatch_float(DType dtype, Fn&& fn) {
  switch (dtype) {
    case DType::kF16:
      return fn(Tag<__half>{});
    case DType::kBF16:
      return fn(Tag<__nv_bfloat16>{});
    case DType::kF32:
      return fn(Tag<float>{});
    case DType::kF64:
      return fn(Tag<double>{});
    default:
      require(false, "the kernel needs float16, bfloat16, float32 or float64");
  }
}

template <typename Fn>
void dispatch_half(DType dtype, Fn&& fn) {
  require(dtype == DType::kF16 || dtype == DType::kBF16, "the kernel needs float16 or bfloat16");
  dtype == DType::kF16 ? fn(Tag<__half>{}) : fn(Tag<__nv_bfloat16>{});
}

// Calls `fn(std::true_type{})` or `fn(std::false_type{})`.
template <typename Fn>
void dispatch_bool(bool value, Fn&& fn) {
  value ? fn(std::true_type{}) : fn(std::false_type{});
}

// N values that move in the widest accesses, of up to 16 bytes, that divide their size.
template <typename T, int N>
struct alignas(std::gcd(sizeof(T) * N, size_t{kVectorBytes})) Vec {
  T v[N];
  __host__ __device__ T& operator[](int i) { return v[i]; }
  __host__ __device__ const T& operator[](int i) const { return v[i]; }
};

// N values at any address that suits one of them. They move one by one.
template <typename T, int N>
struct UnalignedVec {
  T v[N];

  UnalignedVec() = default;
  __device__ UnalignedVec(const Vec<T, N>& values) {
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = values[i];
  }
  __device__ operator Vec<T, N>() const {
    Vec<T, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = v[i];
    return values;
  }
};

template <typename V = Vec<char, kVectorBytes>>
__host__ __device__ bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(V) == 0;
}

// `from` and `to` must be aligned like Vec<T, N>, which a buffer from XLA need not be: see Tensor.
template <int N, typename T>
__device__ Vec<T, N> load_vec(const T* from) {
  return *reinterpret_cast<const Vec<T, N>*>(from);
}

template <int N, typename T>
__device__ void store_vec(T* to, const Vec<T, N>& values) {
  *reinterpret_cast<Vec<T, N>*>(to) = values;
}

template <typename To, typename From, int N>
__device__ Vec<To, N> cast_vec(const Vec<From, N>& values) {
  Vec<To, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = static_cast<To>(values[i]);
  return result;
}

}  // namespace jax_ext
