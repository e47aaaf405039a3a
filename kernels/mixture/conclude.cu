// Concludes a pass for each member, and renews the frame in which diagonal Gaussians are expanded.
//
// Launch: a block per member. Reference: mixture._reference.maximisation, and ParameterLayout.pack.

#include "mixture/conclude.cuh"
#include "mixture/frame.cuh"
#include "mixture/update.cuh"

// On split operands a row's share of a component is lost below 2^-40, so a component needs this
// much weight for each row of the data.
constexpr double kLeastSplitShare = 3e-8;

// The whole block calls this and gets the result. The reports count only if `updated`.
__device__ Summary summarise(const Member& member, const Mixture& proposed, const double* sums,
                             const Report* reports, bool updated) {
  Summary all = {};
  const double least_count = member.path == kSplit ? kLeastSplitShare * member.n_rows : 0;
  for (Index k = threadIdx.x; k < proposed.n_components; k += blockDim.x) {
    const double count = sums[k * proposed.sums_width() + 1];
    all.log_likelihood += sums[k * proposed.sums_width()];
    all.weight += count;
    if (!updated) continue;
    const Report report = reports[proposed.tied() ? 0 : k];
    all.shift += count > 0 ? count * (proposed.log_weight(k) + report.log_peak) : 0;
    all.singular |= !isfinite(report.log_peak);
    all.cancels |= report.cancels || (count > kEmptyCount && count < least_count);
    all.amplifies |= report.amplifies;
  }
  all.log_likelihood = block_reduce(all.log_likelihood, Sum());
  all.weight = block_reduce(all.weight, Sum());
  all.shift = block_reduce(all.shift, Sum()) / all.weight;
  all.singular = __syncthreads_or(all.singular);
  all.cancels = __syncthreads_or(all.cancels);
  all.amplifies = __syncthreads_or(all.amplifies);
  return all;
}

__device__ void accept(const Mixture& current, const Mixture& proposed, const Report* reports,
                       double shift) {
  const Index last = &current.offset(0) - current.values;
  const double* __restrict__ source = proposed.values;
  double* __restrict__ target = current.values;
#pragma unroll 4
  for (Index i = threadIdx.x; i < last; i += blockDim.x) target[i] = source[i];
  for (Index k = threadIdx.x; k < current.n_components; k += blockDim.x) {
    current.offset(k) = proposed.log_weight(k) + reports[current.tied() ? 0 : k].log_peak - shift;
  }
  if (threadIdx.x == 0) current.shift() = shift;
}

__global__ void __launch_bounds__(1024)
    conclude_pass(Member* members, double* parameters,  // (slots, size)
                  const double* __restrict__ sums,      // (members, K, 1 + M)
                  double* proposals,                    // (members, size)
                  const Report* reports,                // (members, K)
                  double* history,                      // (slots, history_width)
                  Index history_width, ParameterLayout layout, IterationRule rule) {
  Member& member = members[blockIdx.x];
  if (!member.waits()) return;
  const Mixture mixture(layout, parameters, member.slot);
  sums += blockIdx.x * layout.sums_size();
  reports += blockIdx.x * layout.n_components;
  const Mixture proposed(layout, proposals, blockIdx.x);
  const bool running = member.stop == kRunning, tolerant = tolerates_cancellation(member, rule);
  const bool expands = layout.diagonal && member.least == kSplit;

  const Summary all = summarise(member, proposed, sums, reports, running);
  if (threadIdx.x == 0) conclude(member, all, rule, history + member.slot * history_width);
  if (!running || !all.sound(tolerant)) return;
  accept(mixture, proposed, reports, all.shift);
  if (!expands) return;
  __syncthreads();
  standardise(mixture, [&](Index k) { return sums[k * layout.sums_width() + 1]; });
  if (out_of_reach(mixture) && threadIdx.x == 0) member.path = kPlain;
}
