// What the forward and backward blends share: a warp's walk along the list of a tile.
//
// A patch is a quarter of a tile, 8 x 8 pixels. One warp draws it, with two pixels of a column in
// each lane, and never waits for the other three. It reads 32 entries of the list at a time, one in
// each lane, and keeps in shared memory only those that reach the patch.
#pragma once

#include "splats/footprint.cuh"

namespace jax_ext::splats {

constexpr int kPatch = 8, kPatches = 4, kPixels = 2;
constexpr int kBlendThreads = kPatches * kWarpSize;
constexpr float kMostAlpha = 0.999f, kLeastTransmittance = 1e-4f;
constexpr float kLog2E = 1.442695041f;
constexpr float kFactorScale = 0.849321800f;  // sqrt(log2(e) / 2)

// One launch handles `channels` of the `all_channels` colours, from `first_channel`.
struct Scene {
  Image image;
  const float *footprints, *colors;
  const int32_t *ids, *starts;
  int64_t gaussians, slots;
  int all_channels, first_channel = 0, channels = 0;

  explicit Scene(const Call& call)
      : image(call),
        footprints(call.input("footprints").as<float>()),
        colors(call.input("colors").as<float>()),
        ids(call.input("ids").as<int32_t>()),
        starts(call.input("starts").as<int32_t>()),
        gaussians(call.input("colors").dim(-2)),
        slots(call.input("ids").dim(-1)),
        all_channels(call.input("colors").dim(-1)) {}

  __device__ int64_t row_of(int id) const { return blockIdx.y * gaussians + id; }
};

// Calls `fn(scene, channels as a constant)` for each group of channels. With the 7 gradients of a
// footprint, 9 and 25 channels make the 16 and 32 sums that a warp reduces most cheaply.
template <typename Fn>
void for_each_channel_group(Scene scene, Fn&& fn) {
  for (; scene.first_channel < scene.all_channels; scene.first_channel += scene.channels) {
    scene.channels = std::min(scene.all_channels - scene.first_channel, 25);
    if (scene.channels <= 3) {
      fn(scene, std::integral_constant<int, 3>{});
    } else if (scene.channels <= 9) {
      fn(scene, std::integral_constant<int, 9>{});
    } else {
      fn(scene, std::integral_constant<int, 25>{});
    }
  }
}

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// A Gaussian that reaches the patch. Its factor and its opacity are scaled for powers of 2.
template <int kChannels>
struct alignas(16) Splat {
  float x, y, u, v, w, log_opacity, depth;
  int place;  // in the tile's list
  float color[kChannels];
  int id;
};

// A splat evaluated at one pixel. The forward and backward passes must round it identically, or
// they could disagree on whether its alpha is below the threshold.
struct Sample {
  float dx, dy, across, along, alpha;  // alpha is not yet capped

  template <typename S>
  __device__ Sample(const S& splat, float x, float y) : dx(x - splat.x), dy(y - splat.y) {
    across = __fmaf_rn(splat.v, dy, __fmul_rn(splat.u, dx)), along = __fmul_rn(splat.w, dy);
    alpha = fast_exp2(__fmaf_rn(-across, across, __fmaf_rn(-along, along, splat.log_opacity)));
  }
};

struct Patch {
  int left, top, length;
  const int32_t* list;
  float x, y[kPixels];     // this lane's pixel centres
  int64_t pixel[kPixels];  // and their places in the images, or -1 beyond the edge

  __device__ Patch(const Scene& scene, int tile, int quarter) {
    const Image& image = scene.image;
    left = tile % image.tiles_across * kTile + quarter % 2 * kPatch;
    top = tile / image.tiles_across * kTile + quarter / 2 * kPatch;
    const int32_t* start = scene.starts + blockIdx.y * (image.tiles + int64_t{1}) + tile;
    list = scene.ids + blockIdx.y * scene.slots + start[0], length = start[1] - start[0];
    const int column = left + lane_id() % kPatch;
    x = column + 0.5f;
    for (int i = 0; i < kPixels; ++i) {
      const int row = top + lane_id() / kPatch + i * kPatch / kPixels;
      const bool inside = column < image.width && row < image.height;
      y[i] = row + 0.5f;
      pixel[i] = inside ? (int64_t{blockIdx.y} * image.height + row) * image.width + column : -1;
    }
  }

  __device__ bool is_reached_by(const Footprint& footprint) const {
    const Interval columns = Ellipse(footprint).columns(top + 0.5f, top + kPatch - 0.5f);
    return columns.low <= left + kPatch - 0.5f && columns.high >= left + 0.5f;
  }
};

// Calls `visit(splat)` for the first `length` entries that reach the patch, forwards if
// `kDirection` is 1 and backwards if it is -1, for as long as `unfinished()` holds in any lane. The
// ids are read two rounds ahead and the Gaussians one, as a prefetch that hides memory latency.
template <int kDirection, int kChannels, typename Visit, typename Unfinished>
__device__ void walk(const Scene& scene, const Patch& patch, int length, Visit&& visit,
                     Unfinished&& unfinished) {
  __shared__ Splat<kChannels> staged[kPatches][kWarpSize];
  Splat<kChannels>* own = staged[threadIdx.x / kWarpSize];
  const auto place_of = [&](unsigned step) { return kDirection > 0 ? step : length - 1 - step; };
  const auto id_at = [&](unsigned step) { return step < length ? patch.list[place_of(step)] : -1; };

  Footprint footprint = {};
  float color[kChannels] = {};
  const auto fetch = [&](int id) {
    if (id < 0) return;
    footprint = load_footprint(scene.footprints, scene.row_of(id));
    const float* from = scene.colors + scene.row_of(id) * scene.all_channels + scene.first_channel;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) color[c] = c < scene.channels ? from[c] : 0;
  };
  int id = id_at(lane_id()), next_id = id_at(lane_id() + kWarpSize);
  fetch(id);

  for (unsigned first = 0; first < length && __any_sync(kFullMask, unfinished());
       first += kWarpSize) {
    const bool reaches = id >= 0 && patch.is_reached_by(footprint);
    const unsigned reaching = __ballot_sync(kFullMask, reaches);
    if (reaches) {
      Splat<kChannels> splat = {footprint.x,
                                footprint.y,
                                footprint.u * kFactorScale,
                                footprint.v * kFactorScale,
                                footprint.w * kFactorScale,
                                footprint.log_opacity * kLog2E,
                                footprint.depth,
                                static_cast<int>(place_of(first + lane_id()))};
#pragma unroll
      for (int c = 0; c < kChannels; ++c) splat.color[c] = color[c];
      splat.id = id;
      own[__popc(reaching & ((1u << lane_id()) - 1))] = splat;
    }
    id = next_id, next_id = id_at(first + 2 * kWarpSize + lane_id());
    fetch(id);
    __syncwarp();
#pragma unroll 2
    for (int i = 0; i < __popc(reaching); ++i) visit(Splat<kChannels>(own[i]));
    __syncwarp();
  }
}

}  // namespace jax_ext::splats
