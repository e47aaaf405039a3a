// The end of a pass over a member's rows: take the proposed parameters or ask for a more careful
// pass, record the likelihood, and decide whether to stop.
//
// Reference: mixture._reference.maximisation, which is always careful.

#pragma once

#include "mixture/records.cuh"

// Of all components, in the member's weight unit. The flags are those of a Report.
struct Summary {
  double log_likelihood, weight, shift;
  bool singular, cancels, amplifies;

  __device__ bool sound(bool tolerant) const {
    return isfinite(log_likelihood) && !singular && (tolerant || !cancels);
  }
};

// Float64 has digits to lose, and the clusters of a start need few.
__device__ inline bool tolerates_cancellation(const Member& member, const IterationRule& rule) {
  return member.path >= kExact || rule.mode != kSoft;
}

// One thread calls this, once no other reads `member`. `history` may be null.
__device__ inline void conclude(Member& member, const Summary& all, const IterationRule& rule,
                                double* history) {
  const Member before = member;
  const bool careful = before.path >= kExact;
  if (!all.sound(tolerates_cancellation(before, rule))) {
    member.path = careful ? kDone : kExact;
    if (careful) member.stop = kFailed;
    // A second setback is taken for a habit, which would waste a pass in every iteration.
    if (member.setbacks++ > 0) member.least = max(before.least, Index(kPlain));
    return;
  }
  const double total = member.log_likelihood = all.log_likelihood * before.weight_unit;
  if (history) history[before.n_iter] = total;
  if (before.stop != kRunning) {
    member.path = kDone;
    return;
  }
  const bool converged =
      fabs(total - before.log_likelihood) < rule.tol * all.weight * before.weight_unit;
  member.n_iter = before.n_iter + 1;
  member.stop = converged ? kConverged : before.n_iter + 1 >= rule.max_iter ? kMaxIter : kRunning;
  member.path = max(before.least, Index(all.amplifies ? kExact : kSplit));
}
