// Standard normals for samples of functions: out[f, sample, point].
//
// Launch: a thread for every four. Reference: gp._reference.algebra.normals.

#include "common/philox.cuh"

template <typename Real>
__global__ void draw_normals(const Index* __restrict__ functions,  // their numbers
                             Real* __restrict__ out, Index n_functions, Index n_samples,
                             Index size,  // a multiple of 4
                             Index first_sample, Uint64 key) {
  const Index at = global_thread_index(), row = at / (size / 4);
  if (row >= n_functions * n_samples) return;
  const Draws draws = {key, functions[row / n_samples]};
  const Words words = draws.words(at % (size / 4), first_sample + row % n_samples, Site::kNormal);
  store_vector(out + 4 * at, normals<Real>(words));
}
