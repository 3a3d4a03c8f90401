// knn among rows of any width, where a tree would prune nothing: every distance, by subtraction.
//
// A block takes its queries past all the points, a tile at a time. Each warp keeps the shortlists
// of four queries, or of one if there are few, and each lane sums their distances to four points.
#include "points/ranking.cuh"

namespace jax_ext::points {
namespace {

constexpr int kThreads = 256;
constexpr int kEach = 4;  // points of a lane
constexpr int kWarps = kThreads / kWarpSize, kPoints = kWarpSize * kEach;
constexpr int kFeatures = 16;  // of a tile

// Here every row has an id, which is negative for padding.
template <typename T>
struct Rows {
  const T* values;
  const int* ids;
  int64_t size;
};

// Transposes `kRows` rows from `first` on, with zeros past the edges. The four spare columns keep
// the stores from meeting in one bank.
template <int kRows, typename T>
__device__ void load_tile(T (&tile)[kFeatures][kRows + 4], const T* values, int64_t first,
                          int64_t end, int width, int first_feature) {
  const int f = threadIdx.x % kFeatures;
#pragma unroll
  for (int step = 0; step < kRows; step += kThreads / kFeatures) {
    const int i = step + threadIdx.x / kFeatures;
    if (kRows < kThreads / kFeatures && i >= kRows) break;
    const bool inside = first + i < end && first_feature + f < width;
    tile[f][i] = inside ? values[(first + i) * width + first_feature + f] : T(0);
  }
}

template <typename T, int kOwn, int kQueries = kWarps * kOwn>
__global__ void __launch_bounds__(kThreads)
    search_rows(Rows<T> queries, Rows<T> points, const int* excluded, int width, int k,
                int* indices, T* distances) {
  __shared__ __align__(16) T query_tile[kFeatures][kQueries + 4];
  __shared__ __align__(16) T point_tile[kFeatures][kPoints + 4];
  const int64_t blocks = ceil_div(queries.size, kQueries), cloud = blockIdx.x / blocks;
  const int64_t first_query = cloud * queries.size + blockIdx.x % blocks * kQueries;
  const int64_t query_end = (cloud + 1) * queries.size, first_point = cloud * points.size;
  const int own_queries = threadIdx.x / kWarpSize * kOwn, own_points = lane_id() * kEach;

  int ids[kOwn], skipped[kOwn];
#pragma unroll
  for (int q = 0; q < kOwn; ++q) {
    const int64_t at = first_query + own_queries + q;
    ids[q] = at < query_end ? queries.ids[at] : -1;
    skipped[q] = at < query_end && excluded ? excluded[at] : -1;
  }

  Shortlist<T> shortlists[kOwn];
  for (int64_t done = 0; done < k; done += kWarpSize) {
#pragma unroll
    for (auto& shortlist : shortlists) shortlist.start(k - done, done == 0);
    for (int64_t tile = 0; tile < points.size; tile += kPoints) {
      int point_ids[kEach];
      bool shares_an_id = false;
#pragma unroll
      for (int p = 0; p < kEach; ++p) {
        const int64_t index = tile + own_points + p;
        point_ids[p] = index < points.size ? points.ids[first_point + index] : -1;
#pragma unroll
        for (int id : ids) shares_an_id |= id >= 0 && id == point_ids[p];
      }
      if (!__syncthreads_or(shares_an_id)) continue;

      T sums[kOwn][kEach] = {};
      for (int feature = 0; feature < width; feature += kFeatures) {
        load_tile<kQueries>(query_tile, queries.values, first_query, query_end, width, feature);
        load_tile<kPoints>(point_tile, points.values, first_point + tile, first_point + points.size,
                           width, feature);
        __syncthreads();
#pragma unroll 1
        for (int first = 0; first < min(kFeatures, width - feature); first += 8) {
#pragma unroll
          for (int f = first; f < first + 8; ++f) {
            const auto a = load_vec<kOwn>(&query_tile[f][own_queries]);
            const auto b = load_vec<kEach>(&point_tile[f][own_points]);
#pragma unroll
            for (int i = 0; i < kOwn * kEach; ++i) {
              const T difference = a[i / kEach] - b[i % kEach];
              sums[i / kEach][i % kEach] += difference * difference;
            }
          }
        }
        __syncthreads();
      }

      bool is_wanted = false;
#pragma unroll
      for (int q = 0; q < kOwn; ++q) {
        T least = kLargest<T>;
#pragma unroll
        for (const T sum : sums[q]) least = fmin(least, sum);
        is_wanted |= shortlists[q].wants(Key<T>::of(least, 0));
      }
      if (!__any_sync(kFullMask, is_wanted)) continue;

      // The points take turns in the first register, so that `offer` is compiled once for a query.
#pragma unroll 1
      for (int p = 0; p < kEach; ++p) {
        const int index = tile + own_points + p;
#pragma unroll
        for (int q = 0; q < kOwn; ++q) {
          const bool allowed = ids[q] >= 0 && ids[q] == point_ids[0] && index != skipped[q];
          shortlists[q].offer(Key<T>::of(fmin(sums[q][0], kLargest<T>), index), allowed);
#pragma unroll
          for (int i = 1; i < kEach; ++i) sums[q][i - 1] = sums[q][i];
        }
#pragma unroll
        for (int i = 1; i < kEach; ++i) point_ids[i - 1] = point_ids[i];
      }
    }
#pragma unroll
    for (int q = 0; q < kOwn; ++q) {
      const int64_t at = first_query + own_queries + q;
      if (at < query_end) shortlists[q].write(indices, distances, at * k + done);
    }
  }
}

void knn_features(Call& call) {
  const Tensor points = call.input("points");
  dispatch_coordinates(points.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Rows<T> queries = {call.input("queries").as<T>(), call.input("query_batch").as<int>(),
                             call.rows()};
    const bool is_few = call.batch() * queries.size <= 2 * kWarps * multiprocessors();
    const int64_t blocks = call.batch() * ceil_div(queries.size, kWarps * (is_few ? 1 : 4));
    launch(is_few ? search_rows<T, 1> : search_rows<T, 4>, {blocks_for(blocks, 1), kThreads},
           call.stream, queries,
           Rows<T>{points.as<T>(), call.input("batch").as<int>(), points.dim(-2)},
           call.input("excluded").as<int>(), points.dim(-1), call.integer("k"),
           call.output("indices").as<int>(), call.output("distances").as<T>());
  });
}
JAX_EXT_HANDLER(knn_features);

}  // namespace
}  // namespace jax_ext::points
