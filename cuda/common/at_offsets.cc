// Runs any other handler on views that start inside its buffers.
//
// XLA passes a slice in place only for some sizes and in some programs, so tests cannot count on it
// to reach every operand and result. With this handler they choose each offset themselves: see
// tests/conformance/offsets.py.
#include <list>

#include "common/call.h"

namespace jax_ext {
namespace {

// The attribute "input <name>" or "output <name>" holds a view's offset and then its shape.
class OffsetCall final : public Call {
 public:
  explicit OffsetCall(const Call& whole) : whole_(whole) {
    stream = whole.stream, workspace = whole.workspace;
    const std::string_view operands = text("inputs");
    read_leading_axes(input(operands.substr(0, operands.find(','))).dims);
  }

  Tensor input(std::string_view name) const override {
    return view(whole_.input(name), "input " + std::string(name));
  }
  Tensor output(std::string_view name) const override {
    return view(whole_.output(name), "output " + std::string(name));
  }
  int64_t integer(std::string_view name) const override { return whole_.integer(name); }
  double real(std::string_view name) const override { return whole_.real(name); }
  std::string_view text(std::string_view name) const override { return whole_.text(name); }
  std::vector<int64_t> integers(std::string_view name) const override {
    return whole_.integers(name);
  }

 private:
  Tensor view(const Tensor& buffer, const std::string& attribute) const {
    if (!buffer) return buffer;
    const std::vector<int64_t>& numbers = views_.emplace_back(integers(attribute));
    return {static_cast<char*>(buffer.data) + numbers[0] * buffer.item_bytes(), buffer.dtype,
            numbers.data() + 1, static_cast<int>(numbers.size()) - 1};
  }

  const Call& whole_;
  mutable std::list<std::vector<int64_t>> views_;  // what the tensors' dims point into
};

void at_offsets(Call& call) {
  OffsetCall inner(call);
  registry().at(std::string(call.text("target"))).handler(inner);
}
JAX_EXT_HANDLER(at_offsets);

}  // namespace
}  // namespace jax_ext
