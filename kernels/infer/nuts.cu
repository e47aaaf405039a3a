// Chains of the No-U-Turn sampler. Every turn of the loop is one leapfrog step, wherever a chain is
// in its tree, so the threads of a warp evaluate the model together and none waits for another.
//
// If `Resident`, a chain sums its own rows, for up to `budget` steps. Otherwise a launch takes one
// step, from the totals that sum_rows has made at `points`.
//
// Launch: a thread or a warp for each chain. Reference, where the method is described:
// infer._reference.chains.

#include "infer/chain.cuh"

template <int N, int Lanes, bool Dense>
struct Sampler : Chain<N, Lanes, Dense> {
  using Base = Chain<N, Lanes, Dense>;
  using Base::at;
  using Base::copy_position;
  using Base::each;
  using Base::record;
  using Base::total;
  enum { kFirst, kLast, kSum };  // the momenta that stand for a subtree

  Sampling sampling;
  Draws random;
  const Index* edges;
  double* draws;  // (n_draws, N + 2)

  __device__ void begin(const double* centre, const double* factor) {
    each([&](int i) {
      at(Slot::kCentre, i) = centre[i];
      at(Slot::kEnd, i) = Tuning::kScatter * (2 * uniform<double>(words(i, Site::kStart)[0]) - 1);
      for (int j = Dense ? 0 : i; j <= i; ++j) this->factor(i, j) = factor[Dense ? i * N + j : i];
    });
    record.phase = ChainPhase::kStarting, record.step = Tuning::kFirstStep;
    this->locate(Slot::kEnd);
  }

  // Takes the totals at the point, and sets the next point.
  __device__ __forceinline__ void advance(const double* totals) {
    const double value = this->absorb(totals);
    const bool begins_tree = record.phase == ChainPhase::kStarting ? start(value) : extend(value);
    if (begins_tree) begin_tree();
    if (record.phase == ChainPhase::kLeaping) {
      each([&](int i) {
        at(Slot::kMomentum, i) += record.step / 2 * at(Slot::kEnd + 1, i);
        at(Slot::kEnd, i) += record.step * at(Slot::kMomentum, i);
      });
    }
    this->locate(Slot::kEnd);
  }

 private:
  __device__ Words words(Index item, unsigned site) const {
    return random.words(unsigned(item), unsigned(record.iteration), site);
  }

  __device__ double& subtree(int level, int which, int i) const {
    return at(Base::kSubtrees + 3 * level + which, i);
  }

  __device__ __forceinline__ bool start(double value) {
    if (isfinite(value)) {
      copy_position(Slot::kDraw, Slot::kEnd), record.draw_value = value;
      return true;
    }
    each([&](int i) { at(Slot::kEnd, i) /= 2; });
    if (++record.n_points > Tuning::kMostRetreats) record.phase = ChainPhase::kFailed;
    return false;
  }

  __device__ __forceinline__ void begin_tree() {
    double squared = 0;
    each([&](int i) {
      const double momentum = normals<double>(words(i, Site::kMomentum))[0];
      at(Slot::kMomentum, i) = momentum, squared += square(momentum);
      subtree(0, kFirst, i) = subtree(0, kLast, i) = subtree(0, kSum, i) = momentum;
    });
    copy_position(Slot::kEnd, Slot::kDraw), copy_position(Slot::kOtherEnd, Slot::kDraw);
    record.energy = total(squared) / 2 - record.draw_value;
    record.phase = ChainPhase::kLeaping, record.n_points = 1;
    record.weight = 1, record.new_weight = record.accepted = 0;
  }

  // Adds the end to the tree. Returns whether a new tree is to begin.
  __device__ __forceinline__ bool extend(double value) {
    double squared = 0;
    each([&](int i) {
      squared += square(at(Slot::kMomentum, i) += record.step / 2 * at(Slot::kEnd + 1, i));
    });
    const double log_weight = max(record.energy + value - total(squared) / 2, -infinity<double>());
    const Index leaf = record.n_points++;
    const double weight = exp(min(log_weight, Tuning::kMostFall));
    record.accepted += min(weight, 1.0);
    const bool diverged = log_weight < -Tuning::kDivergent;
    bool turned = false, is_deepest = false;
    if (!diverged) {
      const Words chance = words(leaf, Site::kTree);
      record.new_weight += weight;
      if (uniform<double>(chance[0]) * record.new_weight < weight) {
        copy_position(Slot::kOffer, Slot::kEnd), record.offer_value = value;
      }
      const int level = merge(leaf, turned);
      if (leaf + 1 == Index(1) << level) {
        if (uniform<double>(chance[1]) * record.weight < record.new_weight) {
          copy_position(Slot::kDraw, Slot::kOffer), record.draw_value = record.offer_value;
        }
        record.weight += record.new_weight, record.new_weight = 0;
        is_deepest = level == sampling.max_depth && !turned;
        if (!turned && !is_deepest && chance[2] % 2 == 1) reverse(level);
      }
    }
    if (!diverged && !turned && !is_deepest) return false;
    finish(diverged, is_deepest);
    return record.phase == ChainPhase::kLeaping;
  }

  // Joins the new point to the subtrees that it completes, up to any that makes a U-turn. Returns
  // the level that the merged subtree has reached.
  __device__ __forceinline__ int merge(Index leaf, bool& turned) const {
    each([&](int i) { at(Slot::kFirst, i) = at(Slot::kSum, i) = at(Slot::kMomentum, i); });
    int level = 0;
    for (; leaf >> level & 1 && !turned; ++level) {
      double products[6] = {};
      each([&](int i) {
        const double first = at(Slot::kFirst, i), last = at(Slot::kMomentum, i);
        const double left_first = subtree(level, kFirst, i), left_last = subtree(level, kLast, i);
        const double whole = subtree(level, kSum, i) + at(Slot::kSum, i);
        const double left = subtree(level, kSum, i) + first, right = left_last + at(Slot::kSum, i);
        products[0] += whole * left_first, products[1] += whole * last;
        products[2] += left * left_first, products[3] += left * first;
        products[4] += right * left_last, products[5] += right * last;
        at(Slot::kFirst, i) = left_first, at(Slot::kSum, i) = whole;
      });
      // For two single points the three tests are one.
      for_each<6>([&](int k) { turned |= (k < 2 || level > 0) && total(products[k]) <= 0; });
    }
    each([&](int i) {
      subtree(level, kFirst, i) = at(Slot::kFirst, i), subtree(level, kSum, i) = at(Slot::kSum, i);
      subtree(level, kLast, i) = at(Slot::kMomentum, i);
    });
    return level;
  }

  __device__ void reverse(int level) const {
    each([&](int i) {
      const double first = subtree(level, kFirst, i);
      subtree(level, kFirst, i) = -subtree(level, kLast, i);
      subtree(level, kLast, i) = at(Slot::kMomentum, i) = -first;
      subtree(level, kSum, i) = -subtree(level, kSum, i);
      for_each<2>([&](int k) {
        const double other = at(Slot::kOtherEnd + k, i);
        at(Slot::kOtherEnd + k, i) = at(Slot::kEnd + k, i), at(Slot::kEnd + k, i) = other;
      });
    });
  }

  __device__ __forceinline__ void finish(bool diverged, bool is_deepest) {
    const Index n_steps = record.n_points - 1, number = record.iteration++ - sampling.n_warmup;
    const double acceptance = record.accepted / n_steps;
    if (number < 0) return tune_step(acceptance), tune_metric();
    double* draw = draws + number * (N + 2);
    this->locate(Slot::kDraw);
    each([&](int i) { draw[i] = this->point[i]; });
    const double value = record.draw_value - this->log_jacobian();
    if (threadIdx.x % Lanes == 0) draw[N] = value, draw[N + 1] = diverged;
    record.n_steps += n_steps, record.n_divergent += diverged, record.n_deepest += is_deepest;
    record.acceptance += acceptance;
    if (number + 1 == sampling.n_draws) record.phase = ChainPhase::kDone;
  }

  __device__ __forceinline__ void tune_step(double acceptance) {
    const double n = double(++record.n_tuned), miss = sampling.target_acceptance - acceptance;
    record.mean_miss += (miss - record.mean_miss) / (n + Tuning::kDelay);
    const double log_step =
        log(10 * Tuning::kFirstStep) - sqrt(n) / Tuning::kShrinkage * record.mean_miss;
    record.log_mean_step += (log_step - record.log_mean_step) * exp(-Tuning::kDecay * log(n));
    record.step = exp(record.iteration < sampling.n_warmup ? log_step : record.log_mean_step);
  }

  __device__ __forceinline__ void tune_metric() {
    const Index window = record.window, edge = edges[window];
    record.window += record.iteration == edge;
    if (window == 0 || edge < 0) return;
    const double n = double(record.iteration - edges[window - 1]);
    this->observe(n);
    if (record.iteration < edge) return;
    Base::whiten(*this, n);
    record.n_tuned = record.n_points = 0, record.mean_miss = 0;
    record.phase = ChainPhase::kStarting, record.step = Tuning::kFirstStep;
  }
};

// A step is a long run of dependent instructions, which only other warps can hide. So a small model
// is held to the 128 registers with which a multiprocessor runs four blocks.
template <typename Stage, int Lanes, bool Dense, bool Resident>
__global__ void __launch_bounds__(128, Stage::kFree <= 8 ? 4 : 1)
    nuts(Members members, Sampling sampling,
         const double* __restrict__ bounds,                 // (2, kFree)
         const double* __restrict__ centres,                // (members, kFree)
         const double* __restrict__ factors,                // (members, kFree[, kFree])
         const Index* __restrict__ edges, Record* records,  // (chains,), zeroed
         double* vectors,  // (chains, n_slots, kFree), zeroed; interleaved if Lanes is 1
         double* points,   // (chains, kFree)
         double* totals,   // (chains, 1 + kFree)
         double* draws,    // (chains, n_draws, kFree + 2)
         Index n_slots, Index count, Index budget, Uint64 key) {
  constexpr int N = Stage::kFree;
  const Index number = global_thread_index() / Lanes, owner = number / sampling.n_chains;
  if (number >= count) return;
  Sampler<N, Lanes, Dense> chain;
  chain.record = records[number];
  if (chain.record.phase >= ChainPhase::kDone) return;
  chain.vectors = vectors + number * (Lanes == 1 ? 1 : n_slots * N);
  chain.stride = Lanes == 1 ? count : 1;
  chain.bounds = bounds, chain.point = points + number * N;
  chain.sampling = sampling, chain.edges = edges;
  chain.random = {key, members.number(owner) * sampling.n_chains + number % sampling.n_chains};
  chain.draws = draws + number * sampling.n_draws * (N + 2);
  totals += number * (1 + N);

  if (chain.record.phase == ChainPhase::kNew) {
    chain.begin(centres + owner * N, factors + owner * N * (Dense ? N : 1));
    if (!Resident) budget = 0;
  }
  const Member<Stage::kArrays> member(members, owner);
  for (; budget > 0 && chain.record.phase < ChainPhase::kDone; --budget) {
    if constexpr (Resident) {
      double own[1 + N];
      member.template sum<Stage, Lanes>(chain.point, 0, 0, member.n_rows, true, own);
      if (threadIdx.x % Lanes == 0) for_each<1 + N>([&](int j) { totals[j] = own[j]; });
      sync_lanes<Lanes>();
    }
    chain.advance(totals);
  }
  sync_lanes<Lanes>();
  if (threadIdx.x % Lanes == 0) records[number] = chain.record;
}
