// What a handler sees of one XLA custom call. Only xla_call.cc includes XLA's own headers, which
// keeps their templates out of nvcc.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jax_ext {

// Handlers report failure by throwing; XLA raises it in Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}
void check(cudaError_t status);

enum class DType { kBool, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kF16, kBF16, kF32, kF64 };

// A row-major device buffer. One that the call left out is false and has null data.
//
// XLA passes slices of operands and results in place, so `data` is aligned only to one element. A
// kernel that moves several elements at once must ask `aligned` here or `is_aligned` on the device.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kU8;
  const int64_t* dims = nullptr;
  int rank = 0;

  explicit operator bool() const { return dims != nullptr || data != nullptr; }
  template <typename T>
  T* as() const {
    require(reinterpret_cast<uintptr_t>(data) % alignof(T) == 0,
            "a buffer is not aligned for the type that the kernel reads it as");
    return static_cast<T*>(data);
  }
  // Axes count from the end, as -1, -2, ..., because batch axes lead.
  int64_t dim(int from_end) const;
  int64_t size() const;
  int64_t item_bytes() const;
  int64_t bytes() const { return size() * item_bytes(); }
};

constexpr int kVectorBytes = 16;  // the widest access that one thread can make

// The widest access, in bytes, that the start of every one of these buffers allows.
int alignment_of(std::initializer_list<Tensor> tensors);

inline bool aligned(std::initializer_list<Tensor> tensors) {
  return alignment_of(tensors) == kVectorBytes;
}

// Hands out pieces of the call's scratch memory, which starts as garbage. A copy of a workspace
// lends the same memory again. Nothing else states its size: see dry_run.h.
class Workspace {
 public:
  static constexpr int kAlignment = 256;  // of each piece

  Workspace() = default;
  // If given, `peak` follows the highest address that this workspace or a copy has handed out.
  Workspace(uintptr_t start, int64_t bytes, uintptr_t* peak = nullptr)
      : next_(start), end_(start + bytes), peak_(peak) {}

  template <typename T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  void* take_bytes(int64_t bytes);
  uintptr_t next_ = 0, end_ = 0;
  uintptr_t* peak_ = nullptr;
};

// Operands, results and attributes go by the names that they have in Python.
class Call {
 public:
  virtual Tensor input(std::string_view name) const = 0;
  virtual Tensor output(std::string_view name) const = 0;

  // An operand that suits the widest accesses: itself, or else a copy in the workspace. Room for
  // the copy is always set aside, so this is for operands that are small beside the rest.
  Tensor aligned_input(std::string_view name);

  int64_t batch() const { return batch_; }  // product of the batch axes, which every buffer has
  int64_t rows() const { return rows_; }    // product of the row axes, which tables lack

  virtual int64_t integer(std::string_view name) const = 0;
  bool flag(std::string_view name) const { return integer(name) != 0; }
  virtual double real(std::string_view name) const = 0;
  virtual std::string_view text(std::string_view name) const = 0;
  virtual std::vector<int64_t> integers(std::string_view name) const = 0;

  cudaStream_t stream = nullptr;
  Workspace workspace;

 protected:
  ~Call() = default;
  void read_leading_axes(const int64_t* dims_of_first_operand);

 private:
  int64_t batch_ = 1;
  int64_t rows_ = 1;
};

// True while this thread runs a handler only to measure its workspace, perhaps with no GPU. Every
// function of common/ that would use the device then does nothing.
bool in_dry_run();

void fill_bytes(void* data, int value, int64_t bytes, cudaStream_t stream);
void copy_bytes(void* to, const void* from, int64_t bytes, cudaStream_t stream);

using Handler = void (*)(Call&);

struct Registration {
  Handler handler;
  XLA_FFI_Error* (*entry)(XLA_FFI_CallFrame*);  // what XLA calls
};

std::map<std::string, Registration>& registry();
XLA_FFI_Error* dispatch(XLA_FFI_CallFrame* frame, const char* name, Handler handler);

}  // namespace jax_ext

// Registers `void name(Call&)` as the custom call "jax_ext_<name>".
#define JAX_EXT_HANDLER(name)                                                                \
  static const bool name##_is_registered =                                                   \
      (::jax_ext::registry()["jax_ext_" #name] = {name,                                      \
                                                  +[](XLA_FFI_CallFrame* frame) {            \
                                                    return ::jax_ext::dispatch(frame, #name, \
                                                                               name);        \
                                                  }},                                        \
       true)
