// What a handler sees of one XLA custom call. Only call.cc includes XLA's own headers, which keeps
// their templates out of nvcc.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jax_ext {

enum class DType { kBool, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kF16, kBF16, kF32, kF64 };

// A row-major device buffer. One that the call left out is false and has null data.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kU8;
  const int64_t* dims = nullptr;
  int rank = 0;

  explicit operator bool() const { return dims != nullptr || data != nullptr; }
  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
  // Axes count from the end, as -1, -2, ..., because batch axes lead.
  int64_t dim(int from_end) const;
  int64_t size() const;
  int64_t item_bytes() const;
  int64_t bytes() const { return size() * item_bytes(); }
};

// Hands out pieces of the workspace that the kernel's Python rule asked XLA for. It starts as
// garbage. Each piece is aligned to 256 bytes; a copy of the workspace lends the same memory again.
class Workspace {
 public:
  Workspace() = default;
  Workspace(void* data, int64_t bytes) : next_(static_cast<char*>(data)), end_(next_ + bytes) {}

  template <typename T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  void* take_bytes(int64_t bytes);
  char* next_ = nullptr;
  char* end_ = nullptr;
};

// Operands, results and attributes go by the names that they have in Python.
class Call {
 public:
  Call(const XLA_FFI_CallFrame* frame, cudaStream_t stream);

  Tensor input(std::string_view name) const;
  Tensor output(std::string_view name) const;

  int64_t batch() const { return batch_; }  // product of the batch axes, which every buffer has
  int64_t rows() const { return rows_; }    // product of the row axes, which tables lack

  int64_t integer(std::string_view name) const;
  bool flag(std::string_view name) const { return integer(name) != 0; }
  double real(std::string_view name) const;
  std::string_view text(std::string_view name) const;
  std::vector<int64_t> integers(std::string_view name) const;

  const cudaStream_t stream;
  Workspace workspace;

 private:
  const XLA_FFI_CallFrame* frame_;
  int64_t batch_ = 1;
  int64_t rows_ = 1;
};

// Handlers report failure by throwing; XLA raises it in Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}
void check(cudaError_t status);

using Handler = void (*)(Call&);
using Entry = XLA_FFI_Error* (*)(XLA_FFI_CallFrame*);

XLA_FFI_Error* dispatch(XLA_FFI_CallFrame* frame, const char* name, Handler handler);
std::vector<std::pair<const char*, Entry>>& registry();

}  // namespace jax_ext

// Registers `void name(Call&)` as the custom call "jax_ext_<name>".
#define JAX_EXT_HANDLER(name)                                                                  \
  static const bool name##_is_registered =                                                     \
      (::jax_ext::registry().emplace_back(                                                     \
           "jax_ext_" #name,                                                                   \
           +[](XLA_FFI_CallFrame* frame) { return ::jax_ext::dispatch(frame, #name, name); }), \
       true)
