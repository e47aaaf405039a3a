// Whitens the moments that moments_full_split has only scaled. See split_full.cuh.
//
// Launch: a block for each component of each member. Dynamic shared memory holds D (D + 1) doubles.

#include "common/workspace.cuh"
#include "mixture/split_full.cuh"

__global__ void __launch_bounds__(1024)
    whiten_moments(const Member* members, double* parameters,
                   double* sums,  // (members, K, 1 + M)
                   ParameterLayout layout,
                   Index together) {  // components in a block of moments_full_split
  const Member& member = members[blockIdx.x / layout.n_components];
  if (!member.waits() || member.stop != kRunning) return;
  const Mixture mixture(layout, parameters, member.slot);
  const int k = blockIdx.x % layout.n_components, n = layout.n_dims;
  bool is_whitened = false;
  for (Index c = k / together * together + warp_index();
       c < min((k / together + 1) * together, layout.n_components); c += warp_count())
    is_whitened |= !is_mild(mixture, c);
  if (__syncthreads_or(is_whitened)) return;
  const double* whitener = mixture.whitener(k);
  double *moments = sums + blockIdx.x * layout.sums_width() + 1, *half = dynamic_shared<double>();

  // Entry c of the row that takes (1, y) to whitened entry i.
  __shared__ double biases[64];
  for (int i = threadIdx.x; i < n; i += blockDim.x)
    biases[i] = whitening_bias<float>(mixture.mean(k), whitener, n, i);
  const auto weight = [&](int i, int c) {
    return c ? whitener[i * n + c - 1] * unit_of(mixture, k, c - 1) : biases[i];
  };
  __syncthreads();
  for (int at = threadIdx.x; at < n * (n + 1); at += blockDim.x) {
    const int i = at / (n + 1), j = at % (n + 1);
    double sum = 0;
#pragma unroll 4
    for (int c = 0; c <= i + 1; ++c)
      sum += weight(i, c) * moments[triangle_index(max(c, j), min(c, j))];
    half[at] = sum;
  }
  __syncthreads();
  for (int at = threadIdx.x; at < n * (n + 1); at += blockDim.x) {
    const int i = at / (n + 1), j = at % (n + 1);
    if (j > i + 1) continue;
    double sum = j ? 0 : half[at];
#pragma unroll 4
    for (int c = 0; j && c <= j; ++c) sum += half[i * (n + 1) + c] * weight(j - 1, c);
    moments[triangle_index(i + 1, j)] = sum;
  }
}
