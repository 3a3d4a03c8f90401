// `accumulate` for many channels, where threads divide a sample's channels rather than the samples.
#pragma once

#include "common/call.h"

namespace jax_ext::rays {

void accumulate_wide(Call& call);
void accumulate_wide_backward(Call& call);

}  // namespace jax_ext::rays
