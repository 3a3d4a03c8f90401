#include "common/fill.h"
#include "common/launch.cuh"

namespace jax_ext {
namespace {

constexpr int kMostFills = 4;
constexpr int kThreads = 256;

struct Fills {
  Fill each[kMostFills];
};

// Thread n has the n-th aligned vector that a buffer touches.
__global__ void fill_vectors(Fills fills) {
  let_next_kernel_start();
#pragma unroll
  for (const Fill& fill : fills.each) {
    auto* data = static_cast<uint8_t*>(fill.data);
    const int misaligned = reinterpret_cast<uintptr_t>(data) % kVectorBytes;
    const int64_t first = global_thread() * kVectorBytes - misaligned, end = first + kVectorBytes;
    if (first >= 0 && end <= fill.bytes) {
      const uint32_t word = fill.value * 0x01010101u;
      *reinterpret_cast<uint4*>(data + first) = {word, word, word, word};
    } else {
#pragma unroll 1
      for (int64_t i = max(first, int64_t{0}); i < min(end, fill.bytes); ++i) data[i] = fill.value;
    }
  }
  if (blockIdx.x == 0) wait_for_previous_kernel();  // so that this one ends last
}

void launch_fills(std::initializer_list<Fill> fills, bool overlaps, cudaStream_t stream) {
  require(fills.size() <= kMostFills, "too many buffers to fill at once");
  Fills all = {};
  std::copy(fills.begin(), fills.end(), all.each);
  int64_t longest = 0;
  for (const Fill& fill : fills) longest = std::max(longest, fill.bytes);
  const dim3 blocks = blocks_for(longest + kVectorBytes - 1, kThreads * kVectorBytes);
  launch(fill_vectors, {blocks, kThreads, 0, overlaps}, stream, all);
}

}  // namespace

void fill_together(std::initializer_list<Fill> fills, cudaStream_t stream) {
  launch_fills(fills, false, stream);
}

void fill_meanwhile(const Fill& fill, cudaStream_t stream) { launch_fills({fill}, true, stream); }

}  // namespace jax_ext
