// The samplers that reject. Each has a site to itself, and a set of words for each attempt. They
// give NaN for parameters outside their range.
//
// They are not inlined, since a model may call them hundreds of times. Reference:
// distributions._samplers.

#pragma once

#include "compiler/integrals.cuh"
#include "distributions/draws.cuh"

constexpr int kAttempts = 256;
constexpr int kInversionBelow = 24;  // the mean up to which summing the masses is the quicker way

// For shape >= 1, by Marsaglia and Tsang's method (2000).
template <typename Real>
__device__ __noinline__ Real draw_gamma(Real shape, ParticleDraws draws, int site) {
  const Real d = shape - Real(1. / 3), c = 1 / (3 * sqrt(d));
  for (int attempt = 0; attempt < kAttempts && shape >= 1 && !isinf(shape); ++attempt) {
    const Words words = draws.words(site, attempt);
    const Real w = c * normals<Real>(words)[0];
    if (w <= -1) continue;
    // The log of the acceptance probability is 3 d times log(1 + w) less its first three terms.
    const Real tail = fabs(w) < Real(0.03)
                          ? -square(w * w) * (Real(1. / 4) - w * (Real(1. / 5) - w * Real(1. / 6)))
                          : log1p(w) - w * (1 - w * (Real(0.5) - w * Real(1. / 3)));
    if (-exponential<Real>(words[2]) < 3 * d * tail) return d * (1 + w) * square(1 + w);
  }
  return not_a_number<Real>();
}

// From a wrapped Cauchy envelope (Best and Fisher, 1979), in half angles, which lose nothing when
// the concentration is large.
template <typename Real>
__device__ __noinline__ Real draw_von_mises(Real concentration, ParticleDraws draws, int site) {
  const Real least = Real(0.5) + Real(0.25) / (hypot(Real(0.5), concentration) + concentration);
  const Real width = sqrt(least / (least + 2 * concentration));
  for (int attempt = 0; attempt < kAttempts && concentration >= 0 && width > 0; ++attempt) {
    const Words words = draws.words(site, attempt);
    const Real slope = width * tan(Real(kPi) * (uniform<Real>(words[0]) - Real(0.5)));
    const Real c = least + 2 * concentration * square(slope) / (1 + square(slope));
    if (-exponential<Real>(words[1]) < log(c) + 1 - c) return 2 * atan(slope);
  }
  return not_a_number<Real>();
}

// Inverts the distribution whose masses start at `first` and go on by the factor a / k - b.
template <typename Real>
__device__ Real sum_masses(Real first, Real a, Real b, Real most, ParticleDraws draws, int site) {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Real rest = uniform<Real>(draws.words(site, attempt)[0]), mass = first, k = 0;
    while (rest > mass && k < most && mass > Real(0x1p-60)) {
      rest -= mass;
      mass *= fast_divide(a, ++k) - b;
    }
    if (rest <= mass) return k;  // Otherwise the rounded masses fell short of the uniform.
  }
  return not_a_number<Real>();
}

// Hormann's transformed rejection (1993). `log_mass` takes a count's distance from `base`, a whole
// number near the mean, so that float32 can tell large counts apart.
template <typename Real>
struct Hat {
  Real a, b, centre, sure_below;

  template <typename LogMass>
  __device__ Real draw(Real least, Real most, LogMass log_mass, ParticleDraws draws,
                       int site) const {
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      const Words words = draws.words(site, attempt);
      const Real u = uniform<Real>(words[0]) - Real(0.5), v = uniform<Real>(words[1]);
      const Real edge = Real(0.5) - fabs(u), k = floor((2 * a / edge + b) * u + centre);
      if (k < least || k > most) continue;
      if (edge >= Real(0.07) && v <= sure_below) return k;
      if (log(v / (a / square(edge) + b)) <= log_mass(k)) return k;
    }
    return not_a_number<Real>();
  }
};

template <typename Real>
__device__ __noinline__ double draw_poisson(Real mean, ParticleDraws draws, int site) {
  if (!(mean >= 0) || isinf(mean)) return not_a_number<double>();
  if (mean < kInversionBelow) return sum_masses<Real>(exp(-mean), mean, 0, 1000, draws, site);
  const Real base = floor(mean), fraction = mean - base, b = Real(0.931) + Real(2.53) * sqrt(mean);
  const Hat<Real> hat = {Real(-0.059) + Real(0.02483) * b, b, fraction + Real(0.43),
                         Real(0.9277) - Real(3.6224) / (b - 2)};
  const Real log_height = log(Real(1.1239) + Real(1.1328) / (b - Real(3.4)));
  const auto log_mass = [&](Real k) {
    return -deviance(base + k, mean, k - fraction) - stirling_rest(base + k) - log_height;
  };
  return double(base) + hat.draw(-base, Limits<Real>::kHuge, log_mass, draws, site);
}

// For p <= 1/2.
template <typename Real>
__device__ double draw_fewer(double trials, Real p, ParticleDraws draws, int site) {
  const Real n = Real(trials), q = 1 - p, mean = n * p;
  if (mean < kInversionBelow) {
    return sum_masses<Real>(exp(n * log1p(-p)), (n + 1) * (p / q), p / q, n, draws, site);
  }
  const double whole = floor(trials * p);
  const Real base = Real(whole), others = Real(trials - whole), fraction = Real(trials * p - whole);
  const Real deviation = sqrt(mean * q), b = Real(1.15) + Real(2.53) * deviation;
  const Hat<Real> hat = {Real(-0.0873) + Real(0.0248) * b + Real(0.01) * p, b, fraction + Real(0.5),
                         Real(0.92) - Real(4.2) / b};
  const auto unscaled = [&](Real k) {
    return -deviance(base + k, mean, k - fraction) - deviance(others - k, n * q, fraction - k) -
           stirling_rest(base + k) - stirling_rest(others - k);
  };
  const Real log_height =
      unscaled(floor(fraction + p)) + log((Real(2.83) + Real(5.1) / b) * deviation);
  const auto log_mass = [&](Real k) { return unscaled(k) - log_height; };
  return whole + hat.draw(-base, others, log_mass, draws, site);
}

template <typename Real>
__device__ __noinline__ double draw_binomial(double trials, Real p, ParticleDraws draws, int site) {
  const bool valid = trials >= 0 && trials <= 0x1p53 && trials == floor(trials) && p >= 0 && p <= 1;
  if (!valid) return not_a_number<double>();
  const double fewer = draw_fewer(trials, min(p, 1 - p), draws, site);
  return p > Real(0.5) ? trials - fewer : fewer;
}
