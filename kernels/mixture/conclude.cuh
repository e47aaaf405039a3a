// The end of a pass over a member's rows: take the proposed parameters or ask for a more careful
// pass, record the likelihood, and decide whether to stop.
//
// Reference: mixture._reference.maximisation, which is always careful.

#pragma once

#include "mixture/update.cuh"

// On split operands a row's share of a component is lost below 2^-40, so a component needs this
// much weight for each row of the data.
constexpr double kLeastSplitShare = 3e-8;

struct Summary {
  double log_likelihood, weight, shift;
  bool singular, cancels, amplifies;
};

// Every lane gets the same. The reports count only if `updated`.
__device__ inline Summary summarise(const Member& member, const Mixture& proposed,
                                    const double* sums, const Report* reports, bool updated) {
  Summary all = {};
  const double least_count = member.route == kSplit ? kLeastSplitShare * member.n_rows : 0;
  const bool few = proposed.n_components <= kFewComponents;
  for (int k = few ? 0 : lane_index(); k < proposed.n_components; k += few ? 1 : kWarpSize) {
    const double count = sums[k * proposed.sums_width() + 1];
    all.log_likelihood += sums[k * proposed.sums_width()];
    all.weight += count;
    if (!updated) continue;
    const Report report = reports[proposed.tied() ? 0 : k];
    all.shift += count > 0 ? count * (proposed.log_weight(k) + report.log_peak) : 0;
    all.singular |= !isfinite(report.log_peak);
    all.cancels |= report.cancels || (count > kEmptyCount && count < least_count);
    all.amplifies |= report.amplifies;
  }
  if (!few) {
    all = {warp_reduce(all.log_likelihood, Sum()), warp_reduce(all.weight, Sum()),
           warp_reduce(all.shift, Sum()),          team_any<kWarpSize>(all.singular),
           team_any<kWarpSize>(all.cancels),       team_any<kWarpSize>(all.amplifies)};
  }
  all.shift /= all.weight;
  all.log_likelihood *= member.weight_unit;
  all.weight *= member.weight_unit;
  return all;
}

__device__ inline void accept(const Mixture& current, const Mixture& proposed,
                              const Report* reports, double shift, bool means_only) {
  const Index first = means_only ? current.n_components : 0;
  const Index last = (means_only ? current.covariance(0) : &current.offset(0)) - current.values;
  const double* __restrict__ source = proposed.values;
  double* __restrict__ target = current.values;
#pragma unroll 4
  for (Index i = first + threadIdx.x; i < last; i += blockDim.x) target[i] = source[i];
  if (means_only) return;
  for (Index k = threadIdx.x; k < current.n_components; k += blockDim.x) {
    current.offset(k) = proposed.log_weight(k) + reports[current.tied() ? 0 : k].log_peak - shift;
  }
  if (threadIdx.x == 0) current.shift() = shift;
}

// The whole block calls this, after a barrier; thread 0 updates `member` after another. `history`
// may be null. Returns whether the parameters changed.
__device__ inline bool conclude(Member& member, const Mixture& current, const Mixture& proposed,
                                const double* sums, const Report* reports, const Rule& rule,
                                double* history) {
  const bool running = member.stop == kRunning, careful = member.route >= kExact;
  const bool means_only = rule.mode == kLloyd;
  const Summary all = summarise(member, proposed, sums, reports, running && !means_only);
  const bool sound = isfinite(all.log_likelihood) && !all.singular && (careful || !all.cancels);
  if (sound && running) accept(current, proposed, reports, all.shift, means_only);
  __syncthreads();
  if (threadIdx.x > 0) return sound && running;

  if (!sound) {
    member.route = careful ? kDone : kExact;
    if (careful) member.stop = kFailed;
    // A second setback is taken for a habit, which would waste a pass in every iteration.
    if (member.setbacks++ > 0) member.least = max(member.least, Index(kPlain));
    return false;
  }
  const bool converged = fabs(all.log_likelihood - member.log_likelihood) < rule.tol * all.weight;
  const Index n_iter = member.n_iter, least = member.least;
  if (history) history[n_iter] = all.log_likelihood;
  member.log_likelihood = all.log_likelihood;
  if (!running) {
    member.route = kDone;
    return false;
  }
  member.n_iter = n_iter + 1;
  member.stop = converged ? kConverged : n_iter + 1 >= rule.max_iter ? kMaxIter : kRunning;
  if (!means_only) member.route = max(least, Index(all.amplifies ? kExact : kSplit));
  return true;
}
