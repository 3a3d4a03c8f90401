// Greedy non-maximum suppression, wholly on the device. The boxes are ranked by score, and then
// decided a stripe of ranks at a time, so that memory grows only with their number. For a stripe:
//   find_rivals  removes the boxes that a kept box of an earlier stripe overlaps, and marks each
//                box's rivals: those of its own stripe that rank before it and overlap it
//   decide       keeps each box that has no kept rival
#include "boxes/pairs.cuh"

namespace jax_ext::boxes {
namespace {

constexpr int kStripe = 4096;
constexpr int kRankWarps = 16;
constexpr int kChunk = 1024;  // boxes that `decide` settles at once, a thread for each
constexpr int kChunkWords = kChunk / 32;

// Each array has `count` items for each batch element, in the order of rank.
template <typename T>
struct Ranked {
  int count;
  Box<T>* boxes;  // one that is known to be suppressed may have become padding
  int32_t* classes;
  int32_t* indices;
  bool* alive;
};

struct Stripe {
  int first, size;
  int pitch;         // the size of the largest stripe, in whole tiles
  uint32_t* rivals;  // [batch][pitch / 32][pitch]: a word of rivals for each box

  __device__ uint32_t& word(int64_t element, int word, int box) const {
    return rivals[(element * (pitch / 32) + word) * pitch + box];
  }
};

// NaN ranks with -inf. Its box is padding, so its place does not matter.
template <typename T>
__device__ T comparable(T score) {
  return max(score, T(-INFINITY));
}

// A box's rank is the count of those before it. That is quadratic, but cheaper than the pairs that
// follow, and for a few thousand boxes it is quicker than a sort. Each lane has a box, and the
// block's warps share out the others.
template <typename T>
__global__ void __launch_bounds__(kRankWarps* kWarpSize)
    rank_boxes(const T* boxes, const T* scores, const int32_t* classes, Ranked<T> ranked) {
  __shared__ int counts[kRankWarps][kWarpSize];
  __shared__ Vec<T, kWarpSize> staged[kRankWarps];
  const int n = ranked.count, warp = threadIdx.x / kWarpSize, lane = lane_id();
  const unsigned groups = ceil_div(unsigned(n), kWarpSize), own_group = blockIdx.x % groups;
  const int64_t start = int64_t{blockIdx.x / groups} * n;
  const unsigned index = own_group * kWarpSize + lane;
  const auto score_of = [&](unsigned i) { return i < n ? comparable(scores[start + i]) : T(NAN); };
  const T score = score_of(index);

  int before = 0;
  T next = score_of(warp * kWarpSize + lane);
  for (unsigned group = warp; group < groups; group += kRankWarps) {
    __syncwarp();
    staged[warp][lane] = next;
    next = score_of((group + kRankWarps) * kWarpSize + lane);
    __syncwarp();
    const Vec<T, kWarpSize> others = staged[warp];
    const auto count = [&](auto is_before) {
#pragma unroll
      for (int i = 0; i < kWarpSize; ++i) before += is_before(others[i], i);
    };
    if (group < own_group) count([&](T other, int) { return other >= score; });
    if (group > own_group) count([&](T other, int) { return other > score; });
    if (group == own_group)
      count([&](T other, int i) { return i < lane ? other >= score : other > score; });
  }
  counts[warp][lane] = before;
  __syncthreads();
  if (warp != 0 || index >= n) return;
  int64_t to = start;
  for (int i = 0; i < kRankWarps; ++i) to += counts[i][lane];
  const int64_t from = start + index;
  const Box<T> box = isnan(scores[from]) ? Box<T>::padding() : Box<T>::read(boxes + from * kFields);
  ranked.boxes[to] = box, ranked.indices[to] = index, ranked.alive[to] = !isnan(box.x);
  ranked.classes[to] = classes ? classes[from] : 0;
}

// Rows are the stripe's boxes, and columns are all up to its end.
template <typename T>
__global__ void __launch_bounds__(kTileThreads)
    find_rivals(Ranked<T> ranked, Stripe stripe, const T* thresholds) {
  __shared__ PairTile<T> tile;
  __shared__ uint32_t rivals[kTileWords][kTileRows];
  const int end = stripe.first + stripe.size;
  const TilePlace at(stripe.size, end);
  const int first_row = stripe.first + at.row;
  if (at.column - first_row >= kTileRows) return;
  const int64_t start = at.element * ranked.count;
  const auto from = [&](int first) {
    return [=](int i) {
      return i < end - first ? ranked.boxes[start + first + i] : Box<T>::padding();
    };
  };
  const int own_row = tile.own_row(), own_word = tile.own_word();
  rivals[own_word][own_row] = 0;
  tile.load(from(first_row), from(at.column));

  const int earlier = first_row - at.column + own_row - own_word * 32;  // of this word's columns
  const uint32_t wanted = earlier >= 32 ? ~0u : earlier > 0 ? (1u << earlier) - 1 : 0;
  const T threshold = thresholds[at.element];
  const int32_t* classes = ranked.classes + start;
  tile.for_pairs(tile.near_columns() & wanted, [&](int row, int column) {
    if (classes[first_row + row] != classes[at.column + column]) return;
    if (Overlap<T>(tile.rows[row], tile.columns[column], false).iou() > threshold) {
      atomicOr(&rivals[column / 32][row], 1u << column % 32);
    }
  });
  __syncthreads();
  const uint32_t found = rivals[own_word][own_row];
  if (at.column >= stripe.first) {
    stripe.word(at.element, (at.column - stripe.first) / 32 + own_word, at.row + own_row) = found;
  } else if (found) {
    ranked.alive[start + first_row + own_row] = false;
  }
}

// A block for each batch element. Within a chunk, every box repeats "kept if no kept rival" until
// nothing changes. Rivals rank earlier, so that has one solution, which is the greedy one. Each
// round settles at least one more warp, and a few rounds usually settle them all.
template <typename T>
__global__ void __launch_bounds__(kChunk) decide(Ranked<T> ranked, Stripe stripe, bool* keep) {
  __shared__ uint32_t kept[kStripe / 32];
  const int64_t element = blockIdx.x, start = element * ranked.count;
  const int warp = threadIdx.x / kWarpSize;
  for (int chunk = 0; chunk < stripe.size; chunk += kChunk) {
    const int box = chunk + threadIdx.x, first_word = chunk / 32;
    const int64_t rank = start + stripe.first + box;
    const bool present = box < stripe.size;
    bool alive = present && ranked.alive[rank];
    if (alive) {
      uint32_t beaten = 0;
#pragma unroll 16
      for (int i = 0; i < first_word; ++i) beaten |= stripe.word(element, i, box) & kept[i];
      alive = !beaten;
    }
    uint32_t rivals[kChunkWords];
#pragma unroll
    for (int i = 0; i < kChunkWords; ++i) {
      rivals[i] = alive && i < warp ? stripe.word(element, first_word + i, box) : 0;
    }
    const uint32_t in_warp = alive ? stripe.word(element, first_word + warp, box) : 0;

    uint32_t own = 0, beaten = 0;
    for (;;) {
      const uint32_t last = own;
      for (uint32_t before = ~own; before != own;) {
        before = own;
        own = __ballot_sync(kFullMask, alive && !beaten && !(in_warp & own));
      }
      if (lane_id() == 0) kept[first_word + warp] = own;
      if (!__syncthreads_or(own != last)) break;
      beaten = 0;
#pragma unroll
      for (int i = 0; i < kChunkWords; ++i) beaten |= rivals[i] & kept[first_word + i];
      __syncthreads();
    }
    if (present) {
      const bool stays = own >> lane_id() & 1;
      keep[start + ranked.indices[rank]] = stays;
      if (!stays) ranked.boxes[rank].x = NAN;
    }
  }
}

void nms(Call& call) {
  const Tensor scores = call.input("scores");
  const int64_t batch = call.batch(), n = scores.dim(-1), total = scores.size();
  dispatch_wide(scores.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    Workspace& workspace = call.workspace;
    const Ranked<T> ranked{int(n), workspace.take<Box<T>>(total), workspace.take<int32_t>(total),
                           workspace.take<int32_t>(total), workspace.take<bool>(total)};
    const int pitch = ceil_div(std::min<int64_t>(n, kStripe), kTileColumns) * kTileColumns;
    uint32_t* rivals = workspace.take<uint32_t>(batch * pitch / 32 * pitch);
    launch(rank_boxes<T>, {blocks_for(batch * ceil_div(n, kWarpSize), 1), kRankWarps * kWarpSize},
           call.stream, call.input("boxes").as<T>(), scores.as<T>(),
           call.input("classes").as<int32_t>(), ranked);
    for (int64_t first = 0; first < n; first += kStripe) {
      const Stripe stripe{int(first), int(std::min<int64_t>(n - first, kStripe)), pitch, rivals};
      launch(find_rivals<T>, tiles_for(batch, stripe.size, first + stripe.size), call.stream,
             ranked, stripe, call.input("threshold").as<T>());
      const unsigned threads = std::min(kChunk, ceil_div(stripe.size, kWarpSize) * kWarpSize);
      launch(decide<T>, {blocks_for(batch, 1), threads}, call.stream, ranked, stripe,
             call.output("keep").as<bool>());
    }
  });
}
JAX_EXT_HANDLER(nms);

}  // namespace
}  // namespace jax_ext::boxes
