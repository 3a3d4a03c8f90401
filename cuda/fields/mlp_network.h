// A multilayer perceptron's weights, packed for the tensor cores.
//
// Every matrix is cut into tiles of 16 x 16, padded with zeros. A warp holds a tile as the operand
// of mma.sync, in which lane 4 g + q has places 2 q, 2 q + 1, 2 q + 8 and 2 q + 9 of a row. Those
// places stand for columns 4 q to 4 q + 3, so that a lane's part of a row is one access to memory.
// The weights are permuted to match when they are packed, and their gradients are permuted back.
#pragma once

#include <string>

#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace jax_ext::fields {

constexpr int kMostLayers = 8;
constexpr int kTile = 16;
constexpr int kMostTiles = 8;  // across one layer

enum class Activation { kRelu, kSoftplus, kSilu, kSine };

// The column of a tile that a place in mma.sync's order stands for.
__host__ __device__ constexpr int column_at(int place) {
  return place % 8 / 2 * 4 + place / 8 * 2 + place % 2;
}

// A row-major buffer of float32, or of the network's 16-bit type. It may be absent.
struct Matrix {
  void* data = nullptr;
  int width = 0;
  bool is_float = false;
  bool in_quads = false;  // four values move in one access
  int row_bytes = 0;
  uint32_t zero = 0;  // which the compiler cannot see through

  Matrix() = default;
  explicit Matrix(const Tensor& tensor) {
    if (!tensor) return;
    data = tensor.data, width = tensor.dim(-1), is_float = tensor.dtype == DType::kF32;
    row_bytes = width * tensor.item_bytes();
    in_quads = width % 4 == 0 && alignment_of({tensor}) >= 4 * tensor.item_bytes();
  }

  template <typename T>
  __device__ float get(int64_t at) const {
    return is_float ? static_cast<float*>(data)[at] : static_cast<float>(static_cast<T*>(data)[at]);
  }
  template <typename T>
  __device__ void set(int64_t at, float value) const {
    if (is_float) {
      static_cast<float*>(data)[at] = value;
    } else {
      static_cast<T*>(data)[at] = static_cast<T>(value);
    }
  }
};

// The weights and biases as Python holds them, or their gradients.
struct Parameters {
  Matrix weights[kMostLayers], biases[kMostLayers];

  // `buffer(name)` is `Call::input` or `Call::output`.
  template <typename Fn>
  explicit Parameters(Fn buffer) {
    for (int layer = 0; layer < kMostLayers; ++layer) {
      weights[layer] = Matrix(buffer("weight" + std::to_string(layer)));
      biases[layer] = Matrix(buffer("bias" + std::to_string(layer)));
    }
  }
};

// Layer l takes `widths[l]` columns to `widths[l + 1]`.
struct Network {
  int layers;
  Activation activation;
  int widths[kMostLayers + 1];
  int hidden_tiles;  // 2, 4 or 8; every hidden layer is padded to this, as is a lone layer
  int tiles[kMostLayers + 1];         // across each width
  int first_weight[kMostLayers + 1];  // each layer's first tile, and then the number of tiles
  int first_bias[kMostLayers + 1];    // the same for the tiles across its outputs

  // Each network of the batch is packed as `units` of 16 bytes: the biases, the weights, and for
  // the backward pass the transposed weights. A layer's tiles go by input, and then by output. A
  // tile of biases has a unit for each half and q, as mma.sync's accumulators start.
  ptx::Words* packed;
  int units, bias_units, weight_tiles;
  bool with_biases;

  __host__ __device__ int bias_unit(int layer) const { return 8 * first_bias[layer]; }
  __host__ __device__ int weight_unit(int layer, bool transposed) const {
    const int tile = first_weight[layer] + (transposed ? weight_tiles : 0);
    return bias_units + tile * kWarpSize;
  }
  // How many units fit so much shared memory, which must hold at least the biases.
  int units_within(int64_t bytes) const {
    return std::min<int64_t>(units, bytes / sizeof(ptx::Words));
  }
};

// One block's view of its network. The first `staged` units are copied to shared memory, and the
// rest are read where they lie. With `kAllStaged` there is no rest, and addresses cost less.
template <bool kAllStaged>
class Weights {
 public:
  __device__ Weights(const Network& net, int staged)
      : net(net), global_(net.packed + int64_t{blockIdx.y} * net.units), staged_(staged) {
    wait_for_previous_kernel();
    for (int i = threadIdx.x; i < staged; i += blockDim.x) {
      ptx::copy16(dynamic_shared<ptx::Words>() + i, global_ + i);
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
    __syncthreads();
  }

  __device__ const ptx::Words* of(int layer, bool transposed) const {
    const int first = net.weight_unit(layer, transposed) + lane_id();
    return up_to(net.weight_unit(layer + 1, transposed)) + first;
  }
  __device__ const Vec<float, 4>* biases_of(int layer) const {
    return dynamic_shared<Vec<float, 4>>() + net.bias_unit(layer) + lane_id() % 4;
  }

  const Network& net;

 private:
  __device__ const ptx::Words* up_to(int end) const {
    return kAllStaged || end <= staged_ ? dynamic_shared<ptx::Words>() : global_;
  }

  const ptx::Words* global_;
  int staged_;
};

// Starts packing the call's weights into its workspace. The next kernel may overlap with that.
Network pack_network(Call& call, DType dtype, bool with_transposed);

}  // namespace jax_ext::fields
