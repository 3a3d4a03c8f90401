// Multi-band blending (Burt and Adelson, 1983), for any way of storing the pixels. filter.cuh
// defines the terms.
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
#include <vector>

#include "pixels/filter.cuh"

namespace jax_ext::pixels {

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

// Whether a total weight is safe to divide by. NaN passes, so that it shows in the result.
__device__ inline bool covers(float weight) { return !(weight < FLT_MIN); }
__device__ inline bool covers(double weight) { return !(weight < DBL_MIN); }

// One level of the pyramids of all the images. `Format` says how a pixel is stored.
template <typename Format>
struct Level {
  using Real = typename Format::Real;
  using Pixel = typename Format::Pixel;
  static constexpr int kRun = 2;
  static constexpr int kPixelBytes = sizeof(Pixel);
  static constexpr int kResidentBlocks = sizeof(Pixel) == 8 ? 8 : sizeof(Pixel) == 16 ? 5 : 1;
  static constexpr bool kSkips = false;

  Stack<Pixel> images = {};
  int count = 0;              // images in each frame
  Stack<Real> coverage = {};  // if present, the share of each pixel's taps that were solid

  __host__ __device__ Extent extent() const { return images.extent; }

  template <int N>
  __device__ Vec<Pixel, N> load(int frame, int k, int y, const Columns<N>& columns) const {
    return images.load(frame * count + k, y, columns);
  }

  __device__ void prefetch(int frame, int k, int y, int x) const {
    images.template prefetch<2>(frame * count + k, y, x);
  }

  template <int N>
  static __device__ Sample<Real> sample(const Vec<Pixel, N>& run, int i) {
    return Format::decode(run[i]);
  }

  static __device__ Totals<Real> widen(const Vec<Pixel, kRun>& run, int i) {
    return totals_of(sample(run, i));
  }

  static __device__ Totals<Real> unpack(const Totals<Real>& sums) { return sums; }

  // The pixels for filtered `sums` of the finer level, which are also stored if they are `owned`.
  template <typename Fine, typename Sums, int N>
  __device__ Vec<Pixel, N> finish(const Vec<Sums, N>& sums, Place at, bool owned) const {
    Vec<Pixel, N> run;
    Vec<Real, N> shares;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Totals<Real> totals = Fine::unpack(sums[i]);
      const bool solid = totals[4] > 0;
      const Color<Real> color =
          (solid ? reciprocal(totals[4]) : 0) * Color<Real>{totals[0], totals[1], totals[2]};
      run[i] = Format::encode({color, totals[3] / 256, solid});
      shares[i] = totals[4] / 256;
    }
    if (owned) images.store(at.image, at.y, at.x, run);
    if (owned && coverage.data) coverage.store(at.image, at.y, at.x, shares);
    return run;
  }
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

// `halve_strip` for this lane's columns of one image.
template <typename Fine, typename Emit>
__device__ void halve_image(const Fine& fine, Place at, int first, int last, bool wrap, Emit emit) {
  const int frame = at.image / fine.count, k = at.image % fine.count;
  const Columns<Fine::kRun> columns(at.x, fine.extent().width, wrap);
  const auto load = [&](int y) { return fine.load(frame, k, y, columns); };
  const auto decode = [](const auto& run, int i) { return Fine::widen(run, i); };
  halve_strip<Fine::kRun>(first, last, load, decode, emit);
}

template <typename Fine, typename Format>
__global__ void __launch_bounds__(Strips<Fine::kRun>::kThreads)
    halve_level(Fine fine, Level<Format> coarse, Strips<Fine::kRun> strips, bool wrap) {
  wait_for_previous_kernel();
  if (!strips.warp_has_work()) return;
  const Place at = strips.mine();
  const int last = min(at.y + strips.rows, coarse.extent().height);
  halve_image(fine, at, at.y, last, wrap, [&](int y, const auto& sums) {
    coarse.template finish<Fine>(sums, {at.image, y, at.x / 2}, strips.lane_has_output());
  });
}

// Halves the result again while it is in registers. A width that wraps must be even.
template <typename Fine, typename Format>
__global__ void __launch_bounds__(Strips<4, 2>::kThreads)
    halve_twice(Fine fine, Level<Format> middle, Level<Format> coarse, Strips<4, 2> strips,
                bool wrap) {
  wait_for_previous_kernel();
  using Middle = Level<Format>;
  if (!strips.warp_has_work()) return;
  const Place at = strips.mine();
  const int first = 2 * at.y, last = 2 * min(at.y + strips.rows, coarse.extent().height);
  const Columns<2> columns(at.x / 2, middle.extent().width, wrap);
  Halver<Totals<typename Format::Real>, 2> halver;
  halve_image(fine, at, first - 2, last + 1, wrap, [&](int y, const auto& sums) {
    const bool owned = strips.lane_has_output() && y >= first && y < last;
    auto run = middle.template finish<Fine>(sums, {at.image, y, at.x / 2}, owned);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!middle.extent().has_row(y) || columns.at[i] < 0) run[i] = {};
    }
    const auto pixel = [&](int i) { return Middle::widen(run, i); };
    if (y % 2) return halver.add_odd(pixel);
    const Place place = {at.image, y / 2 - 1, at.x / 4};
    coarse.template finish<Middle>(halver.add_even(pixel), place,
                                   strips.lane_has_output() && y > first);
  });
}

// The coarse pixels around a patch of 2 x kRun. Edges repeat, or wrap.
//
// The filter of each of these coarse pixels covered the fine pixel that it now contributes to. So
// it is solid if that pixel is, and has weight if that pixel does, and doubling need not
// renormalise.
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
__global__ void __launch_bounds__(Patches<2, Fine::kRun>::kThreads, Fine::kResidentBlocks)
    mix_level(Fine fine, Level<Format> coarse, Blended<Format> blended, Result result,
              Patches<2, Fine::kRun> patches, int lead, bool wrap) {
  wait_for_previous_kernel();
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
  const int ahead = at.y + lead;
  if (!top) blended.frames.template prefetch<1>(at.image, ahead / 2, at.x / 2);
#pragma unroll 1
  for (int k = 0; k < fine.count; ++k) {
    if constexpr (Fine::kSkips) {
      if (fine.masked_out(at.image, k, at.y, columns, ahead)) continue;
    }
    fine.prefetch(at.image, k, ahead, at.x);
    if (!top) coarse.images.template prefetch<1>(at.image * fine.count + k, ahead / 2, at.x / 2);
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

// How far ahead to prefetch: enough to cover the memory's latency, and little enough to stay in the
// L2 cache.
template <typename Fine>
int rows_ahead(const Fine& fine) {
  constexpr int64_t kLeadBytes = 2 << 20;
  return kLeadBytes / (int64_t{Fine::kPixelBytes} * fine.count * fine.extent().width);
}

// Launches the kernels above for the frames of one call.
template <typename Format>
struct Blender {
  using Pixel = typename Format::Pixel;

  Call& call;
  const int64_t frames = call.batch() * call.rows();
  const int64_t levels = call.integer("levels");
  const bool wrap = call.flag("wrap");

  // The levels above `images`, finest first, and then one with no data.
  template <typename Frames>
  std::vector<Level<Format>> build_pyramid(const Frames& images) const {
    const int64_t count = frames * images.count;
    std::vector<Level<Format>> pyramid(levels + 1);
    Extent extent = images.extent();
    for (int level = 0; level < levels; ++level) {
      extent = extent.halved();
      pyramid[level] = {take_stack<Pixel>(call.workspace, count, extent), images.count};
    }
    if (levels == 0) return pyramid;
    for (int level = halve_frames(images, pyramid); level < levels; ++level)
      halve(pyramid[level - 1], pyramid[level]);
    return pyramid;
  }

  template <typename Frames, typename Result>
  void blend(const Frames& images, const Result& result) const {
    const auto pyramid = build_pyramid(images);
    Blended<Format> coarser;
    for (int64_t level = levels - 1; level >= 0; --level) {
      const Blended<Format> blended = {
          take_stack<Pixel>(call.workspace, frames, pyramid[level].extent())};
      mix(pyramid[level], pyramid[level + 1], coarser, blended);
      coarser = blended;
    }
    mix(images, pyramid[0], coarser, result);
  }

 private:
  // Makes the first level, or the first two at once where that can be done. Returns how many.
  template <typename Frames>
  int halve_frames(const Frames& images, const std::vector<Level<Format>>& pyramid) const {
    if constexpr (Frames::kRun == 4) {
      if (levels >= 2 && !(wrap && images.extent().width % 2)) {
        const Strips<4, 2> strips(frames * images.count, images.extent());
        launch(halve_twice<Frames, Format>, strips.grid(), call.stream, images, pyramid[0],
               pyramid[1], strips, wrap);
        return 2;
      }
    }
    halve(images, pyramid[0]);
    return 1;
  }

  template <typename Fine>
  void halve(const Fine& fine, const Level<Format>& coarse) const {
    const Strips<Fine::kRun> strips(frames * fine.count, fine.extent());
    launch(halve_level<Fine, Format>, strips.grid(), call.stream, fine, coarse, strips, wrap);
  }

  template <typename Fine, typename Result>
  void mix(const Fine& fine, const Level<Format>& coarse, const Blended<Format>& blended,
           const Result& result) const {
    const Patches<2, Fine::kRun> patches(fine.extent());
    launch(mix_level<Fine, Format, Result>, patches.grid(frames), call.stream, fine, coarse,
           blended, result, patches, rows_ahead(fine), wrap);
  }
};

}  // namespace jax_ext::pixels
