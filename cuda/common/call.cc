#include "common/call.h"

#include "xla/ffi/api/ffi.h"

namespace jax_ext {
namespace {

namespace ffi = xla::ffi;

DType to_dtype(XLA_FFI_DataType dtype) {
  switch (dtype) {
      // clang-format off
    case XLA_FFI_DataType_PRED: return DType::kBool;
    case XLA_FFI_DataType_S8: return DType::kI8;
    case XLA_FFI_DataType_S16: return DType::kI16;
    case XLA_FFI_DataType_S32: return DType::kI32;
    case XLA_FFI_DataType_S64: return DType::kI64;
    case XLA_FFI_DataType_U8: return DType::kU8;
    case XLA_FFI_DataType_U16: return DType::kU16;
    case XLA_FFI_DataType_U32: return DType::kU32;
    case XLA_FFI_DataType_U64: return DType::kU64;
    case XLA_FFI_DataType_F16: return DType::kF16;
    case XLA_FFI_DataType_BF16: return DType::kBF16;
    case XLA_FFI_DataType_F32: return DType::kF32;
    case XLA_FFI_DataType_F64: return DType::kF64;
    default: throw std::runtime_error("a buffer has a dtype that no kernel takes");
      // clang-format on
  }
}

// The buffer whose place in a comma-separated list is that of `name`.
Tensor buffer_named(std::string_view names, std::string_view name, void* const* buffers) {
  for (int place = 0; !names.empty(); ++place) {
    const size_t comma = names.find(',');
    if (names.substr(0, comma) == name) {
      const auto* buffer = static_cast<const XLA_FFI_Buffer*>(buffers[place]);
      return {buffer->data, to_dtype(buffer->dtype), buffer->dims, static_cast<int>(buffer->rank)};
    }
    names.remove_prefix(comma == names.npos ? names.size() : comma + 1);
  }
  return {};
}

template <typename T>
T attribute(const XLA_FFI_CallFrame* frame, std::string_view name) {
  auto value = ffi::Dictionary(&frame->attrs).get<T>(name);
  if (!value.has_value()) {
    throw std::runtime_error("attribute " + std::string(name) + ": " + value.error().message());
  }
  return *value;
}

// One XLA binding serves every handler; this tells it which one is being called.
struct Current {
  const XLA_FFI_CallFrame* frame;
  const char* name;
  Handler handler;
};
thread_local Current current;

ffi::Error execute(cudaStream_t stream, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  try {
    Call call(current.frame, stream);
    current.handler(call);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_ext ") + current.name + ": " + error.what());
  }
}

}  // namespace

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

void* Workspace::take_bytes(int64_t bytes) {
  char* piece = next_ + (-reinterpret_cast<uintptr_t>(next_) & 255);
  require(bytes <= end_ - piece, "the workspace is smaller than the kernel needs");
  next_ = piece + bytes;
  return piece;
}

Call::Call(const XLA_FFI_CallFrame* frame, cudaStream_t stream) : stream(stream), frame_(frame) {
  // Sizes come from the buffers, not from attributes, because sharding shrinks the leading axes.
  const auto* first = static_cast<const XLA_FFI_Buffer*>(frame->args.args[0]);
  const int64_t batch_ndim = integer("batch_ndim"), row_ndim = integer("row_ndim");
  for (int64_t axis = 0; axis < batch_ndim + row_ndim; ++axis) {
    (axis < batch_ndim ? batch_ : rows_) *= first->dims[axis];
  }
  const Tensor scratch = output("workspace");
  workspace = Workspace(scratch.data, scratch.bytes());
}

Tensor Call::input(std::string_view name) const {
  return buffer_named(text("inputs"), name, frame_->args.args);
}

Tensor Call::output(std::string_view name) const {
  return buffer_named(text("outputs"), name, frame_->rets.rets);
}

int64_t Call::integer(std::string_view name) const { return attribute<int64_t>(frame_, name); }

double Call::real(std::string_view name) const { return attribute<double>(frame_, name); }

std::string_view Call::text(std::string_view name) const {
  return attribute<std::string_view>(frame_, name);
}

std::vector<int64_t> Call::integers(std::string_view name) const {
  const auto values = attribute<ffi::Span<const int64_t>>(frame_, name);
  return {values.begin(), values.end()};
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

XLA_FFI_Error* dispatch(XLA_FFI_CallFrame* frame, const char* name, Handler handler) {
  static const auto* binding = ffi::Ffi::Bind()
                                   .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(execute, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  current = {frame, name, handler};
  return binding->Call(frame);
}

std::vector<std::pair<const char*, Entry>>& registry() {
  static std::vector<std::pair<const char*, Entry>> handlers;
  return handlers;
}

}  // namespace jax_ext
