// Multi-band blending, for any way of storing the pixels.
//
// On the way down, one launch for each level halves every image together with its weight. On the
// way up, one launch for each level forms the images' bands, mixes them and adds the coarser
// result, so no band is ever stored.
//
// The kernels read the frames, and then each `Level`, through the same members:
//   kRun                        how many pixels of a row one thread takes
//   extent()
//   load(frame, k, y, columns)  a run of image k's pixels, as they are stored
//   sample(run, i)              one of them as a Sample
//   widen(run, i)               one of them as the channels to filter
//   unpack(sums)                filtered channels as Totals
#pragma once

#include <cfloat>

#include "pixels/filter.cuh"
#include "pixels/reciprocal.cuh"

namespace jax_ext {

template <typename Real>
using Color = Channels<Real, 3>;

// A pixel that is not solid has weight 0 and a finite colour.
template <typename Real>
struct Sample {
  Color<Real> color;
  Real weight;
  bool solid;
};

// The filter's sums of R, G, B, the weight and 1 over solid pixels.
template <typename Real>
using Totals = Channels<Real, 5>;

template <typename Real>
__device__ Totals<Real> totals_of(const Sample<Real>& sample) {
  const Color<Real> color = sample.solid ? sample.color : Color<Real>{};
  return {color[0], color[1], color[2], sample.weight, Real(sample.solid)};
}

// Whether a total weight can be divided by. NaN can, so that it shows in the result.
__device__ inline bool covers(float weight) { return !(weight < FLT_MIN); }
__device__ inline bool covers(double weight) { return !(weight < DBL_MIN); }

// One level of the pyramids of all the images. `Format` says how a pixel is stored.
template <typename Format>
struct Level {
  using Real = typename Format::Real;
  using Pixel = typename Format::Pixel;
  static constexpr int kRun = 2;

  Stack<Pixel> images = {};
  int count = 0;              // images in each frame
  Stack<Real> coverage = {};  // if present, the share of each pixel's taps that were solid

  __host__ __device__ Extent extent() const { return images.extent; }

  template <int N>
  __device__ Vec<Pixel, N> load(int frame, int k, int y, const Columns<N>& columns) const {
    return images.load(frame * count + k, y, columns);
  }

  template <int N>
  static __device__ Sample<Real> sample(const Vec<Pixel, N>& run, int i) {
    return Format::decode(run[i]);
  }

  static __device__ Totals<Real> widen(const Vec<Pixel, kRun>& run, int i) {
    return totals_of(sample(run, i));
  }

  static __device__ Totals<Real> unpack(const Totals<Real>& sums) { return sums; }
};

// The blend of one level with all that are coarser.
template <typename Format>
struct Blended {
  using Pixel = typename Format::Pixel;
  Stack<Pixel> frames = {};

  static __device__ Pixel encode(const Color<typename Format::Real>& color, bool covered) {
    return covered ? Format::encode_blended(color) : Pixel{};
  }
};

template <typename Fine, typename Format>
__global__ void __launch_bounds__(Strips<Fine::kRun>::kThreads)
    halve_level(Fine fine, Level<Format> coarse, Strips<Fine::kRun> strips, bool wrap) {
  using Real = typename Format::Real;
  constexpr int kRun = Fine::kRun;
  if (!strips.warp_has_work()) return;
  const Place at = strips.mine();
  const int frame = at.image / coarse.count;
  const int k = at.image % coarse.count;
  const Columns<kRun> columns(at.x, fine.extent().width, wrap);

  const auto load = [&](int y) { return fine.load(frame, k, y, columns); };
  const auto decode = [](const auto& run, int i) { return Fine::widen(run, i); };
  const auto emit = [&](int y, const auto& sums) {
    if (!strips.lane_has_output()) return;
    Vec<typename Format::Pixel, kRun / 2> run;
    Vec<Real, kRun / 2> coverage;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const Totals<Real> totals = Fine::unpack(sums[i]);
      const bool solid = totals[4] > 0;
      const Real scale = solid ? reciprocal(totals[4]) : 0;
      run[i] = Format::encode(
          {scale * Color<Real>{totals[0], totals[1], totals[2]}, totals[3] / 256, solid});
      coverage[i] = totals[4] / 256;
    }
    coarse.images.store(at.image, y, at.x / 2, run);
    if (coarse.coverage.data) coarse.coverage.store(at.image, y, at.x / 2, coverage);
  };
  halve_strip<kRun>(at.y, min(at.y + strips.rows, coarse.extent().height), load, decode, emit);
}

// The coarse pixels around a patch of 2 x kRun. Edges repeat, or wrap.
//
// Each of them has filtered the fine pixel that it is doubled into. It is therefore solid if that
// pixel is, and covered if that pixel is, and doubling needs no weights.
template <typename Format, int kRun>
struct Surround {
  using Real = typename Format::Real;
  using Pixel = typename Format::Pixel;
  static constexpr int kColumns = kRun / 2 + 2;
  int rows[3], columns[kColumns];

  __device__ Surround(int y, int x, Extent coarse, bool wrap) {
#pragma unroll
    for (int i = 0; i < 3; ++i) rows[i] = max(min(y / 2 - 1 + i, coarse.height - 1), 0);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int column = x / 2 - 1 + i;
      const int before = wrap ? coarse.width - 1 : 0, after = coarse.width - 1 - before;
      columns[i] = column < 0 ? before : column < coarse.width ? column : after;
    }
  }

  // The sums that double this patch of one image.
  __device__ void expand(Stack<Pixel> coarse, int image, Color<Real> (&patch)[2][kRun]) const {
    Color<Real> window[3][kColumns];
#pragma unroll
    for (int row = 0; row < 3; ++row) {
      const Pixel* from = coarse.row(image, rows[row]);
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        window[row][i] = Format::decode(Pixel(from[columns[i]])).color;
    }
    double_patch(window, patch);
  }
};

// At the top of the pyramid, `coarse` and `blended` have no data.
template <typename Fine, typename Format, typename Result>
__global__ void __launch_bounds__(Patches<2, Fine::kRun>::kThreads)
    mix_level(Fine fine, Level<Format> coarse, Blended<Format> blended, Result result,
              Patches<2, Fine::kRun> patches, bool wrap) {
  using Real = typename Format::Real;
  constexpr int kRun = Fine::kRun;
  const auto scale = [](int row, int i) { return Real(1) / (1 << doubling_bits(row, i)); };
  const Place at = patches.mine();
  if (at.y >= fine.extent().height || at.x >= fine.extent().width) return;
  const Columns<kRun> columns(at.x, fine.extent().width, false);
  const Surround<Format, kRun> surround(at.y, at.x, fine.extent().halved(), wrap);
  const bool top = coarse.images.data == nullptr;

  Color<Real> sums[2][kRun] = {}, doubled[2][kRun] = {};
  Real weights[2][kRun] = {};
#pragma unroll 1
  for (int k = 0; k < fine.count; ++k) {
    const decltype(fine.load(0, 0, 0, columns)) runs[2] = {
        fine.load(at.image, k, at.y, columns), fine.load(at.image, k, at.y + 1, columns)};
    if (!top) surround.expand(coarse.images, at.image * fine.count + k, doubled);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const Sample<Real> sample = Fine::sample(runs[row], i);
        sums[row][i] =
            sums[row][i] + sample.weight * (sample.color - scale(row, i) * doubled[row][i]);
        weights[row][i] += sample.weight;
      }
    }
  }

  if (!top) surround.expand(blended.frames, at.image, doubled);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Vec<typename Result::Pixel, kRun> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Real weight = weights[row][i];
      run[i] = Result::encode(reciprocal(weight) * sums[row][i] + scale(row, i) * doubled[row][i],
                              covers(weight));
    }
    result.frames.store(at.image, at.y + row, at.x, run);
  }
}

// Launches the kernels above for the frames of one call.
template <typename Format>
struct Blender {
  Call& call;
  const int64_t frames = call.batch() * call.rows();
  const bool wrap = call.flag("wrap");

  template <typename Fine>
  Level<Format> halve(const Fine& fine, bool keep_coverage = false) const {
    const int64_t images = frames * fine.count;
    const Extent extent = fine.extent().halved();
    Level<Format> coarse = {take_stack<typename Format::Pixel>(call.workspace, images, extent),
                            fine.count};
    if (keep_coverage)
      coarse.coverage = take_stack<typename Format::Real>(call.workspace, images, extent);
    const Strips<Fine::kRun> strips(images, fine.extent());
    launch(halve_level<Fine, Format>, strips.grid(), call.stream, fine, coarse, strips, wrap);
    return coarse;
  }

  // Blends `fine`, which has `levels` coarser levels above it, into `result`.
  template <typename Fine, typename Result>
  void blend(const Fine& fine, int64_t levels, const Result& result) const {
    Level<Format> coarse;
    Blended<Format> blended;
    if (levels > 0) {
      coarse = halve(fine);
      blended = {take_stack<typename Format::Pixel>(call.workspace, frames, coarse.extent())};
      blend(coarse, levels - 1, blended);
    }
    const Patches<2, Fine::kRun> patches(fine.extent());
    launch(mix_level<Fine, Format, Result>, patches.grid(frames), call.stream, fine, coarse,
           blended, result, patches, wrap);
  }
};

}  // namespace jax_ext
