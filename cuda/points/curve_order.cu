// The order of cells along a curve, by one sort of 64-bit codes.
#include "common/launch.cuh"
#include "common/sort.h"
#include "points/curves.cuh"

namespace jax_ext::points {
namespace {

constexpr int kThreads = 256;

// Padding gets the code after the last. Above the code goes the number of the cloud, if it fits.
template <int N>
__global__ void encode(const int* cells, int total, int size, int bits, bool hilbert,
                       bool with_cloud, uint64_t* codes, int* rows) {
  const int64_t i = global_thread();
  if (i >= total) return;
  uint32_t cell[N], any = 0;
  for (int axis = 0; axis < N; ++axis) any |= cell[axis] = cells[i * N + axis];
  uint64_t code = hilbert ? hilbert_code(cell, bits) : morton_code(cell, bits);
  if (any >> bits) code = uint64_t{1} << N * bits;
  if (with_cloud) code |= static_cast<uint64_t>(static_cast<int>(i) / size) << (N * bits + 1);
  codes[i] = code;
  rows[i] = i;
}

__global__ void find_clouds(const int* rows, int total, int size, uint32_t* clouds) {
  const int64_t i = global_thread();
  if (i < total) clouds[i] = rows[i] / size;
}

__global__ void count_within_clouds(const int* rows, int total, int size, int* order) {
  const int64_t i = global_thread();
  if (i < total) order[i] = rows[i] % size;
}

void curve_order(Call& call) {
  const Tensor cells = call.input("cells");
  const int dims = cells.dim(-1), size = cells.dim(-2), total = size * call.batch();
  const int bits = call.integer("bits"), code_bits = dims * bits + 1;
  const int cloud_bits = call.batch() > 1 ? bits_for(call.batch() - 1) : 0;
  const bool at_once = code_bits + cloud_bits <= 64;
  const Grid grid = {blocks_for(total, kThreads), kThreads};
  int* order = call.output("order").as<int>();
  auto* codes = call.workspace.take<uint64_t>(total);
  auto* sorted_codes = call.workspace.take<uint64_t>(total);
  int* rows = call.workspace.take<int>(total);

  launch(dims == 2 ? encode<2> : encode<3>, grid, call.stream, cells.as<int>(), total, size, bits,
         call.text("curve") == "hilbert", cloud_bits > 0 && at_once, codes, rows);
  sort_pairs(codes, sorted_codes, rows, order, total, code_bits + at_once * cloud_bits,
             call.workspace, call.stream);
  if (!at_once) {
    auto* clouds = reinterpret_cast<uint32_t*>(codes);
    launch(find_clouds, grid, call.stream, order, total, size, clouds);
    sort_pairs(clouds, reinterpret_cast<uint32_t*>(sorted_codes), order, rows, total, cloud_bits,
               call.workspace, call.stream);
  }
  if (cloud_bits) {
    launch(count_within_clouds, grid, call.stream, at_once ? order : rows, total, size, order);
  }
}
JAX_EXT_HANDLER(curve_order);

}  // namespace
}  // namespace jax_ext::points
