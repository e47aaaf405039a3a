// One row's mixture of diagonal Gaussians, as the thread group that shares the row sees it.

#pragma once

#include "common/logsumexp.cuh"
#include "normal/choice.cuh"

// Blocks per multiprocessor. Left alone, the compiler spends so many registers that too few warps
// are left to hide the wait for memory.
template <typename Real, int Threads>
constexpr int kResident = Threads > kWarpSize ? 1 : 16 / sizeof(Real);

// A quad of a given point, in which NaN marks a missing entry.
template <typename Real>
struct ObservedQuad {
  Quad<Real> z;

  __device__ Real score(int, int i, Real mean, Real log_var) const {
    return observed_deviance(z[i], mean, log_var);
  }

  __device__ Slopes<Real> slopes(int i, Real weight, Real mean, Real log_var) const {
    return {isnan(z[i]) ? 0 : weight, z[i] - mean, log_var};
  }
};

// A quad of a draw, kept as centre + offset so that its density is not spoilt by rounding the sum.
template <typename Real>
struct DrawnQuad {
  int component;
  Quad<Real> centre, offset, noise, z;

  __device__ Real difference(int i, Real mean) const { return (centre[i] - mean) + offset[i]; }

  __device__ Real score(int k, int i, Real mean, Real log_var) const {
    const Real other = standardise(difference(i, mean), log_var);
    return deviance(k == component ? noise[i] : other, log_var);
  }

  // For another component than the draw's own.
  __device__ Slopes<Real> slopes(int i, Real weight, Real mean, Real log_var) const {
    return {weight, difference(i, mean), log_var};
  }
};

// `Width` components are scored in one sweep over the row. Their loads are in flight together, and
// a sampler draws its noise again for each sweep instead of storing it.
template <typename Real, int Threads, bool Packed, int Width>
struct RowMixture {
  const RowThreadGroup<Real, Threads, Packed>& thread_group;
  const Real* means;     // (K, D)
  const Real* log_vars;  // (K, D)
  Logits<Real, Threads> logits;

  __device__ Index start_of(int k) const { return Index(k) * thread_group.n_dims; }

  __device__ DrawnQuad<Real> draw(const Source& source, int component, Index quad) const {
    const Quad<Real> log_var = thread_group.load(log_vars + start_of(component), quad);
    DrawnQuad<Real> drawn = {component, thread_group.load(means + start_of(component), quad)};
    drawn.noise = source.noise<Real>(quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      drawn.offset[i] = deviation(log_var[i]) * drawn.noise[i];
      drawn.z[i] = drawn.centre[i] + drawn.offset[i];
      drawn.noise[i] += taint(drawn.z[i]);
    }
    return drawn;
  }

  // Calls `take(k, part)` with this thread's part of each component's deviance at a point.
  // `point_at(quad, first_sweep)` returns a quad of the point.
  template <typename PointAt, typename Take>
  __device__ void score_each(PointAt point_at, Take take) const {
#pragma unroll 1
    for (int first = 0; first < logits.count; first += Width) {
      double totals[Width] = {};
      sweep(first, point_at, totals);
#pragma unroll
      for (int u = 0; u < Width; ++u) {
        if (first + u >= logits.count) break;
        take(first + u, totals[u]);
      }
    }
  }

  template <typename PointAt>
  __device__ Real log_density(PointAt point_at, int* flag) const {
    LogSumExp<Real> density;
    Real normaliser = 0;
    bool finite = true;
    score_each(point_at, [&](int k, double part) {
      const Real total = thread_group.sum(part), logit = logits.shifted(k);
      density.add(logit - Real(0.5) * total);
      normaliser += fast_exp(logit);
      finite &= isfinite(total);
    });
    const Real result = density.value() - log(normaliser);
    if (thread_group.writes_total() && !(finite && isfinite(result))) raise_flag(flag);
    return result;
  }

 private:
  template <typename PointAt>
  __device__ void sweep(int first, PointAt point_at, double (&totals)[Width]) const {
#pragma unroll 1
    for (auto quad = thread_group.first_quad(); quad < thread_group.n_quads; quad += Threads) {
      Quad<Real> mean[Width], log_var[Width];
#pragma unroll
      for (int u = 0; u < Width; ++u) {
        const Index offset = start_of(min(first + u, logits.count - 1));
        mean[u] = thread_group.load(means + offset, quad);
        log_var[u] = thread_group.load(log_vars + offset, quad);
      }
      const auto point = point_at(quad, first == 0);
#pragma unroll
      for (int u = 0; u < Width; ++u) {
        Real part = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (thread_group.holds(quad, i))
            part += point.score(first + u, i, mean[u][i], log_var[u][i]);
        }
        totals[u] += part;
      }
    }
  }
};
