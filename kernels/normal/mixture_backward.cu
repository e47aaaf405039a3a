// The gradients for a mixture of diagonal Gaussians: from those for its draws and their log
// densities if `Drawn`, and otherwise from those for the log densities of given points.
//
// The components are read twice, for their shares of the density and then for their slopes. If
// `OnChip`, the thread group first copies them to shared memory, so that they cross the bus once.
//
// Launch: a thread group per part of a row. Reference: _reparameterised._reference.gradients.

#include "common/copies.cuh"
#include "common/workspace.cuh"
#include "normal/mixture.cuh"

// Starts copying `count` numbers to the thread group's shared memory.
template <int Threads, bool Packed, typename Real>
__device__ const Real* stage(Real* target, const Real* source, int count) {
  constexpr int kRun = Packed ? 16 / sizeof(Real) : 1;
#pragma unroll 4
  for (int i = threadIdx.x % Threads * kRun; i < count; i += Threads * kRun)
    start_copy<kRun>(target + i, source + i);
  return target;
}

// Leaves each component's share of the density at a point in `shares`.
template <int Threads, typename Mixture, typename PointAt>
__device__ void find_shares(const Mixture& mixture, PointAt point_at, double normaliser,
                            double* shares, int* flag) {
  // In float64, since what counts is the difference between two long sums.
  mixture.score_each(point_at, [&](int k, double part) {
    const double total = group_reduce<Threads>(part, Sum());
    if (k % Threads != mixture.thread_group.rank) return;
    shares[k] = -0.5 * total;
    if (!isfinite(total)) raise_flag(flag);
  });
  mixture.logits.share_out(shares, normaliser);
}

// Where a thread group adds up the gradients for its components.
template <typename Real>
struct ComponentSums {
  Real* means;     // (K, D)
  Real* log_vars;  // (K, D)
  bool adds;       // whether an earlier turn has written them
  int* flag;

  template <typename Mixture>
  __device__ void deposit(const Mixture& mixture, int k, Index quad, const Quad<Real>& by_mean,
                          const Quad<Real>& by_log_var) const {
    mixture.thread_group.deposit(means + mixture.start_of(k), quad, by_mean, flag, adds);
    mixture.thread_group.deposit(log_vars + mixture.start_of(k), quad, by_log_var, flag, adds);
  }
};

// For one quad of a point, hands every component but `own` its slopes, or zeros if `path_only`, and
// adds the slope that they give the point to `by_z`.
template <typename Real, typename Mixture, typename Point>
__device__ void visit_components(const Mixture& mixture, const Point& point, Index quad, int own,
                                 Real grad_log_q, const double* shares, bool path_only,
                                 const ComponentSums<Real>& sums, Quad<Real>& by_z) {
#pragma unroll 1
  for (int k = 0; k < mixture.logits.count; ++k) {
    if (k == own) continue;
    // In many dimensions most components have no share.
    const Real weight = grad_log_q * Real(shares[k]);
    if (weight == 0) {
      if (!sums.adds) sums.deposit(mixture, k, quad, {}, {});
      continue;
    }
    const Quad<Real> means = mixture.thread_group.load(mixture.means + mixture.start_of(k), quad);
    const Quad<Real> log_vars =
        mixture.thread_group.load(mixture.log_vars + mixture.start_of(k), quad);
    Quad<Real> by_mean, by_log_var;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Slopes<Real> slopes = point.slopes(i, weight, means[i], log_vars[i]);
      by_z[i] -= slopes.mean;
      by_mean[i] = path_only ? 0 : slopes.mean;
      by_log_var[i] = path_only ? 0 : slopes.log_var;
    }
    sums.deposit(mixture, k, quad, by_mean, by_log_var);
  }
}

template <typename Real, int Threads, bool Packed, bool Many, int Width, bool Drawn, bool OnChip>
__global__ void __launch_bounds__(kBlockSize<Threads>, kResident<Real, Threads>)
    mixture_backward(const Real* __restrict__ given,
                     Index given_step,  // (items or 1, D): grad_z if Drawn, else z
                     const Real* __restrict__ grad_log_q, Index grad_log_q_step,  // (items or 1,)
                     const Real* __restrict__ mean, Index mean_step,        // (rows or 1, K, D)
                     const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, K, D)
                     const Real* __restrict__ logits, Index logits_step,    // (rows or 1, K)
                     const Real* __restrict__ payoffs, Index payoffs_step,  // as in Rewards
                     const double* __restrict__ totals, Index totals_step, Index n_samples,
                     Real* __restrict__ grad_z,         // (items, D), unless Drawn
                     Real* __restrict__ grad_mean,      // (thread groups, K, D)
                     Real* __restrict__ grad_log_var,   // (thread groups, K, D)
                     double* __restrict__ grad_logits,  // (thread groups, K)
                     unsigned char* workspace, Index group_bytes, Items<Many> items,
                     Index n_components, Index n_dims, Uint64 key, Index path_only, int* flag) {
  RowThreadGroup<Real, Threads, Packed> thread_group(items, n_dims);
  const Index row = items.row(thread_group.index), size = n_components * n_dims;
  mean += row * mean_step * size;
  log_var += row * log_var_step * size;
  double* shares = group_workspace<double, Threads, OnChip>(workspace, group_bytes);
  const Real *means = mean, *log_vars = log_var;
  if constexpr (OnChip) {
    Real* copies = reinterpret_cast<Real*>(shares + ceil_div(n_components, Index(2)) * 2);
    means = stage<Threads, Packed>(copies, mean, int(size));
    log_vars = stage<Threads, Packed>(copies + size, log_var, int(size));
  }
  const RowMixture<Real, Threads, Packed, Width> mixture = {
      thread_group, means, log_vars, {logits + row * logits_step * n_components, n_components}};
  const double normaliser = mixture.logits.normaliser();
  const Rewards<Real> rewards = {payoffs, payoffs_step, totals, totals_step, n_samples};

#pragma unroll 1
  for (int turn = 0; turn < items.n_turns(); ++turn) {
    const Index item = thread_group.take_turn(items, turn);
    const Real* own_given = given + item * given_step * n_dims;
    const Real upstream = grad_log_q[item * grad_log_q_step];
    const Source source = items.source(item, key);
    const int own = Drawn ? mixture.logits.choose(source) : -1;
    const double reward =
        Drawn ? rewards.of(items, item, exp(mixture.logits.exact(own)) / normaliser) : 0;
    const auto find_point = [&](Index quad) {
      if constexpr (Drawn) {
        return mixture.draw(source, own, quad);
      } else {
        return ObservedQuad<Real>{thread_group.load(own_given, quad)};
      }
    };
    if constexpr (OnChip) finish_copies();
    group_sync<Threads>();
    // A thread keeps its first quad of the point, which is its only one up to D = 128.
    const auto kept = find_point(min(thread_group.first_quad(), thread_group.n_quads - 1));
    const auto point_at = [&](Index quad, bool) {
      return quad < Threads ? kept : find_point(quad);
    };

    find_shares<Threads>(mixture, point_at, normaliser, shares, flag);
    const ComponentSums<Real> sums = {grad_mean + thread_group.index * size,
                                      grad_log_var + thread_group.index * size, turn > 0, flag};
#pragma unroll 1
    for (auto quad = thread_group.first_quad(); quad < thread_group.n_quads; quad += Threads) {
      const Quad<Real> from_loss = Drawn ? thread_group.load(own_given, quad) : Quad<Real>{};
      const auto point = point_at(quad, false);
      Quad<Real> by_z = {};
      visit_components(mixture, point, quad, own, upstream, shares, path_only, sums, by_z);
      if constexpr (Drawn) {
        const Quad<Real> own_log_vars = thread_group.load(log_vars + mixture.start_of(own), quad);
        Quad<Real> by_mean, by_log_var;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const PathSlopes<Real> slopes(from_loss[i] + by_z[i], upstream * Real(shares[own]),
                                        point.noise[i], own_log_vars[i], path_only);
          by_mean[i] = slopes.mean;
          by_log_var[i] = slopes.log_var;
        }
        sums.deposit(mixture, own, quad, by_mean, by_log_var);
      } else {
        thread_group.deposit(grad_z + item * n_dims, quad, by_z, flag);
      }
    }
    if (thread_group.live) {
      mixture.logits.deposit(grad_logits + thread_group.index * n_components, turn > 0, normaliser,
                             path_only ? 0 : upstream, shares, reward, own, flag);
    }
  }
}
