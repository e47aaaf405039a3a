// The forward algorithm for any number of states: the log-likelihood, or NaN where underflow may
// have spoilt it.
//
// Launch: a block for every `Together` sequences, which share a model; its threads share the
// states. Reference: hmm._reference.log_likelihood.

#include "common/block.cuh"
#include "common/workspace.cuh"
#include "hmm/sequence.cuh"

template <typename Real, typename Symbol, int Together, bool OnChip>
__global__ void __launch_bounds__(256)
    forward_in_blocks(const Symbol* __restrict__ symbols, const Index* __restrict__ bounds,
                      Index sequence_step, Index n_steps, Index n_members, Index n_symbols,
                      Index n_states, Index model_step,
                      double* __restrict__ log_likelihood,  // (members,)
                      const Real* __restrict__ initial,     // (models, S)
                      const Real* __restrict__ transition,  // (models, S, S)
                      const Real* __restrict__ emission,    // (models, V + 1, S)
                      const double* __restrict__ shifts,    // (models, V + 1)
                      unsigned char* buffer, Index block_bytes) {
  using Values = Vector<Real, Together>;
  __shared__ Values scratch[kMaxWarps];
  __shared__ Values scales;
  __shared__ int rows[Together];
  Values* joint = block_workspace<Values, OnChip>(buffer, block_bytes);
  Values* next = joint + n_states;

  const Index model = Index(blockIdx.x) * model_step;
  initial += model * n_states;
  transition += model * n_states * n_states;
  emission += model * (n_symbols + 1) * n_states;
  shifts += model * (n_symbols + 1);

  // Thread u keeps the books of sequence u.
  const bool keeper = threadIdx.x < Together;
  const Index member = keeper ? Index(blockIdx.x) * Together + threadIdx.x : n_members;
  const auto sequence =
      Sequence<Symbol>::of(symbols, bounds, sequence_step, n_steps, n_members, n_symbols, member);
  const Index longest = block_reduce(sequence.length, Max());
  double log_scale = 0, result = 0;
  Real total = 1;
  bool bad = false;

  Values smallest;
#pragma unroll
  for (int u = 0; u < Together; ++u) smallest[u] = 1;

  // One step more than there are symbols, so that the guard covers the last of them.
  for (Index t = 0; t <= longest; ++t) {
    if (keeper) {
      if (t == sequence.length) result = log_scale + log(double(total));
      const int row = sequence.decode(sequence.fetch(t), t, bad), shift = exponent_of(total);
      rows[threadIdx.x] = row;
      scales[threadIdx.x] = power_of_two<Real>(-shift);
      log_scale += shift * kLn2 + shifts[row];
    }
    __syncthreads();

    Values totals = {};
    for (Index j = threadIdx.x; j < n_states; j += blockDim.x) {
      Values predicted = {};
      const int n_sources = t > 0 ? n_states : 0;
      const Real* column = transition + j;
#pragma unroll 8
      for (int i = 0; i < n_sources; ++i, column += n_states) {
        const Values source = joint[i];
#pragma unroll
        for (int u = 0; u < Together; ++u) predicted[u] += source[u] * *column;
      }
#pragma unroll
      for (int u = 0; u < Together; ++u) {
        if (t > 0) smallest[u] = min(smallest[u], predicted[u]);
        predicted[u] = t > 0 ? predicted[u] * scales[u] : initial[j];
        totals[u] += predicted[u] *= emission[rows[u] * n_states + j];
      }
      next[j] = predicted;
    }
    block_reduce(totals, Sum(), scratch);
#pragma unroll
    for (int u = 0; u < Together; ++u) total = threadIdx.x == u ? totals[u] : total;
    Values* const used = joint;
    joint = next;
    next = used;
  }

  __syncthreads();
  block_reduce(smallest, Min(), scratch);
#pragma unroll
  for (int u = 0; u < Together; ++u) {
    bad |= threadIdx.x == u && smallest[u] < underflow_guard<Real>(n_states);
  }
  if (member < n_members) log_likelihood[member] = bad ? not_a_number<double>() : result;
}
