// The handlers' paths that use atomics in place of a sort, for data of at most 32 bits.
#pragma once

#include "common/runs.cuh"

namespace jax_ext::scatter {

void rank_atomically(Call& call, Gate gate);  // segment_extremum
void add_exponentials(Call& call);            // segment_exponentials
void add_exponentials_below_peaks(Call& call, Gate gate);

// The runs for the call's strategy. For "presorted", `fallback` does the work instead if the
// device finds the ids out of order.
inline Runs runs_or_fallback(Call& call, void (*fallback)(Call&, Gate)) {
  if (call.text("strategy") != "presorted") return find_runs(call);
  const Runs runs = runs_if_sorted(call);
  fallback(call, {runs.gate.flag, true});
  return runs;
}

}  // namespace jax_ext::scatter
