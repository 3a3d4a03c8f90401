// The convolution on Hopper, with wgmma.
//
// The kernel is bound by its reads from L2, most of which are weights. So one block fills a
// multiprocessor, and each tile of weights serves 192 or 256 places. The block is persistent, and
// takes jobs from an atomic counter. A job is one patch of the result, or under split-K one part of
// a patch's taps (see conv_parts.cuh).
//
// The warps are specialised, and joined by two circular buffers:
// - The scout, one warp, draws jobs and copies their part of the neighbour table, a tap at a time.
//   It runs ahead, so that no other warp waits for its chain of dependent reads.
// - The gatherers, three warps, copy the rows that it names, and the weights, into stages.
// - The consumers, two warpgroups, multiply the stages and store the sums. A slab is 64 places, the
//   M of one wgmma instruction.
//
// Weights are packed first, in an order that lets the consumers store wide vectors. With few places
// that would take a fifth of the time, so a direct tile reads them as they are, with TMA.
#include "sparse/conv_parts.cuh"
#include "sparse/conv_steps.cuh"
#include "sparse/ring.cuh"
#include "sparse/weight_map.cuh"

namespace jax_ext::sparse {
namespace {

using Slab = wgmma::Panel<wgmma::kRows>;
constexpr int kGatherers = 3, kConsumingWarps = 2 * wgmma::kThreads / kWarpSize;
constexpr int kLanePlaces = 4;  // adjacent places, whose rows eight lanes gather together
constexpr int kWarpPlaces = kLanePlaces * kWarpSize / Slab::kVectors;

// One tap of a job, as the scout describes it to the gatherers.
struct alignas(16) Visit {
  int job;  // -1 after the last
  unsigned sample;
  unsigned matrix;  // of the weights; if they are packed, this counts tiles
  uint16_t tile;    // of output channels
  uint8_t slabs;    // a bit for each that uses the tap
  bool ends_job;
};

// What the consumers are to do with a stage.
struct alignas(8) Step {
  int job;
  uint8_t slabs;
  uint8_t slices;  // of 16 input channels
  bool ends_job;
};

// A Visit or a Step from shared memory, for a whole warp. Only the lane that will arrive at the
// barrier reads it, so that racecheck can see the order.
template <typename Control>
__device__ Control read_uniform(const Control& shared) {
  using Words = Vec<uint32_t, sizeof(Control) / 4>;
  Words words = lane_id() ? Words{} : reinterpret_cast<const Words&>(shared);
#pragma unroll
  for (int i = 0; i < sizeof(Control) / 4; ++i) words[i] = wgmma::uniform(words[i]);
  Control control;
  memcpy(&control, &words, sizeof control);
  return control;
}

template <typename T_, int kColumns_, bool kIsDirect_ = false>
struct Hopper {
  using T = T_;
  static constexpr bool kIsDirect = kIsDirect_;
  static constexpr int kColumns = kColumns_;
  using Packing = Tiling<Hopper, 2, 1, 1>;  // for `packed_weight`
  static constexpr int kThreads = 3 * wgmma::kThreads;

  // The consumers halve the slabs of a narrow tile, and the columns of a wide one. A wide one has
  // three slabs, which is all that their registers can hold.
  static constexpr bool kIsWide = kColumns > 160;
  static constexpr int kSlabs = kIsWide ? 3 : 4, kPlaces = kSlabs * wgmma::kRows;
  static constexpr int kOwnSlabs = kIsWide ? 3 : 2, kOwnColumns = kIsWide ? kColumns / 2 : kColumns;
  using Sums = wgmma::Sums<T, kOwnColumns>;
  static constexpr int kStored =
      kIsDirect ? 2 : std::gcd(Sums::kOwn, kPerVector<T>);  // channels in one store

  struct Stage {
    Slab slabs[kSlabs];
    std::conditional_t<kIsDirect, WeightPanel[ceil_div(kColumns, wgmma::kRows)],
                       Words[Slab::kVectors][kColumns]>
        weights;
  };
  static constexpr int kStages = (kIsWide ? 224 : 216) * 1024 / sizeof(Stage);
  static constexpr int kVisits = kStages * sizeof(Stage) <= 216 * 1024 ? 8 : 2;

  struct Shared {
    Stage stages[kStages];
    Vec<int32_t, kLanePlaces> sources[kVisits][kPlaces / kLanePlaces];
    Visit visits[kVisits];
    Step steps[kStages];
    Ring<kVisits> visit_ring;
    Ring<kStages> stage_ring;
    // At the end of a job, a bit for each place that had a source.
    uint8_t with_source[kStages][kPlaces / kLanePlaces];
  };
  static_assert(wgmma::kSharedBytes<Shared> <= 227 * 1024);

  // The channel of lane q's n-th sum. Columns are shuffled so that stores are wide and adjacent.
  __device__ static int channel(int q, int n) {
    return (n / kStored * 4 + q) * kStored + n % kStored;
  }

  __device__ static WeightIndex weight_at(int vector, int element) {
    const int column = vector % kOwnColumns;
    return {vector / kColumns * kPerVector<T> + element,
            vector % kColumns - column + channel(column % 8 / 2, column / 8 * 2 + column % 2)};
  }

  __device__ static Words rounded(Words words) { return words; }
};

template <typename T>
struct Problem {
  Rows<T> features;
  const Words* packed;  // null for a direct tile, which has the next two
  CUtensorMap weight_map;
  Orientation stored;
  Route routes;
  Sizes sizes;
  Split split;
  unsigned jobs;      // [part, patch]
  unsigned* tickets;  // counts the jobs drawn after each block's first; null if there are none
  T* out;
  bool has_vectors;  // whether `out` takes wide stores
  float* partials;   // takes the place of `out` if the taps are split
};

template <typename Tile, typename T = typename Tile::T>
class Scout {
 public:
  __device__ Scout(typename Tile::Shared& shared, const Problem<T>& problem)
      : shared_(shared), problem_(problem) {}

  __device__ void run() {
    for (unsigned job = blockIdx.x; job < problem_.jobs;) {
      walk(job);
      if (!problem_.tickets) break;
      if (lane_id() == 0) job = gridDim.x + atomicInc(problem_.tickets, UINT_MAX);
      job = __shfl_sync(kFullMask, job, 0);
    }
    begin({-1});
    shared_.visit_ring.end_filling(at_);
  }

 private:
  __device__ void walk(int job) {
    const Split& split = problem_.split;
    const Sizes& sizes = problem_.sizes;
    const auto [sample, run, tile] = split.patch(job % split.patches);
    const Route route = problem_.routes.of_sample(sample);
    const unsigned first_matrix = sample / sizes.samples_per_weight * route.taps;
    const bool flips = Tile::kIsDirect && problem_.stored.is_flipped;
    const unsigned first_place = run * Tile::kPlaces;
    if (const unsigned own = lane_id() * kGroupRows;
        own < Tile::kPlaces && in_range(first_place + own, route.rows)) {
      prefetch(route.order + first_place + own);  // for the consumers
    }
    const unsigned part = job / split.patches, taps = split.count_taps(route, run);
    const int first = split.first_of(part, taps), end = split.first_of(part + 1, taps);
    if (first == end && !problem_.partials) {  // a run with no taps still has its zeros to store
      begin({job, sample, 0, 0, 0, true});
      shared_.visit_ring.end_filling(at_);
    }
    for (int word = 0, rank = 0; rank < end; ++word) {
      const uint32_t own = split.group_taps(route, run, word);
      for (uint32_t left = __reduce_or_sync(kFullMask, own); left && rank < end; left &= left - 1) {
        if (rank++ < first) continue;
        const int tap = word * kMaskBits + lowest_bit(left);
        const uint32_t groups = __ballot_sync(kFullMask, own >> lowest_bit(left) & 1);
        const uint8_t slabs = __ballot_sync(kFullMask, groups >> min(2 * lane_id(), 30) & 3);
        const unsigned matrix = first_matrix + (flips ? route.taps - 1 - tap : tap);
        begin({job, sample, Tile::kIsDirect ? matrix : matrix * sizes.tiles + tile, uint16_t(tile),
               slabs, rank == end});
        copy_sources(route, tap, first_place);
        shared_.visit_ring.end_filling(at_);
      }
    }
  }

  __device__ void begin(const Visit& visit) {
    shared_.visit_ring.begin_filling(at_);
    if (lane_id() == 0) shared_.visits[at_.slot] = visit;
  }

  __device__ void copy_sources(const Route& route, int tap, unsigned first) {
    int32_t* to = &shared_.sources[at_.slot][0][0] + lane_id();
    const int32_t* from = route.sources(tap) + first + lane_id();
    const int count = route.rows - first;
    if (count >= Tile::kPlaces) {
#pragma unroll
      for (int own = 0; own < Tile::kPlaces; own += kWarpSize)
        ptx::copy_through_l1<4>(to + own, from + own);
      return;
    }
#pragma unroll 1
    for (int own = 0; own < Tile::kPlaces; own += kWarpSize) {
      if (own + lane_id() < count) {
        ptx::copy_through_l1<4>(to + own, from + own);
      } else {
        to[own] = -1;
      }
    }
  }

  typename Tile::Shared& shared_;
  const Problem<T>& problem_;
  typename Ring<Tile::kVisits>::Cursor at_;
};

// The warps take turns at kWarpPlaces places. Eight lanes copy a row together. Each warp is alone
// at this on its scheduler, so its instructions set the pace, and a step has no branch for each
// slab.
template <typename Tile, typename T = typename Tile::T>
class Gatherer {
 public:
  __device__ Gatherer(typename Tile::Shared& shared, const Problem<T>& problem, int warp)
      : shared_(shared), problem_(problem), warp_(warp) {}

  __device__ void run() {
    wait_for_previous_kernel();  // which packs the weights
    for (Visit visit = {}; visit.job >= 0;) {
      shared_.visit_ring.begin_emptying(visit_);
      visit = read_uniform(shared_.visits[visit_.slot]);
      if (visit.slabs) note_sources();
      // A visit with no slabs makes one empty step.
      const int channels = visit.slabs ? problem_.sizes.in_channels : 0;
      int first = 0;
      do {
        const int left = channels - first;
        const int depth = Tile::kIsDirect && left ? Slab::kChannels : min(left, Slab::kChannels);
        const uint8_t slices = ceil_div(depth, wgmma::kDepth);
        const Step step = {visit.job, visit.slabs, slices,
                           visit.ends_job && left <= Slab::kChannels};
        shared_.stage_ring.begin_filling(stage_);
        if (threadIdx.x == 0) shared_.steps[stage_.slot] = step;
        if (threadIdx.x == 0 && slices) copy_weights(visit, first, slices);
        if (lane_id() % Slab::kVectors < 2 * slices) gather(visit, first);
        if (step.ends_job) report_sources();
        shared_.stage_ring.end_filling(stage_);
      } while ((first += Slab::kChannels) < channels);
      shared_.visit_ring.end_emptying(visit_);
    }
  }

 private:
  static constexpr int kTurns = ceil_div(Tile::kPlaces, kGatherers* kWarpPlaces);

  __device__ unsigned first_place(int turn) const {
    return (turn * kGatherers + warp_) * kWarpPlaces + lane_id() / Slab::kVectors * kLanePlaces;
  }

  __device__ bool has_turn(int turn) const {
    return (turn + 1) * kGatherers * kWarpPlaces <= Tile::kPlaces ||
           first_place(turn) < Tile::kPlaces;
  }

  __device__ Vec<int32_t, kLanePlaces> sources_of(int turn) const {
    return shared_.sources[visit_.slot][first_place(turn) / kLanePlaces];
  }

  // Of the eight lanes that share places, each keeps the record for one turn.
  __device__ void note_sources() {
    const int turn = lane_id() % Slab::kVectors;
    if (!has_turn(turn)) return;
    const auto sources = sources_of(turn);
#pragma unroll
    for (int i = 0; i < kLanePlaces; ++i)
      with_source_ |= in_range(sources[i], problem_.features.count) << i;
  }

  __device__ void copy_weights(const Visit& visit, int first_channel, int slices) {
    Mbarrier& filled = shared_.stage_ring.filled[stage_.slot];
    auto& weights = shared_.stages[stage_.slot].weights;
    if constexpr (Tile::kIsDirect) {
      const bool swaps = problem_.stored.is_transposed;
#pragma unroll
      for (int i = 0; i < Tile::kColumns / wgmma::kRows; ++i) {
        const int column = visit.tile * Tile::kColumns + i * wgmma::kRows;
        filled.copy_box(weights[i], &problem_.weight_map, swaps ? first_channel : column,
                        swaps ? column : first_channel, visit.matrix);
      }
    } else {
      const uint64_t step =
          uint64_t{visit.matrix} * problem_.sizes.steps + first_channel / Slab::kChannels;
      filled.copy(weights, problem_.packed + step * Tile::Packing::kStepWeights,
                  2 * slices * Tile::kColumns * sizeof(Words));
    }
  }

  // Places with no source get zeros.
  __device__ void gather(const Visit& visit, int first_channel) {
    const Rows<T>& features = problem_.features;
    const int vector = lane_id() % Slab::kVectors, channel = first_channel + vector * kPerVector<T>;
    const int count = channel < features.width ? features.count : 0;
    const char* from = reinterpret_cast<const char*>(
        features.data + int64_t{visit.sample} * features.count * features.width + channel);
    const uint32_t pitch = features.width * sizeof(T);
    Slab& slabs = shared_.stages[stage_.slot].slabs[0];  // they lie back to back
    Vec<int32_t, kLanePlaces> sources[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (has_turn(turn)) sources[turn] = sources_of(turn);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (!has_turn(turn)) continue;
#pragma unroll
      for (int i = 0; i < kLanePlaces; ++i) {
        const uint32_t source = sources[turn][i];
        ptx::copy16(&slabs.at(first_place(0) + i, vector) +
                        turn * kGatherers * kWarpPlaces * Slab::kVectors,
                    from + uint64_t{source} * pitch, in_range(source, count));
      }
    }
  }

  __device__ void report_sources() {
    if (const int turn = lane_id() % Slab::kVectors; has_turn(turn)) {
      shared_.with_source[stage_.slot][first_place(turn) / kLanePlaces] = with_source_;
    }
    with_source_ = 0;
  }

  typename Tile::Shared& shared_;
  const Problem<T>& problem_;
  const unsigned warp_;
  typename Ring<Tile::kVisits>::Cursor visit_;
  typename Ring<Tile::kStages>::Cursor stage_;
  uint32_t with_source_ = 0;  // a bit for each place that has had a source, so far in the job
};

// Stores a lane's sums of one place, which are exactly zero without a source, even under a NaN
// weight.
template <typename Tile, typename Out>
__device__ __forceinline__ void store_place(const typename Tile::Sums& sums, int side, bool is_fed,
                                            Out* row, int channels, bool has_vectors) {
#pragma unroll
  for (int n = 0; n < Tile::Sums::kOwn; n += Tile::kStored) {
    const int channel = Tile::channel(lane_id() % 4, n);
    Vec<Out, Tile::kStored> values;
#pragma unroll
    for (int k = 0; k < Tile::kStored; ++k) values[k] = Out(is_fed ? sums.at(side, n + k) : 0.f);
    if (has_vectors) {
      if (channel < channels) store_vec(row + channel, values);
      continue;
    }
#pragma unroll
    for (int k = 0; k < Tile::kStored; ++k) {
      if (channel + k < channels) row[channel + k] = values[k];
    }
  }
}

// Each count of slices has its own code, since a branch between two instructions would stall them.
template <wgmma::Down kDown, int kLeast, int kSlices = Slab::kChannels / wgmma::kDepth,
          typename Sums>
__device__ __forceinline__ void multiply(Sums& sums, const Slab& slab,
                                         const wgmma::Operand& weights, int slices) {
  if constexpr (kSlices > kLeast) {
    if (slices < kSlices) return multiply<kDown, kLeast, kSlices - 1>(sums, slab, weights, slices);
  }
  sums.begin();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    sums.template add<kDown>(wgmma::along_rows(slab), weights, slice);
  }
  sums.commit();
  sums.await();
}

template <typename Tile>
__device__ __forceinline__ void add_slab(typename Tile::Sums& sums,
                                         const typename Tile::Stage& stage, int slab,
                                         int first_column, int slices, bool is_transposed) {
  using wgmma::Down;
  constexpr int kAll = Slab::kChannels / wgmma::kDepth;
  const Slab& rows = stage.slabs[slab];
  if constexpr (Tile::kIsDirect) {
    const WeightPanel* panels = stage.weights + first_column / wgmma::kRows;
    is_transposed ? multiply<Down::kNeither, kAll>(sums, rows, wgmma::along_rows(*panels), kAll)
                  : multiply<Down::kRight, kAll>(sums, rows, wgmma::down_rows(panels), kAll);
  } else {
    multiply<Down::kNeither, 1>(sums, rows, wgmma::along_rows(stage.weights, first_column), slices);
  }
}

// Bit 2 i + side of `with_source` says whether the lane's place on that side of its i-th slab had a
// source.
template <typename Tile, typename T = typename Tile::T>
__device__ __forceinline__ void store_job(const typename Tile::Sums (&sums)[Tile::kOwnSlabs],
                                          const Problem<T>& problem, unsigned job, int first_slab,
                                          int first_column, uint32_t with_source) {
  const Split& split = problem.split;
  const unsigned patch = job % split.patches;
  const auto [sample, run, tile] = split.patch(patch);
  const int own_row = first_slab * wgmma::kRows + Tile::Sums::row(0, wgmma::fresh_thread());
  const auto place = [&](int i) { return own_row + i / 2 * wgmma::kRows + i % 2 * 8; };
  if (problem.partials) {
    float* own = problem.partials + split.offset(patch, job / split.patches) + first_column;
#pragma unroll
    for (int i = 0; i < 2 * Tile::kOwnSlabs; ++i) {
      store_place<Tile>(sums[i / 2], i % 2, with_source >> i & 1, own + place(i) * Tile::kColumns,
                        Tile::kColumns, true);
    }
    return;
  }
  const Route route = problem.routes.of_sample(sample);
  const auto row_of = [&, first = run * Tile::kPlaces](int i) {
    const int at = first + place(i);
    return i < 2 * Tile::kOwnSlabs && in_range(at, route.rows) ? route.order[at] : -1;
  };
  int32_t rows[2] = {row_of(0), row_of(1)};  // read a slab ahead
  const int channels = problem.sizes.out_channels, first = tile * Tile::kColumns + first_column;
  T* own = problem.out + int64_t{sample} * route.rows * channels + first;
#pragma unroll
  for (int i = 0; i < 2 * Tile::kOwnSlabs; ++i) {
    const int32_t row = rows[i % 2];
    rows[i % 2] = row_of(i + 2);
    if (!in_range(row, route.rows)) continue;
    store_place<Tile>(sums[i / 2], i % 2, with_source >> i & 1, own + int64_t{row} * channels,
                      channels - first, problem.has_vectors);
  }
}

template <typename Tile, typename T = typename Tile::T>
__device__ __forceinline__ void consume(typename Tile::Shared& shared, const Problem<T>& problem,
                                        int consumer) {
  const int first_slab = Tile::kIsWide ? 0 : consumer * Tile::kOwnSlabs;
  const int first_column = Tile::kIsWide ? consumer * Tile::kOwnColumns : 0;
  for (typename Ring<Tile::kStages>::Cursor at;;) {
    typename Tile::Sums sums[Tile::kOwnSlabs];
    Step step;
    uint32_t with_source = 0;
    do {
      shared.stage_ring.begin_emptying(at);
      step = read_uniform(shared.steps[at.slot]);
      if (step.job < 0) return;
      wgmma::publish_writes();
      const auto& stage = shared.stages[wgmma::uniform(at.slot)];
#pragma unroll
      for (int i = 0; i < Tile::kOwnSlabs; ++i) {
        if (!(step.slabs >> (first_slab + i) & 1)) continue;
        add_slab<Tile>(sums[i], stage, first_slab + i, first_column, step.slices,
                       problem.stored.is_transposed);
      }
      if (step.ends_job) {
#pragma unroll
        for (int i = 0; i < 2 * Tile::kOwnSlabs; ++i) {
          const unsigned place =
              (first_slab + i / 2) * wgmma::kRows + Tile::Sums::row(i % 2, wgmma::fresh_thread());
          const uint32_t bits = shared.with_source[at.slot][place / kLanePlaces];
          with_source |= (bits >> place % kLanePlaces & 1) << i;
        }
      }
      shared.stage_ring.end_emptying(at);
    } while (!step.ends_job);
    store_job<Tile>(sums, problem, step.job, first_slab, first_column, with_source);
  }
}

template <typename Tile, typename T = typename Tile::T>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    convolve_on_hopper(const __grid_constant__ Problem<T> problem) {
  // Each thread starts with 168 registers. The consumers take what the first warpgroup can spare.
  constexpr int kKept = Tile::kColumns == 256 ? 56 : 72;
  constexpr bool kTradesRegisters = Tile::kOwnSlabs * Tile::kOwnColumns >= 224;
  auto& shared = wgmma::aligned_shared<typename Tile::Shared>();
  const int warpgroup = __shfl_sync(kFullMask, threadIdx.x / wgmma::kThreads, 0);
  if (threadIdx.x == 0) {
    shared.visit_ring.start(1, kGatherers);
    shared.stage_ring.start(kGatherers, kConsumingWarps);
    wgmma::publish_writes();
  }
  __syncthreads();
  if (warpgroup == 0) {
    if constexpr (kTradesRegisters) wgmma::release_registers<kKept>();
    const int warp = __shfl_sync(kFullMask, threadIdx.x / kWarpSize, 0);
    warp < kGatherers ? Gatherer<Tile>(shared, problem, warp).run()
                      : Scout<Tile>(shared, problem).run();
    ptx::commit_copies(), ptx::await_copies<0>();
    let_next_kernel_start();
  } else {
    if constexpr (kTradesRegisters) wgmma::claim_registers<(3 * 168 - kKept) / 2>();
    consume<Tile>(shared, problem, warpgroup - 1);
  }
  __syncthreads();  // so that no warp exits while another awaits its arrival
}

template <typename Tile, typename T = typename Tile::T>
void run_jobs(Call& call) {
  const Tensor out = call.output("out");
  const Sizes sizes = sizes_of<typename Tile::Packing>(call);
  Split split(call, Tile::kPlaces, Tile::kColumns);
  if (split.patches < kPlannedMultiprocessors) {  // runs differ in taps, so two parts balance badly
    split.divide(std::max<unsigned>(3, kPlannedMultiprocessors / split.patches), sizes.steps);
  }
  const unsigned jobs = split.patches * split.parts,
                 blocks = std::min<unsigned>(jobs, multiprocessors());
  unsigned* tickets = call.workspace.take<unsigned>(1);
  if (jobs > blocks) fill_bytes(tickets, 0, sizeof *tickets, call.stream);
  float* partials =
      split.parts > 1 ? call.workspace.take<float>(split.offset(split.patches, 0)) : nullptr;
  const Rows<T> features = whole_vector_rows<T>(call, call.input("features"));
  const Problem<T> problem = {
      features,
      Tile::kIsDirect ? nullptr : packed_weight<typename Tile::Packing>(call, sizes),
      Tile::kIsDirect ? map_of_weight(call.aligned_input("weight")) : CUtensorMap{},
      Orientation(call),
      Route(call),
      sizes,
      split,
      jobs,
      jobs > blocks ? tickets : nullptr,
      out.as<T>(),
      aligned({out}) && sizes.out_channels % Tile::kStored == 0,
      partials};
  const Grid grid = {blocks, Tile::kThreads, wgmma::kSharedBytes<typename Tile::Shared>};
  launch(convolve_on_hopper<Tile>, Tile::kIsDirect ? grid : overlapping(grid), call.stream,
         problem);
  if (partials) add_parts(call, partials, split);
}

// Runs the narrowest tile that has so many columns. It is direct if there are few patches.
template <typename T, int kColumns = 48>
void run_tile(Call& call, int64_t columns) {
  if constexpr (kColumns < 256) {
    if (columns > kColumns)
      return run_tile<T, kColumns + (kColumns < 128 ? 16 : 32)>(call, columns);
  }
  if constexpr (kColumns % 128 == 0) {
    const auto [inputs, outputs] = channels_of(call);
    const bool is_few =
        Split(call, Hopper<T, kColumns>::kPlaces, kColumns).patches < 3 * kPlannedMultiprocessors;
    if (is_few && inputs % kPerVector<T> == 0 && outputs % kPerVector<T> == 0)
      return run_jobs<Hopper<T, kColumns, true>>(call);
  }
  run_jobs<Hopper<T, kColumns>>(call);
}

// A wide tile gathers each row fewer times. A narrow one is better where it fills the GPU with no
// split, and where there are so few places that the partial sums would outweigh the gathers.
int most_columns(const Call& call) {
  const unsigned wide = Split(call, Hopper<__half, 256>::kPlaces, 256).patches;
  const unsigned narrow = Split(call, Hopper<__half, 128>::kPlaces, 128).patches;
  if (wide >= kPlannedMultiprocessors) return 256;
  return narrow >= kPlannedMultiprocessors || wide < kPlannedMultiprocessors / 3 ? 128 : 256;
}

}  // namespace

bool try_wgmma_conv(Call& call) {
  const auto [inputs, outputs] = channels_of(call);
  if (std::min(inputs, outputs) <= 32 || outputs > 128 * UINT16_MAX ||
      !aligned({call.input("features")}))
    return false;
  // mma.sync is faster on a narrow layer, and at storing a narrow result of odd width.
  if (std::max(inputs, outputs) <= 64 || (outputs < 112 && outputs % 4)) return false;
  const int columns = ceil_div(outputs, ceil_div(outputs, most_columns(call)));
  return wgmma::run_on_hopper(call, call.input("weight").dtype, [&](auto tag) {
    run_tile<typename decltype(tag)::type>(call, columns);
  });
}

}  // namespace jax_ext::sparse
