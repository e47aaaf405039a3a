// The Kalman filter of one series. Channels are taken one at a time, so nothing is inverted and any
// of them may be missing. The covariance is a plain part plus, at first, a wide one (wide.cuh).

#pragma once

#include "common/workspace.cuh"
#include "gpustats._statespace.records:LEAST_VARIANCE"
#include "statespace/wide.cuh"

// The log-likelihood so far. Variances are multiplied up, which spares a logarithm for each.
template <typename Layout>
struct Likelihood {
  double squares = 0, mantissa = 1;
  Index exponent = 0, count = 0;

  __device__ void add(double error, double variance, double precision) {
    if (variance >= Layout::kDiffuseFrom && variance < infinity<double>()) return;
    squares += variance > 0 && variance < Layout::kDiffuseFrom ? error * error * precision
                                                               : not_a_number<double>();
    mantissa *= variance;
    const int whole = exponent_of(mantissa);
    mantissa *= power_of_two<double>(-whole);
    exponent += whole, ++count;
  }

  __device__ void store(double* totals) const {
    totals[kValue] = -0.5 * (squares + log(mantissa) + exponent * kLn2 + count * kLog2Pi);
    totals[kCount] = count, totals[kMismatches] = 0;
  }
};

// A thread group's memory: a lone thread's is its own, and a larger group's is the block's.
template <typename Memory, int Threads, bool OnChip>
struct GroupMemory {
  Choose<Threads == 1, Memory, char> local;

  __device__ Memory& of(unsigned char* buffer, Index group_bytes) {
    if constexpr (Threads == 1) {
      return local;
    } else {
      return *group_workspace<Memory, Threads, OnChip>(buffer, group_bytes);
    }
  }
};

template <typename Layout, int Threads>
struct Filter {
  static constexpr int kSize = Layout::kSize, kChannels = Layout::kChannels;
  using Team = Group<kSize, Threads>;
  using Whole = typename Team::Whole;
  using Own = typename Team::Own;
  using Matrix = typename Team::Matrix;
  static constexpr int kRows = Team::kRows, kChannelUnroll = Layout::Loading::kUnroll;
  static constexpr int kMoments = kSize + kSize * kSize;
  static constexpr int kSeamWidth = kMoments + kSize, kStateWidth = 2 * kMoments + kSize;

  struct Memory {
    Choose<Threads == 1, double, typename Team::Exchange> exchange;
    Wide<kSize, Threads> wide;
  };

  // What a channel was expected to show, and how it then moved the state.
  struct Innovation {
    double expected, variance, precision, error;
    Own gain;
  };

  Team team;
  Wide<kSize, Threads>& wide;
  System<Layout, Threads> system;
  Whole mean, predicted_variances;
  Matrix covariance, process;
  bool is_wide;

  __device__ explicit Filter(Memory& memory)
      : team{reinterpret_cast<typename Team::Exchange*>(&memory.exchange)}, wide(memory.wide) {}

  template <bool Varying>
  __device__ void load_entries(const double* entries) {
    system.template load<Varying>(entries);
    if constexpr (Layout::Process::kVaries == Varying) {
#pragma unroll
      for (int k = 0; k < kRows; ++k) {
#pragma unroll
        for (int j = 0; j < kSize; ++j) process[k][j] = kEmptySum;
        system.process.row(Team::row(k), [&](int j, double value, int) { process[k][j] = value; });
      }
    }
  }

  // From the model's initial state, unless there is an earlier one to go on from.
  __device__ void start(const double* entries, const double* earlier) {
    load_entries<false>(entries);
    if (earlier) return load(earlier);
    const double* initial = entries + Layout::kInitial;
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      mean[j] = initial[j];
#pragma unroll
      for (int k = 0; k < kRows; ++k) covariance[k][j] = 0;
    }
    wide.factor(initial + kSize);
    is_wide = true;
  }

  __device__ void predict(Index step, Index patience) {
    system.transition.apply(mean);
    system.drift.row(0, [&](int j, double value, int) { mean[j] += value; });
#pragma unroll
    for (int k = 0; k < kRows; ++k) system.transition.apply(covariance[k]);
    team.publish(covariance);
    team.transpose(covariance);
#pragma unroll
    for (int k = 0; k < kRows; ++k) system.transition.apply(covariance[k], process[k]);
    team.keep_symmetric(covariance, step);
    if (is_wide) {
      wide.predict(system.transition);
      // Under a loading that varies, what has been seen so far says nothing of what may come.
      fold_if_harmless(step >= patience && !Layout::Loading::kVaries);
    }
    if constexpr (kChannels > 1) {
      Own own;
#pragma unroll
      for (int k = 0; k < kRows; ++k) own[k] = Team::pick(covariance[k], k);
      team.share(own, predicted_variances);
    }
  }

  // If `value` is missing, the state stays as it is and only the forecast is filled in.
  __device__ Innovation observe(int channel, double value) {
    Innovation found = {};
    Own own_cross;
    Whole cross;
#pragma unroll
    for (int k = 0; k < kRows; ++k) own_cross[k] = system.loading.dot(channel, covariance[k]);
    team.share(own_cross, cross);
    const double plain = plain_variance(channel, cross);
    found.expected = system.offset.at(channel) + system.loading.dot(channel, mean);
    found.variance = is_wide ? plain + wide.look(system.loading, channel) : plain;
    found.error = value - found.expected;
    if (isnan(value)) return found;

    found.precision = plain == 0 ? 0 : 1 / plain;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      found.gain[k] = own_cross[k] * found.precision;
#pragma unroll
      for (int j = 0; j < kSize; ++j) covariance[k][j] -= found.gain[k] * cross[j];
    }
    Team::mirror(covariance);
    double pull = found.error * found.precision;
    if (is_wide) {
      wide.update(plain, found.gain);
      team.share(found.gain, cross);
      found.precision = 1 / found.variance, pull = found.error;
    }
#pragma unroll
    for (int j = 0; j < kSize; ++j) mean[j] += cross[j] * pull;
    return found;
  }

  __device__ double variance(int k) const {
    return Team::pick(covariance[k], k) + (is_wide ? wide.variance(Team::row(k)) : 0);
  }

  // A vector and a matrix, as a seam and a state begin.
  __device__ static void store(const Whole& vector, const Matrix& matrix, double* out) {
    if (!Team::is_active()) return;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      out[Team::row(k)] = Team::pick(vector, k);
#pragma unroll
      for (int j = 0; j < kSize; ++j) out[(1 + Team::row(k)) * kSize + j] = matrix[k][j];
    }
  }

  __device__ static void load(const double* in, Whole& vector, Matrix& matrix) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      vector[j] = in[j];
#pragma unroll
      for (int k = 0; k < kRows; ++k) matrix[k][j] = in[(1 + Team::row(k)) * kSize + j];
    }
  }

  // A state that is still wide matches no other. Only a seam that follows a step has its shocks.
  __device__ void store_seam(double* seam, bool follows_a_step) const {
    store(mean, covariance, seam);
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (follows_a_step && Team::is_active())
        seam[kMoments + Team::row(k)] = Team::pick(process[k], k);
    }
    if (is_wide && Team::lane() == 0) seam[0] = not_a_number<double>();
  }

  __device__ void store(double* state) const {
    store(mean, covariance, state);
    double* rest = state + kMoments;
    wide.each([&](int i) {
      rest[i] = is_wide ? wide.weights[i] : 0;
      rest[kSize + i] = is_wide ? wide.unsettled[i] : 0;
      for (int j = 0; j < kSize; ++j) rest[(2 + i) * kSize + j] = is_wide ? wide.columns[i][j] : 0;
    });
  }

  __device__ void load(const double* state) {
    load(state, mean, covariance);
    const double* rest = state + kMoments;
    wide.each([&](int i) {
      wide.weights[i] = rest[i], wide.unsettled[i] = rest[kSize + i];
      wide.seen[i] = wide.gains[i] = 0;
      for (int j = 0; j < kSize; ++j) wide.columns[i][j] = rest[(2 + i) * kSize + j];
    });
    is_wide = wide.has_weight_from(Limits<double>::kTiny);
  }

 private:
  // Zero if the step's earlier channels have left it nothing but rounding. NaN if it could pass for
  // diffuse.
  __device__ double plain_variance(int channel, const Whole& cross) const {
    const double total = system.noise.at(channel) + system.loading.dot(channel, cross);
    double size = 0;
    if constexpr (kChannels > 1) {
      system.loading.row(channel, [&](int j, double value, int) {
        size += square(value) * predicted_variances[j];
      });
    }
    if (total >= Layout::kDiffuseFrom) return not_a_number<double>();
    return total <= kLeastVariance * size ? 0 : total;
  }

  __device__ void fold_if_harmless(bool trusts_the_past) {
    Own own;
    Whole harms;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const double plain = Team::pick(covariance[k], k);
      own[k] = !wide.is_harmless(Team::row(k), plain, trusts_the_past);
    }
    team.share(own, harms);
    if (Team::dot(harms, harms) > 0) return;
#pragma unroll
    for (int k = 0; k < kRows; ++k) wide.add_row(Team::row(k), covariance[k]);
    Team::mirror(covariance);
    is_wide = false;
  }
};
