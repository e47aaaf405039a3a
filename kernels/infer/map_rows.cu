// A stage's numbers for every row.
//
// Launch: a thread for each member and row of the longest. Reference: infer._reference.rows.

#include "infer/member.cuh"

template <typename Stage>
__global__ void map_rows(Members members,
                         double* __restrict__ out,  // (all the rows, kWidth)
                         Index n_members, Uint64 key) {
  const Index index = global_thread_index() / members.longest;
  const Index row = global_thread_index() % members.longest;
  if (index >= n_members) return;
  const Member<Stage::kArrays> member(members, index);
  if (row >= member.n_rows) return;
  double* own = out + (member.first_row + row) * Stage::kWidth;
  for_each<Stage::kWidth>([&](int j) { own[j] = 0; });
  Stage stage;
  stage.prepare(member.values, 0);
  stage.add_row(member.data, row, own, {{key, members.number(index)}, unsigned(row), 0});
}
