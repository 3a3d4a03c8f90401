// A weight as Hopper's tensor memory accelerator (TMA) reads it. For *_sm90a.cu files alone.
#pragma once

#include <cuda.h>

#include "sparse/wgmma.cuh"

namespace jax_ext::sparse {

// What one copy brings: 64 rows by 64 columns of one matrix, with zeros past its edges.
using WeightPanel = wgmma::Panel<wgmma::kRows>;

// The weight holds 16-bit values. Its address and its rows must be multiples of 16 bytes.
inline CUtensorMap map_of_weight(const Tensor& weight) {
  CUtensorMap map = {};
  if (in_dry_run()) return map;
  // Asking the runtime for this function spares linking against the driver.
  static const auto encode = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault));
#endif
    require(found, "the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  const cuuint64_t columns = weight.dim(-1), rows = weight.dim(-2);
  const cuuint64_t sizes[] = {columns, rows, weight.size() / (rows * columns)};
  const cuuint64_t pitches[] = {2 * columns, 2 * columns * rows};
  const cuuint32_t box[] = {WeightPanel::kChannels, wgmma::kRows, 1}, steps[] = {1, 1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, weight.data, sizes, pitches, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the driver could not describe the weight to TMA");
  return map;
}

}  // namespace jax_ext::sparse
