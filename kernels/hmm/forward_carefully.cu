// The forward algorithm with an exponent for every probability, so that none can underflow. It
// redoes the sequences whose log-likelihood is NaN, and flags those with a bad symbol.
//
// This is as safe as working in logs, takes no exp or log per step, and keeps a full mantissa
// however unlikely a state is.
//
// Launch: a team a sequence; its threads share the states. Reference:
// hmm._reference.log_likelihood.

#include "common/block.cuh"
#include "common/workspace.cuh"
#include "hmm/sequence.cuh"

constexpr int kThreads = 128;

// mantissa * 2^exponent. Zero has the exponent -inf.
template <typename Real>
struct alignas(16) Wide {
  double exponent;
  Real mantissa;

  __device__ Wide times(Real other_mantissa, double other_exponent) const {
    return {exponent + other_exponent, mantissa * other_mantissa};
  }

  __device__ Wide normalised() const {
    const int shift = exponent_of(mantissa);
    return {exponent + shift, mantissa * power_of_two<Real>(-shift)};
  }

  // The value over 2^top, for top >= exponent. `max` also takes care of -inf - -inf.
  __device__ Real over(double top) const {
    return mantissa * power_of_two<Real>(int(max(exponent - top, -2048.0)));
  }
};

template <typename Real, typename Symbol, int Team, bool OnChip>
__global__ void __launch_bounds__(kThreads)
    forward_carefully(const Symbol* __restrict__ symbols, const Index* __restrict__ bounds,
                      Index sequence_step, Index n_steps, Index n_members, Index n_symbols,
                      Index n_states, Index model_step,
                      double* log_likelihood,  // (members,)
                      // The fields of WideTables.
                      const Real* __restrict__ initial_mantissas,
                      const double* __restrict__ initial_exponents, const int* __restrict__ sources,
                      const Real* __restrict__ transition_mantissas,
                      const double* __restrict__ transition_exponents,
                      const Real* __restrict__ emission_mantissas,
                      const double* __restrict__ emission_exponents, Index n_sources,
                      unsigned char* buffer, Index block_bytes, int* flag) {
  constexpr int kInStep = Team <= kWarpSize ? kWarpSize : Team;  // threads that loop together
  const Index member = global_thread_index() / Team;
  const bool wanted = member < n_members && isnan(log_likelihood[member]);
  const auto sequence = Sequence<Symbol>::of(symbols, bounds, sequence_step, n_steps, n_members,
                                             n_symbols, wanted ? member : n_members);
  const Index longest = team_reduce<kInStep>(sequence.length, Max());
  if (longest == 0) {
    if (wanted) log_likelihood[member] = 0;
    return;
  }

  const Index model = member * model_step;
  const int rank = threadIdx.x % Team;
  Wide<Real>* joint = block_workspace<Wide<Real>, OnChip>(buffer, block_bytes);
  joint += threadIdx.x / Team * 2 * n_states;
  Wide<Real>* next = joint + n_states;

  const auto predict = [&](Index j) {
    const Index first = model * n_sources * n_states + j, end = first + n_sources * n_states;
    const auto term = [&](Index at) {
      return joint[sources[at]].times(transition_mantissas[at], transition_exponents[at]);
    };
    Wide<Real> sum = {-infinity<double>(), 0};
    for (Index at = first; at < end; at += n_states)
      sum.exponent = max(sum.exponent, term(at).exponent);
    for (Index at = first; at < end; at += n_states) sum.mantissa += term(at).over(sum.exponent);
    return sum;
  };

  bool bad = false;
  Symbol ahead = sequence.fetch(0);
  for (Index t = 0; t < longest; ++t) {
    if (t < sequence.length) {
      const Index row = (model * (n_symbols + 1) + sequence.decode(ahead, t, bad)) * n_states;
      ahead = sequence.fetch(t + 1);
      for (Index j = rank; j < n_states; j += Team) {
        const Index own = model * n_states + j;
        const Wide<Real> predicted =
            t > 0 ? predict(j) : Wide<Real>{initial_exponents[own], initial_mantissas[own]};
        next[j] =
            predicted.times(emission_mantissas[row + j], emission_exponents[row + j]).normalised();
      }
      Wide<Real>* const used = joint;
      joint = next;
      next = used;
    }
    team_sync<Team>();
  }

  const Index n_summed = sequence.length > 0 ? n_states : 0;
  double top = -infinity<double>(), total = 0;
  for (Index j = rank; j < n_summed; j += Team) top = max(top, joint[j].exponent);
  top = team_reduce<Team>(top, Max());
  for (Index j = rank; j < n_summed; j += Team) total += joint[j].over(top);
  total = team_reduce<Team>(total, Sum());
  if (!wanted || rank > 0) return;
  if (bad) raise_flag(flag);
  log_likelihood[member] = bad ? not_a_number<double>() : n_summed ? top * kLn2 + log(total) : 0;
}
