// A weighted sample that stands in for a member's rows while a start is sought. Point i is one of
// the rows i, i + size, ..., drawn with a preference for those far out, and then standardised
// unless it is wanted `raw`, with its gaps.
//
// Launch: `lanes` threads, a power of two up to 32, for each of `size` points of each member.
// Reference: mixture._reference.sketch.

#include "common/philox.cuh"
#include "common/warp.cuh"
#include "mixture/records.cuh"

// The winner of a race among rows, and the total of their rates.
struct Race {
  double score = -1, total = 0, importance = 1;
  Index row = 0;

  // The whole warp calls this.
  __device__ void merge_lanes(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      const auto theirs = [&](auto value) { return __shfl_xor_sync(kAllLanes, value, distance); };
      const Race other = {theirs(score), theirs(total), theirs(importance), theirs(row)};
      const double sum = total + other.total;
      if (other.score > score || (other.score == score && other.row < row)) *this = other;
      total = sum;
    }
  }
};

template <typename Stored>
__global__ void __launch_bounds__(256)
    sketch(const Stored* __restrict__ x, const double* __restrict__ weights, const Member* members,
           const double* __restrict__ frames,     // (members, 2, D): each column's mean and scale
           const double* __restrict__ whiteners,  // (members, D, D) or null
           Stored* __restrict__ points,           // (members, size, D)
           double* __restrict__ point_weights,    // (members, size)
           double* __restrict__ leaders,  // (members, size, 2): score and importance; or null
           Index n_members, Index n_dims, Index size, Index lanes,
           Index first_number,  // of the first row, in a data set of which this is a part
           Uint64 key, Index raw) {
  const Index point = global_thread_index() / lanes, position = min(point / size, n_members - 1);
  const int lane = threadIdx.x % lanes;
  const Member& member = members[position];
  const double *mean = frames + position * 2 * n_dims, *scale = mean + n_dims;
  const auto standardised = [&](Index row, Index j) {
    const double value = x[(member.first_row + row) * n_dims + j];
    return isnan(value) ? 0 : (value - mean[j]) * scale[j];
  };

  const Index n_measured = scale[0] == 0 ? 0 : n_dims;  // Scales of zero draw by weight alone.
  const Draws draws = {key, member.identity};
  Race race;
  const Index first = (point % size + size - first_number % size) % size;
  for (Index row = first + lane * size; row < member.n_rows; row += lanes * size) {
    const double weight = weights ? weights[member.first_entry + row] / member.weight_unit : 1;
    if (!(weight > 0)) continue;
    double distance = 0;
#pragma unroll 4
    for (Index j = 0; j < n_measured; ++j) distance += square(standardised(row, j));
    const double importance = 1 + distance / n_dims;
    const Index number = first_number + row;
    const Words words = draws.words(unsigned(number), unsigned(number >> 32), Site::kSketch);
    const double score = weight * importance / exponential<double>(words[0]);
    const double total = race.total + weight * importance;
    if (score > race.score) race = {score, 0, importance, row};
    race.total = total;
  }
  race.merge_lanes(lanes);
  if (point >= n_members * size) return;

  if (lane == 0) point_weights[point] = race.total / race.importance;
  if (lane == 0 && leaders)
    leaders[2 * point] = race.score, leaders[2 * point + 1] = race.importance;
  for (Index i = lane; i < n_dims; i += lanes) {
    double z = raw && race.total > 0 ? x[(member.first_row + race.row) * n_dims + i] : 0;
    for (Index j = whiteners ? 0 : i; j <= i && race.total > 0 && !raw; ++j) {
      z += standardised(race.row, j) *
           (whiteners ? whiteners[(position * n_dims + i) * n_dims + j] : 1);
    }
    points[point * n_dims + i] = Stored(z);
  }
}
