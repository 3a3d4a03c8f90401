// The row of each extremum, and sums of exponentials, each in one pass of atomics.
#include "scatter/narrow.h"

#include <cfloat>

#include "scatter/extrema.cuh"
#include "scatter/terms.cuh"

namespace jax_ext::scatter {
namespace {

// A rank is 64 bits: the value as an order-preserving integer, above the complement of its row. So
// the highest rank is that of the first row to hold the extremum. No row has rank 0.
using Rank = unsigned long long;

struct RankOf {
  Values values;
  bool smallest;

  __device__ Vec<Rank, 1> operator()(uint32_t bits, uint32_t row, int64_t) const {
    constexpr uint32_t kSign = 1u << 31;
    uint32_t place = reverse_if(smallest, bits) ^ kSign;
    if (values.dtype != DType::kI32) {
      const float value = reverse_if(smallest, values.number(bits));
      const uint32_t word = __float_as_uint(value);
      place = value != value ? ~0u : value < 0 ? ~word : word | kSign;  // -0 ties with 0
    }
    return {Rank{place} << 32 | ~row};
  }
};

// The current rank is read first. Most ranks are lower than it, and need no atomic.
struct HighestRank {
  using Value = Rank;
  Rank identity = 0;

  __device__ Rank combine(Rank a, Rank b) const { return max(a, b); }
  __device__ void update(Rank* to, Rank rank) const {
    update(to, {rank}, *static_cast<volatile Rank*>(to));
  }
  template <int V>
  __device__ Rank peek(const Rank* to) const {
    return __ldcg(to);
  }
  __device__ void update(Rank* to, const Vec<Rank, 1>& rank, Rank seen) const {
    if (rank[0] > seen) atomicMax(to, rank[0]);
  }
};

struct ReadRanks {
  const Rank* ranks;
  Values values;
  Ids ids;
  int64_t width;
  uint32_t worst;  // the bits of an empty segment's extremum
  void* best;      // may be null
  int32_t* arg;

  __device__ void operator()(int64_t i) const {
    const int row = ~static_cast<uint32_t>(ranks[i]);
    arg[i] = row < 0 ? -1 : row - ids.element_of(row) * ids.rows_each;
    if (!best) return;
    const uint32_t bits = row < 0 ? worst : values.bits(row * width + i % width);
    if (values.halves) {
      static_cast<uint16_t*>(best)[i] = bits;
    } else {
      static_cast<uint32_t*>(best)[i] = bits;
    }
  }
};

uint32_t worst_bits(DType dtype, bool smallest) {
  if (dtype == DType::kI32) return smallest ? INT_MAX : INT_MIN;
  const uint32_t infinity = dtype == DType::kF16    ? 0x7c00
                            : dtype == DType::kBF16 ? 0x7f80
                                                    : 0x7f800000;
  return smallest ? infinity : infinity | (dtype == DType::kF32 ? 1u << 31 : 1u << 15);
}

// Unshifted exponentials need no pass to find the maxima, and are accurate as long as each
// segment's total is in this range. A finite value adds at least FLT_MIN, so that underflow is not
// mistaken for an empty segment.
constexpr float kLeastTotal = 1e-20f, kMostTotal = 1e30f;

struct Exponential {
  Values values;
  const float* peaks;  // null for plain exponentials

  __device__ Vec<float, 1> operator()(uint32_t bits, uint32_t, int64_t in_table) const {
    const float value = values.number(bits);
    const float term = expf(peaks ? value - peaks[in_table] : value);
    return {term < FLT_MIN && value >= -FLT_MAX ? FLT_MIN : term};
  }
};

// Any number near the logarithm of the total serves as the peak.
struct SettleTotals {
  float *peaks, *totals;
  int* out_of_range;

  __device__ void operator()(int64_t i) const {
    const float total = totals[i];
    const bool in_range = total >= kLeastTotal && total <= kMostTotal;
    const float peak = in_range ? logf(total) : -FLT_MAX;
    peaks[i] = peak;
    if (in_range) totals[i] = total / expf(peak);
    if (!in_range && total != 0) *out_of_range = 1;
  }
};

struct ClearTotals {
  float *peaks, *totals;
  __device__ void operator()(int64_t i) const { peaks[i] = -FLT_MAX, totals[i] = 0; }
};

struct FiniteValue {
  Values values;
  __device__ Vec<float, 1> operator()(uint32_t bits, uint32_t, int64_t) const {
    return {fminf(fmaxf(values.number(bits), -FLT_MAX), FLT_MAX)};
  }
};

struct ClearWithFlag {
  float* totals;
  int* flag;
  __device__ void operator()(int64_t i) const {
    totals[i] = 0;
    if (i == 0) *flag = 0;
  }
};

}  // namespace

void rank_atomically(Call& call, Gate gate) {
  const Ids ids = read_ids(call);
  const Tensor data = call.input("data"), arg = call.output("arg");
  require(bool(arg), "ranks are for finding the row of an extremum");
  const Values values(data);
  const bool smallest = call.flag("smallest");
  Rank* ranks = call.workspace.take<Rank>(arg.size());
  for_each_result(call, arg.size(), SetTo<Rank>{ranks, 0}, gate);
  reduce_terms<1>(call, ranks, HighestRank{}, RankOf{values, smallest}, gate);
  const ReadRanks read{ranks,
                       values,
                       ids,
                       data.size() / ids.rows,
                       worst_bits(data.dtype, smallest),
                       call.output("best").data,
                       arg.as<int32_t>()};
  for_each_result(call, arg.size(), read, gate);
}

void add_exponentials_below_peaks(Call& call, Gate gate) {
  const Values values(call.input("data"));
  float *peaks = call.output("peak").as<float>(), *totals = call.output("total").as<float>();
  for_each_result(call, call.output("peak").size(), ClearTotals{peaks, totals}, gate);
  reduce_terms<1>(call, peaks, AtomicExtremum<float>{-FLT_MAX, false}, FiniteValue{values}, gate);
  reduce_terms<1>(call, totals, AtomicAdd<float>{}, Exponential{values, peaks}, gate);
}

void add_exponentials(Call& call) {
  const int64_t count = call.output("peak").size();
  float *peaks = call.output("peak").as<float>(), *totals = call.output("total").as<float>();
  int* out_of_range = call.workspace.take<int>(1);
  for_each_result(call, count, ClearWithFlag{totals, out_of_range});
  reduce_terms<1>(call, totals, AtomicAdd<float>{},
                  Exponential{Values(call.input("data")), nullptr});
  for_each_result(call, count, SettleTotals{peaks, totals, out_of_range});
  add_exponentials_below_peaks(call, {out_of_range, true});
}

}  // namespace jax_ext::scatter
