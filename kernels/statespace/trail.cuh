// What the filter leaves behind for the way back: checkpoints, and a record after each channel of
// each step.
//
// Each thread reads back only what it wrote. A warp's words are interleaved, so they move in whole
// lines and lie at offsets that are known when compiling.

#pragma once

#include "statespace/filter.cuh"

struct Words {
  double* first;

  // This thread's, in an array with so many for each thread.
  __device__ static Words of(double* array, Index count) {
    return {array + global_thread_index() / kWarpSize * kWarpSize * count + lane_index()};
  }

  __device__ double& operator[](int word) const { return first[word * kWarpSize]; }
  __device__ Words from(Index word) const { return {first + word * kWarpSize}; }
};

// A thread's share of a filtered state. The words of the wide part are untouched if there is none.
template <typename Layout, int Threads>
struct Snapshot {
  using Kalman = Filter<Layout, Threads>;
  using Team = typename Kalman::Team;
  static constexpr int kSize = Layout::kSize, kRows = Team::kRows;
  static constexpr int kPlain = kRows + (Team::kIsLone ? kSize * (kSize + 1) / 2 : kSize);
  static constexpr int kWidth = kPlain + kRows * (kSize + 4);

  __device__ static void store(Words words, Kalman& filter) {
#pragma unroll
    for (int k = 0; k < kRows; ++k) words[k] = Team::pick(filter.mean, k);
    each_word(filter, [&](int word, double& value) { words[word] = value; });
  }

  // Of the mean, only the thread's own entries come back.
  __device__ static void load(Words words, bool is_wide, Kalman& filter, typename Team::Own& mean) {
    filter.is_wide = is_wide;
#pragma unroll
    for (int k = 0; k < kRows; ++k) mean[k] = words[k];
    each_word(filter, [&](int word, double& value) { value = words[word]; });
    Team::mirror(filter.covariance);
  }

  __device__ static void resume(Words words, bool is_wide, Kalman& filter) {
    typename Team::Own mean;
    load(words, is_wide, filter, mean);
    filter.team.share(mean, filter.mean);
  }

 private:
  template <typename Visit>
  __device__ static void each_word(Kalman& filter, Visit visit) {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        if (!Team::kIsLone || j <= k) visit(kRows + k * (k + 1) / 2 + j, filter.covariance[k][j]);
      }
    }
    if (!filter.is_wide) return;
    auto& wide = filter.wide;
    wide.each([&](int i) {
      const int first = kPlain + Team::place_of(i) * (kSize + 4);
      visit(first, wide.weights[i]), visit(first + 1, wide.unsettled[i]);
      visit(first + 2, wide.seen[i]), visit(first + 3, wide.gains[i]);
      for (int j = 0; j < kSize; ++j) visit(first + 4 + j, wide.columns[i][j]);
    });
  }
};

// The records of one span, as a stack. Each has the innovation, and if `States` a snapshot too.
template <typename Layout, int Threads, bool States>
struct Trail {
  using Kalman = Filter<Layout, Threads>;
  using State = Snapshot<Layout, Threads>;
  using Innovation = typename Kalman::Innovation;
  using Own = typename Kalman::Own;
  static constexpr int kRows = Kalman::kRows, kState = 2 + kRows;
  static constexpr int kWidth = kState + States * State::kWidth;

  Words words;
  int top = 0, n_wide = 0;  // Those that have a wide part come first.
  Innovation ahead;         // It is read a record early, which hides the wait for memory.

  // The first record has only the state before the span.
  __device__ void begin(Kalman& filter) {
    if constexpr (States) State::store(record(top).from(kState), filter), n_wide += filter.is_wide;
  }

  __device__ void push(const Innovation& found, Kalman& filter) {
    const Words own = record(++top);
    own[0] = found.error, own[1] = found.precision;
#pragma unroll
    for (int k = 0; k < kRows; ++k) own[2 + k] = found.gain[k];
    begin(filter);
  }

  // Between the last push and the first pop.
  __device__ void turn() { ahead = read(top); }

  __device__ Innovation pop() {
    const Innovation found = ahead;
    ahead = read(--top);
    return found;
  }

  // Gives the filter the state on top.
  __device__ void restore(Kalman& filter, Own& mean, bool may_be_wide) const {
    if constexpr (States) {
      State::load(record(top).from(kState), may_be_wide && top < n_wide, filter, mean);
    }
  }

  __device__ bool is_plain_before_step() const { return top - Layout::kChannels >= n_wide; }

 private:
  __device__ Words record(int number) const { return words.from(Index(number) * kWidth); }

  __device__ Innovation read(int number) const {
    const Words own = record(number);
    Innovation found;
    found.error = own[0], found.precision = own[1];
#pragma unroll
    for (int k = 0; k < kRows; ++k) found.gain[k] = own[2 + k];
    return found;
  }
};
