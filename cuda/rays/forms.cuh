// The kernels of training are also compiled for the two common layouts alone. Without the code for
// the others, they spill fewer registers.
#pragma once

#include "rays/layout.cuh"

namespace jax_ext::rays {

enum class Form { kAny, kShortDense, kPacked };

// Calls `fn(std::integral_constant<Form, F>{})`. The packed form is for more than `fewest_tiles`.
// Only float32 has forms of its own, to spare compiling.
template <typename T, typename Fn>
void dispatch_form(const Layout& layout, int fewest_tiles, Fn&& fn) {
  if constexpr (std::is_same_v<T, float>) {
    if (layout.rays_per_tile) return fn(std::integral_constant<Form, Form::kShortDense>{});
    if (layout.starts && layout.tiles > fewest_tiles)
      return fn(std::integral_constant<Form, Form::kPacked>{});
  }
  fn(std::integral_constant<Form, Form::kAny>{});
}

}  // namespace jax_ext::rays
