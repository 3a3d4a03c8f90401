// The gradients of a multilayer perceptron, from its input and the cotangent of its output.
//
// A block takes a few hundred rows in each pass. First every warp recomputes the forward pass of
// its own rows and runs them backwards. It saves each layer's input and the cotangent of its output
// in the "stash", which is in shared memory if it fits and in the workspace otherwise. Then the
// weight gradients, which are products of those two over all the rows of the pass, are divided
// among the warps in "patches" of 2 x 2 tiles.
//
// This is split-K over the rows: each block keeps its own float32 sums, and a last kernel adds them
// in a fixed order. No sum has two writers, so the results are the same on every run.
#include "fields/mlp_rows.cuh"

namespace jax_ext::fields {
namespace {

constexpr int kWarps = 8, kSummingWarps = 4;
constexpr int kMostBlocks = 176;        // sizes the workspace; one runs on each multiprocessor
constexpr int kGroupsInWorkspace = 32;  // of a pass whose stash does not fit shared memory
constexpr int kTileWords = 4 * kWarpSize;
constexpr int kSlices = 16;  // of the blocks' sums, which the last kernel reads side by side

using Quad = Vec<float, 4>;

struct Pass {
  Matrix x, d_y, d_x;
  int64_t rows;
  int groups;  // of 16 rows
  int staged;  // units of the packed network, which shared memory starts with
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

// One warp's part of the stash: for each of its tiles in turn, that of each of its groups.
//
// In shared memory a tile is four 8 x 8 matrices, one for each word of a lane, as ldmatrix reads
// them. In the workspace a lane's words lie together.
template <int kGroups, bool kShared>
class Stash {
 public:
  __device__ Stash(const Pass& pass, int part) {
    const int size = kGroups * pass.stashed * kTileWords;
    if constexpr (kShared) {
      start_ = dynamic_shared<uint32_t>() + 4 * pass.staged + part * size;
    } else {
      const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
      start_ = pass.stash + (block * (pass.groups / kGroups) + part) * size;
    }
  }

  __device__ void put(int tile, int group, const ptx::Words& words) const {
    if constexpr (!kShared) return store_vec(at(tile, group) + 4 * lane_id(), words);
    ptx::store_matrices(at(tile, group), words);
  }

  __device__ ptx::Words get(int tile, int group) const {
    if constexpr (!kShared) return load_vec<4>(at(tile, group) + 4 * lane_id());
    return ptx::load_matrices(at(tile, group) + 4 * lane_id());
  }

  // Starts to read a tile's transpose, which `finish` completes once the load has arrived. The
  // left operand of a product has its second and third matrices swapped.
  template <bool kLeft>
  __device__ ptx::Words get_transposed(int tile, int group) const {
    if constexpr (kShared) {
      const int lane = lane_id(), swapped = (lane & 7) | (lane & 8) << 1 | (lane & 16) >> 1;
      return ptx::load_transposed(at(tile, group) + 4 * (kLeft ? swapped : lane));
    }
    const ptx::Words w = get(tile, group);
    return kLeft ? ptx::Words{{w[0], w[2], w[1], w[3]}} : w;
  }

  __device__ static void finish(ptx::Words& words) {
#pragma unroll
    for (int word = 0; word < 4 * !kShared; ++word) words[word] = ptx::transposed(words[word]);
  }

 private:
  __device__ uint32_t* at(int tile, int group) const {
    return start_ + (tile * kGroups + group) * kTileWords;
  }

  uint32_t* start_;
};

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

// The first half of a pass, for one warp. `await_stash()` returns once it may be overwritten.
template <typename T, int kTiles, int kGroups, bool kShared, bool kAllStaged, typename Fn>
__device__ __forceinline__ void propagate(const Weights<kAllStaged>& weights, const Pass& pass,
                                          int64_t row, Stash<kGroups, kShared> stash,
                                          Fn await_stash) {
  using Column = ptx::Words[kGroups];
  const Network& net = weights.net;
  const RowRange<T, kGroups> own(row, pass.rows);
  const int last = net.layers - 1;
  Hidden<T, kTiles, kGroups, kAllStaged> hidden;

  // Reads two tiles of an outer layer from memory, and keeps those that exist.
  const auto fetch = [&](const Matrix& from, int width, int first, int tile, Column(&to)[2]) {
    own.load(from, tile, to);
    if (tile == 0 && width == 0) await_stash();
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int t = i / kGroups, g = i % kGroups;
      if (t == 0 || tile + 1 < net.tiles[width]) stash.put(first + tile + t, g, to[t][g]);
    }
  };
  const auto fetch_x = [&](int tile, Column(&to)[2]) {
    fetch(pass.x, 0, pass.inputs[0], tile, to);
  };
  const auto fetch_d_y = [&](int tile, Column(&to)[2]) {
    fetch(pass.d_y, net.layers, pass.cotangents[last], tile, to);
  };
  const auto keep = [&](int first) {
    hidden.each([&](int t, int g) { stash.put(first + t, g, hidden.values[t][g]); });
    __syncwarp();
  };

  if (last == 0) {
#pragma unroll 1
    for (int tile = 0; tile < kTiles; tile += 2) {
      Column columns[2];
      fetch_x(tile, columns), fetch_d_y(tile, columns);
    }
    __syncwarp();
    hidden.each([&](int t, int g) { hidden.values[t][g] = stash.get(pass.cotangents[0] + t, g); });
  } else {
    hidden.template enter<false>(weights, 0, fetch_x);
    for (int layer = 1;; ++layer) {
      // The activation's derivatives are kept where the cotangents will later go. ReLU's are not
      // stored, since they follow from the next layer's inputs.
      hidden.activate_all(net.activation, [&](int t, int g, const ptx::Words& slopes) {
        stash.put(pass.cotangents[layer - 1] + t, g, slopes);
      });
      keep(pass.inputs[layer]);
      if (layer == last) break;
      hidden.template advance<false>(weights, layer);
    }

    hidden.template enter<true>(weights, last, fetch_d_y);
    for (int layer = last - 1;; --layer) {
      if (net.activation == Activation::kRelu) {
        hidden.each([&](int t, int g) {
          const ptx::Words outputs = stash.get(pass.inputs[layer + 1] + t, g);
          hidden.values[t][g] = where_positive<T>(hidden.sums[t][g], outputs);
        });
      } else {
        hidden.each([&](int t, int g) {
          const ptx::Words slopes = stash.get(pass.cotangents[layer] + t, g);
          hidden.values[t][g] = times<T>(hidden.sums[t][g], slopes);
        });
        __syncwarp();
      }
      keep(pass.cotangents[layer]);
      if (layer == 0) break;
      hidden.template advance<true>(weights, layer);
    }
  }
  if (pass.d_x.data) hidden.template leave<true>(weights, 0, own, pass.d_x);
  __syncwarp();
}

// One warp's share of a layer's gradient: 2 x 2 tiles of the weights. The first patch of each
// column sums the biases' gradient too, as that of a weight whose input is always 1.
template <typename T>
class Patch {
 public:
  __device__ Patch(const Network& net, const Pass& pass, int index) {
    for (layer_ = 0; layer_ < net.layers; ++layer_) {
      const int columns = ceil_div(net.tiles[layer_ + 1], 2);
      const int count = ceil_div(net.tiles[layer_], 2) * columns;
      input_ = index / columns * 2, output_ = index % columns * 2;
      if (index < count) break;
      index -= count;
    }
    exists = layer_ < net.layers;
    if (!exists) return;
    // An odd last tile is read twice, and the second product is never written.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      inputs_[i] = pass.inputs[layer_] + min(input_ + i, net.tiles[layer_] - 1);
      cotangents_[i] = pass.cotangents[layer_] + min(output_ + i, net.tiles[layer_ + 1] - 1);
    }
    with_biases_ = pass.with_biases && input_ == 0;
  }

  // Adds the products of `kParts` parts of the stash, whose loads are in flight together.
  template <int kGroups, bool kShared, int kParts>
  __device__ __forceinline__ void add(const Pass& pass, int first_part) {
    using Part = Stash<kGroups, kShared>;
    constexpr int kAll = kParts * kGroups;
    ptx::Words a[kAll][2], b[kAll][2];
#pragma unroll
    for (int i = 0; i < 2 * kAll; ++i) {
      const Part part(pass, first_part + i / 2 / kGroups);
      a[i / 2][i % 2] = part.template get_transposed<true>(inputs_[i % 2], i / 2 % kGroups);
      b[i / 2][i % 2] = part.template get_transposed<false>(cotangents_[i % 2], i / 2 % kGroups);
    }
#pragma unroll
    for (int i = 0; i < 2 * kAll; ++i) Part::finish(a[i / 2][i % 2]), Part::finish(b[i / 2][i % 2]);
#pragma unroll
    for (int i = 0; i < 2 * kAll; ++i) {
      add_row(sums_[i % 2], a[i / 2][i % 2], b[i / 2]);
    }
    if (with_biases_) {
      const uint32_t one = ptx::pack<T>(1, 1);
#pragma unroll
      for (int i = 0; i < kAll; ++i) add_row(sums_[2], {{one, one, one, one}}, b[i]);
    }
  }

  template <int kGroups, bool kShared>
  __device__ __forceinline__ void add_all(const Pass& pass) {
    constexpr int kParts = 4 / kGroups;
#pragma unroll 1
    for (int part = 0; part < pass.groups / kGroups; part += kParts) {
      add<kGroups, kShared, kParts>(pass, part);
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
      const bool wanted = i / 4 == 2 ? with_biases_ : row < rows;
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

  bool exists;

 private:
  __device__ __forceinline__ static void add_row(Sums (&row)[2], const ptx::Words& a,
                                                 const ptx::Words (&b)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::mma<T>(row[i / 2].halves[i % 2], a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
  }

  int layer_, input_, output_;
  int inputs_[2], cotangents_[2];  // its tiles in the stash
  bool with_biases_;
  Sums sums_[3][2] = {};
};

template <typename T, int kTiles, int kGroups, bool kShared>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    backward(const __grid_constant__ Network net, const __grid_constant__ Pass pass) {
  const int warp = threadIdx.x / kWarpSize;
  const int64_t start = int64_t{blockIdx.x} * pass.groups * kTile;
  const int64_t stride = int64_t{gridDim.x} * pass.groups * kTile;
  const auto prefetch_rows = [&](int64_t row) {
    const RowRange<T, kGroups> rows(row, pass.rows);
    rows.prefetch_from(pass.x), rows.prefetch_from(pass.d_y);
  };
  prefetch_rows(start + warp * kGroups * kTile);
  const Weights<false> weights(net, pass.staged);

  Patch<T> resident(net, pass, warp);  // stays in registers over all the passes
  for (int64_t row = start; row < pass.rows; row += stride) {
    for (int group = warp * kGroups; group < pass.groups; group += kWarps * kGroups) {
      prefetch_rows(row + stride + group * kTile);
      propagate<T, kTiles>(weights, pass, row + group * kTile,
                           Stash<kGroups, kShared>(pass, group / kGroups), [] {});
    }
    if (!pass.sums) continue;
    __syncthreads();
    if (resident.exists) resident.template add_all<kGroups, kShared>(pass);
    for (int index = warp + kWarps;; index += kWarps) {
      Patch<T> patch(net, pass, index);
      if (!patch.exists) break;
      patch.template add_all<kGroups, kShared>(pass);
      patch.write(net, pass, row != start);
    }
    __syncthreads();
  }
  if (!pass.sums) return;
  let_next_kernel_start();
  if (resident.exists) resident.write(net, pass, false);
}

// A warp-specialised version, for a network whose patches all stay in registers. Extra consumer
// warps hold the patches, and read each producer warp's stash in turn as soon as it is full. The
// warps thus fall out of step, so that some multiply while others move data.
template <typename T, int kTiles>
__global__ void __launch_bounds__((kWarps + kSummingWarps) * kWarpSize, 1)
    backward_in_pipeline(const __grid_constant__ Network net, const __grid_constant__ Pass pass) {
  constexpr int kGroups = 2, kMeeting = (1 + kSummingWarps) * kWarpSize;
  constexpr int kFull = 0, kFree = kWarps;  // plus a warp's number, these name its two barriers
  using Rows = RowRange<T, kGroups>;
  const int warp = threadIdx.x / kWarpSize;
  const int64_t stride = int64_t{gridDim.x} * kWarps * Rows::kRows;
  const auto start_of = [&](int64_t w) { return (w * gridDim.x + blockIdx.x) * Rows::kRows; };
  const auto prefetch_rows = [&](int64_t row) {
    Rows(row, pass.rows).prefetch_from(pass.x), Rows(row, pass.rows).prefetch_from(pass.d_y);
  };
  prefetch_rows(start_of(warp));
  const Weights<true> weights(net, pass.staged);

  if (warp < kWarps) {
    for (int64_t row = start_of(warp); row < pass.rows; row += stride) {
      prefetch_rows(row + stride);
      propagate<T, kTiles>(weights, pass, row, Stash<kGroups, true>(pass, warp), [&] {
        if (row >= stride) ptx::await_barrier(kFree + warp, kMeeting);
      });
      ptx::reach_barrier(kFull + warp, kMeeting);
    }
    return;
  }

  Patch<T> patches[] = {{net, pass, warp - kWarps}, {net, pass, warp - kWarps + kSummingWarps}};
  int w = 0;
  for (int64_t row = start_of(0); row < pass.rows; row += stride / kWarps, w = (w + 1) % kWarps) {
    ptx::await_barrier(kFull + w, kMeeting);
#pragma unroll
    for (Patch<T>& patch : patches) {
      if (patch.exists) patch.template add<kGroups, true, 1>(pass, w);
    }
    if (row + stride < pass.rows) ptx::reach_barrier(kFree + w, kMeeting);
  }
  let_next_kernel_start();
#pragma unroll
  for (const Patch<T>& patch : patches) {
    if (patch.exists) patch.write(net, pass, false);
  }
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
  int patches = 0;
  for (int layer = 0; layer < net.layers; ++layer) {
    pass.inputs[layer] = pass.stashed;
    pass.cotangents[layer] = pass.stashed + net.tiles[layer];
    pass.stashed += net.tiles[layer] + net.tiles[layer + 1];
    patches += ceil_div(net.tiles[layer], 2) * ceil_div(net.tiles[layer + 1], 2);
    pass.with_biases |= gradients.biases[layer].data != nullptr;
    with_sums |= pass.with_biases || gradients.weights[layer].data;
  }

  // A dry run assumes the least shared memory, so its workspace serves every GPU.
  const int64_t group_bytes = pass.stashed * kTileWords * sizeof(uint32_t);
  const int64_t fitting =
      (shared_memory_limit() - net.bias_units * sizeof(ptx::Words)) / (kWarps * group_bytes);
  const bool paired = fitting >= 2 && net.hidden_tiles < kMostTiles;
  pass.groups = paired ? 2 * kWarps : fitting ? kWarps : kGroupsInWorkspace;
  const int64_t stash_bytes = fitting ? pass.groups * group_bytes : 0;
  pass.staged = net.units_within(shared_memory_limit() - stash_bytes);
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
    auto kernel =
        fitting ? backward<T, kTiles, kGroups, true> : backward<T, kTiles, kGroups, false>;
    Grid grid = {dim3(blocks, call.batch()), kWarps * kWarpSize,
                 stash_bytes + pass.staged * sizeof(ptx::Words)};
    if constexpr (kGroups == 2) {
      if (paired && with_sums && pass.staged == net.units && patches <= 2 * kSummingWarps) {
        kernel = backward_in_pipeline<T, kTiles>;
        grid.threads.x += kSummingWarps * kWarpSize;
      }
    }
    launch(kernel, overlapping(grid), call.stream, net, pass);
    if (!with_sums) return;
    launch(add_blocks<T>, overlapping({dim3(halves, call.batch()), kSlices * kWarpSize}),
           call.stream, net, gradients, pass.sums, blocks);
  });
}

JAX_EXT_HANDLER(mlp_backward);

}  // namespace
}  // namespace jax_ext::fields
