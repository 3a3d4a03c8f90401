// Launching kernels on XLA's stream, with every launch checked.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <climits>

#include "common/call.h"

namespace jax_ext {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

template <typename A, typename B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// A dry run has no device to ask, and gets `stand_in`.
inline int device_attribute(cudaDeviceAttr attribute, int stand_in) {
  if (in_dry_run()) return stand_in;
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount, 100); }

// A workspace's size and the order of a sum may not depend on the device, so what decides them is
// planned for an H100.
constexpr int kPlannedMultiprocessors = 132;

// The most shared memory that one block can ask for: 227 KiB on an H100, 99 KiB on a GeForce.
inline int shared_memory_limit() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, 99 * 1024);
}

// A one-dimensional grid that covers `count` items.
inline dim3 blocks_for(int64_t count, int64_t per_block) {
  const int64_t blocks = ceil_div(count, per_block);
  require(blocks <= INT_MAX, "the input needs more blocks than one launch can hold");
  return dim3(static_cast<unsigned>(blocks));
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  // Programmatic dependent launch, from sm_90: the kernel starts once its predecessor has called
  // `let_next_kernel_start`. It must call `wait_for_previous_kernel` before it touches anything
  // that the predecessor writes.
  bool overlaps_previous = false;
};

inline Grid overlapping(Grid grid) {
  grid.overlaps_previous = true;
  return grid;
}

template <typename Kernel>
cudaLaunchConfig_t configure(Kernel kernel, const Grid& grid, cudaStream_t stream) {
  if (grid.shared_bytes > 32 * 1024) {
    // Always the same limit, so that launches from several threads cannot undercut each other.
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_memory_limit() - static_cast<int>(attributes.sharedSizeBytes)));
  }
  return {grid.blocks, grid.threads, grid.shared_bytes, stream};
}

// An empty grid launches nothing.
template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), Grid grid, cudaStream_t stream, Args&&... args) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0 || in_dry_run()) return;
  cudaLaunchConfig_t config = configure(kernel, grid, stream);
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  if (grid.overlaps_previous) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    overlap.val.programmaticStreamSerializationAllowed = 1;
    config.attrs = &overlap;
    config.numAttrs = attributes.ptxVersion >= 90;  // older code has no way to wait
  }
  check(cudaLaunchKernelEx(&config, kernel, std::forward<Args>(args)...));
}

// For a kernel that synchronises its grid. False if the blocks cannot all be resident at once.
template <typename... Params, typename... Args>
bool try_cooperative_launch(void (*kernel)(Params...), Grid grid, cudaStream_t stream,
                            Args&&... args) {
  if (in_dry_run()) return true;
  cudaLaunchConfig_t config = configure(kernel, grid, stream);
  cudaLaunchAttribute together = {cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  config.attrs = &together;
  config.numAttrs = 1;
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, std::forward<Args>(args)...);
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorNotSupported) {
    cudaGetLastError();  // so that it is not reported later
    return false;
  }
  check(status);
  return true;
}

// Whether launches on `stream` are being recorded into a CUDA graph.
inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (!in_dry_run()) check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <typename T>
__device__ T* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

__device__ inline int64_t global_thread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ inline int lane_id() { return threadIdx.x % kWarpSize; }

}  // namespace jax_ext
