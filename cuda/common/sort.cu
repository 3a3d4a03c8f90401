#include "common/sort.h"

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "common/sort_counting.cuh"
#include "common/sort_resident.cuh"

namespace jax_ext {
namespace {

// CUB reports the storage that it needs only on a GPU, and a dry run has none. So it gets an upper
// bound, which it checks.
template <typename Fn>
void with_storage(Workspace& workspace, size_t bound, Fn run) {
  void* storage = workspace.take<char>(bound);
  if (!in_dry_run()) check(run(storage, bound));
}

// False if the sort is still to do, as it always is in a dry run.
template <typename Key>
bool try_resident(resident::Pairs<const Key> given, resident::Pairs<Key> sorted, int32_t count,
                  int bits, Workspace workspace, cudaStream_t stream) {
  using namespace resident;
  const unsigned blocks = ceil_div(int64_t{count}, kTile);
  if (blocks > kMostBlocks || bits < 1) return false;
  const Pairs<Key> spare = {workspace.take<Key>(count), workspace.take<int32_t>(count)};
  Report* reports = workspace.take<Report>(blocks);
  return !in_dry_run() &&
         try_cooperative_launch(sort_resident<Key>, {blocks, kThreads, sizeof(Shared<Key>)}, stream,
                                given, sorted, spare, reports, count, bits);
}

}  // namespace

template <typename Key>
void sort_pairs(const Key* keys, Key* sorted_keys, const int32_t* values, int32_t* sorted_values,
                int32_t count, int bits, Workspace workspace, cudaStream_t stream) {
  if (count <= counting::kMostKeys) {
    const Key mask = bits < 8 * sizeof(Key) ? (Key{1} << bits) - 1 : ~Key{0};
    return launch(counting::sort_by_counting<Key>,
                  {blocks_for(count, kWarpSize), counting::kThreads}, stream, keys, sorted_keys,
                  values, sorted_values, count, mask);
  }
  if (try_resident<Key>({keys, values}, {sorted_keys, sorted_values}, count, bits, workspace,
                        stream))
    return;
  // A second copy of the pairs, and digit counts for each tile.
  const size_t bound = count * (sizeof(Key) + sizeof(int32_t) + 1) + (1 << 16);
  with_storage(workspace, bound, [&](void* storage, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(storage, bytes, keys, sorted_keys, values, sorted_values,
                                           count, 0, bits, stream);
  });
}

template void sort_pairs(const uint32_t*, uint32_t*, const int32_t*, int32_t*, int32_t, int,
                         Workspace, cudaStream_t);
template void sort_pairs(const uint64_t*, uint64_t*, const int32_t*, int32_t*, int32_t, int,
                         Workspace, cudaStream_t);

void exclusive_sum(const int32_t* values, int32_t* sums, int32_t count, Workspace workspace,
                   cudaStream_t stream) {
  const size_t bound = count / 16 + (1 << 13);  // a status word for each tile
  with_storage(workspace, bound, [&](void* storage, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(storage, bytes, values, sums, count, stream);
  });
}

}  // namespace jax_ext
