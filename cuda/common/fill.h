// Filling several buffers in one launch, which takes less time than a memset for each.
#pragma once

#include <initializer_list>

#include "common/call.h"

namespace jax_ext {

struct Fill {
  void* data;
  int64_t bytes;
  uint8_t value;
};

// Fills up to four buffers. The next kernel may start early, by programmatic dependent launch.
void fill_together(std::initializer_list<Fill> fills, cudaStream_t stream);

// Fills a buffer while the call's previous kernels, which must not touch it, may still be running.
void fill_meanwhile(const Fill& fill, cudaStream_t stream);

}  // namespace jax_ext
