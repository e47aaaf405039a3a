// Log joint densities under diagonal covariances, on tensor cores. See window.cuh.
//
// Launch: kThreads threads for kGroup components and runs of 128 rows.

#include "mixture/split_diagonal.cuh"

constexpr int kMostColumns = 1024;
constexpr int kRows = 8 * kGroupTiles;

// A place in a block's work: a run of rows, and a stage of their columns.
struct Place {
  int first, stage;

  __device__ Place next(int stages, int stride) const {
    return stage + 1 < stages ? Place{first, stage + 1} : Place{first + stride, 0};
  }
};

// Four columns of two rows, a lane's part of one stage. A warp has two tiles of rows.
struct Piece {
  Vector<float, 4> runs[2];

  // Rows past the last repeat it.
  __device__ void fetch(const float* __restrict__ x, int n_rows, int n_dims, Place place) {
    const int column = place.stage * kStageColumns + 4 * lane_column();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* row =
          x + Index(min(place.first + 16 * warp_index() + paired_column(i), n_rows - 1)) * n_dims;
      if (n_dims % 4 == 0) {
        runs[i] = load_vector<4>(row + min(column, n_dims - 4));
      } else {
#pragma unroll
        for (int e = 0; e < 4; ++e) runs[i][e] = row[min(column + e, n_dims - 1)];
      }
    }
  }

  __device__ void publish(Features& features, const Standardiser* columns) {
    const Vector<Standardiser, 4> standardise = load_vector<4>(columns + 4 * lane_column());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) runs[i][e] = standardise[e](runs[i][e]);
      features[0].set(2 * warp_index() + i, split(runs[i]));
      features[1].set(2 * warp_index() + i, split(squares(runs[i])));
    }
  }
};

// Writes a run's log joint densities under the lane's two components, and clears the sums.
__device__ __forceinline__ void store(GroupSums& sums, const Window<float>& window, int first,
                                      int own, const float (&constants)[2]) {
#pragma unroll
  for (int at = 0; at < kGroupTiles; ++at) {
    const int half = at % 2, tile = at - half, k = own + 8 * half + lane_row();
    Vector<float, 4> out;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      float& sum = sums[tile + e / 2][2 * half + e % 2];
      out[e] = sum * (1 / kCoefficientLift) + constants[half], sum = 0;
    }
    if (k < window.mixture.n_components)
      store_vector(window.log_joints(k) + first + 8 * tile + 4 * lane_column(), out);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    weigh_diagonal_split(const float* __restrict__ x, const Member* members, double* parameters,
                         float* tables, WindowPlan plan,
                         const Coefficients* __restrict__ coefficients,  // from tabulate_diagonal
                         const float* __restrict__ all_constants) {
  __shared__ Features features[2];
  __shared__ __align__(16) Standardiser columns[kMostColumns];
  const Window<float> window(members, parameters, tables, plan);
  if (window.split * kRows >= window.n_rows) return;
  const int n_dims = plan.layout.n_dims, stages = ceil_div(n_dims, kStageColumns);
  const int n_tiles = ceil_div(int(plan.layout.n_components), 16), stride = window.splits * kRows;
  const int own = window.group * kGroup + 16 * warp_index();
  const Index tile = window.position * n_tiles + min(own / 16, n_tiles - 1);
  const float constants[2] = {all_constants[16 * tile + lane_row()],
                              all_constants[16 * tile + 8 + lane_row()]};
  coefficients += tile * stages * 2;
  x += window.first_row * n_dims;
  for (int j = threadIdx.x; j < stages * kStageColumns; j += kThreads) {
    columns[j] = Standardiser::of(window.mixture, j);
  }
  __syncthreads();

  // While one stage is multiplied, the next is set out and the one after it is fetched. All of a
  // stage is fetched at once, since a wait for some loads is a wait for those made since.
  Piece piece;
  Split<4> fetched[2], coming[2];
  const auto fetch = [&](Place place) {
    piece.fetch(x, window.n_rows, n_dims, place);
    for (int i = 0; i < 2; ++i) fetched[i] = coefficients[2 * place.stage + i].own();
    // Each stage asks for a share of the next run, 128 bytes to a thread.
    const Index far =
        Index(place.first + stride) * n_dims + 32 * (place.stage * kRows / 2 + threadIdx.x);
    if (threadIdx.x < kRows / 2 && far < Index(window.n_rows) * n_dims) prefetch_far(x + far);
  };
  const auto set_out = [&](Place place, Features& own_features) {
    piece.publish(own_features, columns + place.stage * kStageColumns);
    coming[0] = fetched[0], coming[1] = fetched[1];
    release_operands();
    fetch(place.next(stages, stride));
  };
  Place place = {window.split * kRows, 0};
  fetch(place), set_out(place, features[0]);
  GroupSums sums = {};
#pragma unroll 1
  for (int side = 0; place.first < window.n_rows; side ^= 1) {
    const Place next = place.next(stages, stride);
    const Split<4> a[2] = {coming[0], coming[1]};
    const auto multiply = [&] {
      group_multiply_add(sums, a, features[side], kGroupTiles, own / 16 < n_tiles);
      if (next.stage == 0) store(sums, window, place.first, own, constants);
    };
    take_turn(multiply, [&] { set_out(next, features[side ^ 1]); });
    place = next;
  }
}
