// The kernels of training are also compiled for the two common layouts alone. Without the code for
// the others, they spill fewer registers.
#pragma once

#include "rays/layout.cuh"

namespace jax_ext::rays {

enum class Form { kAny, kShortDense, kPacked };

// Calls `fn(std::integral_constant<Form, F>{})`. The packed form prefetches `Lead` tiles ahead,
// so it needs well over that many. To save compile time, only float32 has forms of its own.
template <typename T, int Lead, typename Fn>
void dispatch_form(const Layout& layout, Fn&& fn) {
  if constexpr (std::is_same_v<T, float>) {
    if (layout.rays_per_tile) return fn(std::integral_constant<Form, Form::kShortDense>{});
    if (layout.starts && layout.tiles > 2 * Lead)
      return fn(std::integral_constant<Form, Form::kPacked>{});
  }
  fn(std::integral_constant<Form, Form::kAny>{});
}

}  // namespace jax_ext::rays
