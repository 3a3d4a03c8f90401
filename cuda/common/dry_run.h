// Measuring a handler's workspace by running its host code on shapes alone.
//
// A handler's calls of `Workspace::take` are thus the only statement of what it needs. They may
// depend on shapes, attributes and alignment, but not on the device: a program can be lowered on a
// machine with no GPU and run on another.
#pragma once

#include <tuple>
#include <variant>

#include "common/call.h"

namespace jax_ext {

using BufferType =
    std::tuple<std::string, std::string, std::vector<int64_t>>;  // name, dtype, shape
using Attributes =
    std::map<std::string, std::variant<int64_t, double, std::string, std::vector<int64_t>>,
             std::less<>>;

int64_t workspace_bytes(const std::string& target, const std::vector<BufferType>& operands,
                        const std::vector<BufferType>& results, const Attributes& attributes);

}  // namespace jax_ext
