// The convolution on Hopper, with wgmma.
//
// The kernel is bound by its reads from L2, most of which are weights. So one block fills a
// multiprocessor, and each tile of weights serves 192 or 256 places. The block is persistent, and
// takes jobs from an atomic counter. A job is one patch of the result, or under split-K one part of
// a patch's taps (see conv_parts.cuh).
//
// The warpgroups are specialised. One, the producer, gathers rows and weights into a circular
// buffer of stages, and starts on the next job while the two consumers store the last. The
// consumers multiply slabs: a slab is 64 places, the M of one wgmma instruction.
#include "sparse/conv_parts.cuh"
#include "sparse/conv_steps.cuh"
#include "sparse/wgmma.cuh"

namespace jax_ext::sparse {
namespace {

using Slab = wgmma::Panel<wgmma::kRows>;
constexpr int kWarpPlaces = 16;  // of a slab, for each warp of a consumer and of the producer

// What the consumers are to do with a stage.
struct Step {
  int job;         // -1 after the last
  uint8_t slabs;   // a bit for each that was gathered
  uint8_t slices;  // of 16 input channels
  bool ends_job;
};

template <typename T_, int kColumns_>
struct Hopper {
  using T = T_;
  static constexpr int kColumns = kColumns_;
  using Packing = Tiling<Hopper, 2, 1, 1>;  // for `packed_weight`
  static constexpr int kThreads = 3 * wgmma::kThreads;

  // The consumers halve the slabs of a narrow tile, and the columns of a wide one. A wide one has
  // three slabs, which is all that their registers can hold.
  static constexpr bool kIsWide = kColumns > 128;
  static constexpr int kSlabs = kIsWide ? 3 : 4, kPlaces = kSlabs * wgmma::kRows;
  static constexpr int kOwnSlabs = kIsWide ? 3 : 2, kOwnColumns = kIsWide ? kColumns / 2 : kColumns;
  using Sums = wgmma::Sums<T, kOwnColumns, false>;
  static constexpr int kStored = std::gcd(Sums::kOwn, kPerVector<T>);  // channels in one store

  struct Stage {
    Slab slabs[kSlabs];
    Words weights[Slab::kVectors][kColumns];
  };
  static constexpr int kStages = 224 * 1024 / sizeof(Stage);
  // The steps between starting a stage's copies and awaiting them.
  static constexpr int kLag = kStages - 2;

  struct Shared {
    Stage stages[kStages];
    Step steps[kStages];
    uint16_t with_source[kStages][kSlabs]
                        [4];  // at the end of a job, each warp's places that had a source
    unsigned drawn[2];
  };

  // Named barriers: one for the producer alone, and two for each stage.
  static constexpr int kDrawn = 1, kFilled = 2, kEmptied = kFilled + kStages;
  static_assert(kLag > 0 && kEmptied + kStages <= 16);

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
  const Words* packed;
  Route routes;
  Sizes sizes;
  Split split;
  unsigned jobs;      // [part, patch]
  unsigned* tickets;  // counts the jobs drawn after each block's first; null if there are none
  T* out;
  bool has_vectors;  // whether `out` takes wide stores
  float* partials;   // takes the place of `out` if the taps are split
};

// A tap, with the sources that the producer's thread brings: lane l has place l % 16 of its warp
// in slabs l / 16 and 2 + l / 16.
struct Visit {
  int tap = -1;
  uint32_t groups = 0;  // that use the tap
  int32_t sources[2] = {-1, -1};
};

// Walks the taps of one job. A whole warp calls each function.
class JobWalk {
 public:
  __device__ JobWalk(const Route& route, const Split& split, unsigned run, unsigned part)
      : route_(route), split_(split), run_(run) {
    const unsigned taps = split.count_taps(route, run);
    const int first = split.first_of(part, taps);
    remaining_ = split.first_of(part + 1, taps) - first;
    for (int i = 0; i < first && remaining_; ++i) take_tap();
  }

  __device__ Visit next() {
    Visit visit;
    if (!remaining_) return visit;
    --remaining_;
    visit.tap = take_tap();
    const unsigned thread = wgmma::fresh_thread();
    visit.groups = __ballot_sync(kFullMask, own_ >> visit.tap % kMaskBits & 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned own = (2 * i + thread / kWarpPlaces % 2) * wgmma::kRows +
                           thread / kWarpSize * kWarpPlaces + thread % kWarpPlaces;
      const int place = run_ * split_.places + own;
      if (visit.groups >> own / kGroupRows & 1 && in_range(place, route_.rows)) {
        visit.sources[i] = route_.sources(visit.tap)[place];
      }
    }
    return visit;
  }

 private:
  __device__ int take_tap() {
    while (!left_) {
      own_ = split_.group_taps(route_, run_, ++word_);
      left_ = __reduce_or_sync(kFullMask, own_);
    }
    const int tap = word_ * kMaskBits + lowest_bit(left_);
    left_ &= left_ - 1;
    return tap;
  }

  const Route route_;
  const Split& split_;
  const unsigned run_;
  int word_ = -1, remaining_;
  uint32_t own_ = 0,
           left_ = 0;  // the taps of the lane's group, and those that the run has yet to visit
};

template <typename Tile, typename T = typename Tile::T>
class Producer {
 public:
  __device__ Producer(typename Tile::Shared& shared, const Problem<T>& problem)
      : shared_(shared), problem_(problem) {}

  __device__ void run() {
    wait_for_previous_kernel();  // which packs the weights
    for (unsigned job = blockIdx.x, round = 0; job < problem_.jobs; round ^= 1) {
      const unsigned ticket = stage_job(job);
      if (threadIdx.x == 0) shared_.drawn[round] = gridDim.x + ticket;
      ptx::await_barrier(Tile::kDrawn, wgmma::kThreads);
      job = shared_.drawn[round];
    }
    // Drains the pipeline, so that no barrier is left with only some of its arrivals.
    for (int i = 0; i < Tile::kStages; ++i) {
      begin_step({-1});
      i <= Tile::kLag ? end_step() : void(++staged_);
    }
  }

 private:
  // Returns the block's next job number in thread 0, fetched while the last tap is being copied.
  __device__ unsigned stage_job(int job) {
    const Split& split = problem_.split;
    const Sizes& sizes = problem_.sizes;
    const unsigned part = job / split.patches;
    const auto [sample, run, tile] = split.patch(job % split.patches);
    const T* features = problem_.features.data +
                        int64_t{sample} * problem_.features.count * problem_.features.width;
    const unsigned first_tile =
        sample / sizes.samples_per_weight * problem_.routes.taps * sizes.tiles + tile;
    JobWalk walk(problem_.routes.of_sample(sample), split, run, part);
    unsigned ticket = problem_.jobs;
    bool with_source[2] = {};
    Visit visit = walk.next();
    do {
      const Visit next = walk.next();
      if (next.tap < 0 && threadIdx.x == 0 && problem_.tickets) {
        ticket = atomicInc(problem_.tickets, UINT_MAX);
      }
      if (visit.tap < 0) {  // a run with no taps still has its zeros to store
        if (!problem_.partials) begin_step({job, 0, 0, true}), report_fed(with_source), end_step();
        break;
      }
      uint8_t slabs = 0;
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        slabs |= (visit.groups >> 2 * slab & 3 ? 1 : 0) << slab;
      }
      const Words* weights = problem_.packed + (uint64_t{first_tile} + visit.tap * sizes.tiles) *
                                                   sizes.steps * Tile::Packing::kStepWeights;
      for (int first = 0; first < sizes.in_channels; first += Slab::kChannels) {
        const int left = sizes.in_channels - first;
        const uint8_t slices = ceil_div(min(left, Slab::kChannels), wgmma::kDepth);
        const bool ends_job = next.tap < 0 && left <= Slab::kChannels;
        auto& stage = begin_step({job, slabs, slices, ends_job});
        copy_weights(stage, weights, slices);
        gather(stage, visit, slabs, features, first);
        weights += Tile::Packing::kStepWeights;
#pragma unroll
        for (int i = 0; i < 2; ++i)
          with_source[i] |= in_range(visit.sources[i], problem_.features.count);
        if (ends_job) report_fed(with_source);
        end_step();
      }
      visit = next;
    } while (visit.tap >= 0);
    return ticket;
  }

  __device__ typename Tile::Stage& begin_step(Step step) {
    const int stage = staged_ % Tile::kStages;
    if (staged_ >= Tile::kStages) ptx::await_barrier(Tile::kEmptied + stage, Tile::kThreads);
    if (threadIdx.x == 0) shared_.steps[stage] = step;
    return shared_.stages[stage];
  }

  // Hands over the stage that was begun kLag steps ago, whose copies have had time to land.
  __device__ void end_step() {
    ptx::commit_copies();
    ptx::await_copies<Tile::kLag>();
    wgmma::publish_writes();
    if (staged_ >= Tile::kLag) {
      ptx::reach_barrier(Tile::kFilled + (staged_ - Tile::kLag) % Tile::kStages, Tile::kThreads);
    }
    ++staged_;
  }

  __device__ void report_fed(const bool (&with_source)[2]) {
    const uint32_t low = __ballot_sync(kFullMask, with_source[0]),
                   high = __ballot_sync(kFullMask, with_source[1]);
    if (const int slab = lane_id(); slab < Tile::kSlabs) {
      shared_.with_source[staged_ % Tile::kStages][slab][threadIdx.x / kWarpSize] =
          (slab < 2 ? low : high) >> slab % 2 * kWarpPlaces;
    }
  }

  __device__ void copy_weights(typename Tile::Stage& stage, const Words* from, int slices) {
    const int thread = wgmma::fresh_thread(), left = 2 * slices * Tile::kColumns - thread;
    Words* to = stage.weights[0] + thread;
    from += thread;
#pragma unroll
    for (int i = 0; i < Tile::Packing::kStepWeights; i += wgmma::kThreads) {
      if (i < left) ptx::copy16(to + i, from + i);
    }
  }

  // Eight lanes copy a row together. Places with no source get zeros.
  __device__ void gather(typename Tile::Stage& stage, const Visit& visit, uint32_t slabs,
                         const T* features, int first_channel) {
    const unsigned thread = wgmma::fresh_thread();
    const int vector = thread % Slab::kVectors, channel = first_channel + vector * kPerVector<T>;
    const int count = channel < problem_.features.width ? problem_.features.count : 0;
    const char* from = reinterpret_cast<const char*>(features + channel);
    const uint32_t pitch = problem_.features.width * sizeof(T);
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      if (!(slabs >> slab & 1)) continue;
#pragma unroll
      for (int i = 0; i < kWarpPlaces; i += kWarpSize / Slab::kVectors) {
        const int place = i + thread % kWarpSize / Slab::kVectors;
        const uint32_t source =
            __shfl_sync(kFullMask, visit.sources[slab / 2], slab % 2 * kWarpPlaces + place);
        ptx::copy16(&stage.slabs[slab].at(thread / kWarpSize * kWarpPlaces + place, vector),
                    from + uint64_t{source} * pitch, in_range(source, count));
      }
    }
  }

  typename Tile::Shared& shared_;
  const Problem<T>& problem_;
  unsigned staged_ = 0;
};

// Starts moving a later job's part of the map to L2, so that its producer will not wait for memory.
// Each of the consumers' warps takes a group.
template <typename T>
__device__ void prefetch_job(const Problem<T>& problem, unsigned job) {
  const int own = (wgmma::fresh_thread() - wgmma::kThreads) / kWarpSize * kGroupRows;
  if (job >= problem.jobs || own >= problem.split.places) return;
  const auto [sample, run, tile] = problem.split.patch(job % problem.split.patches);
  const Route route = problem.routes.of_sample(sample);
  const int place = run * problem.split.places + own;
  if (!in_range(place, route.rows)) return;
  prefetch(route.order + place);
  for (int word = 0; word < mask_words(route.taps); ++word) {
    if (route.used_taps(place / kGroupRows, word) >> lane_id() & 1) {
      prefetch(route.sources(word * kMaskBits + lane_id()) + place);
    }
  }
}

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
template <int kSlices, typename Sums, int kColumns>
__device__ __forceinline__ void multiply(Sums& sums, const Slab& slab,
                                         const Words (*weights)[kColumns], int first_column,
                                         int slices) {
  if constexpr (kSlices > 1) {
    if (slices < kSlices) return multiply<kSlices - 1>(sums, slab, weights, first_column, slices);
  }
  sums.begin();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    sums.add(wgmma::along_rows(slab, slice), wgmma::along_rows(weights, slice, first_column));
  }
  sums.commit();
  sums.await();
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
  for (int stage = 0;;) {
    typename Tile::Sums sums[Tile::kOwnSlabs];
    Step step;
    uint32_t with_source = 0;
    do {
      ptx::await_barrier(Tile::kFilled + stage, Tile::kThreads);
      step = shared.steps[stage];
      if (step.job < 0) return;
#pragma unroll
      for (int i = 0; i < Tile::kOwnSlabs; ++i) {
        if (!(step.slabs >> (first_slab + i) & 1)) continue;
        multiply<Slab::kChannels / wgmma::kDepth>(
            sums[i], shared.stages[stage].slabs[first_slab + i], shared.stages[stage].weights,
            first_column, step.slices);
      }
      if (step.ends_job) {
#pragma unroll
        for (int i = 0; i < 2 * Tile::kOwnSlabs; ++i) {
          const int row = Tile::Sums::row(i % 2, wgmma::fresh_thread());
          with_source |= (shared.with_source[stage][first_slab + i / 2][row / kWarpPlaces] >>
                              row % kWarpPlaces &
                          1)
                         << i;
        }
      }
      ptx::reach_barrier(Tile::kEmptied + stage, Tile::kThreads);
      stage = stage + 1 < Tile::kStages ? stage + 1 : 0;
    } while (!step.ends_job);
    store_job<Tile>(sums, problem, step.job, first_slab, first_column, with_source);
    // A wide tile needs no prefetch: its taps take long enough to hide a read from memory.
    if constexpr (!Tile::kIsWide) prefetch_job(problem, step.job + 2 * gridDim.x);
  }
}

template <typename Tile, typename T = typename Tile::T>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    convolve_on_hopper(const __grid_constant__ Problem<T> problem) {
  // Each thread starts with 168 registers. The consumers take what the producer can spare.
  constexpr int kKept = Tile::kColumns == 256 ? 56 : 72;
  constexpr bool kTradesRegisters = Tile::kOwnSlabs * Tile::kOwnColumns >= 224;
  auto& shared = wgmma::aligned_shared<typename Tile::Shared>();
  const int warpgroup = __shfl_sync(kFullMask, threadIdx.x / wgmma::kThreads, 0);
  if (warpgroup == 0) {
    if constexpr (kTradesRegisters) wgmma::release_registers<kKept>();
    Producer<Tile>(shared, problem).run();
    let_next_kernel_start();
  } else {
    if constexpr (kTradesRegisters) wgmma::claim_registers<(3 * 168 - kKept) / 2>();
    consume<Tile>(shared, problem, warpgroup - 1);
  }
}

template <typename Tile, typename T = typename Tile::T>
void run_jobs(Call& call) {
  const Tensor out = call.output("out");
  const Sizes sizes = sizes_of<typename Tile::Packing>(call);
  Split split(call, Tile::kPlaces, Tile::kColumns);
  if (split.patches < kPlannedMultiprocessors) {
    split.divide(std::max(2u, kPlannedMultiprocessors / split.patches), sizes.steps);
  }
  const unsigned jobs = split.patches * split.parts,
                 blocks = std::min<unsigned>(jobs, multiprocessors());
  unsigned* tickets = call.workspace.take<unsigned>(1);
  if (jobs > blocks) fill_bytes(tickets, 0, sizeof *tickets, call.stream);
  float* partials =
      split.parts > 1 ? call.workspace.take<float>(split.offset(split.patches, 0)) : nullptr;
  const Rows<T> features = whole_vector_rows<T>(call, call.input("features"));
  const Problem<T> problem = {features,
                              packed_weight<typename Tile::Packing>(call, sizes),
                              Route(call),
                              sizes,
                              split,
                              jobs,
                              jobs > blocks ? tickets : nullptr,
                              out.as<T>(),
                              aligned({out}) && sizes.out_channels % Tile::kStored == 0,
                              partials};
  launch(convolve_on_hopper<Tile>,
         overlapping({blocks, Tile::kThreads, wgmma::kSharedBytes<typename Tile::Shared>}),
         call.stream, problem);
  if (partials) add_parts(call, partials, split);
}

// Runs the narrowest tile that has so many columns.
template <typename T, int kColumns = 48>
void run_tile(Call& call, int64_t columns) {
  if constexpr (kColumns < 256) {
    if (columns > kColumns)
      return run_tile<T, kColumns + (kColumns < 128 ? 16 : 32)>(call, columns);
  }
  run_jobs<Hopper<T, kColumns>>(call);
}

}  // namespace

bool try_wgmma_conv(Call& call) {
  const Tensor weight = call.input("weight");
  const int64_t inputs = weight.dim(-2), outputs = weight.dim(-1);
  if (inputs <= 32 || outputs <= 32 || !aligned({call.input("features")})) return false;
  return wgmma::run_on_hopper(call, weight.dtype, [&](auto tag) {
    run_tile<typename decltype(tag)::type>(call, ceil_div(outputs, ceil_div(outputs, 256)));
  });
}

}  // namespace jax_ext::sparse
