// EM accelerated by L-BFGS, for one run. _fitting/acceleration.py describes the method.
//
// A block does it, whatever its size. Every thread has the same copy of the scalars, and alone
// reads and writes its own entries of the vectors.
// Reference: _fitting.acceleration.accelerate.

#pragma once

#include "common/block.cuh"
#include "gpustats._fitting.acceleration:MEMORY"
#include "gpustats._fitting.acceleration:SHORTEST"
#include "gpustats._fitting.acceleration:STRETCH"

struct Climb {
#include "gpustats._fitting.acceleration:CLIMB"
};

struct Climber : Climb {
  Index n;                                      // coordinates
  double *direction, *information;              // EM's, at the point reached
  double *found_direction, *found_information;  // at the trial point, from the family
  double *move, *steps, *changes;
  double *reciprocals, *gains;  // 1 / curvature for each pair, or 0 if it is of no use

  __device__ Climber(const Climb& climb, double* vectors, Index slot, Index n)
      : Climb(climb),
        n(n),
        direction(vectors + slot * ((5 + 2 * kMemory) * n + kMemory + kStretch)),
        information(direction + n),
        found_direction(information + n),
        found_information(found_direction + n),
        move(found_information + n),
        steps(move + n),
        changes(steps + kMemory * n),
        reciprocals(changes + kMemory * n),
        gains(reciprocals + kMemory) {}

  // Takes in the pass at the trial point, and returns whether the run has moved there.
  __device__ bool judge(double found_value, double slack) {
    if (plain && threadIdx.x == 0) {
      for (int slot = 0; slot < kMemory; ++slot) reciprocals[slot] = 0;
    }
    ratio = plain ? 1 : ratio;
    const bool taken = n_passes == 0 || weigh_step(found_value - value, slack);
    if (taken) {
      value = found_value;
      each([&](Index i) {
        direction[i] = found_direction[i], information[i] = found_information[i];
      });
    }
    ++n_passes;
    __syncthreads();
    return taken;
  }

  // Leaves the estimate of the inverse Hessian times the gradient in `move`, and returns whether
  // the run has converged.
  __device__ bool aim() {
    const int kept = int(min(n_passes - 1, Index(memory())));
    double amounts[kMemory];
    each([&](Index i) { move[i] = gradient(i); });
#pragma unroll 1
    for (int age = 0; age < kept; ++age) {
      const Index slot = slot_of(age);
      amounts[age] = along(slot, steps);
      turn(slot, changes, -amounts[age]);
    }
    each([&](Index i) { move[i] *= ratio; });
#pragma unroll 1
    for (int age = kept - 1; age >= 0; --age) {
      const Index slot = slot_of(age);
      turn(slot, steps, amounts[age] - along(slot, changes));
    }
    const double bent = sum([&](Index i) { return gradient(i) * move[i]; });
    return has_converged(max(bent, sum([&](Index i) { return square(gradient(i)); })) / 2);
  }

  // Turns the aim into the next move, or else sets `plain`. No coordinate moves by more than 1,
  // and those that few rows inform do not hold the rest back.
  __device__ void propose() {
    each([&](Index i) { move[i] = information[i] > 0 ? move[i] / sqrt(information[i]) : 0; });
    plain = largest(direction) > 0.5 || length < kShortest || n_passes == 1;
    const double longest = largest(move);
    length = plain ? 1 : min(length, 1 / longest);
    const auto clipped = [](double value) { return min(max(value, -1.0), 1.0); };
    each([&](Index i) {
      move[i] = plain ? share * clipped(direction[i]) : clipped(length * move[i]);
    });
    __syncthreads();
  }

 private:
  template <typename Visit>
  __device__ void each(Visit visit) const {
#pragma unroll 1
    for (Index i = threadIdx.x; i < n; i += blockDim.x) visit(i);
  }

  template <typename Term>
  __device__ double sum(Term term) const {
    double total = 0;
    each([&](Index i) { total += term(i); });
    return block_reduce(total, Sum());
  }

  __device__ double largest(const double* values) const {
    double most = 1e-300;
    each([&](Index i) { most = information[i] > row ? max(most, fabs(values[i])) : most; });
    return block_reduce(most, Max());
  }

  __device__ double gradient(Index i) const { return sqrt(information[i]) * direction[i]; }
  __device__ int memory() const { return int(min(Index(kMemory), 2 * n)); }
  __device__ Index slot_of(int age) const { return unsigned(n_passes - 2 - age) % memory(); }

  __device__ double along(Index slot, const double* pairs) const {
    if (reciprocals[slot] == 0) return 0;
    return reciprocals[slot] * sum([&](Index i) { return pairs[slot * n + i] * move[i]; });
  }

  __device__ void turn(Index slot, const double* pairs, double amount) const {
    if (reciprocals[slot] != 0) each([&](Index i) { move[i] += amount * pairs[slot * n + i]; });
  }

  // Remembers the step, and returns whether it is taken. Within `slack`, the slopes at its ends
  // measure its gain better than the values do.
  __device__ bool weigh_step(double gain, double slack) {
    __shared__ Vector<double, 4> scratch[kMaxWarps];
    const Index slot = slot_of(-1);
    Vector<double, 4> totals = {};
    each([&](Index i) {
      const double slope = sqrt(found_information[i]) * found_direction[i];
      const double step = steps[slot * n + i] = sqrt(information[i]) * move[i];
      const double change = changes[slot * n + i] = gradient(i) - slope;
      totals[0] += step * change, totals[1] += square(change), totals[2] += square(step);
      totals[3] += step * (gradient(i) + slope) / 2;
    });
    block_reduce(totals, Sum(), scratch);
    const double curvature = totals[0];
    const bool has_lost = may_lose && !(gain >= -slack);
    gain = fabs(gain) <= slack ? totals[3] : gain;
    const bool taken = (plain || gain > 0) && !has_lost;
    const bool curved = curvature > 1e-8 * sqrt(totals[1] * totals[2]);
    share = taken ? 1 : plain ? share / 4 : share;
    if (curved) ratio = min(max(curvature / totals[1], 1.0), 1e3);
    length = !taken ? length / 4 : curved ? min(4 * length, 1.0) : 4 * length;
    if (threadIdx.x == 0) {
      reciprocals[slot] = curved ? 1 / curvature : 0;
      gains[(n_passes - 1) % kStretch] = taken ? gain : 0;
    }
    return taken;
  }

  __device__ bool has_converged(double predicted) {
    const bool was_calm = calm;
    calm = predicted < step;
    if (was_calm && calm) return true;
    if (n_passes <= kStretch || !(predicted < promise / 50)) return false;
    double gained = 0;
    for (int i = 0; i < kStretch; ++i) gained += gains[i];
    return gained < stretch;
  }
};
