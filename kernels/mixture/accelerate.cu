// Follows a pass of EM from a trial point: judges that point, and puts the next in its place.
//
// Launch: a block per member. Reference: _fitting.acceleration.accelerate, on mixture._surface.

#include "fitting/acceleration.cuh"
#include "mixture/coordinates.cuh"
#include "mixture/frame.cuh"

__device__ void copy(const Mixture& source, const Mixture& target) {
  for (Index i = threadIdx.x; i < source.size(); i += blockDim.x) {
    target.values[i] = source.values[i];
  }
  __syncthreads();
}

// The fastest precision path that can be trusted with a new mixture, whose frame it renews.
__device__ Index path_for(const Mixture& mixture, Index least) {
  if (least >= (mixture.diagonal ? kPlain : kExact)) return least;
  if (mixture.diagonal) {
    standardise(mixture, [&](Index k) { return exp(mixture.log_weight(k)); });
    return out_of_reach(mixture) ? kPlain : kSplit;
  }
  bool amplifies = false;
  for (Index at = threadIdx.x; at < mixture.n_matrices() * mixture.n_dims; at += blockDim.x) {
    amplifies |= mixture.amplifies(at / mixture.n_dims, at % mixture.n_dims);
  }
  return __syncthreads_or(amplifies) ? kExact : least;
}

__global__ void __launch_bounds__(512)
    accelerate(Member* members, double* parameters,   // (slots, size), where the pass has led
               const double* __restrict__ variances,  // (slots, D) or null
               double* history,                       // (slots, history_width)
               Climb* climbs, double* vectors,        // (slots,), and (slots, those of a Climber)
               double* points_reached, double* points_following, double* points_tried,
               Index history_width, Index n_coordinates, ParameterLayout layout,
               IterationRule rule) {
  Member member = members[blockIdx.x];
  const Index slot = member.slot;
  Climber run(climbs[slot], vectors, slot, n_coordinates);
  // A pass that could not be trusted is made again first.
  if (run.stop != kInterrupted || (member.n_iter == run.n_passes && member.stop != kFailed)) return;
  const Mixture current(layout, parameters, slot), reached(layout, points_reached, slot);
  const Mixture following(layout, points_following, slot), tried(layout, points_tried, slot);

  const Coordinates about = {tried};
  about.find_step(current, run.weight, run.found_direction, run.found_information);
  const double value = member.stop == kFailed ? not_a_number<double>() : member.log_likelihood;
  const double* units = variances ? variances + slot * layout.n_dims : nullptr;
  const double floored = rule.reg_covar * about.on_the_floor(units, run.found_information);
  if (run.judge(value, run.rounding + 1e-14 * fabs(value) + floored)) {
    copy(tried, reached);
    copy(current, following);
  }

  const bool converged = run.aim();
  member.n_iter = run.n_passes;
  if (isnan(run.value) || converged || run.n_passes >= rule.max_iter) {
    run.stop = member.stop = isnan(run.value) ? kFailed : converged ? kConverged : kMaxIter;
    member.path = kDone;
  } else {
    run.propose();
    run.plain ? copy(following, current) : Coordinates{reached}.go(run.move, current);
    member.stop = kRunning, member.path = path_for(current, member.least);
    copy(current, tried);
  }
  if (threadIdx.x > 0) return;
  history[slot * history_width + run.n_passes - 1] = run.value;
  climbs[slot] = run, members[blockIdx.x] = member;
}
