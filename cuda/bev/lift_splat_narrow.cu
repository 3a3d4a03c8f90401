// Lift-splat for few channels or few points, where the other kernels would have too few threads.
// Here threads take adjacent points, and read the context rows from the cache.
#include "bev/strip.cuh"

namespace jax_ext::bev {
namespace {

constexpr int kThreads = 256;

// threadIdx.x picks a piece of the row, and threadIdx.y a strip at one depth.
template <typename T, typename Pieces>
__global__ void __launch_bounds__(kThreads)
    splat_narrow(Ids ids, Frustum frustum, Pieces pieces, const T* __restrict__ depth,
                 const T* __restrict__ context, Acc<T>* pooled) {
  constexpr int kTogether = 8;  // points that a thread has in flight
  const Strip strip(frustum, blockIdx.x * blockDim.y + threadIdx.y,
                    frustum.images * frustum.depths);
  const int image = strip.plane / frustum.depths;
  CellSum<Acc<T>, Pieces> sum = {pieces, pooled, static_cast<int>(threadIdx.x)};
  for (int first = 0; first < strip.rows; first += kTogether) {
    int cells[kTogether];
    T weights[kTogether];
    Vec<T, Pieces::kValues> rows[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int row = min(first + i, strip.rows - 1);
      const int point = strip.place(frustum, strip.plane, row);
      cells[i] = ids.key_for(__ldg(ids.values + point), point), weights[i] = depth[point];
      rows[i] = pieces.load(context, strip.place(frustum, image, row), sum.piece);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (cells[i] == kNoKey || first + i >= strip.rows) continue;
      if (cells[i] != sum.cell) sum.move_to(cells[i]);
      sum.add(static_cast<Acc<T>>(weights[i]), rows[i]);
    }
  }
  sum.move_to(kNoKey);
}

// A row is one piece. Each lane takes a pixel, and the block's warps take turns at the depths.
template <typename T, typename Pieces>
__global__ void __launch_bounds__(kThreads)
    walk_narrow(Ids ids, Frustum frustum, Pieces pieces, const T* __restrict__ depth,
                const T* __restrict__ context, const T* __restrict__ d_pooled, T* d_depth,
                T* d_context) {
  using A = Acc<T>;
  constexpr int V = Pieces::kValues, kWarps = kThreads / kWarpSize, kTogether = 4;
  __shared__ Vec<A, V> parts[kWarps][kWarpSize];
  const unsigned area = frustum.height * frustum.width, pixels = frustum.images * area;
  const unsigned own = blockIdx.x * kWarpSize + lane_id(), pixel = min(own, pixels - 1);
  const int warp = threadIdx.x / kWarpSize;
  const int nearest = pixel / area * frustum.depths * area + pixel % area;
  const Vec<A, V> row = cast_vec<A>(pieces.load(context, pixel, 0));
  Vec<A, V> d_row = {};
  for (int64_t first = warp; first < frustum.depths; first += kTogether * kWarps) {
    int points[kTogether], cells[kTogether];
    T weights[kTogether];
    Vec<T, V> d_cells[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      points[i] = nearest + min(first + i * kWarps, frustum.depths - int64_t{1}) * area;
      cells[i] = ids.key_for(__ldg(ids.values + points[i]), points[i]);
      weights[i] = depth[points[i]];
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) d_cells[i] = pieces.load(d_pooled, max(cells[i], 0), 0);
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * kWarps >= frustum.depths) break;
      A dot = 0;
#pragma unroll
      for (int c = 0; c < V; ++c) {
        if (cells[i] == kNoKey) continue;
        dot += static_cast<A>(d_cells[i][c]) * row[c];
        d_row[c] += static_cast<A>(d_cells[i][c]) * static_cast<A>(weights[i]);
      }
      if (d_depth && own < pixels) d_depth[points[i]] = static_cast<T>(dot);
    }
  }
  parts[warp][lane_id()] = d_row;
  __syncthreads();
  if (!d_context || warp > 0 || own >= pixels) return;
#pragma unroll
  for (int n = V; n < kWarps * V; ++n) d_row[n % V] += parts[n / V][lane_id()][n % V];
  pieces.store(d_context, pixel, 0, cast_vec<T>(d_row));
}

}  // namespace

bool try_narrow_splat(Call& call) {
  const Frustum frustum(call);
  const int64_t strips = count_strips(frustum, frustum.images * frustum.depths);
  const bool is_small = frustum.channels <= 512 && strips * frustum.channels <= 1 << 19;
  if (frustum.channels > 16 && !is_small) return false;
  const Tensor context = call.input("context"), pooled = call.output("pooled");
  dispatch_float(context.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    with_accumulators<T>(call, pooled, 0, [&](Acc<T>* sums) {
      dispatch_pieces<kAddedAtOnce<T>>(frustum.channels, {context, pooled}, [&](auto pieces) {
        const dim3 block(pieces.count, kThreads / 2 / pieces.count);
        launch(splat_narrow<T, decltype(pieces)>, {blocks_for(strips, block.y), block}, call.stream,
               read_ids(call), frustum, pieces, call.input("depth").as<T>(), context.as<T>(), sums);
      });
    });
  });
  return true;
}

bool try_narrow_splat_backward(Call& call) {
  const Frustum frustum(call);
  if (frustum.channels > StridedPieces::kValues) return false;
  const Tensor context = call.input("context"), d_pooled = call.input("d_pooled");
  const Tensor d_context = call.output("d_context");
  const dim3 blocks = blocks_for(context.size() / frustum.channels, kWarpSize);
  dispatch_float(context.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto buffers = {context, d_pooled, d_context};
    dispatch_pieces<kAddedAtOnce<T>>(frustum.channels, buffers, [&](auto pieces) {
      launch(walk_narrow<T, decltype(pieces)>, {blocks, kThreads}, call.stream, read_ids(call),
             frustum, pieces, call.input("depth").as<T>(), context.as<T>(), d_pooled.as<T>(),
             call.output("d_depth").as<T>(), d_context.as<T>());
    });
  });
  return true;
}

}  // namespace jax_ext::bev
