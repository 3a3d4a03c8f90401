// What the two methods of knn and ball_query share. search.cu walks a tree, and scan.cu tries every
// pair.
#pragma once

#include "points/ranking.cuh"

namespace jax_ext::points {

template <typename T>
struct Search {
  Clouds<T> queries;
  const int* excluded;  // for each query, an index that is not its neighbour; or null
  const T* limits;      // for ball_query, each query's squared radius, which is finite; else null
  int k;
  int* indices;  // either may be null
  T* distances;
};

// Runs the search if building a tree would not repay its cost, and returns whether it did.
template <typename T>
bool try_scan(Call& call, const Clouds<T>& clouds, const Search<T>& search);

}  // namespace jax_ext::points
