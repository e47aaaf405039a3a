// Sequences drawn from their models. Reference: hmm._reference.drawing.
//
// Tables begin with an axis of models, and a member's model is its place times `Batch::model_step`.

#include "common/philox.cuh"
#include "common/search.cuh"
#include "common/warp.cuh"
#include "compiler/integrals.cuh"

struct Batch {
#include "gpustats.hmm._records:DRAWING"

  __device__ Words words(Index member, Index t, Index item, unsigned site, Uint64 key) const {
    return Draws{key, first_member + member}.words(unsigned(item), unsigned(first_step + t), site);
  }
};

// Launch: a warp for each member.
__global__ void walk(Batch batch,
                     const double* __restrict__ initial,      // (models, S), cumulative
                     const double* __restrict__ transitions,  // (models, matrices, S, S), likewise
                     Index n_matrices,                        // 1, or one for each transition
                     const Index* __restrict__ before,        // (members,); null at the first step
                     Index* __restrict__ states,              // (members, steps)
                     Uint64 key) {
  const Index member = global_thread_index() / kWarpSize, model = member * batch.model_step;
  if (member >= batch.n_members) return;
  const int n = batch.n_states, lane = lane_index();
  int state = before ? before[member] : -1;
  for (Index first = 0; first < batch.n_steps; first += kWarpSize) {
    const unsigned word = batch.words(member, first + lane, 0, Site::kState, key)[0];
    int kept = 0;
    for (int turn = 0; turn < min(batch.n_steps - first, Index(kWarpSize)); ++turn) {
      const Index matrix = model * n_matrices + (n_matrices > 1 ? first + turn - !before : 0);
      const double* row = state < 0 ? initial + model * n : transitions + (matrix * n + state) * n;
      const double target = uniform<double>(__shfl_sync(kAllLanes, word, turn)) * row[n - 1];
      state = 0;
      for (int left = 0; left < n; left += kWarpSize) {
        state += __popcll(__ballot_sync(kAllLanes, row[min(left + lane, n - 1)] <= target));
      }
      if (lane == turn) kept = state;
    }
    if (first + lane < batch.n_steps) states[member * batch.n_steps + first + lane] = kept;
  }
}

// One row of the result. The kernels below have a thread for each.
struct Row {
  const Batch& batch;
  const Index place = global_thread_index(), member = place / batch.n_steps;
  const bool exists = member < batch.n_members;

  // Among the states of all the models.
  __device__ Index state(const Index* states) const {
    return member * batch.model_step * batch.n_states + states[place];
  }
  __device__ Words words(Index item, Uint64 key) const {
    return batch.words(member, place % batch.n_steps, item, Site::kEmission, key);
  }
  __device__ double uniform_at(Index word, Uint64 key) const {
    return uniform<double>(words(word / 4, key)[word % 4]);
  }
};

__device__ inline Index draw_index(const double* cumulative, Index count, double share) {
  return first_above(cumulative, count, share * cumulative[count - 1]);
}

__global__ void draw_symbols(Batch batch, const Index* __restrict__ states,
                             const double* __restrict__ cumulative,  // (models, S, V)
                             Index n_symbols, Index* __restrict__ symbols, Uint64 key) {
  const Row row = {batch};
  if (!row.exists) return;
  symbols[row.place] =
      draw_index(cumulative + row.state(states) * n_symbols, n_symbols, row.uniform_at(0, key));
}

// Each count is a quantile, which is sought from that of a skewed normal.
__global__ void draw_counts(Batch batch, const Index* __restrict__ states,
                            const double* __restrict__ rates,  // (models, S, D)
                            Index n_dims, Index* __restrict__ counts, Uint64 key) {
  const Row row = {batch};
  for (Index d = 0; row.exists && d < n_dims; ++d) {
    const double rate = rates[row.state(states) * n_dims + d], share = row.uniform_at(d, key);
    const double z = ndtri_exp(log(share));
    double count = rate < 1 ? 0 : max(rint(rate + sqrt(rate) * z + (z * z - 1) / 6), 0.0);
    while (rate > 0 && gammaincc(count + 1, rate) < share) ++count;
    while (count > 0 && gammaincc(count, rate) >= share) --count;
    counts[row.place * n_dims + d] = Index(count);
  }
}

__global__ void draw_gaussians(Batch batch, const Index* __restrict__ states,
                               const double* __restrict__ cumulative,  // (models, S, M)
                               const double* __restrict__ means,       // (models, S, M, D)
                               const double* __restrict__ factors,  // the same, or D times as many
                               Index n_mixed, Index n_dims, Index diagonal, double* __restrict__ x,
                               Uint64 key) {
  const Row row = {batch};
  if (!row.exists) return;
  Index k = row.state(states) * n_mixed;
  if (n_mixed > 1) k += draw_index(cumulative + k, n_mixed, row.uniform_at(n_dims + 1, key));
  double* own = x + row.place * n_dims;
  for (Index first = 0; first < n_dims; first += 4) {
    const Vector<double, 4> noise = normals<double>(row.words(first / 4, key));
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (first + e < n_dims) own[first + e] = noise[e];
    }
  }
  for (Index i = n_dims - 1; i >= 0; --i) {
    double total = means[k * n_dims + i];
    for (Index j = diagonal ? i : 0; j <= i; ++j) {
      total += factors[diagonal ? k * n_dims + i : (k * n_dims + i) * n_dims + j] * own[j];
    }
    own[i] = total;
  }
}
