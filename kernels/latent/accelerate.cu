// Follows a pass and an M-step from a trial point: judges that point, and puts the next in its
// place. It works in place on the sums.
//
// Launch: a block for each of the pass's points. Reference: _fitting.acceleration.accelerate, on
// _latent.surface.

#include "fitting/acceleration.cuh"
#include "latent/charts.cuh"

enum Stop : Index {
#include "gpustats._fitting.stopping:Stop"
};

__device__ void copy(const double* source, double* target, Index size) {
  for_entries(size, 1, [&](Index at, Index) { target[at] = source[at]; });
}

template <bool Constrained>
__global__ void __launch_bounds__(256)
    accelerate(double* trials,                    // (points, size)
               double* all_sums,                  // (points, n_sums), at the trial points
               const double* __restrict__ nexts,  // (points, size), where the M-step has led
               const Index* __restrict__ slots,   // (points,): the run of each
               unsigned char* going,              // (points,)
               double* scratch,                   // (points, n_scratch)
               double* history,                   // (runs, history_width)
               double* anchors,                   // (runs, n_sums), at the points reached
               Climb* climbs, double* vectors, double* points_reached, double* points_following,
               const Term* __restrict__ terms, Index n_terms, Index size, Index n_sums,
               Index n_scratch, Index n_directions, Index history_width, Index most_passes,
               double slack_share) {
  const Index point = blockIdx.x, slot = slots[point];
  Climber run(climbs[slot], vectors, slot, n_directions);
  if (run.stop != kInterrupted) return;
  double *trial = trials + point * size, *sums = all_sums + point * n_sums;
  double *reached = points_reached + slot * size, *following = points_following + slot * size;
  double *anchor = anchors + slot * n_sums, *room = scratch + point * n_scratch;
  const double* next = nexts + point * size;

  if (threadIdx.x == 0) run.found_direction[0] = run.found_information[0] = 0;
#pragma unroll 1
  for (const Term* term = terms; term < terms + n_terms; ++term) {
    if (term->form == Form::kElliptical) {
      EllipticalChart<Constrained>{{*term, trial, sums}, room}.find_step(run.found_direction,
                                                                         run.found_information);
    } else {
      UnitChart{*term, trial, sums}.find_step(next, run.found_direction, run.found_information);
    }
  }
  const double value = isfinite(sums[0]) ? sums[0] : not_a_number<double>();
  if (run.judge(value, slack_share * (run.weight + fabs(value)))) {
    copy(trial, reached, size);
    copy(next, following, size);
    copy(sums, anchor, n_sums);
  }

  const bool converged = run.aim();
  if (isnan(run.value) || converged || run.n_passes >= most_passes) {
    run.stop = isnan(run.value) ? kFailed : converged ? kConverged : kMaxIter;
  } else {
    run.propose();
    const bool is_whole = run.plain && run.share == 1;
    copy(is_whole ? following : reached, trial, size);
#pragma unroll 1
    for (const Term* term = terms; term < terms + n_terms && !is_whole; ++term) {
      if (term->form == Form::kElliptical) {
        EllipticalChart<Constrained>{{*term, trial, anchor}, room}.go(run.move, run.information);
      } else {
        UnitChart{*term, trial, anchor}.go(run.move, run.information);
      }
    }
  }
  if (threadIdx.x > 0) return;
  history[slot * history_width + run.n_passes - 1] = run.value;
  climbs[slot] = run, going[point] = run.stop == kInterrupted;
}
