#include "common/sort.h"

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

namespace jax_ext {
namespace {

// CUB's two-call convention: the first call only reports the storage that the second needs.
template <typename Fn>
void with_storage(Workspace& workspace, Fn run) {
  size_t bytes = 0;
  check(run(nullptr, bytes));
  check(run(workspace.take<char>(bytes), bytes));
}

}  // namespace

template <typename Key>
void sort_pairs(const Key* keys, Key* sorted_keys, const int32_t* values, int32_t* sorted_values,
                int32_t count, int bits, Workspace workspace, cudaStream_t stream) {
  with_storage(workspace, [&](void* storage, size_t& bytes) {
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
  with_storage(workspace, [&](void* storage, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(storage, bytes, values, sums, count, stream);
  });
}

}  // namespace jax_ext
