// The forward algorithm for few states: the log-likelihood, or NaN where underflow may have spoilt
// it.
//
// A group of lanes shares a sequence; each lane keeps its states' columns of the transition matrix
// in registers. Rescaling is by powers of two, so the loop takes no logarithm.
//
// Launch: `Lanes` threads a sequence. Reference: hmm._reference.log_likelihood.

#include "common/warp.cuh"
#include "hmm/sequence.cuh"

// Steps between rescalings, and symbols that a lane reads at a time.
constexpr int kRun = 4;

template <typename Real, int Lanes, int Own>
struct Chain {
  static constexpr int kWidth = Lanes * Own;
  // columns[m][i][j] leads from state i of lane (rank ^ m) to this lane's state j.
  Real columns[Lanes][Own][Own];
  Real predicted[Own];
  Real smallest = 1;
  Index exponent = 0;

  __device__ Chain(const Real* initial, const Real* transition, int rank) {
#pragma unroll
    for (int j = 0; j < Own; ++j) {
      predicted[j] = initial[rank * Own + j];
#pragma unroll
      for (int at = 0; at < kWidth; ++at) {
        const int source = (rank ^ at / Own) * Own + at % Own;
        columns[at / Own][at % Own][j] = transition[source * kWidth + rank * Own + j];
      }
    }
  }

  __device__ void step(const Vector<Real, Own>& emitted) {
    Real joint[Own];
#pragma unroll
    for (int j = 0; j < Own; ++j) joint[j] = predicted[j] * emitted[j];
#pragma unroll
    for (int m = 0; m < Lanes; ++m) {
#pragma unroll
      for (int i = 0; i < Own; ++i) {
        const Real source = m == 0 ? joint[i] : __shfl_xor_sync(kAllLanes, joint[i], m);
#pragma unroll
        for (int j = 0; j < Own; ++j) {
          const Real term = source * columns[m][i][j];
          predicted[j] = m + i == 0 ? term : predicted[j] + term;
        }
      }
    }
#pragma unroll
    for (int j = 0; j < Own; ++j) smallest = min(smallest, predicted[j]);
  }

  // This lane's part of the probability, counting its first `n_real` states.
  __device__ Real own_total(int n_real = Own) const {
    Real total = 0;
#pragma unroll
    for (int j = 0; j < Own; ++j) total += j < n_real ? predicted[j] : 0;
    return total;
  }

  __device__ void rescale() {
    const int shift = exponent_of(warp_reduce<Lanes>(own_total(), Sum()));
    exponent += shift;
#pragma unroll
    for (int j = 0; j < Own; ++j) predicted[j] *= power_of_two<Real>(-shift);
  }
};

template <typename Real, typename Symbol, int Lanes, int Own>
__global__ void __launch_bounds__(128)
    forward_in_registers(const Symbol* __restrict__ symbols, const Index* __restrict__ bounds,
                         Index sequence_step, Index n_steps, Index n_members, Index n_symbols,
                         Index n_states, Index model_step,
                         double* __restrict__ log_likelihood,  // (members,)
                         const Real* __restrict__ initial,     // (models, width)
                         const Real* __restrict__ transition,  // (models, width, width)
                         const Real* __restrict__ emission,    // (models, V + 1, width)
                         const double* __restrict__ shifts) {  // (models, V + 1)
  constexpr int kWidth = Lanes * Own, kChunk = Lanes * kRun;
  const Index member = global_thread_index() / Lanes;
  const Index model = min(member, n_members - 1) * model_step;
  const int rank = threadIdx.x % Lanes;
  const auto sequence =
      Sequence<Symbol>::of(symbols, bounds, sequence_step, n_steps, n_members, n_symbols, member);
  Chain<Real, Lanes, Own> chain(initial + model * kWidth, transition + model * kWidth * kWidth,
                                rank);
  emission += model * (n_symbols + 1) * kWidth + rank * Own;
  shifts += model * (n_symbols + 1);

  Symbol ahead[kRun];
#pragma unroll
  for (int s = 0; s < kRun; ++s) ahead[s] = sequence.fetch(rank * kRun + s);

  // A warp runs until its last sequence ends, so each keeps its result as of its own end.
  Real own_total = rank == 0;
  Index exponent = 0;
  double own_shift = 0;
  bool redo = false;
#pragma unroll 1
  for (Index t = 0; __any_sync(kAllLanes, t < sequence.length && !redo); t += kChunk) {
    int rows[kRun];
#pragma unroll
    for (int s = 0; s < kRun; ++s) {
      rows[s] = sequence.decode(ahead[s], t + rank * kRun + s, redo);
      ahead[s] = sequence.fetch(t + kChunk + rank * kRun + s);
      own_shift += shifts[rows[s]];
    }
#pragma unroll(Lanes <= 4 ? Lanes : 1)
    for (int reader = 0; reader < Lanes; ++reader) {
      Vector<Real, Own> emitted[kRun];
#pragma unroll
      for (int s = 0; s < kRun; ++s) {
        const int row = Lanes == 1 ? rows[s] : __shfl_sync(kAllLanes, rows[s], reader, Lanes);
        emitted[s] = load_vector<Own>(emission + Index(row) * kWidth);
      }
#pragma unroll
      for (int s = 0; s < kRun; ++s) chain.step(emitted[s]);
      chain.rescale();
    }
    if (t < sequence.length) {
      own_total = chain.own_total(int(n_states) - rank * Own);
      exponent = chain.exponent;
      redo |= chain.smallest < underflow_guard<Real>(kWidth);
    }
    redo = warp_reduce<Lanes>(int(redo), Max());
  }

  const double total = warp_reduce<Lanes>(own_total, Sum());
  const double shift = warp_reduce<Lanes>(own_shift, Sum());
  if (rank > 0 || member >= n_members) return;
  log_likelihood[member] = redo ? not_a_number<double>() : log(total) + exponent * kLn2 + shift;
}
