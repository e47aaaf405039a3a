// Which runs of 32 rows lack an entry. See narrow.cuh.
//
// Launch: a warp for each run of each member.

#include "common/warp.cuh"
#include "mixture/records.cuh"

template <typename Stored>
__global__ void __launch_bounds__(256)
    mark_gaps(const Stored* __restrict__ x, const Member* members,
              unsigned char* __restrict__ marks,  // (members, n_runs)
              Index n_members, Index n_runs, Index n_dims) {
  const Index at = global_thread_index() / kWarpSize, first = at % n_runs * kWarpSize;
  if (at >= n_members * n_runs) return;
  const Member& member = members[at / n_runs];
  const Index count = min(member.n_rows - first, Index(kWarpSize)) * n_dims;
  x += (member.first_row + first) * n_dims;
  bool lacks = false;
#pragma unroll 8
  for (Index i = lane_index(); i < count; i += kWarpSize) lacks |= isnan(x[i]);
  lacks = __any_sync(kAllLanes, lacks);
  if (lane_index() == 0) marks[at] = lacks;
}
