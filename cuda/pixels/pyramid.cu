// Lossless Laplacian pyramids of packed pixels, with one launch for each level in each direction.

#include <string>

#include "pixels/filter.cuh"
#include "pixels/reciprocal.cuh"

namespace jax_ext {
namespace {

constexpr int kRun = 4;
using Image = Stack<uint32_t>;
using Run = Vec<uint32_t, kRun>;
using Sums = Channels<uint32_t, 2>;
using Window = Sums[3][kRun / 2 + 2];

// The mean of the solid pixels in widened `sums`, rounded half up; 0 if there are none. The taps of
// a filter that meets only solid pixels total 2**bits.
__device__ uint32_t mean(Sums sums, int bits) {
  const uint32_t total = sums[1] >> 16;
  if (total == 1u << bits) {
    const uint32_t halves = 0x00010001u << (bits - 1);
    return __byte_perm((sums[0] + halves) >> bits, (sums[1] + halves) >> bits, 0x240) | 255u << 24;
  }
  if (total == 0) return 0;
  // Exact: the added half keeps each quotient 1 / 512 from an integer, far more than floats err.
  const float scale = reciprocal(static_cast<float>(total)), offset = total / 2 + 0.5f;
  const auto divide = [&](uint32_t sum) { return static_cast<uint32_t>((sum + offset) * scale); };
  return divide(sums[0] & 0xffff) | divide(sums[1] & 0xffff) << 8 | divide(sums[0] >> 16) << 16 |
         255u << 24;
}

// Stores `op(pixel, doubled pixel)` for a patch of two rows.
template <typename Op>
__device__ void store_patch(Image to, Place at, const Run (&patch)[2], const Window& window,
                            Op op) {
  Sums doubled[2][kRun];
  double_patch(window, doubled);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      run[i] = op(patch[row][i], mean(doubled[row][i], doubling_bits(row, i)));
    to.store(at.image, at.y + row, at.x, run);
  }
}

// Halves `image`, doubles the result again while it is in registers, and keeps the difference.
template <bool kAligned>
__global__ void __launch_bounds__(Strips<kRun>::kThreads)
    split_level(Image image, Image band, Image coarse, Strips<kRun> strips) {
  if (!strips.warp_has_work()) return;
  const Place at = strips.mine();
  const int last = min(at.y + strips.rows, coarse.extent.height);
  const Columns<kRun> columns(at.x, image.extent.width, false);
  const Columns<kRun / 2> coarse_columns(at.x / 2, coarse.extent.width, false);
  const auto load = [&](int y) { return image.load<kAligned>(at.image, y, columns); };
  const auto difference = [](uint32_t pixel, uint32_t doubled) {
    return Rgba::solid(pixel) ? combine<Subtract, Rgba, Rgba, Rgb210>(pixel, doubled) : 0;
  };

  Window window = {};
  const auto emit = [&](int y, const Sums(&sums)[kRun / 2]) {
    Vec<uint32_t, kRun / 2> halved;
#pragma unroll
    for (int i = 0; i < kRun / 2 + 2; ++i) window[0][i] = window[1][i], window[1][i] = window[2][i];
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      halved[i] = coarse.extent.has_row(y) && coarse_columns.at[i] >= 0 ? mean(sums[i], 8) : 0;
      window[2][i + 1] = widen(halved[i]);
    }
    window[2][0] = from_lane(-1, window[2][kRun / 2]);
    window[2][kRun / 2 + 1] = from_lane(1, window[2][1]);
    if (!strips.lane_has_output()) return;
    if (y >= at.y && y < last) coarse.store(at.image, y, at.x / 2, halved);
    if (y > at.y) {
      // These rows were read a moment ago, so they come from the cache.
      const Run patch[2] = {load(2 * y - 2), load(2 * y - 1)};
      store_patch(band, {at.image, 2 * y - 2, at.x}, patch, window, difference);
    }
  };
  const auto decode = [](const Run& run, int i) { return widen(run[i]); };
  halve_strip<kRun>(at.y - 1, last + 1, load, decode, emit);
}

template <bool kAligned>
__global__ void __launch_bounds__(Patches<2, kRun>::kThreads)
    merge_level(Image band, Image coarse, Image image, Patches<2, kRun> patches) {
  const Place at = patches.mine();
  if (at.y >= band.extent.height || at.x >= band.extent.width) return;
  const Columns<kRun> columns(at.x, band.extent.width, false);
  const Run patch[2] = {band.load<kAligned>(at.image, at.y, columns),
                        band.load<kAligned>(at.image, at.y + 1, columns)};
  const Columns<kRun / 2 + 2> coarse_columns(at.x / 2 - 1, coarse.extent.width, false);
  Window window;
#pragma unroll
  for (int row = 0; row < 3; ++row) {
    const auto run = coarse.load(at.image, at.y / 2 - 1 + row, coarse_columns);
#pragma unroll
    for (int i = 0; i < kRun / 2 + 2; ++i) window[row][i] = widen(run[i]);
  }
  store_patch(image, at, patch, window, [](uint32_t difference, uint32_t doubled) {
    return combine<Add, Rgb210, Rgba, Rgba>(difference, doubled);
  });
}

std::string level_name(int64_t level) { return "level" + std::to_string(level); }

void laplacian_pyramid(Call& call) {
  const int64_t levels = call.integer("levels");
  Image image = stack_of<uint32_t>(call.input("image"));
  for (int64_t level = 0; level < levels; ++level) {
    const Image band = stack_of<uint32_t>(call.output(level_name(level)));
    const Image coarse = level + 1 == levels ? stack_of<uint32_t>(call.output(level_name(levels)))
                                             : take_stack<uint32_t>(call.workspace, call.batch(),
                                                                    image.extent.halved());
    const Strips<kRun> strips(call.batch(), image.extent);
    launch(image.extent.width % kRun == 0 ? split_level<true> : split_level<false>, strips.grid(),
           call.stream, image, band, coarse, strips);
    image = coarse;
  }
}

void collapse(Call& call) {
  const int64_t levels = call.integer("levels");
  Image coarse = stack_of<uint32_t>(call.input(level_name(levels)));
  for (int64_t level = levels - 1; level >= 0; --level) {
    const Image band = stack_of<uint32_t>(call.input(level_name(level)));
    const Image image = level == 0
                            ? stack_of<uint32_t>(call.output("image"))
                            : take_stack<uint32_t>(call.workspace, call.batch(), band.extent);
    const Patches<2, kRun> patches(band.extent);
    launch(band.extent.width % kRun == 0 ? merge_level<true> : merge_level<false>,
           patches.grid(call.batch()), call.stream, band, coarse, image, patches);
    coarse = image;
  }
}

JAX_EXT_HANDLER(laplacian_pyramid);
JAX_EXT_HANDLER(collapse);

}  // namespace
}  // namespace jax_ext
