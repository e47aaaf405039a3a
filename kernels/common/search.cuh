// Bisection among running sums, as for a draw by inversion.

#pragma once

// The first of `count` running sums that is above `value`, or else the last.
template <typename Sum, typename Position>
__device__ Position first_above(const Sum* sums, Position count, Sum value) {
  Position low = 0, high = count - 1;
  while (low < high) {
    const Position middle = (low + high) / 2;
    if (sums[middle] > value) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}
