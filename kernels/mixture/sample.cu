// Draws from a mixture: a component by its cumulative weight, then x = mean + L eps.
//
// Launch: a thread per draw. Reference: mixture._reference.sample.

#include "common/philox.cuh"
#include "mixture/records.cuh"

template <typename Real>
__global__ void __launch_bounds__(256)
    sample(double* parameters,                     // (members, size)
           const double* __restrict__ cumulative,  // (members, K), ending in exactly 1
           Real* x,                                // (members, N, D)
           Index* __restrict__ components,         // (members, N)
           ParameterLayout layout, Index n_members, Index n_rows, Index first_member,
           Index first_row, Uint64 key) {
  const Index at = global_thread_index(), position = at / n_rows;
  if (position >= n_members) return;
  const Mixture mixture(layout, parameters, position);
  const Draws draws = {key, first_member + position};
  const unsigned row = first_row + at % n_rows;

  const double u = uniform<double>(draws.words(row, 0, Site::kComponent)[0]);
  cumulative += position * layout.n_components;
  Index k = 0;
  for (Index last = layout.n_components - 1; k < last;) {
    const Index middle = (k + last) / 2;
    if (cumulative[middle] < u) {
      k = middle + 1;
    } else {
      last = middle;
    }
  }
  components[at] = isnan(cumulative[0]) ? -1 : k;

  // The noise waits in x. Row i of L needs none after entry i, so x is finished from its end.
  const int n = layout.n_dims;
  x += at * n;
  for (int first = 0; first < n; first += 4) {
    const Vector<Real, 4> noise = normals<Real>(draws.words(row, first / 4, Site::kNormal));
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (first + e < n) x[first + e] = noise[e];
    }
  }
  const double* factor = mixture.factor(k);
  for (int i = n - 1; i >= 0; --i) {
    double deviation = layout.diagonal ? factor[i] * x[i] : 0;
    for (int j = 0; j <= i && !layout.diagonal; ++j) deviation += factor[i * n + j] * x[j];
    x[i] = Real(mixture.mean(k)[i] + deviation);
  }
}
