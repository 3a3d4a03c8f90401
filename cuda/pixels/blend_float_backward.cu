// The gradients of the float blend in two kernels for each level, so that the frames are read twice
// and U is never stored. The terms are those of blend_gradients.cuh.
//
// Going down, halving an image and the transpose of doubling are both filters of 5 x 5 pixels, so
// one kernel does both. Coming up, doubling and the transpose of halving both read the 3 x 3 coarse
// pixels around a patch of 2 x 2.

#include "pixels/blend_gradients.cuh"

namespace jax_ext::pixels {
namespace {

// Going down, each lane filters one fine column into a few coarse rows. The warp then filters
// across its lanes, into kColumns coarse columns.
constexpr int kColumns = kWarpSize / 2 - 2, kRows = 2;
using Lanes = Patches<kRows, 1>;
using Squares = Patches<2, 2>;

// dR, which is the sum of `count` images for each frame.
template <typename Pixel>
struct Cotangent {
  Stack<Pixel> parts;
  int count;
};

// The eighths of coarse place `at`, one of `size`, that go to fine place 2 * at + offset. Where
// doubling repeats an edge, the edge gets the taps of its copy too.
__device__ int doubling_tap(int at, int offset, int size, bool wrap) {
  const int before = at == 0 && offset == 0 ? tap(2) : 0;
  const int after = at == size - 1 && offset >= 0 ? tap(offset - 2) : 0;
  return tap(offset) + (wrap ? 0 : before + after);
}

// Filters `value(row)` into coarse row `j`. The taps are `down(offset)` and `across(offset)`.
template <typename Real, typename Value, typename Down, typename Across>
__device__ auto filter(int j, Value value, Down down, Across across) {
  auto column = Real(down(-2)) * value(2 * j);
#pragma unroll
  for (int offset = -1; offset <= 2; ++offset) {
    column = column + Real(down(offset)) * value(2 * j + 2 + offset);
  }
  auto sum = Real(across(0)) * column;
#pragma unroll
  for (int offset = -2; offset <= 2; ++offset) {
    if (offset) sum = sum + Real(across(offset)) * from_lane(offset, column);
  }
  return sum;
}

// The coarser level, and E'.
template <typename Fine, typename Pixel, typename Real>
__global__ void __launch_bounds__(Lanes::kThreads, sizeof(Real) < 8 ? 4 : 1)
    descend(Fine fine, Cotangent<Pixel> cotangent, Level<Wide<Real>> coarse, Quads<Real> parts,
            Lanes lanes, int lead, bool wrap) {
  constexpr int kFineRows = 2 * kRows + 3;
  wait_for_previous_kernel();
  const Place at = lanes.mine();
  const Extent extent = coarse.extent();
  if (at.y >= extent.height) return;
  const int top = 2 * at.y - 2, x = at.x / kWarpSize * 2 * kColumns + lane_id() - 2;
  const bool owned = lane_id() % 2 == 0 && lane_id() >= 2 && lane_id() <= 2 * kColumns;
  // These differ only on a ring of odd width, which doubling makes one column longer.
  const Columns<1> halved(x, fine.extent().width, wrap);
  const Columns<1> doubled(wrap ? wrapped(x, 2 * extent.width) : x, fine.extent().width, false);
  const auto sample = [&](int k, int row, const Columns<1>& column) {
    return Fine::sample(fine.load(at.image, k, top + row, column), 0);
  };

  // The first lanes prefetch the rows that a later warp adds to those of the warp above it.
  const int y = top + lead + lane_id() / 4 * 2, ahead = x - lane_id() + 2 + lane_id() % 4 * 7;
  if (lane_id() < 4 * kRows && ahead < fine.extent().width) {
    for (int k = 0; k < cotangent.count; ++k)
      cotangent.parts.template prefetch<2>(at.image * cotangent.count + k, y, ahead);
    for (int k = 0; k < fine.count; ++k) fine.prefetch(at.image, k, y, ahead);
  }

  Color<Real> shares[kFineRows] = {};
#pragma unroll 1
  for (int k = 0; k < cotangent.count; ++k) {
#pragma unroll
    for (int row = 0; row < kFineRows; ++row) {
      const auto part = cotangent.parts.load(at.image * cotangent.count + k, top + row, doubled);
      shares[row] = shares[row] + color_of<Real>(part[0]);
    }
  }
  Real totals[kFineRows] = {};
#pragma unroll 1
  for (int k = 0; k < fine.count; ++k) {
#pragma unroll
    for (int row = 0; row < kFineRows; ++row) totals[row] += sample(k, row, doubled).weight;
  }
#pragma unroll
  for (int row = 0; row < kFineRows; ++row) {
    shares[row] = covers(totals[row]) ? reciprocal(totals[row]) * shares[row] : Color<Real>{};
  }

#pragma unroll 1
  for (int k = 0; k < fine.count; ++k) {
    const int image = at.image * fine.count + k;
    Totals<Real> pixels[kFineRows];
#pragma unroll
    for (int row = 0; row < kFineRows; ++row) pixels[row] = totals_of(sample(k, row, halved));
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const auto plain = [](int offset) { return tap(offset); };
      const Vec<Totals<Real>, 1> sums = {
          filter<Real>(j, [&](int row) { return pixels[row]; }, plain, plain)};
      coarse.template finish<Fine>(sums, {image, at.y + j, x / 2}, owned);
    }

    if (doubled.at[0] != halved.at[0]) {
#pragma unroll
      for (int row = 0; row < kFineRows; ++row) pixels[row][3] = sample(k, row, doubled).weight;
    }
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const Color<Real> sum =
          Real(1. / 64) *
          filter<Real>(
              j, [&](int row) { return pixels[row][3] * shares[row]; },
              [&](int offset) { return doubling_tap(at.y + j, offset, extent.height, false); },
              [&](int offset) { return doubling_tap(x / 2, offset, extent.width, wrap); });
      const Vec<Vec<Real, 4>, 1> part = {{{sum[0], sum[1], sum[2], 0}}};
      if (owned) parts.store(image, at.y + j, x / 2, part);
    }
  }
}

// halve^T of a coarser level's gradients over a patch. Its taps are a quarter of those that double,
// but nothing stands in for the pixels beyond an edge.
template <typename Real>
__device__ void unhalve(Quads<Real> coarse, Place at, const Surround<Wide<Real>, 2>& surround,
                        Extent fine, bool wrap, Channels<Real, 4> (&patch)[2][2]) {
  if (wrap && fine.width % 2 && (at.x < 2 || at.x + 4 > fine.width)) {  // the seam of an odd ring
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      Color<Real> color = {};
      Real weight = 0;
      add_unhalved(coarse, {at.image, at.y + n / 2, at.x + n % 2}, fine, wrap, color, weight);
      patch[n / 2][n % 2] = {color[0], color[1], color[2], weight};
    }
    return;
  }
  Channels<Real, 4> window[3][3] = {};
#pragma unroll
  for (int n = 0; n < 9; ++n) {
    const int row = n / 3, i = n % 3, y = surround.rows[row], x = surround.columns[i];
    if (y != at.y / 2 - 1 + row || (!wrap && x != at.x / 2 - 1 + i)) continue;
    const Vec<Real, 4> gradient = coarse.row(at.image, y)[x];
    window[row][i] = {gradient[0], gradient[1], gradient[2], gradient[3]};
  }
  double_patch(window, patch);
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    patch[n / 2][n % 2] = Real(1) / (4 << doubling_bits(n / 2, n % 2)) * patch[n / 2][n % 2];
  }
}

// dG and dw. At the top of the pyramid, `coarse` and `coarse_gradients` have no data.
template <typename Fine, typename Pixel, typename Real, typename Gradients>
__global__ void __launch_bounds__(Squares::kThreads, sizeof(Real) < 8 ? 4 : 1)
    ascend(Fine fine, Cotangent<Pixel> cotangent, Quads<Real> coarse, Quads<Real> coarse_gradients,
           Gradients gradients, Squares squares, int lead, bool wrap) {
  wait_for_previous_kernel();
  const Place at = squares.mine();
  const Extent extent = fine.extent();
  if (at.y >= extent.height || at.x >= extent.width) return;
  const Columns<2> columns(at.x, extent.width, false);
  const Surround<Wide<Real>, 2> surround(at.y, at.x, extent.halved(), wrap);
  const int ahead = at.y + lead;
  // The patch of image k, with B_k for its colours.
  const auto load_bands = [&](int k, Sample<Real>(&bands)[4]) {
    const decltype(fine.load(0, 0, 0, columns)) runs[2] = {
        fine.load(at.image, k, at.y, columns), fine.load(at.image, k, at.y + 1, columns)};
    Color<Real> doubled[2][2] = {};
    if (coarse.data) surround.expand(coarse, at.image * fine.count + k, doubled);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const Real scale = Real(1) / (1 << doubling_bits(n / 2, n % 2));
      bands[n] = Fine::sample(runs[n / 2], n % 2);
      bands[n].color = bands[n].color - scale * doubled[n / 2][n % 2];
    }
  };

  Color<Real> mixed[4] = {}, shares[4] = {};
  Real totals[4] = {};
#pragma unroll 1
  for (int k = 0; k < fine.count; ++k) {
    fine.prefetch(at.image, k, ahead, at.x);
    if (coarse.data) {
      coarse.template prefetch<1>(at.image * fine.count + k, ahead / 2, at.x / 2);
      coarse_gradients.template prefetch<1>(at.image * fine.count + k, ahead / 2, at.x / 2);
    }
    Sample<Real> bands[4];
    load_bands(k, bands);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      mixed[n] = mixed[n] + bands[n].weight * bands[n].color;
      totals[n] += bands[n].weight;
    }
  }
#pragma unroll 1
  for (int k = 0; k < cotangent.count; ++k) {
    const int image = at.image * cotangent.count + k;
    cotangent.parts.template prefetch<2>(image, ahead, at.x);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto run = cotangent.parts.load(image, at.y + row, columns);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        shares[2 * row + i] = shares[2 * row + i] + color_of<Real>(run[i]);
    }
  }
  const auto along_share = [&](int n, const Color<Real>& color) {
    return shares[n][0] * color[0] + shares[n][1] * color[1] + shares[n][2] * color[2];
  };
  Real along_mix[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const Real scale = covers(totals[n]) ? reciprocal(totals[n]) : 0;
    shares[n] = covers(totals[n]) ? scale * shares[n] : Color<Real>{};
    along_mix[n] = along_share(n, scale * mixed[n]);
  }

#pragma unroll 1
  for (int k = 0; k < fine.count; ++k) {
    const int image = at.image * fine.count + k;
    Sample<Real> bands[4];
    load_bands(k, bands);
    Real d_weights[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) d_weights[n] = along_share(n, bands[n].color) - along_mix[n];
    Channels<Real, 4> above[2][2] = {};
    if (coarse.data) unhalve(coarse_gradients, {image, at.y, at.x}, surround, extent, wrap, above);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const Place pixel = {image, at.y + n / 2, at.x + n % 2};
      if (pixel.y >= extent.height || pixel.x >= extent.width) continue;
      const Channels<Real, 4>& own = above[n / 2][n % 2];
      const Color<Real> color = bands[n].weight * shares[n] + Color<Real>{own[0], own[1], own[2]};
      gradients.store(fine, pixel, color, d_weights[n] + own[3], bands[n].solid);
    }
  }
}

// Finds the `gradients` of `fine`, which has `levels` more above it.
template <typename Fine, typename Pixel, typename Gradients>
void pull_back(Call& call, int64_t levels, const Fine& fine, Cotangent<Pixel> cotangent,
               const Gradients& gradients) {
  using Real = typename Fine::Real;
  using Quad = Vec<Real, 4>;
  const int64_t frames = call.batch() * call.rows(), images = frames * fine.count;
  const bool wrap = call.flag("wrap");
  Level<Wide<Real>> coarse;
  Quads<Real> parts = {};
  if (levels > 0) {
    const Extent extent = fine.extent().halved();
    coarse = {take_stack<Quad>(call.workspace, images, extent), fine.count,
              take_stack<Real>(call.workspace, images, extent)};
    parts = take_stack<Quad>(call.workspace, images, extent);
    const Lanes lanes({extent.height, ceil_div(extent.width, kColumns) * kWarpSize});
    launch(descend<Fine, Pixel, Real>, lanes.grid(frames), call.stream, fine, cotangent, coarse,
           parts, lanes, rows_ahead(fine) / 2 + 2, wrap);
    pull_back(call, levels - 1, coarse, Cotangent<Quad>{parts, fine.count},
              LevelGradients<Real>{parts});
  }
  const Squares squares(fine.extent());
  launch(ascend<Fine, Pixel, Real, Gradients>, squares.grid(frames), call.stream, fine, cotangent,
         coarse.images, parts, gradients, squares, rows_ahead(fine), wrap);
}

void blend_float_backward(Call& call) {
  with_blend_buffers(call, [&](const auto& frames, auto cotangent, const auto& gradients) {
    using Pixel = std::remove_pointer_t<decltype(cotangent.data)>;
    pull_back(call, call.integer("levels"), frames, Cotangent<Pixel>{cotangent, 1}, gradients);
  });
}
JAX_EXT_HANDLER(blend_float_backward);

}  // namespace
}  // namespace jax_ext::pixels
