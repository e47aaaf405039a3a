// The log marginal likelihood from cuSOLVER's factor, or NaN where a pivot was lost. cuSOLVER does
// not report a failure, but leaves a diagonal entry that is not positive.
//
// Launch: a block per member. Reference: gp._reference.solve.

#include "common/block.cuh"
#include "gp/problem.cuh"

template <typename Real>
__global__ void summarise(GP_TRAINING_PARAMETERS,
                          const double* __restrict__ jitters,   // (members,) or null
                          const Real* __restrict__ factors,     // (members, N, N)
                          const Real* __restrict__ whitened_y,  // (members, N)
                          double* __restrict__ summary,         // (members, 2)
                          int* flag) {
  const Index member = blockIdx.x;
  const Training<Real> training = GP_TRAINING_OF(member);
  const double jitter = jitters ? jitters[member] : 0;
  double total = 0;
  for (Index i = threadIdx.x; i < n_points; i += blockDim.x) {
    if (!training.is_valid(i)) raise_flag(flag);
    if (!training.sees(i)) continue;
    const Index row = member * n_points + i;
    const Real root = factors[row * n_points + i];
    const bool sound = root > 0 && training.is_sound(square(root), training.diagonal(i, jitter));
    total +=
        sound ? training.log_likelihood_term(square(double(root)), square(double(whitened_y[row])))
              : not_a_number<double>();
  }
  total = block_reduce(total, Sum());
  if (threadIdx.x > 0) return;
  store_vector<2>(summary + 2 * member, {total, jitter});
  if (isnan(total)) raise_flag(flag);
}
