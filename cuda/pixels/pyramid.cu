// Lossless Laplacian pyramids of packed pixels, with one launch for each level in each direction.

#include <string>

#include "pixels/filter.cuh"

namespace jax_ext::pixels {
namespace {

constexpr int kRun = 4;
using Image = Stack<uint32_t>;
using Run = Vec<uint32_t, kRun>;
using Sums = Channels<uint32_t, 2>;
using Window = Sums[3][kRun / 2 + 2];

// The mean, rounded half up, of widened pixels that were all solid, under taps that total 2**bits.
__device__ Unpacked full_mean(Sums sums, int bits) {
  const Sums scaled = (256u >> bits) * sums + Sums{0x00800080, 0x80};
  return {byte_of(scaled[0], 1), byte_of(scaled[1], 1), byte_of(scaled[0], 3), 255};
}

// The mean, rounded half up, of those that were solid; zeros if none was.
__device__ Unpacked mean(Sums sums) {
  const float total = bytes_as_float(sums[1], 2, 2);
  // The small offset exceeds the floats' rounding error, so exact halves round up. It cannot carry
  // any other quotient across a half, since those are at least 1 / 512 away from one.
  const float scale = reciprocal(fmaxf(total, 1)) * (1 + 0x1p-19f);
  const auto divide = [&](uint32_t word, int first) {
    return nearest_byte(scale * bytes_as_float(word, first, 2));
  };
  return {divide(sums[0], 0), divide(sums[1], 0), divide(sums[0], 2), total > 0 ? 255 : 0};
}

// Stores `op(pixel, doubled pixel)` for a patch of two rows.
template <typename Op>
__device__ void store_patch(Image to, Place at, const Run (&patch)[2], const Window& window,
                            Op op) {
  Sums doubled[2][kRun];
  double_patch(window, doubled);
  Run results[2];
  const auto apply = [&](auto average) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        results[row][i] = op(patch[row][i], average(doubled[row][i], doubling_bits(row, i)));
      }
    }
  };
  // Between them, these two pixels have filtered the whole window.
  const uint32_t total = (doubled[0][0] + doubled[0][kRun - 2])[1] >> 16;
  if (total == 2u << doubling_bits(0, 0)) {
    apply([](Sums sums, int bits) { return full_mean(sums, bits); });
  } else {
    apply([](Sums sums, int) { return mean(sums); });
  }
  to.store(at.image, at.y, at.x, results[0]);
  to.store(at.image, at.y + 1, at.x, results[1]);
}

// Halves `image`, doubles the result again while it is in registers, and keeps the difference.
template <bool kAligned>
__global__ void __launch_bounds__(Strips<kRun>::kThreads)
    split_level(Image image, Image band, Image coarse, Strips<kRun> strips) {
  wait_for_previous_kernel();
  if (!strips.warp_has_work()) return;
  const Place at = strips.mine();
  const int last = min(at.y + strips.rows, coarse.extent.height);
  const Columns<kRun> columns(at.x, image.extent.width, false);
  const Columns<kRun / 2> coarse_columns(at.x / 2, coarse.extent.width, false);
  const auto load = [&](int y) { return image.load<kAligned>(at.image, y, columns); };
  const auto difference = [](uint32_t pixel, Unpacked doubled) {
    const auto [r, g, b, alpha] = Rgba::unpack(pixel);
    return Rgb210::pack({r - doubled.r, g - doubled.g, b - doubled.b, 255}) &
           (Rgba::solid(pixel) ? ~0u : 0);
  };

  Window window = {};
  Run patch[2] = {};
  const auto emit = [&](int y, const Vec<Sums, kRun / 2>& sums) {
    Vec<uint32_t, kRun / 2> halved;
#pragma unroll
    for (int i = 0; i < kRun / 2 + 2; ++i) window[0][i] = window[1][i], window[1][i] = window[2][i];
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const bool inside = coarse.extent.has_row(y) && coarse_columns.at[i] >= 0;
      halved[i] = UnclampedRgba::pack(mean(inside ? sums[i] : Sums{}));
      window[2][i + 1] = widen(halved[i]);
    }
    window[2][0] = from_lane(-1, window[2][kRun / 2]);
    window[2][kRun / 2 + 1] = from_lane(1, window[2][1]);
    if (!strips.lane_has_output()) return;
    if (y >= at.y && y < last) coarse.store(at.image, y, at.x / 2, halved);
    if (y > at.y) store_patch(band, {at.image, 2 * y - 2, at.x}, patch, window, difference);
    // These rows were read a moment ago, so they come from the cache.
    if (y >= at.y && y < last) patch[0] = load(2 * y), patch[1] = load(2 * y + 1);
  };
  const auto decode = [](const Run& run, int i) { return widen(run[i]); };
  halve_strip<kRun>(at.y - 1, last + 1, load, decode, emit);
}

template <bool kAligned>
__global__ void __launch_bounds__(Patches<2, kRun>::kThreads)
    merge_level(Image band, Image coarse, Image image, Patches<2, kRun> patches) {
  wait_for_previous_kernel();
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
  store_patch(image, at, patch, window, [](uint32_t difference, Unpacked doubled) {
    return Rgba::pack(Add::apply(Rgb210::unpack(difference), doubled));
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
    launch(image.holds_runs<kRun>() ? split_level<true> : split_level<false>, strips.grid(),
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
    launch(band.holds_runs<kRun>() ? merge_level<true> : merge_level<false>,
           patches.grid(call.batch()), call.stream, band, coarse, image, patches);
    coarse = image;
  }
}

JAX_EXT_HANDLER(laplacian_pyramid);
JAX_EXT_HANDLER(collapse);

}  // namespace
}  // namespace jax_ext::pixels
