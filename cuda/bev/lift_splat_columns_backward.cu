// The backward pass where the pixels of an image column mostly share their cells. A few lanes hold
// the context rows of a whole column of the patch, so one read of a cell's gradient serves them
// all. A warp then covers the patch, and the block's warps take turns at the depths.
#include "bev/patch.cuh"
#include "common/ptx.cuh"

namespace jax_ext::bev {
namespace {

constexpr int V = 4;            // channels in a piece
constexpr int kMostPieces = 3;  // for each lane; more channels take more passes
constexpr int kDepths = 64;     // staged at a time
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kStagedAtOnce = kThreads / kPixels;  // depths
static_assert(kPatch == 4 && kLanes == 8 && kWarps == kPatch);

using Piece = Vec<float, V>;

template <typename T, int N>
__device__ Vec<Piece, N> widen(const Vec<Vec<T, V>, N>& pieces) {
  Vec<Piece, N> wide;
#pragma unroll
  for (int k = 0; k < N; ++k) wide[k] = cast_vec<float>(pieces[k]);
  return wide;
}

// Sums each pixel's `dots` over the column's lanes, and gives lane l the total for pixel l / 2.
__device__ float sum_over_lanes(const float (&dots)[kPatch], int lane) {
  const auto trade = [&](float low, float high, int gap) {
    const bool upper = lane & gap;
    return (upper ? high : low) + __shfl_xor_sync(kFullMask, upper ? low : high, gap);
  };
  const float even = trade(dots[0], dots[2], 4), odd = trade(dots[1], dots[3], 4);
  const float half = trade(even, odd, 2);
  return half + __shfl_xor_sync(kFullMask, half, 1);
}

// The cell of one of a column's kept points, or kNoKey if it has none.
__device__ int any_kept(const Vec<int, kPatch>& cells) {
  return max(max(cells[0], cells[1]), max(cells[2], cells[3]));
}

template <typename T, int kPieces>
__global__ void __launch_bounds__(kThreads, kPieces < kMostPieces ? 4 : 3)
    walk_columns(Ids ids, Frustum frustum, Gradients<T> g) {
  constexpr int kPassChannels = kLanes * kPieces * V;
  __shared__ Vec<int, kPatch> cells[kDepths][kPatch];  // by column, then by row
  __shared__ Vec<float, kPatch> weights[kDepths][kPatch], dots[kDepths][kPatch];
  __shared__ Piece parts[kWarps][kPatch][kPieces][kWarpSize];
  const Patch patch(frustum);
  const int warp = threadIdx.x / kWarpSize, column = lane_id() / kLanes,
            lane = threadIdx.x % kLanes;
  const int channels = frustum.channels, area = frustum.height * frustum.width;
  const int element = ids.element_of(patch.image * frustum.depths * area);
  const int staged_column = Patch::staged_pixel() / kPatch,
            staged_row = Patch::staged_pixel() % kPatch;
  const int nearest = patch.place(patch.image * frustum.depths, Patch::staged_pixel());

  for (int pass = 0; pass < channels; pass += kPassChannels) {
    const int channel = pass + lane * V;
    const auto has = [&](int k) { return channel + k * kLanes * V < channels; };
    // Row 0 stands in for a negative one, so that no load waits for a branch.
    const auto load_row = [&](const T* array, int row) {
      const T* from = array + channel + uint64_t{unsigned(max(row, 0))} * unsigned(channels);
      Vec<Vec<T, V>, kPieces> pieces = {};
#pragma unroll
      for (int k = 0; k < kPieces; ++k) {
        if (has(k)) pieces[k] = load_vec<V>(from + k * kLanes * V);
      }
      return pieces;
    };
    const T* d_grid = g.d_pooled + int64_t{element} * ids.segments * channels;
    Vec<Piece, kPieces> context[kPatch], d_context[kPatch] = {};
#pragma unroll
    for (int row = 0; row < kPatch; ++row) {
      context[row] = widen(load_row(g.context, patch.place(patch.image, column * kPatch + row)));
    }

    for (int first = 0; first < frustum.depths; first += kDepths) {
      const int steps = min(kDepths, frustum.depths - first);
#pragma unroll
      for (int i = 0; i < kDepths; i += kStagedAtOnce) {
        const int step = i + threadIdx.x / kPixels;
        const bool inside = nearest >= 0 && step < steps;
        const int point = inside ? nearest + (first + step) * area : 0;
        const int id = __ldg(ids.values + point);
        cells[step][staged_column][staged_row] =
            inside && static_cast<unsigned>(id) < ids.segments ? id : kNoKey;
        weights[step][staged_column][staged_row] = static_cast<float>(__ldg(g.depth + point));
      }
      __syncthreads();

      // The gradients of the next steps' cells are in flight during this step's sums. Each lane
      // copies its own pieces, into a ring where its `parts` will go.
      const auto ring = [&](unsigned step, int k) {
        return &parts[warp][step / kWarps % kPatch][k][lane_id()];
      };
      const auto fetch = [&](int step) {
        const int cell = step < steps ? any_kept(cells[step][column]) : kNoKey;
        const T* from = d_grid + channel + uint64_t{unsigned(max(cell, 0))} * unsigned(channels);
#pragma unroll
        for (int k = 0; k < kPieces; ++k) {
          ptx::copy_through_l1<V * sizeof(T)>(ring(step, k), from + k * kLanes * V,
                                              cell != kNoKey && has(k));
        }
        ptx::commit_copies();
      };
#pragma unroll
      for (int i = 0; i < kPatch - 1; ++i) fetch(warp + i * kWarps);
#pragma unroll 2
      for (int step = warp; step < steps; step += kWarps) {
        const Vec<int, kPatch> cell = cells[step][column];
        const Vec<float, kPatch> weight = weights[step][column];
        fetch(step + (kPatch - 1) * kWarps);
        ptx::await_copies<kPatch - 1>();
        int held = any_kept(cell);
        Vec<Piece, kPieces> d_cell;
#pragma unroll
        for (int k = 0; k < kPieces; ++k)
          d_cell[k] = cast_vec<float>(load_vec<V>(reinterpret_cast<const T*>(ring(step, k))));

        float dot[kPatch] = {};
#pragma unroll
        for (int row = 0; row < kPatch; ++row) {
          if (cell[row] == kNoKey) continue;
          if (__builtin_expect(cell[row] != held, 0))
            d_cell = widen(load_row(d_grid, held = cell[row]));
#pragma unroll
          for (int n = 0; n < kPieces * V; ++n) {
            const int k = n / V, i = n % V;
            dot[row] += d_cell[k][i] * context[row][k][i];
            d_context[row][k][i] += d_cell[k][i] * weight[row];
          }
        }
        const float total = sum_over_lanes(dot, lane);
        if (lane % 2 == 0) dots[step][column][lane / 2] = total;
      }
      ptx::await_copies<0>();
      __syncthreads();

      if (!g.d_depth || nearest < 0) continue;
      for (int step = threadIdx.x / kPixels; step < steps; step += kStagedAtOnce) {
        g.add_to_depth(nearest + (first + step) * area, dots[step][staged_column][staged_row],
                       pass == 0, pass + kPassChannels >= channels);
      }
    }

    // Each warp adds up one row of the patch, in a fixed order.
    if (!g.d_context) continue;
#pragma unroll
    for (int n = 0; n < kPatch * kPieces; ++n) {
      parts[warp][n / kPieces][n % kPieces][lane_id()] = d_context[n / kPieces][n % kPieces];
    }
    __syncthreads();
    const int64_t pixel = patch.place(patch.image, column * kPatch + warp);
#pragma unroll
    for (int k = 0; k < kPieces; ++k) {
      Piece sum = {};
#pragma unroll
      for (int from = 0; from < kWarps; ++from) {
        const Piece part = parts[from][warp][k][lane_id()];
#pragma unroll
        for (int i = 0; i < V; ++i) sum[i] += part[i];
      }
      if (pixel < 0 || !has(k)) continue;
      store_vec(g.d_context + pixel * channels + channel + k * kLanes * V, cast_vec<T>(sum));
    }
  }
}

}  // namespace

template <typename T>
void pull_back_columns(const Call& call, const Frustum& frustum, const Gradients<T>& g) {
  require(frustum.channels < INT_MAX - kLanes * kMostPieces * V, "a row has too many elements");
  const int64_t pieces = ceil_div(frustum.channels, kLanes * V);  // for each lane, over all passes
  const int64_t each = ceil_div(pieces, ceil_div(pieces, kMostPieces));
  launch(each == 1   ? walk_columns<T, 1>
         : each == 2 ? walk_columns<T, 2>
                     : walk_columns<T, 3>,
         {Patch::blocks(frustum), kThreads}, call.stream, read_ids(call), frustum, g);
}

template void pull_back_columns(const Call&, const Frustum&, const Gradients<float>&);
template void pull_back_columns(const Call&, const Frustum&, const Gradients<__half>&);
template void pull_back_columns(const Call&, const Frustum&, const Gradients<__nv_bfloat16>&);

}  // namespace jax_ext::bev
