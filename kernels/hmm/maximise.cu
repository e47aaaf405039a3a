// The M-step of many models, in place, from their rows of counts.
//
// Only the models marked `moving` change. The kernels that come first clear that mark wherever the
// reference would apply a floor or keep an unvisited state, and so leave those steps to it.
// Reference: hmm._update.maximise.

#include "common/block.cuh"
#include "hmm/counts.cuh"
#include "hmm/records.cuh"

#include "gpustats.hmm.emissions.base:UNVISITED"

// Launch: a thread for each state of each model.
__global__ void hold_unvisited(const double* __restrict__ counts,  // (models, width)
                               unsigned char* moving, Index n_models, Index width, Index n_states) {
  const Index model = global_thread_index() / n_states, state = global_thread_index() % n_states;
  if (model >= n_models) return;
  const double* from_state = counts + model * width + 1 + n_states * (1 + state);
  double departures = 0;
  for (Index j = 0; j < n_states; ++j) departures += from_state[j];
  if (!(departures >= 2 * kUnvisited)) moving[model] = 0;
}

// Rows of probabilities in proportion to their counts. Launch: a warp for each row of each model.
__global__ void estimate_rows(const double* __restrict__ counts,
                              const unsigned char* __restrict__ moving, Index n_models, Index width,
                              double* __restrict__ logs,         // (models, rows, columns)
                              const double* __restrict__ prior,  // (rows, columns)
                              Places places) {
  const Index at = global_thread_index() / kWarpSize;
  const Index model = at / places.n_rows, row = at % places.n_rows;
  if (model >= n_models || !moving[model]) return;
  counts += model * width + places.of(row, 0);
  logs += at * places.n_columns, prior += row * places.n_columns;
  const auto count = [&](Index j) {
    return logs[j] > -infinity<double>() ? max(counts[j * places.column_step] + prior[j], 0.) : 0;
  };
  double total = 0;
  for (Index j = lane_index(); j < places.n_columns; j += kWarpSize) total += count(j);
  total = warp_reduce(total, Sum());
  if (total < kUnvisited) return;
  for (Index j = lane_index(); j < places.n_columns; j += kWarpSize) {
    logs[j] = log(count(j) / total);
  }
}

// `places` are those of the exposures, which the events follow. Launch: a thread for each rate.
__global__ void estimate_rates(const double* __restrict__ counts,
                               const unsigned char* __restrict__ moving, Index n_models,
                               Index width,
                               double* __restrict__ rates,        // (models, S, D)
                               const double* __restrict__ prior,  // (2, S, D): exposures, events
                               Places places) {
  const Index at = global_thread_index(), size = places.size();
  const Index model = at / size, own = at % size;
  if (model >= n_models || !moving[model]) return;
  counts += model * width + places.of(own / places.n_columns, own % places.n_columns);
  const double exposure = counts[0] + prior[own];
  const double events = counts[places.n_columns * places.column_step] + prior[size + own];
  if (!(exposure < kUnvisited) && rates[at] != 0) rates[at] = events / exposure;
}

struct GaussianPrior {
  const double *means, *means_weight;      // (G, D) and (G,)
  const double *scatter, *scatter_weight;  // for each entry of the covariances
};

// One model's step. A covariance is one number, a diagonal or a matrix, and `sharing` Gaussians in
// a row have the same one.
struct GaussianStep : GaussianRule {
  const double *counts, *means;
  GaussianPrior prior;
  double *floors, *shifts;  // (D,) and (G, D)

  __device__ Index covariance_size() const { return spherical ? 1 : matrix_size(); }

  __device__ double moment(Index g, Index entry) const { return counts[place_of(g, entry)]; }
  __device__ double count(Index g) const { return moment(g, 0); }
  __device__ double first(Index g, Index j) const {
    return moment(g, diagonal ? 1 + j : triangle_index(1 + j, Index(0)));
  }
  __device__ double second(Index g, Index i, Index j) const {
    return moment(g, diagonal ? 1 + n_dims + j : triangle_index(1 + i, 1 + j));
  }

  // The highest floor that the reference could apply in column j, or NaN if it may be constant.
  __device__ double floor_of(Index j, const double* covariances) const {
    double rows = 0, centre = 0, variance = 0, size = 0;
    for (Index g = 0; g < n_gaussians(); ++g) {
      rows += count(g), centre += first(g, j) + count(g) * means[g * n_dims + j];
    }
    centre /= rows;
    const Index own = diagonal ? j : j * n_dims + j;
    for (Index g = 0; g < n_gaussians(); ++g) {
      const double away = means[g * n_dims + j] - centre;
      variance += second(g, j, j) + away * (2 * first(g, j) + count(g) * away);
      size += second(g, j, j) + count(g) * covariances[g / sharing * matrix_size() + own];
    }
    const bool varies = variance > 1e-11 * size + 1e-27 * rows * square(centre);
    return varies ? max(1.001 * floor_share * variance / rows, least_variance)
                  : not_a_number<double>();
  }

  __device__ double towards(Index g, Index j) const {
    return prior.means[g * n_dims + j] - means[g * n_dims + j];
  }

  __device__ double shift(Index g, Index j) const {
    const double pull = prior.means_weight[g];
    return fixed_means ? 0 : (first(g, j) + pull * towards(g, j)) / (count(g) + pull);
  }

  // About the new mean, with j <= i.
  __device__ double scatter(Index g, Index i, Index j) const {
    const double a = shifts[g * n_dims + i], b = shifts[g * n_dims + j];
    return second(g, i, j) - first(g, i) * b + a * (count(g) * b - first(g, j)) +
           prior.means_weight[g] * (towards(g, i) - a) * (towards(g, j) - b);
  }

  __device__ double covariance(Index at) const {
    const Index own = at / covariance_size(), entry = at % covariance_size();
    const Index j = entry % n_dims, i = diagonal ? j : entry / n_dims;
    double total = 0, rows = 0;
    for (Index g = own * sharing; g < (own + 1) * sharing; ++g) {
      rows += count(g);
      if (!spherical) total += scatter(g, max(i, j), min(i, j));
      for (Index k = 0; spherical && k < n_dims; ++k) total += scatter(g, k, k) / n_dims;
    }
    return (total + prior.scatter[at]) / (rows + prior.scatter_weight[at]);
  }
};

// Launch: a block for each model.
__global__ void estimate_gaussians(const double* __restrict__ counts, unsigned char* moving,
                                   Index n_models, Index width,
                                   double* means,        // (models, G, D)
                                   double* covariances,  // (models, G / sharing, D), or with (D, D)
                                   double* factors, double* whiteners,  // likewise
                                   const double* prior_means, const double* means_weight,
                                   const double* scatter, const double* scatter_weight,
                                   double* scratch, Index scratch_size, GaussianRule rule) {
  const Index model = blockIdx.x, n = rule.n_dims, n_means = rule.n_states * rule.n_mixed * n;
  if (!moving[model]) return;
  means += model * n_means, scratch += model * scratch_size;
  const GaussianStep step = {rule,    counts + model * width,
                             means,   {prior_means, means_weight, scatter, scatter_weight},
                             scratch, scratch + n};
  const Index size = step.covariance_size(), n_covariances = rule.n_matrices();
  const Index n_entries = rule.fixed_covariances ? 0 : n_covariances * size;
  double *found = step.shifts + n_means, *work = found + n_covariances * size;
  const Index before = model * n_covariances * rule.matrix_size();
  covariances += before, factors += before, whiteners += before;

  int irregular = 0;
  for (Index j = threadIdx.x; j < n; j += blockDim.x)
    step.floors[j] = step.floor_of(j, covariances);
  for (Index at = threadIdx.x; at < n_means; at += blockDim.x) {
    step.shifts[at] = step.shift(at / n, at % n);
    irregular |= !(step.count(at / n) >= 2 * kUnvisited);
  }
  __syncthreads();
  for (Index at = threadIdx.x; at < n_entries; at += blockDim.x) {
    const double entry = found[at] = step.covariance(at);
    irregular |= !(fabs(entry) < infinity<double>());
    if (rule.diagonal && !rule.spherical) irregular |= !(entry > step.floors[at % n]);
    for (Index j = 0; rule.spherical && j < n; ++j) irregular |= !(entry > step.floors[j]);
  }
  for (Index first = 0; !rule.diagonal && first < n_entries; first += size) {
    __syncthreads();
    for (Index at = threadIdx.x; at < size; at += blockDim.x) {
      work[at] = found[first + at] - (at % (n + 1) == 0 ? step.floors[at % n] : 0);
    }
    block_cholesky(work, n);
    irregular |= !(work[size - 1] > 0);
  }
  if (block_reduce(irregular, Max())) {
    if (threadIdx.x == 0) moving[model] = 0;
    return;
  }

  for (Index at = threadIdx.x; at < n_means; at += blockDim.x) means[at] += step.shifts[at];
  if (rule.fixed_covariances) return;
  for (Index at = threadIdx.x; at < n_covariances * rule.matrix_size(); at += blockDim.x) {
    const double entry = covariances[at] = found[rule.spherical ? at / n : at];
    factors[at] = rule.diagonal ? sqrt(entry) : entry;
    if (rule.diagonal) whiteners[at] = 1 / factors[at];
  }
  for (Index first = 0; !rule.diagonal && first < n_entries; first += size) {
    block_cholesky(factors + first, n);
    block_invert_lower(factors + first, whiteners + first, n);
  }
}
