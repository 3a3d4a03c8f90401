// A circular buffer in shared memory between warps that fill it with asynchronous copies and warps
// that empty it. For *_sm90a.cu files alone.
//
// The copies signal an mbarrier as they land, so the filling warps never wait for memory.
#pragma once

#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace jax_ext::sparse {

class Mbarrier {
 public:
  __device__ void expect_arrivals(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival for the whole warp, after all its lanes' loads and stores.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (lane_id() == 0) arrive();
  }

  // One arrival, when this thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Starts a bulk copy from global memory, which the current phase will also wait for.
  __device__ void copy(void* to, const void* from, uint32_t bytes) {
    expect_bytes(bytes);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(ptx::shared_address(to)),
        "l"(from), "r"(bytes), "r"(address())
        : "memory");
  }

  // The same for the box at (x, y, z) of a CUtensorMap, which fills `to`.
  template <typename Box>
  __device__ void copy_box(Box& to, const void* map, int x, int y, int z) {
    expect_bytes(sizeof to);
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(ptx::shared_address(&to)),
        "l"(map), "r"(x), "r"(y), "r"(z), "r"(address())
        : "memory");
  }

  __device__ void await(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  __device__ uint32_t address() const { return ptx::shared_address(&state_); }

  __device__ void expect_bytes(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  uint64_t state_;
};

// The barriers of a buffer of kSlots. Each thread keeps a cursor of its own.
template <int kSlots>
struct Ring {
  struct Cursor {
    uint32_t slot = 0, lap = 0;

    __device__ void advance() {
      if (++slot == kSlots) slot = 0, lap ^= 1;
    }
  };

  Mbarrier filled[kSlots], emptied[kSlots];

  // One thread calls this, before a barrier of the whole block.
  __device__ void start(int filling_warps, int emptying_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].expect_arrivals(filling_warps * (kWarpSize + 1));
      emptied[slot].expect_arrivals(emptying_warps);
    }
  }

  // Whole warps call the rest.
  __device__ void begin_filling(const Cursor& at) { emptied[at.slot].await(at.lap ^ 1); }
  __device__ void end_filling(Cursor& at) {
    filled[at.slot].arrive_after_copies();
    filled[at.slot].arrive_as_warp();
    at.advance();
  }

  __device__ void begin_emptying(const Cursor& at) { filled[at.slot].await(at.lap); }
  __device__ void end_emptying(Cursor& at) {
    emptied[at.slot].arrive_as_warp();
    at.advance();
  }
};

}  // namespace jax_ext::sparse
