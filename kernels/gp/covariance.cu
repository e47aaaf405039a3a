// Covariance matrices in global memory, for cuSOLVER and cuBLAS.
//
// Launch: a thread per entry. Reference: gp._reference.solve.

#include "gp/problem.cuh"

template <typename Real>
__global__ void training_covariance(GP_TRAINING_PARAMETERS,
                                    const double* __restrict__ jitter,  // (members,) or null
                                    Index n_members,
                                    Real* __restrict__ matrices,   // (members, N, N)
                                    Real* __restrict__ targets) {  // (members, N)
  const Index at = global_thread_index(), row = at / n_points, member = row / n_points;
  if (member >= n_members) return;
  const Index i = row - member * n_points, j = at - row * n_points;
  const Training<Real> training = GP_TRAINING_OF(member);
  if (i == j) {
    matrices[at] = training.sees(i) ? Real(training.diagonal(i, jitter ? jitter[member] : 0)) : 1;
    targets[row] = training.target(i);
  } else {
    const bool seen = training.sees(i) && training.sees(j);
    matrices[at] = seen ? training.correlation(training.point(i), training.point(j)) : 0;
  }
}

// For the new points first, ..., first + count - 1.
template <typename Real>
__global__ void cross_covariance(GP_TRAINING_PARAMETERS,
                                 const Real* __restrict__ x_new,  // (members or 1, M, D)
                                 Index x_new_step, Index n_new, Index first, Index count,
                                 Index n_members,
                                 Real* __restrict__ cross) {  // (members, count, N)
  const Index at = global_thread_index(), row = at / n_points, member = row / count;
  if (member >= n_members) return;
  const Index m = first + row - member * count, j = at - row * n_points;
  const Training<Real> training = GP_TRAINING_OF(member);
  const Real* point = x_new + (member * x_new_step * n_new + m) * n_dims;
  cross[at] = training.sees(j) ? training.correlation(point, training.point(j)) : 0;
}
