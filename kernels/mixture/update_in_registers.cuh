// The M-step of a small mixture, as short a chain of instructions as it can be: each thread keeps
// one row of one component's matrices in registers. It gives what update.cuh does.

#pragma once

#include "common/warp.cuh"
#include "mixture/records.cuh"

template <int K, int D, bool Diagonal, bool Pooled>
struct RowUpdate {
  // A component's lanes: one for each row, and one for its weight.
  static constexpr int kLanes = next_power_of_two(D + 1), kRow = Diagonal ? 1 : D;
  static constexpr int kWidth = 1 + moment_count(D, Diagonal);
  static constexpr bool kTied = Pooled && !Diagonal;

  const int k = min(threadIdx.x / kLanes, unsigned(K - 1)), lane = threadIdx.x % kLanes;
  const int i = min(lane, D - 1);
  double mean, covariance[kRow], factor[kRow], whitener[kRow];
  double logarithm;  // of the whitener's diagonal entry, or of the weight
  double offset;     // before the shift
  bool singular = false, cancels = false, amplifies = false;

  // Whether this warp has any rows.
  __device__ static bool works() { return warp_index() * kWarpSize < K * kLanes; }

  // The moments about each mean, summed over the components. The whole block calls this.
  __device__ static void pool(const double* sums, double* pooled) {
    for (int at = threadIdx.x; at < D * D; at += blockDim.x) {
      const int a = at / D + 1, c = at % D + 1;
      if (c > a) continue;
      double sum = 0;
#pragma unroll 1
      for (const double* m = sums + 1; m < sums + K * kWidth; m += kWidth) {
        const double square_of_mean = m[triangle_index(a, 0)] / m[0] * m[triangle_index(c, 0)];
        if (!(m[0] < kEmptyCount))
          sum += about_mean(m[triangle_index(a, c)], square_of_mean, a == c);
      }
      pooled[triangle_index(a, c)] = sum;
    }
    __syncthreads();
  }

  // The whole warp calls this.
  __device__ void propose(const Mixture& old, const double* sums, const double* pooled,
                          double total, double floor) {
    const double* moments = sums + k * kWidth + 1;
    const bool empty = moments[0] < kEmptyCount;
    const double share = empty ? 0 : 1 / moments[0], share_of_all = 1 / total;
    double shift = 0;
#pragma unroll
    for (int c = 0; c < kRow; ++c) {
      factor[c] = old.factor(k)[i * kRow + c];
      shift += factor[c] * moments[Diagonal ? 1 + i : triangle_index(c + 1, 0)];
    }
    shift *= share;
    mean = old.mean(k)[i] + shift;

    double inverse_deviation;
    if constexpr (Diagonal) {
      const double summed = moments[1 + D + i] * share * old.covariance(k)[i];
      double variance = about_mean(summed, square(shift), true) + floor;
      if (Pooled) variance = warp_reduce<kLanes>(lane < D ? variance : 0, Sum()) / D;
      covariance[0] = empty ? old.covariance(k)[i] : variance;
      inverse_deviation = whitener[0] = rsqrt(covariance[0]);
      factor[0] = covariance[0] * inverse_deviation;
      cancels = summed > kTrustedGrowth * covariance[0];
    } else {
      double summed = 0;
#pragma unroll
      for (int c = kTied ? 0 : k, n = 0; n < (kTied ? K : 1); ++n) {
        summed += sums[(c + n) * kWidth + 1 + triangle_index(i + 1, i + 1)];
      }
      const double scale = kTied ? share_of_all : share, old_pivot = old.factor(k)[i * D + i];
      unwhiten(old, kTied ? pooled : moments, scale, kTied ? 0 : shift, floor, empty && !kTied);
      inverse_deviation = factor_and_invert();
      cancels = summed * scale * square(old_pivot * inverse_deviation) > kTrustedGrowth;
    }
    logarithm = log(lane < D ? inverse_deviation : moments[0] * share_of_all);
    singular = lane < D && !isfinite(logarithm);
    offset = warp_reduce<kLanes>(lane <= D ? logarithm : 0, Sum()) - 0.5 * kLog2Pi * D;
  }

  __device__ void store(const Mixture& mixture, double shift) const {
    if (threadIdx.x >= K * kLanes) return;
    if (lane < D) mixture.mean(k)[i] = mean;
    if (lane == D) mixture.log_weight(k) = logarithm, mixture.offset(k) = offset - shift;
    if (threadIdx.x == D) mixture.shift() = shift;
    if (lane >= D || (kTied && k > 0)) return;
#pragma unroll
    for (int c = 0; c < kRow; ++c) {
      mixture.factor(k)[i * kRow + c] = factor[c];
      mixture.whitener(k)[i * kRow + c] = whitener[c];
      if (c <= i) mixture.covariance(k)[i * kRow + c] = covariance[c];
      if (!Diagonal && c < i) mixture.covariance(k)[c * D + i] = covariance[c];
    }
  }

 private:
  __device__ static double from_row(double value, int row) {
    return __shfl_sync(kAllLanes, value, row, kLanes);
  }

  // covariance = scale L S L^T - shift shift^T + floor, with this row of L in `factor`.
  __device__ void unwhiten(const Mixture& old, const double* moments, double scale, double shift,
                           double floor, bool stays) {
    double product[D] = {};
#pragma unroll
    for (int at = 0; at < D * D; ++at) {
      const int a = at / D + 1, c = at % D + 1;
      product[c - 1] +=
          factor[a - 1] * moments[a > c ? triangle_index(a, c) : triangle_index(c, a)];
    }
#pragma unroll
    for (int j = 0; j < D; ++j) {
      double sum = 0;
#pragma unroll
      for (int c = 0; c < D; ++c) {
        if (c <= j) sum += product[c] * old.factor(k)[j * D + c];
      }
      covariance[j] =
          about_mean(sum * scale, shift * from_row(shift, j), i == j) + (i == j ? floor : 0);
      if (stays) covariance[j] = old.covariance(k)[i * D + j];
    }
  }

  // Returns the whitener's diagonal entry, which is NaN if the pivot is lost in rounding.
  __device__ double factor_and_invert() {
    double own_variance = 0, own_root = 0, own_pivot = 0;
#pragma unroll
    for (int c = 0; c < D; ++c) {
      factor[c] = covariance[c];
      whitener[c] = i == c;
      if (i == c) own_variance = covariance[c];
    }
#pragma unroll
    for (int j = 0; j < D; ++j) {
      const double pivot = from_row(factor[j], j), root = rsqrt(pivot);
      if (i == j) own_pivot = pivot, own_root = root;
      factor[j] = i >= j ? factor[j] * root : 0;
      // Rows of the whitener are scaled at the end, so until then row j has a 1 on its diagonal.
      const double multiple = i > j ? factor[j] * root : 0;
#pragma unroll
      for (int c = 0; c < D; ++c) {
        if (c > j) factor[c] -= factor[j] * from_row(factor[j], c);
        if (c < j && j < D - 1) whitener[c] -= multiple * from_row(whitener[c], j);
      }
      whitener[j] -= multiple;
    }
    double amplified = 0;  // the square of twice the growth
#pragma unroll
    for (int c = 0; c < D; ++c) {
      whitener[c] *= own_root;
      amplified += square(whitener[c]) * from_row(own_variance, c);
    }
    amplifies = amplified > square(2 * kTrustedGrowth);
    return is_pivot(own_pivot, own_variance) ? own_root : not_a_number<double>();
  }
};
