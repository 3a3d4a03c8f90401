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

template <typename T>
__device__ unsigned skew_of(const T* row) {
  return reinterpret_cast<uintptr_t>(row) % kVectorBytes;
}

// A column's lanes start copying `count` values of a row to shared memory, with zeros after them.
// With `kPacked` each copies its own pieces, and otherwise they copy the vectors that hold the row.
template <int kPieces, bool kPacked, typename T>
__device__ void start_copy(Piece* to, const T* row, int count) {
  const int lane = threadIdx.x % kLanes;
  if constexpr (kPacked) {
#pragma unroll
    for (int piece = lane, k = 0; k < kPieces; ++k, piece += kLanes)
      ptx::copy_through_l1<V * sizeof(T)>(to + piece, row + piece * V, piece * V < count);
  } else {
    constexpr int kVectors = kPieces * kLanes * V * sizeof(T) / kVectorBytes + 1;
    const char* from = reinterpret_cast<const char*>(row) - skew_of(row) + lane * kVectorBytes;
    const int bytes = count * sizeof(T) + skew_of(row) - lane * kVectorBytes;
#pragma unroll
    for (int first = 0; first < kVectors; first += kLanes) {
      if (first + kLanes > kVectors && first + lane >= kVectors) break;
      ptx::copy_part_through_l1(to + first + lane, from + first * kVectorBytes,
                                min(max(bytes - first * kVectorBytes, 0), kVectorBytes));
    }
  }
  ptx::commit_copies();
}

// The calling lane's pieces of a row whose copy it has awaited. A whole warp calls this.
template <int kPieces, bool kPacked, typename T>
__device__ Vec<Piece, kPieces> read_copy(const Piece* copy, const T* row) {
  const int lane = threadIdx.x % kLanes;
  Vec<Vec<T, V>, kPieces> pieces;
  if constexpr (kPacked) {
#pragma unroll
    for (int k = 0; k < kPieces; ++k)
      pieces[k] = load_vec<V>(reinterpret_cast<const T*>(copy + k * kLanes + lane));
  } else {
    const T* own = reinterpret_cast<const T*>(copy) + skew_of(row) / sizeof(T) + lane;
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kPieces * V; ++n) pieces[n / V][n % V] = own[n * kLanes];
    __syncwarp();
  }
  return widen(pieces);
}

// With `kPacked`, a piece is adjacent channels, which move as a vector. Otherwise they are kLanes
// apart, and move one by one.
template <typename T, int kPieces, bool kPacked>
__global__ void __launch_bounds__(kThreads, kPieces < kMostPieces ? 4 : 3)
    walk_columns(Ids ids, Frustum frustum, Gradients<T> g) {
  constexpr int kPassChannels = kLanes * kPieces * V;
  __shared__ Vec<int, kPatch> cells[kDepths][kPatch];  // by column, then by row
  __shared__ Vec<float, kPatch> weights[kDepths][kPatch], dots[kDepths][kPatch];
  // Rows that are not aligned take one more vector for each column.
  constexpr int kColumnVectors = kPieces * kLanes + !kPacked;
  __shared__ Piece parts[kWarps][kPatch][kPatch * kColumnVectors];
  const Patch patch(frustum);
  const int warp = threadIdx.x / kWarpSize, column = lane_id() / kLanes,
            lane = threadIdx.x % kLanes;
  const int channels = frustum.channels, area = frustum.height * frustum.width;
  const int element = ids.element_of(patch.image * frustum.depths * area);
  const int staged_column = Patch::staged_pixel() / kPatch,
            staged_row = Patch::staged_pixel() % kPatch;
  const int nearest = patch.place(patch.image * frustum.depths, Patch::staged_pixel());

  for (int pass = 0; pass < channels; pass += kPassChannels) {
    const int channel = pass + lane * (kPacked ? V : 1), left = channels - channel;
    const auto offset = [](int k, int i) { return k * kLanes * V + i * kLanes; };
    const auto has = [&](int k, int i = 0) { return offset(k, i) < left; };
    // Row 0 stands in for a negative one, so that no load waits for a branch.
    const auto load_row = [&](const T* array, int row) {
      const T* from = array + channel + uint64_t{unsigned(max(row, 0))} * unsigned(channels);
      Vec<Vec<T, V>, kPieces> pieces = {};
#pragma unroll
      for (int k = 0; k < kPieces; ++k) {
        if (kPacked && has(k)) pieces[k] = load_vec<V>(from + offset(k, 0));
#pragma unroll
        for (int i = 0; i < V; ++i) {
          if (!kPacked && has(k, i)) pieces[k][i] = from[offset(k, i)];
        }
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

      // The gradients of the next steps' cells are in flight during this step's sums, into a ring
      // where the warp's `parts` will go.
      const auto ring = [&](unsigned step) {
        return &parts[warp][step / kWarps % kPatch][column * kColumnVectors];
      };
      const auto d_row = [&](int cell) {
        return d_grid + pass + uint64_t{unsigned(max(cell, 0))} * unsigned(channels);
      };
      const auto fetch = [&](int step) {
        const int cell = step < steps ? any_kept(cells[step][column]) : kNoKey;
        const int count = cell == kNoKey ? 0 : min(channels - pass, kPassChannels);
        start_copy<kPieces, kPacked>(ring(step), d_row(cell), count);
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
        Vec<Piece, kPieces> d_cell = read_copy<kPieces, kPacked>(ring(step), d_row(held));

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
      parts[warp][n / kPieces][n % kPieces * kWarpSize + lane_id()] =
          d_context[n / kPieces][n % kPieces];
    }
    __syncthreads();
    const int64_t pixel = patch.place(patch.image, column * kPatch + warp);
#pragma unroll
    for (int k = 0; k < kPieces; ++k) {
      Piece sum = {};
#pragma unroll
      for (int from = 0; from < kWarps; ++from) {
        const Piece part = parts[from][warp][k * kWarpSize + lane_id()];
#pragma unroll
        for (int i = 0; i < V; ++i) sum[i] += part[i];
      }
      if (pixel < 0 || !has(k)) continue;
      T* to = g.d_context + pixel * channels + channel;
      if (kPacked) store_vec(to + offset(k, 0), cast_vec<T>(sum));
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (!kPacked && has(k, i)) to[offset(k, i)] = static_cast<T>(sum[i]);
      }
    }
  }
}

}  // namespace

template <typename T>
void pull_back_columns(const Call& call, const Frustum& frustum, const Gradients<T>& g,
                       bool is_aligned) {
  require(frustum.channels < INT_MAX - kLanes * kMostPieces * V, "a row has too many elements");
  const int64_t pieces = ceil_div(frustum.channels, kLanes * V);  // for each lane, over all passes
  const int64_t each = ceil_div(pieces, ceil_div(pieces, kMostPieces));
  dispatch_bool(is_aligned && frustum.channels % V == 0, [&](auto packed) {
    launch(each == 1   ? walk_columns<T, 1, packed>
           : each == 2 ? walk_columns<T, 2, packed>
                       : walk_columns<T, 3, packed>,
           {Patch::blocks(frustum), kThreads}, call.stream, read_ids(call), frustum, g);
  });
}

template void pull_back_columns(const Call&, const Frustum&, const Gradients<float>&, bool);
template void pull_back_columns(const Call&, const Frustum&, const Gradients<__half>&, bool);
template void pull_back_columns(const Call&, const Frustum&, const Gradients<__nv_bfloat16>&, bool);

}  // namespace jax_ext::bev
