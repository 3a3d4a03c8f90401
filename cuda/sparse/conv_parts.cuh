// Split-K over the taps, for a convolution with too few places to fill a GPU.
//
// The taps that a run of places uses are divided into parts. One block sums each part, and a second
// kernel adds the parts in order. The division depends only on the shapes and the masks, so the
// result has the same bits on every launch. A patch is one output tile of the GEMM.
#pragma once

#include "sparse/route.cuh"

namespace jax_ext::sparse {

// One tile of output channels of one run of places, in one sample.
struct Patch {
  unsigned sample, run, tile;
};

// Partial sums are float32 [patch, part, place, column]. A run that uses few taps has fewer parts,
// and leaves the rest unwritten.
struct Split {
  int places, columns;   // of a patch
  unsigned runs, tiles;  // in a sample
  unsigned patches;
  unsigned parts = 1;      // the most that a run has
  unsigned taps_per_part;  // the most taps in a part

  // Not split yet.
  Split(const Call& call, int places, int columns)
      : places(places),
        columns(columns),
        runs(ceil_div(call.input("table").dim(-1), places)),
        tiles(ceil_div(call.output("out").dim(-1), columns)),
        patches(blocks_for(call.batch() * call.rows() * runs * tiles, 1).x),
        taps_per_part(call.input("table").dim(-2)) {}

  // Into at most `wanted` parts, given the steps that a tap takes.
  void divide(int wanted, int steps) {
    constexpr int kLeastSteps = 4;  // in a part; fewer would not repay writing its sums
    const int taps = taps_per_part;
    taps_per_part = std::max(ceil_div(taps, wanted), ceil_div(kLeastSteps, steps));
    parts = ceil_div(taps, taps_per_part);
  }

  __device__ Patch patch(unsigned index) const {
    return {index / tiles / runs, index / tiles % runs, index % tiles};
  }

  // The offset of a part's partial sums. For the patch after the last, it is their total size.
  __host__ __device__ int64_t offset(unsigned patch, unsigned part) const {
    return (int64_t{patch} * parts + part) * places * columns;
  }

  // Each of the first lanes gets one group's mask.
  __device__ uint32_t group_taps(const Route& route, int run, int word) const {
    const int groups = places / kGroupRows;
    return lane_id() < groups ? route.used_taps(run * groups + lane_id(), word) : 0;
  }

  // A whole warp calls this.
  __device__ unsigned count_taps(const Route& route, int run) const {
    unsigned count = 0;
    for (int word = 0; word < mask_words(route.taps); ++word) {
      count += __popc(__reduce_or_sync(kFullMask, group_taps(route, run, word)));
    }
    return count;
  }

  // The first of a part's taps, counted among the `taps` that its run uses.
  __device__ int first_of(unsigned part, unsigned taps) const {
    return part * taps_per_part >= taps ? taps : taps * part / ceil_div(taps, taps_per_part);
  }
};

// Writes the call's result. It may overlap the kernel that sums the parts.
void add_parts(Call& call, const float* partials, const Split& split);

}  // namespace jax_ext::sparse
