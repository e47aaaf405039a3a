// One row's Gaussian, or mixture of them, with full covariances, and a point under it.

#pragma once

#include "normal/factor.cuh"

// The point is centre + offset: a draw's mean and the rest, or else the point itself and nothing.
// The thread group's scratch memory holds kVectors of D numbers, then K more.
template <typename Real, int Threads>
struct Correlated {
  static constexpr int kVectors = 5;

  const Real* means;  // (K, D)
  Factor<Real, Threads> factors;
  int n_components;
  double* scratch;
  const Real* centre = nullptr;
  int own = -1;  // the component that made the draw

  __device__ int n() const { return factors.n; }
  __device__ double* vector(int which) const { return scratch + Index(which) * n(); }
  __device__ double* noise() const { return vector(0); }
  __device__ double* offset() const { return vector(1); }
  __device__ double* whitened() const { return vector(2); }
  __device__ double* shares() const { return vector(kVectors); }

  __device__ void inspect(int* flag) const {
#pragma unroll 1
    for (int k = 0; flag && k < n_components; ++k) (factors + k).inspect(flag);
  }

  __device__ void observe(const Real* z) {
    centre = z;
    for_own<Threads>(n(), [&](int j) { offset()[j] = 0; });
  }

  // The noise is laid out as RowThreadGroup's, so that a diagonal factor gives the draws of its
  // log_var.
  __device__ void draw(const Source& source, int component) {
    own = component;
    centre = means + Index(own) * n();
    const int n_quads = ceil_div(n(), 4);
    __syncwarp();
    for_own<Threads>(n_quads, [&](int quad) {
      const Quad<Real> drawn = source.noise<Real>(quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = n() % 4 ? quad + i * n_quads : 4 * quad + i;
        if (j < n()) noise()[j] = drawn[i];
      }
    });
    __syncwarp();
    (factors + own).multiply(noise(), offset());
  }

  // whitened() = L_k^-1 (point - mean_k), which for a draw's own component is its noise.
  __device__ void whiten(int k) const {
    if (own < 0 || n_components > 1) {
      const Real* mean = means + Index(k) * n();
      for_own<Threads>(n(),
                       [&](int j) { whitened()[j] = (double(centre[j]) - mean[j]) + offset()[j]; });
      (factors + k).solve(whitened());
    }
    if (k == own) {
      for_own<Threads>(
          n(), [&](int j) { whitened()[j] = noise()[j] + taint(Real(centre[j] + offset()[j])); });
    }
  }

  // The point's log density. It leaves the components' shares of the density in shares().
  __device__ double weigh(const Logits<Real, Threads>& logits, double normaliser, int* flag) const {
#pragma unroll 1
    for (int k = 0; k < n_components; ++k) {
      whiten(k);
      const double total = group_total<Threads>(
          n(), [&](int j) { return deviance(whitened()[j], 2 * (factors + k).log_diagonal(j)); });
      if (factors.owns(k)) shares()[k] = -0.5 * total;
      if (!isfinite(total)) raise_flag(flag);
    }
    return logits.share_out(shares(), normaliser);
  }
};
