// The convolution from up to four channels to many. A place's patch is the rows of all its taps.
//
// Such a layer spends its time writing the result. A warp gathers the patches of one group of
// places into shared memory, with all their loads in flight at once. It then multiplies them by one
// tile of the weight after another, which it reads through L1, so the warps never meet at a
// barrier.
#include "sparse/conv_call.cuh"
#include "sparse/conv_sums.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kWarps = 2, kThreads = kWarps * kWarpSize;
constexpr int kColumns = 64;  // output channels in a tile
constexpr int kChunkBytes = kChunkVectors * kVectorBytes, kChunkWeights = kChunkVectors * kColumns;
constexpr int kMostRowBytes = 8, kMostChunks = 11;  // of a patch; one channel under a kernel of 7

using Chunk = GatheredRows<1>;

template <typename T>
using Sums = TensorSums<T, kColumns>;

// A patch is padded to whole words of taps, and to this many channels in each tap.
__host__ __device__ constexpr int padded(int inputs) { return inputs == 3 ? 4 : inputs; }

struct PatchSizes : LayerSizes {
  unsigned chunks;  // of a patch
  unsigned tiles;   // of output channels
  int warp_tiles;   // that one warp takes
};

// Lays the weights out as [batch, tile, chunk, vector], padded with zeros.
template <typename T>
__global__ void pack_patch_weight(const T* weight, Orientation stored, Words* packed,
                                  int64_t vectors, PatchSizes sizes) {
  let_next_kernel_start();
  if (global_thread() >= vectors) return;
  const unsigned piece = global_thread() / kChunkWeights, chunk = piece % sizes.chunks;
  const unsigned tile = piece / sizes.chunks % sizes.tiles;
  const int64_t matrix = int64_t{sizes.inputs} * sizes.outputs;
  weight += piece / sizes.chunks / sizes.tiles * matrix * stored.taps;
  Vec<T, kPerVector<T>> values;
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) {
    const WeightIndex at = Sums<T>::weight_at(global_thread() % kChunkWeights, i);
    const unsigned in_patch = chunk * kChunkBytes / sizeof(T) + at.input;
    const unsigned tap = in_patch / padded(sizes.inputs);
    const int64_t input = in_patch % padded(sizes.inputs);
    const int64_t output = tile * kColumns + at.output;
    const int64_t index =
        (stored.is_flipped ? stored.taps - 1 - tap : tap) * matrix +
        (stored.is_transposed ? output * sizes.inputs + input : input * sizes.outputs + output);
    const bool is_real = tap < stored.taps && input < sizes.inputs && output < sizes.outputs;
    values[i] = is_real ? weight[index] : T(0.f);
  }
  Words words;
  memcpy(&words, &values, sizeof words);
  packed[global_thread()] = Sums<T>::rounded(words);
}

// Writes 32 taps of the lane's own patch. Its rows are `sources`, or zeros where those are -1.
template <int kInputs, typename T>
__device__ void gather_taps(Chunk* to, const T* features, const int32_t (&sources)[kMaskBits]) {
  constexpr int kPadded = padded(kInputs), kVectorTaps = kPerVector<T> / kPadded;
#pragma unroll
  for (int vector = 0; vector < kMaskBits / kVectorTaps; ++vector) {
    Vec<T, kPadded> rows[kVectorTaps] = {};
#pragma unroll
    for (int i = 0; i < kVectorTaps; ++i) {
      const int32_t source = sources[vector * kVectorTaps + i];
      const T* row = features + int64_t{source} * kInputs;
      if constexpr (kInputs == kPadded) {
        if (source >= 0) rows[i] = load_vec<kInputs>(row);
      } else {
        if (source >= 0) rows[i] = {row[0], row[1], row[2]};
      }
    }
    Words words;
    memcpy(&words, rows, sizeof words);
    to[vector / kChunkVectors].at(lane_id(), vector % kChunkVectors) = words;
  }
}

// A warp's results, on their way to rows that cannot be stored as whole vectors. To write part of a
// sector is slow, so the end of each tile is held back and goes out with the next.
template <typename T>
struct Staged {
  using Sector = Vec<Words, 2>;
  static constexpr int kHeld = sizeof(Sector) / sizeof(T);
  static constexpr int kPitch = kHeld + kColumns + kPerVector<T>;  // avoids bank conflicts
  T values[kGroupRows][kPitch];

  // The warp's tiles cover the channels from `begin` to `end`, and this one starts at `first`.
  __device__ void store(Sums<T>& sums, T* out, int32_t own_row, uint32_t with_source, int channels,
                        int begin, int first, int end) {
    sums.template store<true>(values[0] + kHeld, lane_id(), with_source, 0, kPitch);
    __syncwarp();
    const int stop = first + kColumns;
#pragma unroll 8
    for (int place = 0; place < kGroupRows; ++place) {
      const int32_t row = __shfl_sync(kFullMask, own_row, place);
      T* to = out + int64_t{row} * channels + first;
      const int own = lane_id() - reinterpret_cast<uintptr_t>(to) / sizeof(T) % kHeld;
#pragma unroll
      for (int n = 0; n <= kColumns; n += kWarpSize) {
        const bool is_due = n < kColumns || stop >= end;
        if (row >= 0 && is_due && in_range(first + own + n - begin, end - begin))
          to[own + n] = values[place][kHeld + own + n];
      }
    }
    __syncwarp();
    T* kept = values[lane_id()];
    *reinterpret_cast<Sector*>(kept) = *reinterpret_cast<Sector*>(kept + kColumns);
    __syncwarp();
  }
};

template <typename T, bool kWholeVectors>
__global__ void __launch_bounds__(kThreads, 8)
    convolve_im2col(const T* __restrict__ features, const Words* packed, Route routes, T* out,
                    PatchSizes sizes) {
  const unsigned shares = ceil_div(sizes.tiles, sizes.warp_tiles),
                 groups = mask_groups(routes.rows);
  const unsigned runs = ceil_div(groups, kWarps), sample = blockIdx.x / shares / runs;
  const unsigned warp = threadIdx.x / kWarpSize, group = blockIdx.x / shares % runs * kWarps + warp;
  if (group >= groups) return;
  const Route route = routes.of_sample(sample);
  const int place = group * kGroupRows + lane_id();
  const bool is_real = in_range(place, route.rows);
  int32_t row = is_real ? route.order[place] : -1;
  Chunk* patches = dynamic_shared<Chunk>() + warp * sizes.chunks;
  features += int64_t{sample} * sizes.sources * sizes.inputs;

  const unsigned row_bytes = padded(sizes.inputs) * sizeof(T);
  uint32_t used_chunks = 0;
  bool has_source = false;
#pragma unroll 1
  for (int word = 0; word < mask_words(route.taps); ++word) {
    const uint32_t used = route.used_taps(group, word);
    const int32_t* column = route.sources(word * kMaskBits) + place;
    int32_t sources[kMaskBits];
#pragma unroll
    for (int tap = 0; tap < kMaskBits; ++tap, column += route.rows)
      sources[tap] = is_real && used >> tap & 1 ? *column : -1;
#pragma unroll
    for (int32_t& source : sources) {
      if (!in_range(source, sizes.sources)) source = -1;
      has_source |= source >= 0;
    }
    const unsigned first_chunk = word * kMaskBits * row_bytes / kChunkBytes;
    if (sizes.inputs == 1) gather_taps<1>(patches + first_chunk, features, sources);
    if (sizes.inputs == 2) gather_taps<2>(patches + first_chunk, features, sources);
    if constexpr (sizeof(T) == 2) {
      if (sizes.inputs == 3) gather_taps<3>(patches + first_chunk, features, sources);
      if (sizes.inputs == 4) gather_taps<4>(patches + first_chunk, features, sources);
    }
    used_chunks |= (used >> lane_id() & 1) << (first_chunk + lane_id() * row_bytes / kChunkBytes);
  }
  used_chunks = __reduce_or_sync(kFullMask, used_chunks);
  const uint32_t with_source = __ballot_sync(kFullMask, has_source);
  if (!in_range(row, route.rows)) row = -1;
  out += int64_t{sample} * route.rows * sizes.outputs;
  packed += int64_t{sample / sizes.samples} * sizes.tiles * sizes.chunks * kChunkWeights;
  wait_for_previous_kernel();  // which packs the weights
  __syncwarp();

  const int begin = blockIdx.x % shares * sizes.warp_tiles * kColumns;
  const int end = min(begin + sizes.warp_tiles * kColumns, sizes.outputs);
#pragma unroll 1
  for (int first = begin; first < end; first += kColumns) {
    const Words* weights = packed + int64_t{first} * sizes.chunks * kChunkVectors;
    Sums<T> sums;
#pragma unroll 1
    for (uint32_t left = used_chunks; left; left &= left - 1) {
      const int chunk = lowest_bit(left);
      sums.template add_some<0, 4>(weights + chunk * kChunkWeights, patches[chunk]);
    }
    if constexpr (kWholeVectors) {
      __builtin_assume(sizes.outputs % Sums<T>::kStored == 0);
      sums.template store<true>(out, row, with_source, first, sizes.outputs);
    } else {
      auto* staged = reinterpret_cast<Staged<T>*>(dynamic_shared<Chunk>() + kWarps * sizes.chunks);
      staged[warp].store(sums, out, row, with_source, sizes.outputs, begin, first, end);
    }
  }
}

template <typename T>
void run_im2col(Call& call, const PatchSizes& sizes) {
  const Tensor features = call.aligned_input("features"), out = call.output("out");
  const Route route(call);
  const int64_t vectors = call.batch() * sizes.tiles * sizes.chunks * kChunkWeights;
  Words* packed = call.workspace.take<Words>(vectors);
  launch(pack_patch_weight<T>, {blocks_for(vectors, 128), 128}, call.stream,
         call.input("weight").as<T>(), Orientation(call), packed, vectors, sizes);

  const bool is_whole = sizes.outputs % Sums<T>::kStored == 0 && aligned({out});
  const int64_t runs = call.batch() * call.rows() * ceil_div(mask_groups(route.rows), kWarps);
  const Grid grid = {blocks_for(runs * ceil_div(sizes.tiles, sizes.warp_tiles), 1), kThreads,
                     kWarps * (sizes.chunks * sizeof(Chunk) + (is_whole ? 0 : sizeof(Staged<T>)))};
  launch(is_whole ? convolve_im2col<T, true> : convolve_im2col<T, false>, overlapping(grid),
         call.stream, features.as<T>(), packed, route, out.as<T>(), sizes);
}

}  // namespace

bool try_im2col_conv(Call& call) {
  const Tensor features = call.input("features");
  const Route route(call);
  const LayerSizes layer(call, call.output("out"));
  const int64_t row_bytes = int64_t{padded(layer.inputs)} * features.item_bytes();
  const unsigned chunks = mask_words(route.taps) * kMaskBits * row_bytes / kChunkBytes;
  if (row_bytes > kMostRowBytes || chunks > kMostChunks) return false;
  if (forbids_tf32(call)) return false;
  // conv_stem.cu is faster on a narrow result, and conv_patches.cu on a small one.
  const int64_t groups = groups_of(call);
  const unsigned tiles = ceil_div(layer.outputs, kColumns);
  if (layer.outputs <= (layer.inputs > 2 ? 64 : 32)) return false;
  if (groups * tiles < 4 * kPlannedMultiprocessors) return false;
  // With few places, several warps gather the same patches so that the GPU is full.
  const int warp_tiles = ceil_div(tiles, ceil_div(12 * kPlannedMultiprocessors, groups));
  return try_in_float32(call, [&](auto tag) {
    run_im2col<typename decltype(tag)::type>(call, {layer, chunks, tiles, warp_tiles});
  });
}

}  // namespace jax_ext::sparse
