// Hopper's matrix instruction, with both operands in shared memory. For *_sm90a.cu files alone.
//
// A warpgroup is four warps. It multiplies 64 rows by any multiple of 8 columns, 16 deep, while
// its threads go on with other work. The layouts are the canonical ones of the PTX manual.
#pragma once

#include "common/ptx.cuh"
#include "sparse/route.cuh"

namespace jax_ext::sparse::wgmma {

constexpr int kThreads = 4 * kWarpSize, kRows = 64, kDepth = 16;

// Rows of 64 16-bit values under the 128-byte swizzle, which goes by the bits of the address.
template <int kCount>
struct alignas(1024) Panel {
  static constexpr int kVectors = 8, kChannels = 64;  // of a row
  ptx::Words vectors[kCount][kVectors];

  __device__ ptx::Words& at(int row, int vector) { return vectors[row][vector ^ row % 8]; }
};

// Rows of 16 such values under the 32-byte swizzle.
template <int kCount>
struct alignas(256) Slice {
  static constexpr int kVectors = 2;
  ptx::Words vectors[kCount][kVectors];

  __device__ ptx::Words& at(int row, int vector) { return vectors[row][vector ^ row / 4 % 2]; }
};

enum class Swizzle : uint32_t { kNone = 0, k128Bytes = 1, k32Bytes = 3 };  // as a descriptor has it

// A value that all lanes share. The compiler then keeps it, and what follows from it, in uniform
// registers, and does not compute it again in each turn of a loop.
__device__ inline uint32_t uniform(uint32_t value) { return __shfl_sync(kFullMask, value, 0); }

// The block's dynamic shared memory, of which it must have asked for `kSharedBytes<Shared>`.
template <typename Shared>
__device__ Shared& aligned_shared() {
  const uint32_t start = ptx::shared_address(dynamic_shared<char>());
  return *static_cast<Shared*>(__cvta_shared_to_generic(uniform(start + -start % alignof(Shared))));
}

template <typename Shared>
constexpr size_t kSharedBytes = sizeof(Shared) + alignof(Shared);

// An operand in shared memory. Each slice of it is 16 deep.
class Operand {
 public:
  __device__ Operand(const void* start, uint32_t leading_bytes, uint32_t stride_bytes,
                     Swizzle swizzle, uint32_t slice_bytes)
      : low_(leading_bytes / 16 << 16 | ptx::shared_address(start) / 16 % (1 << 14)),
        high_(static_cast<uint32_t>(swizzle) << 30 | stride_bytes / 16),
        slice_(slice_bytes / 16) {}

  __device__ uint64_t descriptor(int slice) const {
    return uint64_t{high_} << 32 | low_ + slice * slice_;
  }

 private:
  uint32_t low_, high_, slice_;
};

// The operand that sums over the channels of each row, from row `first` on.
template <int kCount>
__device__ Operand along_rows(const Panel<kCount>& panel, int first = 0) {
  return {panel.vectors + first, 16, 8 * sizeof panel.vectors[0], Swizzle::k128Bytes,
          2 * sizeof(ptx::Words)};
}

// The same for one slice, which stands for whichever is asked for.
template <int kCount>
__device__ Operand along_rows(const Slice<kCount>& slice, int first) {
  return {slice.vectors + first, 16, 8 * sizeof slice.vectors[0], Swizzle::k32Bytes, 0};
}

// The same for `[vector, row]` with no swizzle. A slice is two vectors.
template <int kCount>
__device__ Operand along_rows(const ptx::Words (*vectors)[kCount], int first) {
  return {&vectors[0][first], sizeof vectors[0], 8 * sizeof(ptx::Words), Swizzle::kNone,
          2 * sizeof vectors[0]};
}

// The transposed operand, which sums over the rows of panels that lie side by side.
template <int kCount>
__device__ Operand down_rows(const Panel<kCount>* panels) {
  return {panels, sizeof *panels, 8 * sizeof panels->vectors[0], Swizzle::k128Bytes,
          kDepth * sizeof panels->vectors[0]};
}

// A thread calls this between its writes to shared memory and the barrier before they are read.
__device__ inline void publish_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// `threadIdx.x`, read anew. Otherwise the compiler computes all that follows from it before a
// kernel's outer loop, and spills it.
__device__ inline unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Each warpgroup starts with an equal share of the block's registers, and may trade some.
template <int kRegisters>
__device__ void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The instruction lists every sum as an operand. After the two descriptors and the first sum,
// these are their numbers.
// clang-format off
#define JAX_EXT_SUMS_48(X) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) \
    X(11) X(12) X(13) X(14) X(15) X(16) X(17) X(18) \
    X(19) X(20) X(21) X(22) X(23) X(24) X(25)
#define JAX_EXT_SUMS_64(X) JAX_EXT_SUMS_48(X) X(26) X(27) X(28) X(29) X(30) X(31) X(32) X(33)
#define JAX_EXT_SUMS_80(X) JAX_EXT_SUMS_64(X) X(34) X(35) X(36) X(37) X(38) X(39) X(40) X(41)
#define JAX_EXT_SUMS_96(X) JAX_EXT_SUMS_80(X) X(42) X(43) X(44) X(45) X(46) X(47) X(48) X(49)
#define JAX_EXT_SUMS_112(X) JAX_EXT_SUMS_96(X) X(50) X(51) X(52) X(53) X(54) X(55) X(56) X(57)
#define JAX_EXT_SUMS_128(X) JAX_EXT_SUMS_112(X) X(58) X(59) X(60) X(61) X(62) X(63) X(64) X(65)
#define JAX_EXT_SUMS_160(X) JAX_EXT_SUMS_128(X) X(66) X(67) X(68) X(69) X(70) X(71) X(72) X(73) \
    X(74) X(75) X(76) X(77) X(78) X(79) X(80) X(81)
#define JAX_EXT_SUMS_192(X) JAX_EXT_SUMS_160(X) X(82) X(83) X(84) X(85) X(86) X(87) X(88) X(89) \
    X(90) X(91) X(92) X(93) X(94) X(95) X(96) X(97)
#define JAX_EXT_SUMS_256(X) JAX_EXT_SUMS_192(X) X(98) X(99) X(100) X(101) X(102) X(103) X(104) X(105) \
    X(106) X(107) X(108) X(109) X(110) X(111) X(112) X(113) \
    X(114) X(115) X(116) X(117) X(118) X(119) X(120) X(121) \
    X(122) X(123) X(124) X(125) X(126) X(127) X(128) X(129)
// clang-format on
#define JAX_EXT_NAME(i) ", %" #i
#define JAX_EXT_OPERAND(i) , "+f"(sums[i - 2])
#define JAX_EXT_MULTIPLY(n, type, transposed)                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type             \
               " {%2" JAX_EXT_SUMS_##n(JAX_EXT_NAME) "}, %0, %1, 1, 1, 1, " transposed ";" \
               : "+l"(a), "+l"(b), "+f"(sums[0])JAX_EXT_SUMS_##n(JAX_EXT_OPERAND)::"memory")
#define JAX_EXT_TYPE(n, transposed)                              \
  if constexpr (kIsHalf) JAX_EXT_MULTIPLY(n, "f16", transposed); \
  if constexpr (!kIsHalf) JAX_EXT_MULTIPLY(n, "bf16", transposed)
#define JAX_EXT_SHAPE(n)                     \
  if constexpr (kColumns == n) {             \
    if constexpr (kDown == Down::kNeither) { \
      JAX_EXT_TYPE(n, "0, 0");               \
    }                                        \
    if constexpr (kDown == Down::kRight) {   \
      JAX_EXT_TYPE(n, "0, 1");               \
    }                                        \
    if constexpr (kDown == Down::kBoth) {    \
      JAX_EXT_TYPE(n, "1, 1");               \
    }                                        \
  }

enum class Down { kNeither, kRight, kBoth };  // which operands are `down_rows`

// A warpgroup's float32 sums of 64 rows. Lane (g, q) = (lane / 4, lane % 4) of its w-th warp holds
// rows 16 w + g and 16 w + g + 8, in columns 8 j + 2 q and 8 j + 2 q + 1 for each j.
template <typename T, int kColumns>
struct Sums {
  static_assert(kColumns >= 48 && kColumns <= 256 && kColumns % (kColumns > 128 ? 32 : 16) == 0);
  static constexpr int kOwn = kColumns / 4;  // columns of a lane
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  float sums[2 * kOwn] = {};

  __device__ static int row(int side, unsigned thread = threadIdx.x) {
    return thread % kThreads / kWarpSize * 16 + side * 8 + thread % kWarpSize / 4;
  }
  __device__ static int column(int n) { return n / 2 * 8 + lane_id() % 4 * 2 + n % 2; }
  __device__ float at(int side, int n) const { return sums[n / 2 * 4 + side * 2 + n % 2]; }

  // Calls of `add` go between `begin` and `commit`. The operands and the sums are in use until
  // `await` returns.
  __device__ void begin() {
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  template <Down kDown = Down::kNeither>
  __device__ void add(const Operand& left, const Operand& right, int slice) {
    uint64_t a = left.descriptor(slice), b = right.descriptor(slice);
    // clang-format off
    JAX_EXT_SHAPE(48); JAX_EXT_SHAPE(64); JAX_EXT_SHAPE(80); JAX_EXT_SHAPE(96);
    JAX_EXT_SHAPE(112); JAX_EXT_SHAPE(128); JAX_EXT_SHAPE(160); JAX_EXT_SHAPE(192);
    JAX_EXT_SHAPE(256);
    // clang-format on
  }

  __device__ void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  __device__ void await() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }

 private:
  // Keeps the compiler from moving other uses of the sums across this point.
  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  }
};

// Calls `run(Tag<T>{})` if the call's strategy, dtype and GPU allow, and returns whether the call
// is done. The dry run that sizes the workspace cannot know the GPU, so there it returns false, and
// the other kernels' workspace is counted too.
template <typename Run>
bool run_on_hopper(Call& call, DType dtype, Run run) {
  if (!may_use(call, "wgmma") || (dtype != DType::kF16 && dtype != DType::kBF16) ||
      device_attribute(cudaDevAttrComputeCapabilityMajor, 9) != 9) {
    return false;
  }
  const Workspace untouched = call.workspace;
  dispatch_half(dtype, run);
  call.workspace = untouched;
  return !in_dry_run();
}

}  // namespace jax_ext::sparse::wgmma
