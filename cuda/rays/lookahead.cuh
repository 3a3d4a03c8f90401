// A block of packed rays reads its boundaries, then its samples and the starts of its rays, and has
// no loads in flight while it scans. So each block prefetches all three for a later one, whose
// chain of reads then ends in L2, and the memory stays busy during the scans.
#pragma once

#include "rays/tile.cuh"

namespace jax_ext::rays {

// In tiles: enough to cover the memory's latency, and little enough to stay in L2.
constexpr int lead_for(int bytes_per_sample) { return (5 << 20) / (kStride * bytes_per_sample); }

// Prefetches for the tile that is `Lead` after this block's, in the packed form only.
template <Form F, int Lead>
class Lookahead {
 public:
  __device__ explicit Lookahead(const Tile& tile) : layout_(tile.layout), element_(tile.element) {
    index_ = tile.index + Lead;
    active_ = F == Form::kPacked && threadIdx.x == 0 && is_whole(index_);
    if (!active_) return;
    slot_ = layout_.boundaries(element_)[index_].slot;
    if (is_whole(index_ + Lead)) prefetch(layout_.boundaries(element_) + index_ + Lead);
  }

  // The arrays have C channels, and may be null.
  template <int C = 1, typename... T>
  __device__ void prefetch_samples(const T*... arrays) const {
    if (!active_) return;
    const int64_t first = (int64_t{element_} * layout_.samples + index_ * kStride) & -kItems;
    const auto one = [&](const auto* array) {
      if (array && is_aligned(array))
        prefetch_bytes(array + first * C, kStride * C * sizeof *array);
    };
    (one(arrays), ...);
  }

  // Call this after `find_rays`, by when the later tile's boundary has arrived.
  __device__ void prefetch_rays() const {
    if (!active_ || layout_.order) return;
    constexpr unsigned kLine = 128 / sizeof(int);
#pragma unroll
    for (unsigned step = 0; step <= kLine; step += kLine) {
      const int64_t ray = int64_t{element_} * layout_.rays + min(slot_ + step, layout_.rays - 1u);
      prefetch(layout_.starts + ray), prefetch(layout_.counts + ray);
    }
  }

 private:
  // The last tile may be short.
  __device__ bool is_whole(int index) const { return index >= 0 && index < layout_.tiles - 1; }

  const Layout& layout_;
  int element_, index_;
  unsigned slot_ = 0;
  bool active_;
};

}  // namespace jax_ext::rays
