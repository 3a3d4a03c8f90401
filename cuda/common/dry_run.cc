#include "common/dry_run.h"

#include <algorithm>

namespace jax_ext {
namespace {

constexpr uintptr_t kAddress = 1 << 20;  // of every buffer; nothing reads it
constexpr int64_t kUnlimited = int64_t{1} << 62;

thread_local bool dry = false;

DType dtype_named(const std::string& name) {
  static const std::map<std::string, DType> kTypes = {
      {"bool", DType::kBool},   {"int8", DType::kI8},       {"int16", DType::kI16},
      {"int32", DType::kI32},   {"int64", DType::kI64},     {"uint8", DType::kU8},
      {"uint16", DType::kU16},  {"uint32", DType::kU32},    {"uint64", DType::kU64},
      {"float16", DType::kF16}, {"bfloat16", DType::kBF16}, {"float32", DType::kF32},
      {"float64", DType::kF64}};
  require(kTypes.count(name), "a buffer has a dtype that no kernel takes");
  return kTypes.at(name);
}

class DryCall final : public Call {
 public:
  // Every buffer starts `offset` elements past an aligned address.
  DryCall(const std::vector<BufferType>& operands, const std::vector<BufferType>& results,
          const Attributes& attributes, int offset)
      : operands_(operands), results_(results), attributes_(attributes), offset_(offset) {
    read_leading_axes(std::get<2>(operands.at(0)).data());
    workspace = Workspace(kAddress, kUnlimited, &peak_);
    dry = true;
  }
  ~DryCall() { dry = false; }

  int64_t bytes_taken() const { return peak_ - kAddress; }

  Tensor input(std::string_view name) const override { return named(operands_, name); }
  Tensor output(std::string_view name) const override { return named(results_, name); }
  int64_t integer(std::string_view name) const override { return attribute<int64_t>(name); }
  double real(std::string_view name) const override { return attribute<double>(name); }
  std::string_view text(std::string_view name) const override {
    return attribute<std::string>(name);
  }
  std::vector<int64_t> integers(std::string_view name) const override {
    return attribute<std::vector<int64_t>>(name);
  }

 private:
  Tensor named(const std::vector<BufferType>& buffers, std::string_view wanted) const {
    for (const auto& [name, dtype, shape] : buffers) {
      if (name != wanted) continue;
      Tensor tensor = {nullptr, dtype_named(dtype), shape.data(), static_cast<int>(shape.size())};
      tensor.data = reinterpret_cast<void*>(kAddress + offset_ * tensor.item_bytes());
      return tensor;
    }
    return {};
  }

  template <typename T>
  const T& attribute(std::string_view name) const {
    const auto found = attributes_.find(name);
    if (found == attributes_.end() || !std::holds_alternative<T>(found->second)) {
      throw std::runtime_error("attribute " + std::string(name) +
                               " is missing or of the wrong type");
    }
    return std::get<T>(found->second);
  }

  const std::vector<BufferType>&operands_, &results_;
  const Attributes& attributes_;
  const int offset_;
  uintptr_t peak_ = kAddress;
};

}  // namespace

bool in_dry_run() { return dry; }

int64_t workspace_bytes(const std::string& target, const std::vector<BufferType>& operands,
                        const std::vector<BufferType>& results, const Attributes& attributes) {
  int64_t bytes = 0;
  for (const int offset : {0, 1}) {  // only XLA knows which buffers will be aligned
    DryCall call(operands, results, attributes, offset);
    registry().at(target).handler(call);
    bytes = std::max(bytes, call.bytes_taken());
  }
  return bytes ? bytes + Workspace::kAlignment : 0;  // the workspace itself may start anywhere
}

}  // namespace jax_ext
