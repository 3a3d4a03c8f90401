#include "common/call.h"

#include <algorithm>

namespace jax_ext {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

int64_t Tensor::dim(int from_end) const {
  require(from_end < 0 && rank + from_end >= 0, "a buffer has too few axes");
  return dims[rank + from_end];
}

int64_t Tensor::size() const {
  int64_t count = *this ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) count *= dims[axis];
  return count;
}

int64_t Tensor::item_bytes() const {
  static constexpr int kBytes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
  return kBytes[static_cast<int>(dtype)];
}

int alignment_of(std::initializer_list<Tensor> tensors) {
  uintptr_t bits = kVectorBytes;
  for (const Tensor& tensor : tensors) bits |= reinterpret_cast<uintptr_t>(tensor.data);
  return static_cast<int>(bits & -bits);
}

void* Workspace::take_bytes(int64_t bytes) {
  const uintptr_t piece = next_ + -next_ % kAlignment;
  require(bytes <= static_cast<int64_t>(end_ - piece),
          "the workspace is smaller than the kernel needs");
  next_ = piece + bytes;
  if (peak_) *peak_ = std::max(*peak_, next_);
  return reinterpret_cast<void*>(piece);
}

// Sizes come from the buffers, not from attributes, because sharding shrinks the leading axes.
void Call::read_leading_axes(const int64_t* dims_of_first_operand) {
  const int64_t batch_ndim = integer("batch_ndim"), row_ndim = integer("row_ndim");
  for (int64_t axis = 0; axis < batch_ndim + row_ndim; ++axis) {
    (axis < batch_ndim ? batch_ : rows_) *= dims_of_first_operand[axis];
  }
}

Tensor Call::aligned_input(std::string_view name) {
  Tensor tensor = input(name);
  if (aligned({tensor})) return tensor;
  void* copy = workspace.take<char>(tensor.bytes());
  copy_bytes(copy, tensor.data, tensor.bytes(), stream);
  tensor.data = copy;
  return tensor;
}

void fill_bytes(void* data, int value, int64_t bytes, cudaStream_t stream) {
  if (bytes > 0 && !in_dry_run()) check(cudaMemsetAsync(data, value, bytes, stream));
}

void copy_bytes(void* to, const void* from, int64_t bytes, cudaStream_t stream) {
  if (bytes > 0 && !in_dry_run()) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
  }
}

std::map<std::string, Registration>& registry() {
  static std::map<std::string, Registration> handlers;
  return handlers;
}

}  // namespace jax_ext
