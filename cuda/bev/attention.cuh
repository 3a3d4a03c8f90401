// What the kernels of deformable attention share. A sample is one location of one query and head,
// and its taps are the four pixels round it.
//
// Each pixel is read by many samples, far more often than L2 can serve. So a block takes one head
// of many adjacent queries, which tend to look at the same place, and goes through the levels in
// step. Most of its reads then hit L1.
#pragma once

#include "common/rows.cuh"

namespace jax_ext::bev {

constexpr int kMostLevels = 32;
constexpr int kBlockQueries = 128;  // at most
constexpr int kQueryLanes = 8;  // threads that share a query, and samples that it takes in a step
constexpr int kLaneChannels = 4;
constexpr int kSlab = kQueryLanes * kLaneChannels;  // channels that those lanes hold at once
constexpr int kQueryThreads = kBlockQueries * kQueryLanes;

template <typename A>
struct Sample {
  A x, y, weight;
};

// The taps of a sample: top left, top right, bottom left, bottom right.
template <typename A>
struct Taps {
  Vec<int, 4> pixels;  // kNoKey outside the level
  A right, down;       // the sample's place among them, from 0 to 1
  A weight;            // 0 if all are outside

  __device__ A share(int tap) const {
    return (tap % 2 ? right : 1 - right) * (tap / 2 ? down : 1 - down);
  }
  __device__ A gain(int tap) const { return weight * share(tap); }
};

// Kernels take this as __grid_constant__, since they index `levels`.
template <typename A>
struct Sampling {
  struct Level {
    int start, height, width;
  };
  const A* locations;
  const A* weights;
  int batch, pixels, queries, heads, channels, samples;
  int block_queries = kBlockQueries;
  int shares = 1;  // blocks that take turns at the steps of the same queries
  Divisor by_points;
  Level levels[kMostLevels];

  explicit Sampling(const Call& call) : by_points(call.input("weights").dim(-1)) {
    const Tensor value = call.input("value"), given = call.input("weights");
    locations = call.input("locations").as<A>(), weights = given.as<A>();
    require(std::max({given.dim(-4), given.dim(-2) * given.dim(-1),
                      value.dim(-2) * value.dim(-1)}) < INT_MAX / 16,
            "there must be fewer than 2**27 queries, samples of a query, and channels");
    batch = call.batch(), pixels = value.dim(-3), heads = value.dim(-2), channels = value.dim(-1);
    queries = given.dim(-4), samples = given.dim(-2) * given.dim(-1);
    const std::vector<int64_t> sizes = call.integers("levels");
    require(sizes.size() <= 2 * kMostLevels, "there are too many levels");
    for (size_t i = 0, start = 0; i < sizes.size(); start += sizes[i] * sizes[i + 1], i += 2) {
      levels[i / 2] = {int(start), int(sizes[i]), int(sizes[i + 1])};
    }
  }

  dim3 blocks(int slabs) const {
    const int64_t tiles = int64_t{batch} * heads * slabs * ceil_div(queries, block_queries);
    return dim3(blocks_for(tiles, 1).x, shares);
  }

  // Divides a small call among more blocks, until there are `wanted`.
  void spread_out(int64_t wanted, int slabs, bool may_share) {
    const int64_t steps = ceil_div(samples, kQueryLanes);
    if (may_share) shares = std::min(ceil_div(wanted, blocks(slabs).x), steps);
    while (block_queries > 16 && int64_t{blocks(slabs).x} * shares < wanted) block_queries /= 2;
  }

  dim3 threads() const { return block_queries * kQueryLanes; }

  // A row is one head of one query. For a row of -1, or a sample past the last, no tap is inside.
  __device__ Sample<A> read(int64_t row, int sample) const {
    if (row < 0 || sample >= samples) return {A(NAN), A(NAN), 0};
    const int64_t at = row * samples + sample;
    return {__ldcs(locations + 2 * at), __ldcs(locations + 2 * at + 1), __ldcs(weights + at)};
  }

  __device__ Level level_of(int sample) const {
    return levels[by_points.divide(min(sample, samples - 1))];
  }

  __device__ Taps<A> locate(const Sample<A>& given, int sample) const {
    const Level level = level_of(sample);
    const A x = given.x * level.width - A(0.5), y = given.y * level.height - A(0.5);
    const A left = floor(x), top = floor(y);
    if (!(left >= -1 && left < level.width && top >= -1 && top < level.height)) {
      return {repeat<4>(kNoKey)};
    }
    Taps<A> taps{{}, x - left, y - top, given.weight};
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      const unsigned column = int(left) + tap % 2, row = int(top) + tap / 2;
      const bool inside = column < level.width && row < level.height;
      taps.pixels[tap] = inside ? int(level.start + row * level.width + column) : kNoKey;
    }
    return taps;
  }
};

// The queries of the calling block.
struct QueryTile {
  int first, count, heads, slab;
  int64_t first_row;
  int64_t value_start;  // of this batch element and head, in `value`

  template <typename A>
  __device__ explicit QueryTile(const Sampling<A>& s, unsigned slabs = 1) : heads(s.heads) {
    const unsigned tiles = ceil_div(s.queries, s.block_queries), rest = blockIdx.x / tiles / slabs;
    const int64_t element = rest / heads, head = rest % heads;
    slab = blockIdx.x / tiles % slabs;
    first = blockIdx.x % tiles * s.block_queries;
    count = min(s.queries - first, s.block_queries);
    first_row = (element * s.queries + first) * heads + head;
    value_start = (element * s.pixels * heads + head) * s.channels;
  }

  __device__ int64_t row(int query) const {
    return query < count ? first_row + int64_t{query} * heads : -1;
  }
};

// The channels of a slab that one lane holds: adjacent ones if it can move them at once, and
// otherwise every eighth.
template <bool kPacked>
struct LaneChannels {
  static constexpr int kStep = kPacked ? 1 : kQueryLanes;
  int first, left;

  __device__ LaneChannels(int slab_start, int channels)
      : first(slab_start + threadIdx.x % kQueryLanes * (kPacked ? kLaneChannels : 1)),
        left(channels - first) {}

  // `from` and `to` point at channel `first` of a row. What is not there or not wanted is 0.
  template <typename T>
  __device__ Vec<Acc<T>, kLaneChannels> load(const T* from, bool wanted) const {
    Vec<T, kLaneChannels> values = repeat<kLaneChannels>(T(0));
    if constexpr (kPacked) {
      using Bits = Word<sizeof values>;
      const Bits bits = wanted && left > 0 ? __ldg(reinterpret_cast<const Bits*>(from)) : Bits{};
      memcpy(&values, &bits, sizeof values);
    } else {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        if (wanted && i * kStep < left) values[i] = from[i * kStep];
      }
    }
    return cast_vec<Acc<T>>(values);
  }

  template <typename T>
  __device__ void store(T* to, const Vec<Acc<T>, kLaneChannels>& values) const {
    if constexpr (kPacked) {
      if (left > 0) store_vec(to, cast_vec<T>(values));
    } else {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        if (i * kStep < left) to[i * kStep] = static_cast<T>(values[i]);
      }
    }
  }
};

// Calls `fn(Tag<T>{}, packed)`, where `packed` is a std::bool_constant for LaneChannels.
template <typename Fn>
void dispatch_channels(const Tensor& value, const Tensor& other, Fn&& fn) {
  dispatch_float(value.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) == 8) {
      fn(tag, std::false_type{});
    } else {
      dispatch_bool(value.dim(-1) % kLaneChannels == 0 && aligned({value, other}),
                    [&](auto packed) { fn(tag, packed); });
    }
  });
}

// Writes the call's `d_value`.
void find_value_gradient(Call& call);

}  // namespace jax_ext::bev
