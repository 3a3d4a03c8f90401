// The gradient of the weight: for each tap, the sum of x^T y over the pairs of rows that it links.
#include "sparse/outer_products.cuh"
#include "sparse/weight_shares.cuh"

namespace jax_ext::sparse {
namespace {

constexpr int kThreads = kProductThreads;
using Queue = PairQueue<kThreads>;

template <typename Product, int kStages, int kBytes>
struct Staging {
  using T = typename Product::T;
  static constexpr int kPairs = kBytes / 2 / (Product::kTile * sizeof(T));  // in a stage
  static_assert(kPairs <= Queue::kCapacity / 2 && kPairs % Product::kDepth == 0);
  alignas(16) T x[kStages][kPairs][Product::kPitch];
  alignas(16) T y[kStages][kPairs][Product::kPitch];
  Queue::Storage queue;
};

template <typename Product, int kBlocks, int kStages, int kBytes, typename T = typename Product::T>
__global__ void __launch_bounds__(kThreads, kBlocks)
    sum_shares(Rows<T> x, Rows<T> y, Route routes, const int32_t* costs, Acc<T>* partials,
               T* gradient, Sizes sizes) {
  using Shared = Staging<Product, kStages, kBytes>;
  constexpr int kTile = Product::kTile, kPairs = Shared::kPairs, kLanes = kTile / kPerVector<T>;
  Shared& shared = *dynamic_shared<Shared>();
  const unsigned across = ceil_div(sizes.out_channels, kTile);
  const unsigned tiles = across * ceil_div(sizes.in_channels, kTile);
  const int first_x = blockIdx.x % tiles / across * kTile, first_y = blockIdx.x % across * kTile;
  const int64_t partial = blockIdx.x / tiles, batch = blockIdx.x / tiles / sizes.splits;
  const TapSplit tap_split =
      tap_split_of(costs, batch, routes.taps, sizes.splits, partial - batch * sizes.splits);
  Queue queue(shared.queue, routes.of_sample(batch * sizes.samples), tap_split, sizes.samples,
              x.count);

  const int column = threadIdx.x % kLanes * kPerVector<T>;
  const bool has_x = first_x + column < x.width, has_y = first_y + column < y.width;
  x.data += batch * sizes.samples * x.count * x.width + (has_x ? first_x + column : 0);
  y.data += batch * sizes.samples * y.count * y.width + (has_y ? first_y + column : 0);
  int staged = 0;
  auto fetch_pairs = [&](auto aligned, int stage, int count) {
    constexpr bool kAligned = decltype(aligned)::value;
#pragma unroll(kAligned ? kPairs : 1)
    for (int first = 0; first < kPairs; first += kThreads / kLanes) {
      const int i = first + threadIdx.x / kLanes;
      const int2 pair = queue[min(i, count - 1)];
      fetch_vector<kAligned>(&shared.x[stage][i][column], x.data + int64_t{pair.x} * x.width,
                             i < count && has_x);
      fetch_vector<kAligned>(&shared.y[stage][i][column], y.data + int64_t{pair.y} * y.width,
                             i < count && has_y);
    }
  };
  auto stage_pairs = [&] {
    if (const int count = queue.fill(kPairs)) {
      const int stage = staged++ % kStages;
      __builtin_expect(x.aligned && y.aligned, 1) ? fetch_pairs(std::true_type{}, stage, count)
                                                  : fetch_pairs(std::false_type{}, stage, count);
      queue.pop(count);
    }
    ptx::commit_copies();
  };

  Product product;
  for (int step = 1 - kStages; step < staged; ++step) {
    ptx::await_copies<kStages - 2>();
    __syncthreads();
    stage_pairs();
    if (step < 0) continue;
#pragma unroll 8
    for (int i = 0; i < kPairs; i += Product::kDepth) {
      product.add(shared.x[step % kStages][i], shared.y[step % kStages][i]);
    }
  }

  const auto store = [&](auto* matrices) {
    matrices += partial * sizes.in_channels * sizes.out_channels;
    product.each([&](int i, int o, Acc<T> sum) {
      if (first_x + i < sizes.in_channels && first_y + o < sizes.out_channels) {
        matrices[int64_t{first_x + i} * sizes.out_channels + first_y + o] = sum;
      }
    });
  };
  costs ? store(partials) : store(gradient);
}

template <typename Product, int kBlocks = 3, int kStages = 3, int kBytes = 16384,
          typename T = typename Product::T>
void run(Call& call) {
  const Rows<T> x = whole_vector_rows<T>(call, call.input("features"));
  const Rows<T> y = whole_vector_rows<T>(call, call.input("out"));
  constexpr size_t kShared = sizeof(Staging<Product, kStages, kBytes>);
  const int64_t wave = multiprocessors() * std::min<int>(kBlocks, shared_memory_limit() / kShared);
  const auto sum = [&](int32_t* costs, Acc<T>* partials, Sizes sizes) {
    const int64_t tiles =
        ceil_div(sizes.in_channels, Product::kTile) * ceil_div(sizes.out_channels, Product::kTile);
    launch(sum_shares<Product, kBlocks, kStages, kBytes>,
           {blocks_for(call.batch() * sizes.splits * tiles, 1), kThreads, kShared}, call.stream, x,
           y, Route(call), costs, partials, call.output("weight").as<T>(), sizes);
  };
  sum_in_shares<T>(call, wave, Product::kTile, 1024, sum);
}

void sparse_weight_gradient(Call& call) {
  if (try_thin_weight_gradient(call)) return;
#ifdef JAX_EXT_SM90A
  if (try_wgmma_weight_gradient(call)) return;
#endif
  const Tensor gradient = call.output("weight");
  const int64_t narrower = std::min(gradient.dim(-2), gradient.dim(-1));
  dispatch_float(gradient.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) >= 4) {
      if (sizeof(T) == 8 || call.flag("exact")) {
        return narrower <= 32 ? run<ExactProduct<T, 32>>(call) : run<ExactProduct<T, 64>>(call);
      }
    }
    if constexpr (sizeof(T) <= 4) {
      if (narrower <= 32) return run<TensorProduct<T, 32>, 6, 2, 8192>(call);
      if (narrower <= 64) return run<TensorProduct<T, 64>, 4, 2, 16384>(call);
      run<TensorProduct<T, 128>, 2, 2, 32768>(call);
    }
  });
}
JAX_EXT_HANDLER(sparse_weight_gradient);

}  // namespace
}  // namespace jax_ext::sparse
