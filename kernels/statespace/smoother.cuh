// The way back through a filtered series. Reference: _statespace._reference.backward.
//
// `score` and `information` are Durbin and Koopman's r and N: the slope, and minus the curvature,
// of the later observations' log-likelihood by the state's mean. They give both the smoothed state
// and the gradient. While the filter has a wide part W D W', three products with it are carried
// back too, since forming them anew would multiply rounding errors by the weights:
//
//   shift = D W' r,   cross = N W D,   spread = D - D W' N W D

#pragma once

#include "statespace/slopes.cuh"

template <typename Layout, int Threads, bool Gradient>
struct Smoother {
  using Kalman = Filter<Layout, Threads>;
  using Team = typename Kalman::Team;
  using Whole = typename Team::Whole;
  using Own = typename Team::Own;
  static constexpr int kSize = Layout::kSize, kRows = Team::kRows, kPitch = Team::kPitch;
  static constexpr bool kMovesTransition = Gradient && Layout::Transition::kCount > 0;
  static constexpr bool kMovesLoading = Gradient && Layout::Loading::kCount > 0;
  static constexpr bool kNeedsStates = !Gradient || kMovesTransition || kMovesLoading;

  struct Products {
    double shift[kSize], pulled[kSize], cross[kSize][kPitch], spread[kSize][kPitch];
  };

  struct Memory {
    typename Kalman::Memory filter;
    Choose<kNeedsStates, Products, double> products;
  };

  Kalman& filter;  // It holds the filtered state at the point that has been reached.
  Products& products;
  Own filtered_mean;
  Whole score = {};
  typename Team::Matrix information = {};
  Slopes<Layout, Threads> slopes;
  bool is_wide = false, is_undetermined = false;

  __device__ Smoother(Kalman& filter, Memory& memory)
      : filter(filter), products(reinterpret_cast<Products&>(memory.products)) {}

  // After the last step. Nothing is left to learn there, unless the series goes on `later`.
  __device__ void start(const double* later) {
    if (later) Kalman::load(later, score, information);
    if (!kNeedsStates || !filter.is_wide) return;
    is_undetermined = filter.wide.has_weight_from(kInfiniteFrom);
    unfold(score);
    complete_spread();
  }

  __device__ double mean(int k) const { return mean_given(score, k); }

  // `information` must have been published.
  __device__ double variance(int k) const {
    const Whole& plain = filter.covariance[k];
    double total = Team::pick(plain, k);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      double product = 0;
#pragma unroll
      for (int j = 0; j < kSize; ++j) product += filter.team.at(information, i, j) * plain[j];
      total -= plain[i] * product;
    }
    if (!is_wide) return total;
    if (is_undetermined && filter.variance(k) >= kInfiniteFrom) return infinity<double>();
    const double* row = filter.wide.columns[Team::row(k)];
#pragma unroll 1
    for (int l = 0; l < kSize; ++l) {
      if (row[l] == 0) continue;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        total += row[l] * (products.spread[l][j] * row[j] - 2 * plain[j] * products.cross[j][l]);
      }
    }
    return total;
  }

  // A diffuse observation adds nothing to the likelihood, so the gradient leaves out its variance.
  __device__ void undo_update(int channel, const typename Kalman::Innovation& found, bool counts) {
    Whole gain, bent;
    Own own_bent;
    filter.team.share(found.gain, gain);
#pragma unroll
    for (int k = 0; k < kRows; ++k) own_bent[k] = Team::dot(information[k], gain);
    filter.team.share(own_bent, bent);
    const double pull = found.error * found.precision - Team::dot(gain, score);
    const double stiffness = found.precision + Team::dot(gain, bent);
    const double own_part = Gradient && found.precision * Layout::kDiffuseFrom <= 1 ? 0 : 1;
    if (kNeedsStates && is_wide) pull_cross(gain);

    if (Gradient && counts) {
      slopes.offset[channel][0] += pull;
      slopes.noise[channel][0] += (pull * pull - stiffness) / 2;
#pragma unroll
      for (int k = 0; k < (kMovesLoading ? kRows : 0); ++k) {
        slopes.loading[channel][k] += pull * mean(k) - own_part * found.gain[k] +
                                      Team::dot(filter.covariance[k], bent) +
                                      wide_dot(k, products.pulled);
      }
    }
    const auto& loading = filter.system.loading;
    loading.row(channel, [&](int j, double value, int) { score[j] += value * pull; });
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      double own = 0;
      loading.row(channel,
                  [&](int j, double value, int) { own = j == Team::row(k) ? value : own; });
      const double across = stiffness * own - own_bent[k];
#pragma unroll
      for (int j = 0; j < kSize; ++j) information[k][j] -= own * bent[j];
      loading.row(channel, [&](int j, double value, int) { information[k][j] += across * value; });
    }
    Team::mirror(information);
    if (kNeedsStates && is_wide) undo_wide_update(channel, found.error, own_part);
  }

  // The filter must hold the state before the step.
  __device__ void undo_prediction(Index step, bool counts) {
    const auto& transition = filter.system.transition;
    if (Gradient && counts) add_process_slopes();
    Whole earlier;
#pragma unroll
    for (int j = 0; j < kSize; ++j) earlier[j] = score[j];
    transition.template apply<true>(earlier);
#pragma unroll
    for (int k = 0; k < kRows; ++k) transition.template apply<true>(information[k]);
    filter.team.publish(information);

    const bool unfolds = kNeedsStates && filter.is_wide && !is_wide;
    if (unfolds) unfold(earlier);
    if (kMovesTransition && counts) add_transition_slopes(earlier);
    filter.team.transpose(information);
#pragma unroll
    for (int k = 0; k < kRows; ++k) transition.template apply<true>(information[k]);
    filter.team.keep_symmetric(information, step);
#pragma unroll
    for (int j = 0; j < kSize; ++j) score[j] = earlier[j];
    if (kNeedsStates && is_wide) move_cross();
    if (unfolds) complete_spread();
  }

  // The derivatives by the initial mean and covariance, once every step has been undone.
  __device__ void store_initial_slopes(double* out) {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const double own = Team::pick(score, k);
#pragma unroll
      for (int j = 0; j < kSize; ++j) information[k][j] = (own * score[j] - information[k][j]) / 2;
    }
    Kalman::store(score, information, out);
  }

 private:
  // The thread's k-th row of W, times a vector.
  __device__ double wide_dot(int k, const double* vector) const {
    double total = 0;
    if (!is_wide) return total;
#pragma unroll 1
    for (int l = 0; l < kSize; ++l) total += filter.wide.columns[Team::row(k)][l] * vector[l];
    return total;
  }

  __device__ double mean_given(const Whole& slope, int k) const {
    return filtered_mean[k] + Team::dot(filter.covariance[k], slope) + wide_dot(k, products.shift);
  }

  __device__ void add_process_slopes() {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const double own = Team::pick(score, k);
      slopes.drift[0][k] += own;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        slopes.process[k][j] += (own * score[j] - information[k][j]) / 2;
      }
    }
    Team::mirror(slopes.process);
  }

  // `information` is published, and is N A.
  __device__ void add_transition_slopes(const Whole& earlier) {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const double smoothed = mean_given(earlier, k);
#pragma unroll Layout::Transition::kUnroll
      for (int i = 0; i < kSize; ++i) {
        bool is_free = false;
        filter.system.transition.row(i, [&](int, double, int slot) { is_free |= slot >= 0; });
        if (!is_free) continue;
        double slope = score[i] * smoothed - wide_dot(k, products.cross[i]);
#pragma unroll
        for (int l = 0; l < kSize; ++l) {
          slope -= filter.team.at(information, i, l) * filter.covariance[k][l];
        }
        slopes.transition[i][k] += slope;
      }
    }
  }

  // Forms the products where the filter folded its wide part, which was harmless by then.
  __device__ void unfold(const Whole& slope) {
    const auto& wide = filter.wide;
    wide.each([&](int l) {
      double total = 0;
#pragma unroll
      for (int j = 0; j < kSize; ++j) total += slope[j] * wide.columns[j][l];
      products.shift[l] = wide.weights[l] * total;
    });
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
#pragma unroll 1
      for (int l = 0; l < kSize && Team::is_active(); ++l) {
        double total = 0;
#pragma unroll
        for (int j = 0; j < kSize; ++j) total += information[k][j] * wide.columns[j][l];
        products.cross[Team::row(k)][l] = wide.weights[l] * total;
      }
    }
    Team::sync();
    is_wide = true;
  }

  __device__ void complete_spread() {
    if constexpr (Gradient) return;
    const auto& wide = filter.wide;
    wide.each([&](int i) {
      for (int j = 0; j < kSize; ++j) {
        double total = i == j;
        for (int l = 0; l < kSize; ++l) total -= wide.columns[l][i] * products.cross[l][j];
        products.spread[i][j] = wide.weights[i] * total;
      }
    });
  }

  __device__ void move_cross() {
    filter.wide.each([&](int l) {
      Whole column;
#pragma unroll
      for (int j = 0; j < kSize; ++j) column[j] = products.cross[j][l];
      filter.system.transition.template apply<true>(column);
#pragma unroll
      for (int j = 0; j < kSize; ++j) products.cross[j][l] = column[j];
    });
  }

  __device__ void pull_cross(const Whole& gain) {
    filter.wide.each([&](int l) {
      double total = 0;
#pragma unroll
      for (int j = 0; j < kSize; ++j) total += products.cross[j][l] * gain[j];
      products.pulled[l] = total;
    });
  }

  __device__ void undo_wide_update(int channel, double error, double own_part) {
    const auto& wide = filter.wide;
    wide.each([&](int l) {
      const double change = own_part * wide.gains[l] - products.pulled[l];
      filter.system.loading.row(
          channel, [&](int j, double value, int) { products.cross[j][l] += value * change; });
      products.shift[l] += wide.gains[l] * error;
    });
    wide.each([&](int i) {
      wide.undo_update(products.cross[i]);
      if (!Gradient) wide.undo_update(products.spread[i]);
      if (i == 0) wide.undo_update(products.shift);
    });
    if (!Gradient) wide.each([&](int l) { wide.undo_update(&products.spread[0][l], kPitch); });
  }
};
