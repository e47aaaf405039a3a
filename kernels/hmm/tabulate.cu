// The tables that the recursions read, from parameters that are on the device.
//
// Reference: hmm._cuda.tables and hmm._cuda.emissions, which make the same on the host.

#include "common/warp.cuh"
#include "hmm/records.cuh"

#include "gpustats.hmm._cuda.emissions:MOST_AMPLIFICATION"
#include "gpustats.hmm._cuda.emissions:MOST_NORMALISER"
#include "gpustats.hmm._cuda.emissions:MOST_SHIFT"

// Launch: a thread for each transition.
template <typename Real>
__global__ void list_transitions(Real* __restrict__ table,  // (models, width, width), zero beyond S
                                 const double* __restrict__ logs,  // (models, S, S)
                                 Index n_models, Index n_states, Index width, Index as_logs,
                                 Index transposed) {
  const Index at = global_thread_index(), model = at / square(n_states);
  if (model >= n_models) return;
  const Index from = at / n_states % n_states, to = at % n_states;
  const Index place = transposed ? to * width + from : from * width + to;
  table[model * square(width) + place] = as_logs ? logs[at] : exp(logs[at]);
}

// The last symbol is the gap. Launch: a thread for each symbol of each model.
template <typename Real>
__global__ void list_symbols(Real* __restrict__ table,         // (models, V + 1, width)
                             double* __restrict__ shifts,      // (models, V + 1)
                             const double* __restrict__ logs,  // (models, S, V)
                             Index n_models, Index n_states, Index n_symbols, Index width,
                             Index as_logs) {
  const Index at = global_thread_index();
  const Index model = at / (n_symbols + 1), symbol = at % (n_symbols + 1);
  if (model >= n_models) return;
  const auto log_of = [&](Index state) {
    if (state >= n_states) return -infinity<double>();
    return symbol < n_symbols ? logs[(model * n_states + state) * n_symbols + symbol] : 0;
  };
  double top = -infinity<double>();
  for (Index state = 0; state < n_states; ++state) top = max(top, log_of(state));
  shifts[at] = top = level_of(top);
  for (Index state = 0; state < width; ++state) {
    table[at * width + state] = as_logs ? log_of(state) - top : exp(log_of(state) - top);
  }
}

// Launch: a thread for each of the values, which are rates or else log probabilities.
__global__ void list_tallies(double* __restrict__ table,  // (values, 2)
                             const double* __restrict__ values, Index n_values, Index are_rates) {
  const Index at = global_thread_index();
  if (at >= n_values) return;
  table[2 * at] = are_rates ? log(values[at]) : values[at];
  table[2 * at + 1] = are_rates ? values[at] : 0;
}

// Launch: a block of one warp for each model.
template <typename Real>
__global__ void list_gaussians(Real* __restrict__ table,  // (models, G, width), zero where unused
                               double* shifts,            // (models, D) in float32, else null
                               const double* __restrict__ log_weights,  // (models, G) or null
                               const double* __restrict__ means,
                               const double* __restrict__ covariances,
                               const double* __restrict__ whiteners, Index n_gaussians,
                               Index n_dims, Index diagonal, Index sharing, Index width) {
  const Index first = blockIdx.x * n_gaussians, end = first + n_gaussians, n = n_dims;
  const auto inverse = [&](Index g, Index j) {
    return whiteners[diagonal ? g * n + j : (g / sharing * n + j) * n + j];
  };
  int distrusted = 0;
  if (shifts) shifts += blockIdx.x * n;
  for (Index j = lane_index(); shifts && j < n; j += kWarpSize) {
    double total = 0;
    for (Index g = first; g < end; ++g) total += log(inverse(g, j)) - kLog2Pi / 2;
    shifts[j] = total / n_gaussians;
    distrusted |= fabs(shifts[j]) > kMostShift;
  }
  for (Index g = first; g < end; ++g) {
    Real* row = table + g * width;
    double normalisers = 0;
    if (lane_index() == 0 && log_weights) row[0] = log_weights[g];
    for (Index j = lane_index(); j < n; j += kWarpSize) {
      const double mean = means[g * n + j];
      const double normaliser = log(inverse(g, j)) - kLog2Pi / 2 - (shifts ? shifts[j] : 0);
      Real* own = row + 4 + 4 * j;
      own[0] = mean, own[1] = mean - Real(mean), own[2] = inverse(g, j), own[3] = normaliser;
      normalisers += fabs(normaliser);
      double growth = 0;
      for (Index k = 0; !diagonal && k < n; ++k) {
        const double entry = whiteners[(g / sharing * n + j) * n + k];
        row[4 + 4 * n + j * n + k] = entry;
        growth += square(entry) * covariances[(g / sharing * n + k) * n + k];
      }
      distrusted |= growth > square(kMostAmplification);
    }
    distrusted |= warp_reduce(normalisers, Sum()) > kMostNormaliser;
  }
  distrusted = warp_reduce(distrusted, Max());
  for (Index j = lane_index(); shifts && distrusted && j < n; j += kWarpSize) {
    shifts[j] = not_a_number<double>();
  }
}
