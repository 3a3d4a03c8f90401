// A call as XLA's foreign function interface delivers it.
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

class XlaCall final : public Call {
 public:
  XlaCall(const XLA_FFI_CallFrame* frame, cudaStream_t on) : frame_(frame) {
    stream = on;
    read_leading_axes(static_cast<const XLA_FFI_Buffer*>(frame->args.args[0])->dims);
    const Tensor scratch = output("workspace");
    workspace = Workspace(reinterpret_cast<uintptr_t>(scratch.data), scratch.bytes());
  }

  Tensor input(std::string_view name) const override {
    return buffer_named(text("inputs"), name, frame_->args.args);
  }
  Tensor output(std::string_view name) const override {
    return buffer_named(text("outputs"), name, frame_->rets.rets);
  }
  int64_t integer(std::string_view name) const override { return attribute<int64_t>(name); }
  double real(std::string_view name) const override { return attribute<double>(name); }
  std::string_view text(std::string_view name) const override {
    return attribute<std::string_view>(name);
  }
  std::vector<int64_t> integers(std::string_view name) const override {
    const auto values = attribute<ffi::Span<const int64_t>>(name);
    return {values.begin(), values.end()};
  }

 private:
  template <typename T>
  T attribute(std::string_view name) const {
    auto value = ffi::Dictionary(&frame_->attrs).get<T>(name);
    if (!value.has_value()) {
      throw std::runtime_error("attribute " + std::string(name) + ": " + value.error().message());
    }
    return *value;
  }

  const XLA_FFI_CallFrame* frame_;
};

// One XLA binding serves every handler; this tells it which one is being called.
struct Current {
  const XLA_FFI_CallFrame* frame;
  const char* name;
  Handler handler;
};
thread_local Current current;

ffi::Error execute(cudaStream_t stream, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  try {
    XlaCall call(current.frame, stream);
    current.handler(call);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_ext ") + current.name + ": " + error.what());
  }
}

}  // namespace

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

}  // namespace jax_ext
