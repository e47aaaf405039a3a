// A stage's totals over each part of a member's rows, at some points and in some directions.
//
// Launch: a thread or a warp for each point, direction and part. Reference: infer._reference.rows.

#include "infer/member.cuh"

template <typename Stage, int Lanes>
__global__ void sum_rows(Members members,
                         const double* __restrict__ points,  // (points, kFree), or null
                         const Index* __restrict__ owners,   // (points,), or null for 0, 1, ...
                         double* __restrict__ sums,          // (points, directions, parts, kWidth)
                         Index n_points, Index n_directions, Index n_parts, int* flag) {
  const Index task = global_thread_index() / Lanes, part = task % n_parts;
  const Index point = task / n_parts / n_directions;
  if (point >= n_points) return;
  const Member<Stage::kArrays> member(members, owners ? owners[point] : point);
  const Index length = ceil_div(member.n_rows, n_parts), start = part * length;
  double totals[Stage::kWidth];
  member.template sum<Stage, Lanes>(points ? points + point * Stage::kFree : nullptr,
                                    int(task / n_parts % n_directions), start,
                                    min(start + length, member.n_rows), part == 0, totals);
  if (threadIdx.x % Lanes > 0) return;
  for_each<Stage::kWidth>([&](int j) {
    sums[task * Stage::kWidth + j] = totals[j];
    if (!isfinite(totals[j])) raise_flag(flag);
  });
}
