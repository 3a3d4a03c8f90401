// The gradients of a multilayer perceptron, from its input and the cotangent of its output.
//
// A block takes a few hundred rows in each pass. First every warp runs its own rows forwards again
// and then backwards, and stashes each layer's input and the cotangent of its output. Then the
// warps share out the weight gradients, which are products of those two over all the rows of the
// pass. Each block keeps its own float32 sums, and a last kernel adds them in a fixed order. No sum
// has two writers, so the results are the same on every run.
#include "fields/mlp_rows.cuh"

namespace jax_ext::fields {
namespace {

constexpr int kWarps = 8;
constexpr int kMostBlocks = 176;        // sizes the workspace; one runs on each multiprocessor
constexpr int kGroupsInWorkspace = 32;  // of a pass whose stash does not fit shared memory
constexpr int kTileWords = 4 * kWarpSize;
constexpr int kSlices = 16;  // of the blocks' sums, which the last kernel reads side by side

using Quad = Vec<float, 4>;

struct Pass {
  Matrix x, d_y, d_x;
  int64_t rows;
  int groups;  // of 16 rows
  // Where each layer's inputs and cotangents lie among a group's `stashed` tiles.
  int inputs[kMostLayers], cotangents[kMostLayers], stashed;
  uint32_t* stash;  // for all blocks, unless it is in shared memory

  // A block's sums: for each layer, the tiles of its weights and then those of its biases.
  Quad* sums;  // null if no parameter's gradient is wanted
  bool with_biases;
};

__host__ __device__ int first_sum(const Network& net, int layer) {
  return net.first_weight[layer] + net.first_bias[layer];
}

// A tile lies in the stash as four 8 x 8 matrices, one for each word of a lane.
__device__ void stash_tile(uint32_t* tile, const ptx::Words& words) {
#pragma unroll
  for (int word = 0; word < 4; ++word) tile[word * kWarpSize + lane_id()] = words[word];
}

__device__ ptx::Words stashed_tile(const uint32_t* tile) {
  ptx::Words words;
#pragma unroll
  for (int word = 0; word < 4; ++word) words[word] = tile[word * kWarpSize + lane_id()];
  return words;
}

template <bool kShared>
__device__ ptx::Words transposed_tile(const uint32_t* tile) {
  if constexpr (kShared) return ptx::load_transposed(tile + 4 * lane_id());
  ptx::Words words = stashed_tile(tile);
#pragma unroll
  for (int word = 0; word < 4; ++word) words[word] = ptx::transposed(words[word]);
  return words;
}

template <typename T>
__device__ auto as_pair(uint32_t word) {
  std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162> pair;
  memcpy(&pair, &word, sizeof word);
  return pair;
}

template <typename T>
__device__ ptx::Words where_positive(Sums& sums, ptx::Words outputs) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const uint32_t mask = __hgt2_mask(as_pair<T>(outputs[word]), as_pair<T>(0));
    outputs[word] = ptx::pack<T>(sums.pair(word)[0], sums.pair(word)[1]) & mask;
  }
  return outputs;
}

template <typename T>
__device__ ptx::Words times(Sums& sums, ptx::Words slopes) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const auto slope = as_pair<T>(slopes[word]);
    slopes[word] =
        ptx::pack<T>(sums.pair(word)[0] * float(slope.x), sums.pair(word)[1] * float(slope.y));
  }
  return slopes;
}

// The first half of a pass, for one warp. `stash` is that of its first group.
template <typename T, int kTiles, int kGroups>
__device__ __forceinline__ void propagate(const Network& net, const Pass& pass, int64_t row,
                                          uint32_t* stash) {
  const RowRange<T, kGroups> own(row, pass.rows);
  const int last = net.layers - 1;
  const auto place = [&](int tile, int group) {
    return stash + (group * pass.stashed + tile) * kTileWords;
  };

  // Calls `fn(place, words)` for the two tiles from `tile` on, of those of width number `width`.
  const auto each_of_two = [&](int width, int first, int tile, auto& columns, auto&& fn) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int t = i / kGroups, g = i % kGroups;
      if (tile + t < net.tiles[width]) fn(place(first + tile + t, g), columns[t][g]);
    }
  };
  const auto unstash = [](const uint32_t* from, ptx::Words& to) { to = stashed_tile(from); };
#pragma unroll 1
  for (int tile = 0; tile < max(net.tiles[0], net.tiles[net.layers]); tile += 2) {
    ptx::Words inputs[2][kGroups], cotangents[2][kGroups];
    own.load(pass.x, tile, inputs);
    own.load(pass.d_y, tile, cotangents);
    each_of_two(0, pass.inputs[0], tile, inputs, stash_tile);
    each_of_two(net.layers, pass.cotangents[last], tile, cotangents, stash_tile);
  }

  Hidden<T, kTiles, kGroups> hidden;
  const auto keep = [&](int first) {
    hidden.each([&](int t, int g) { stash_tile(place(first + t, g), hidden.values[t][g]); });
  };
  if (last == 0) {
    hidden.each(
        [&](int t, int g) { unstash(place(pass.cotangents[0] + t, g), hidden.values[t][g]); });
  } else {
    hidden.template enter<false>(
        net, 0, [&](int tile, auto& to) { each_of_two(0, pass.inputs[0], tile, to, unstash); });
    for (int layer = 1;; ++layer) {
      // The slopes wait where the cotangents will go. ReLU's follow from the next layer's inputs.
      hidden.activate_all(net.activation, [&](int t, int g, const ptx::Words& slopes) {
        stash_tile(place(pass.cotangents[layer - 1] + t, g), slopes);
      });
      keep(pass.inputs[layer]);
      if (layer == last) break;
      hidden.template advance<false>(net, layer);
    }

    hidden.template enter<true>(net, last, [&](int tile, auto& to) {
      each_of_two(net.layers, pass.cotangents[last], tile, to, unstash);
    });
    for (int layer = last - 1;; --layer) {
      if (net.activation == Activation::kRelu) {
        hidden.each([&](int t, int g) {
          const ptx::Words outputs = stashed_tile(place(pass.inputs[layer + 1] + t, g));
          hidden.values[t][g] = where_positive<T>(hidden.sums[t][g], outputs);
        });
      } else {
        hidden.each([&](int t, int g) {
          const ptx::Words slopes = stashed_tile(place(pass.cotangents[layer] + t, g));
          hidden.values[t][g] = times<T>(hidden.sums[t][g], slopes);
        });
      }
      keep(pass.cotangents[layer]);
      if (layer == 0) break;
      hidden.template advance<true>(net, layer);
    }
  }
  if (pass.d_x.data) hidden.template leave<true>(net, 0, own, pass.d_x);
}

// One warp's share of a layer's gradient: 2 x 2 tiles of the weights. The first patch of each
// column sums the biases' gradient too, as that of a weight whose input is always 1.
template <typename T>
class Patch {
 public:
  __device__ Patch(const Network& net, int index) {
    for (layer_ = 0; layer_ < net.layers; ++layer_) {
      const int columns = ceil_div(net.tiles[layer_ + 1], 2);
      const int count = ceil_div(net.tiles[layer_], 2) * columns;
      input_ = index / columns * 2, output_ = index % columns * 2;
      if (index < count) break;
      index -= count;
    }
  }

  __device__ bool exists(const Network& net) const { return layer_ < net.layers; }

  template <bool kShared>
  __device__ __forceinline__ void add(const Network& net, const Pass& pass, const uint32_t* stash) {
    // An odd last tile is read twice, and the second product is never written.
    const int next_input = input_ + 1 < net.tiles[layer_];
    const int next_output = output_ + 1 < net.tiles[layer_ + 1];
    const uint32_t* inputs = stash + (pass.inputs[layer_] + input_) * kTileWords;
    const uint32_t* cotangents = stash + (pass.cotangents[layer_] + output_) * kTileWords;
    const uint32_t one = ptx::pack<T>(1, 1);
    const bool with_biases = pass.with_biases && input_ == 0;
    constexpr int kAhead = 4;  // groups whose loads are in flight together
    for (int group = 0; group < pass.groups; group += kAhead) {
      ptx::Words a[kAhead][2], b[kAhead][2];
#pragma unroll
      for (int i = 0; i < 2 * kAhead; ++i) {
        const int at = (group + i / 2) * pass.stashed;
        a[i / 2][i % 2] = transposed_tile<kShared>(inputs + (at + i % 2 * next_input) * kTileWords);
        b[i / 2][i % 2] =
            transposed_tile<kShared>(cotangents + (at + i % 2 * next_output) * kTileWords);
      }
#pragma unroll
      for (int i = 0; i < 2 * kAhead; ++i) {
        const ptx::Words& w = a[i / 2][i % 2];
        add_row(sums_[i % 2], {{w[0], w[2], w[1], w[3]}}, b[i / 2]);
      }
      if (with_biases) {
#pragma unroll
        for (int i = 0; i < kAhead; ++i) add_row(sums_[2], {{one, one, one, one}}, b[i]);
      }
    }
  }

  // Writes the patch to the block's sums, or adds it to what this same thread wrote before.
  __device__ __forceinline__ void write(const Network& net, const Pass& pass, bool adds) const {
    const int rows = net.tiles[layer_], columns = net.tiles[layer_ + 1];
    const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
    Quad* sums = pass.sums + (block * first_sum(net, net.layers) + first_sum(net, layer_)) * 64;
#pragma unroll
    for (int i = 0; i < 12; ++i) {
      const int row = i / 4 == 2 ? rows : input_ + i / 4, column = output_ + i / 2 % 2;
      const bool wanted = i / 4 == 2 ? pass.with_biases && input_ == 0 : row < rows;
      if (!wanted || column >= columns) continue;
      const float* own = sums_[i / 4][i / 2 % 2].halves[i % 2];
      Quad* to = sums + ((row * columns + column) * 2 + i % 2) * kWarpSize + lane_id();
      if (!adds) {
        *to = {{own[0], own[1], own[2], own[3]}};
        continue;
      }
      // These are atomic only so that the thread need not wait for the old values.
#if __CUDA_ARCH__ >= 900
      atomicAdd(reinterpret_cast<float4*>(to), make_float4(own[0], own[1], own[2], own[3]));
#else
      for (int j = 0; j < 4; ++j) atomicAdd(&(*to)[j], own[j]);
#endif
    }
  }

 private:
  __device__ __forceinline__ static void add_row(Sums (&row)[2], const ptx::Words& a,
                                                 const ptx::Words (&b)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::mma<T>(row[i / 2].halves[i % 2], a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
  }

  int layer_, input_, output_;
  Sums sums_[3][2] = {};
};

template <typename T, int kTiles, int kGroups, bool kShared>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    backward(const __grid_constant__ Network net, const __grid_constant__ Pass pass) {
  const int warp = threadIdx.x / kWarpSize;
  const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  uint32_t* stash = kShared ? dynamic_shared<uint32_t>()
                            : pass.stash + block * pass.groups * pass.stashed * kTileWords;
  const int64_t start = int64_t{blockIdx.x} * pass.groups * kTile;
  const int64_t stride = int64_t{gridDim.x} * pass.groups * kTile;
  const auto prefetch_rows = [&](int64_t row) {
    const RowRange<T, kGroups> rows(row, pass.rows);
    rows.prefetch_from(pass.x), rows.prefetch_from(pass.d_y);
  };
  prefetch_rows(start + warp * kGroups * kTile);
  wait_for_previous_kernel();

  Patch<T> resident(net, warp);  // stays in registers over all the passes
  for (int64_t row = start; row < pass.rows; row += stride) {
    for (int group = warp * kGroups; group < pass.groups; group += kWarps * kGroups) {
      prefetch_rows(row + stride + group * kTile);
      propagate<T, kTiles, kGroups>(net, pass, row + group * kTile,
                                    stash + group * pass.stashed * kTileWords);
    }
    if (!pass.sums) continue;
    __syncthreads();
    if (resident.exists(net)) resident.template add<kShared>(net, pass, stash);
    for (int index = warp + kWarps;; index += kWarps) {
      Patch<T> patch(net, index);
      if (!patch.exists(net)) break;
      patch.template add<kShared>(net, pass, stash);
      patch.write(net, pass, row != start);
    }
    __syncthreads();
  }
  if (!pass.sums) return;
  let_next_kernel_start();
  if (resident.exists(net)) resident.write(net, pass, false);
}

// A block adds up one half of a tile over all the blocks of `backward`.
template <typename T>
__global__ void add_blocks(const __grid_constant__ Network net,
                           const __grid_constant__ Parameters gradients, const Quad* sums,
                           int blocks) {
  __shared__ Quad slices[kSlices][kWarpSize];
  int layer = 0;
  while (blockIdx.x / 2 >= first_sum(net, layer + 1)) ++layer;
  const int tile = blockIdx.x / 2 - first_sum(net, layer), slice = threadIdx.x / kWarpSize;
  const int row = tile / net.tiles[layer + 1], column = tile % net.tiles[layer + 1];
  const bool is_bias = row == net.tiles[layer];
  const Matrix& to = is_bias ? gradients.biases[layer] : gradients.weights[layer];
  wait_for_previous_kernel();
  if (!to.data) return;

  Quad total = {};
#pragma unroll 4
  for (int block = slice; block < blocks; block += kSlices) {
    const int64_t half = (int64_t{blockIdx.y} * blocks + block) * gridDim.x + blockIdx.x;
    const Quad own = sums[half * kWarpSize + lane_id()];
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += own[i];
  }
  slices[slice][lane_id()] = total;
  __syncthreads();
  if (slice >= 4) return;

  float sum = 0;  // warp i finishes value i of each lane
  for (int other = 0; other < kSlices; ++other) sum += slices[other][lane_id()][slice];
  const int inputs = is_bias ? 1 : net.widths[layer];
  const int i = (is_bias ? 0 : row * kTile) + column_at(lane_id() / 4 + slice / 2 * 8);
  const int o = column * kTile + column_at(blockIdx.x % 2 * 8 + lane_id() % 4 * 2 + slice % 2);
  if (i < inputs && o < to.width) to.set<T>((int64_t{blockIdx.y} * inputs + i) * to.width + o, sum);
}

void mlp_backward(Call& call) {
  const Tensor d_y = call.input("d_y");
  const Network net = pack_network(call, d_y.dtype, true);
  const Parameters gradients([&](const std::string& name) { return call.output("d_" + name); });
  Pass pass = {Matrix(call.input("x")), Matrix(d_y), Matrix(call.output("d_x")), call.rows()};
  bool with_sums = false;
  for (int layer = 0; layer < net.layers; ++layer) {
    pass.inputs[layer] = pass.stashed;
    pass.cotangents[layer] = pass.stashed + net.tiles[layer];
    pass.stashed += net.tiles[layer] + net.tiles[layer + 1];
    pass.with_biases |= gradients.biases[layer].data != nullptr;
    with_sums |= pass.with_biases || gradients.weights[layer].data;
  }

  // A dry run assumes the least shared memory, so its workspace serves every GPU.
  const int64_t group_bytes = pass.stashed * kTileWords * sizeof(uint32_t);
  const int64_t fitting = shared_memory_limit() / (kWarps * group_bytes);
  const bool paired = fitting >= 2 && net.hidden_tiles < kMostTiles;
  pass.groups = paired ? 2 * kWarps : fitting ? kWarps : kGroupsInWorkspace;
  const auto blocks_for_groups = [&](int groups, int most) {
    return std::min(ceil_div(pass.rows, groups * kTile), std::max<int64_t>(most / call.batch(), 1));
  };
  const int blocks = blocks_for_groups(pass.groups, std::min(multiprocessors(), kMostBlocks));
  const int halves = 2 * first_sum(net, net.layers);
  if (with_sums) {
    const int64_t most = call.batch() * blocks_for_groups(kWarps, kMostBlocks);
    pass.sums = call.workspace.take<Quad>(most * halves * kWarpSize);
  }
  if (!fitting) {
    const int64_t most = call.batch() * blocks_for_groups(pass.groups, kMostBlocks);
    pass.stash = call.workspace.take<uint32_t>(most * pass.groups * pass.stashed * kTileWords);
  }

  dispatch_network(net, d_y.dtype, [&](auto tag, auto tiles) {
    using T = typename decltype(tag)::type;
    constexpr int kTiles = decltype(tiles)::value, kGroups = kTiles < kMostTiles ? 2 : 1;
    const auto kernel =
        fitting ? backward<T, kTiles, kGroups, true> : backward<T, kTiles, kGroups, false>;
    const size_t shared = fitting ? pass.groups * group_bytes : 0;
    launch(kernel, overlapping({dim3(blocks, call.batch()), kWarps * kWarpSize, shared}),
           call.stream, net, pass);
    if (!with_sums) return;
    launch(add_blocks<T>, overlapping({dim3(halves, call.batch()), kSlices * kWarpSize}),
           call.stream, net, gradients, pass.sums, blocks);
  });
}

JAX_EXT_HANDLER(mlp_backward);

}  // namespace
}  // namespace jax_ext::fields
