// The weighted particles of one block, Own to a thread, in registers.

#pragma once

#include "common/block.cuh"
#include "smc/model.cuh"

// A thread's particles are first, first + stride, ... Any past the filter's last are copies of that
// one with no weight, so a model meets no state that the filter does not hold.
template <typename Real, int D, int Own, int MaxWarps>
struct Cloud {
  using State = Vector<Real, D>;
  int first, stride, n_particles;
  State states[Own];
  Real log_weights[Own];

  // What `weigh` leaves: the weights over the largest of them, and their sums.
  Real weights[Own];
  Real peak, total, squares, inverse_total;
  State mean;
  Real own_mean;  // lane d has dimension d's

  __device__ int place(int u) const { return first + u * stride; }
  __device__ bool holds(int u) const { return place(u) < n_particles; }
  __device__ int particle(int u) const { return min(place(u), n_particles - 1); }

  __device__ void weigh_equally() {
    const Real equal = -log(Real(n_particles));
#pragma unroll
    for (int u = 0; u < Own; ++u) log_weights[u] = holds(u) ? equal : -infinity<Real>();
  }

  // Calls visit(state, log weight, particle) for each. Registers cannot be indexed, so the
  // particles rotate through the first, and the loop may stay rolled.
  template <int Unroll, typename Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll Unroll
    for (int u = 0; u < Own; ++u) {
      State state = states[0];
      Real log_weight = log_weights[0];
      visit(state, log_weight, unsigned(particle(u)));
#pragma unroll
      for (int v = 1; v < Own; ++v) {
        states[v - 1] = states[v];
        log_weights[v - 1] = log_weights[v];
      }
      states[Own - 1] = state;
      log_weights[Own - 1] = log_weight;
    }
  }

  template <typename Model, typename Observation>
  __device__ void move(const Model& model, const Observation& observation, const Draws& draws,
                       unsigned step) {
    for_each<Model::kLight ? Own : 1>([&](State& state, Real& log_weight, unsigned particle) {
      log_weight += model.advance(state, observation, {draws, particle, step});
    });
  }

  __device__ void weigh() {
    __shared__ Real peaks[MaxWarps];
    __shared__ Real partial_sums[MaxWarps][next_power_of_two(D + 2)];
    peak = -Limits<Real>::kHuge;
#pragma unroll
    for (int u = 0; u < Own; ++u) peak = max(peak, log_weights[u]);
    peak = block_max(peak, peaks);

    Real sums[next_power_of_two(D + 2)] = {};
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      weights[u] = fast_exp(log_weights[u] - peak);
#pragma unroll
      for (int d = 0; d < D; ++d) sums[d] += weights[u] * states[u][d];
      sums[D] += weights[u];
      sums[D + 1] += square(weights[u]);
    }
    const Real own_sum = block_transposed_sum(sums, partial_sums);
#pragma unroll
    for (int i = 0; i < D + 2; ++i) sums[i] = __shfl_sync(kAllLanes, own_sum, i);

    // A state that is not finite fails the filter, even if its weight is zero.
#pragma unroll
    for (int d = 0; d < D; ++d) sums[D] += 0 * sums[d];
    total = sums[D], squares = sums[D + 1], inverse_total = 1 / total;
    own_mean = own_sum * inverse_total;
#pragma unroll
    for (int d = 0; d < D; ++d) mean[d] = sums[d] * inverse_total;
  }

  // After `weigh`. Returns the log of the former total. Weights of zero stay zero, and NaN stays
  // with the particles that caused it.
  __device__ double normalise() {
    const Real log_total = log(total), shift = total > 0 ? log_total : 0;
#pragma unroll
    for (int u = 0; u < Own; ++u) log_weights[u] = (log_weights[u] - peak) - shift;
    return double(peak) + log_total;
  }

  // Lane d gets dimension d's. A second pass, about the mean, so a cloud far from zero loses
  // nothing.
  __device__ Real variance() const {
    __shared__ Real partial_sums[MaxWarps][next_power_of_two(D)];
    Real sums[next_power_of_two(D)] = {};
#pragma unroll
    for (int u = 0; u < Own; ++u) {
#pragma unroll
      for (int d = 0; d < D; ++d) sums[d] += weights[u] * square(states[u][d] - mean[d]);
    }
    return block_transposed_sum(sums, partial_sums) * inverse_total;
  }

  __device__ void store(Real* all_states, Real* all_log_weights) const {
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      if (!holds(u)) break;
      store_vector(all_states + Index(place(u)) * D, states[u]);
      all_log_weights[place(u)] = log_weights[u];
    }
  }
};
