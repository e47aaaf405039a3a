// The statistics from which a start's emissions are estimated. `describe_windows` draws some short
// windows of a model's rows and gives each its features. Once k-means has had its turn, if it is
// wanted, `sum_windows` shares the windows out among the classes and adds up their rows.
//
// Launch: a block per start. Reference: hmm._reference.starts.

#include "common/block.cuh"
#include "common/linalg.cuh"
#include "common/philox.cuh"
#include "gpustats.hmm._records:FEW_WINDOWS"

enum RowKind : Index {
#include "gpustats.hmm._records:RowKind"
};
enum Sharing : Index {
#include "gpustats.hmm._records:Sharing"
};

struct Start {
#include "gpustats.hmm._records:START"
};

struct WindowPlan {
#include "gpustats.hmm._records:WindowPlan"
};

// The windows of one start. The whole block calls the methods that visit them all.
struct Windows : WindowPlan {
  const double* rows;
  Index* places;     // (n_windows, width): the rows, or -1 for one that has no values
  double* frame;     // (3, n_dims): each column's mean, deviation and number of values
  double* features;  // (n_windows, n_features)
  double* seen;      // (n_windows,): the share of its values that are not missing

  __device__ Windows(const WindowPlan& plan, const double* rows, Index* places, double* frames,
                     double* features, double* seen)
      : WindowPlan(plan),
        rows(rows),
        places(places + blockIdx.x * n_windows * width),
        frame(frames + blockIdx.x * 3 * n_dims),
        features(features + blockIdx.x * n_windows * n_features),
        seen(seen + blockIdx.x * n_windows) {}

  template <typename Visit>
  __device__ static void share_out(Index count, Visit visit) {
#pragma unroll 1
    for (Index i = threadIdx.x; i < count; i += blockDim.x) visit(i);
    __syncthreads();
  }

  template <typename Term>
  __device__ static double sum(Index count, Term term) {
    double total = 0;
    share_out(count, [&](Index i) { total += term(i); });
    return block_reduce(total, Sum());
  }

  // NaN for whatever is missing, or is left for the first pass to refuse.
  __device__ double value_at(Index row, Index j) const {
    const double value = row < 0 ? not_a_number<double>() : rows[row * n_dims + j];
    const bool valid = kind == kSymbols ? value >= 0 && value < n_entries : isfinite(value);
    return !valid ? not_a_number<double>() : kind == kGaussians ? value : fabs(value);
  }

  // The sum of `term` over a window's values in column j.
  template <typename Term>
  __device__ double over_window(Index w, Index j, Term term) const {
    double total = 0;
#pragma unroll 1
    for (Index t = 0; t < width; ++t) {
      const double value = value_at(places[w * width + t], j);
      total += isnan(value) ? 0 : term(value);
    }
    return total;
  }

  __device__ double n_values(Index w, Index j) const {
    return over_window(w, j, [](double) { return 1.0; });
  }

  __device__ void draw(const Start& start, Uint64 key) const {
    const Index span = min(max(start.n_rows / (4 * n_states), Index(1)), width);
    const Index n_places = start.n_rows - span + 1;
    share_out(n_windows, [&](Index w) {
      const Uint64 word = Draws{key, start.identity}.words(w, 0, Site::kWindow)[0];
      const Index first =
          n_places > n_windows ? (w * n_places + Index(word * n_places >> 32)) / n_windows : w;
      Index in_window = 0;
      for (Index t = 0; t < width; ++t) {
        const Index row = first < n_places ? start.first_row + first + t % span : -1;
        Index in_row = 0;
        for (Index j = 0; j < n_dims; ++j) in_row += !isnan(value_at(row, j));
        places[w * width + t] = in_row ? row : -1, in_window += in_row;
      }
      seen[w] = double(in_window) / (width * n_dims);
    });
  }

  __device__ void find_frame() const {
#pragma unroll 1
    for (Index j = 0; j < n_dims; ++j) {
      const auto total = [&](auto term) {
        return sum(n_windows, [&](Index w) { return over_window(w, j, term); });
      };
      const double count = total([](double) { return 1.0; });
      const double mean = total([](double x) { return x; }) / max(count, 1.0);
      const double deviation =
          sqrt(total([&](double x) { return square(x - mean); }) / max(count, 1.0));
      if (threadIdx.x > 0) continue;
      frame[j] = mean, frame[2 * n_dims + j] = count;
      frame[n_dims + j] = deviation <= 1e-14 * fabs(mean) ? 1 : deviation;
    }
    __syncthreads();
  }

  __device__ void describe_gaussians(Index w, double* own) const {
    for (Index j = 0; j < n_dims; ++j) {
      const double count = max(n_values(w, j), 1.0);
      const auto standard = [&](double x) { return (x - frame[j]) / frame[n_dims + j]; };
      const double centre = own[j] = over_window(w, j, standard) / count;
      if (width == 1) continue;
      const double squares =
          over_window(w, j, [&](double x) { return square(standard(x) - centre); });
      own[n_dims + j] = log(squares / count + 1e-4) / 2;
    }
  }

  // The roots of the rates or of the shares, which have about equal noise.
  __device__ void describe_counts(Index w, double* own) const {
    double total = 0;
    for (Index f = 0; f < n_features; ++f) {
      total += own[f] =
          kind == kSymbols
              ? over_window(w, 0, [&](double x) { return double(int(x) % int(n_features) == f); })
              : over_window(w, f, [](double x) { return x; }) / max(n_values(w, f), 1.0);
    }
    for (Index f = 0; f < n_features; ++f) {
      own[f] = sqrt(kind == kRates ? own[f] : own[f] / max(total, 1e-9));
    }
  }

  // What the windows are ranked by. It is coarse, so that rounding does not break ties.
  __device__ void find_keys(double* keys, const double* times, const Draws& draws) const {
    share_out(n_windows, [&](Index w) {
      Index last = 0;
      for (Index t = 0; t < width; ++t) last = max(last, places[w * width + t]);
      keys[w] = sharing == kSeeds    ? draws.words(w, 0, Site::kWindow)[1]
                : sharing == kStages ? times[last]
                                     : 0;
    });
    const double weight = max(sum(n_windows, [&](Index w) { return seen[w]; }), 1e-9);
#pragma unroll 1
    for (Index f = kind == kGaussians ? n_dims : 0; f < n_features && sharing == kSpreads; ++f) {
      const auto feature = [&](Index w) { return features[w * n_features + f]; };
      const double mean = sum(n_windows, [&](Index w) { return seen[w] * feature(w); }) / weight;
      share_out(n_windows, [&](Index w) {
        keys[w] += kind == kGaussians ? feature(w) : square(feature(w) - mean);
      });
    }
    share_out(n_windows, [&](Index w) {
      keys[w] = seen[w] > 0 ? rint(0x1p20 * keys[w]) : infinity<double>();
    });
  }

  __device__ void label_by_rank(const double* keys, Index* labels) const {
    const Index n_seen = max(Index(sum(n_windows, [&](Index w) { return seen[w] > 0; })), Index(1));
    share_out(n_windows, [&](Index w) {
      Index rank = 0;
      for (Index v = 0; v < n_windows; ++v)
        rank += keys[v] < keys[w] || (keys[v] == keys[w] && v < w);
      labels[w] = sharing == kSeeds ? rank : n_classes * rank / n_seen;
    });
  }

  // One entry of a window's statistics, in the layout of hmm._reference.emissions.tally.
  __device__ double statistic(Index w, Index entry) const {
    if (kind == kSymbols)
      return over_window(w, 0, [&](double x) { return double(Index(x) == entry); });
    if (kind != kGaussians) {
      return over_window(w, entry % n_dims, [&](double x) { return entry < n_dims ? 1 : x; });
    }
    // The product of entries a and b of (1, x - mean). A gap is at the mean, with its variance.
    Index a = entry > n_dims ? entry - n_dims : entry, b = entry > n_dims ? a : 0;
    if (!diagonal) {
      a = Index((sqrt(8.0 * entry + 1) - 1) / 2), b = entry - triangle_index(a, Index(0));
    }
    double total = 0;
    for (Index t = 0; t < width; ++t) {
      const Index row = places[w * width + t];
      const auto away = [&](Index i) { return i ? value_at(row, i - 1) - frame[i - 1] : 1; };
      const double product = away(a) * away(b);
      if (row >= 0) total += !isnan(product) ? product : a == b ? square(frame[n_dims + a - 1]) : 0;
    }
    return total;
  }
};

__global__ void describe_windows(const double* __restrict__ rows,  // (rows, n_dims)
                                 const Start* __restrict__ starts, Index* places, double* frames,
                                 double* features, double* seen, WindowPlan plan, Uint64 key) {
  const Windows windows(plan, rows, places, frames, features, seen);
  windows.draw(starts[blockIdx.x], key);
  windows.find_frame();
  Windows::share_out(plan.n_windows, [&](Index w) {
    double* own = windows.features + w * plan.n_features;
    plan.kind == kGaussians ? windows.describe_gaussians(w, own) : windows.describe_counts(w, own);
  });
}

__global__ void sum_windows(
    const double* __restrict__ rows,
    const double* __restrict__ times,  // (rows,), if they are shared by stage
    const Start* __restrict__ starts, Index* places, double* frames, double* features, double* seen,
    Index* labels,  // (starts, n_windows); known if they are shared by cluster
    double* keys,   // likewise, scratch
    double* sums,   // (starts, n_classes, n_entries)
    WindowPlan plan, Uint64 key) {
  const Windows windows(plan, rows, places, frames, features, seen);
  const Index n_windows = plan.n_windows, n_entries = plan.n_entries;
  labels += blockIdx.x * n_windows, keys += blockIdx.x * n_windows;
  sums += blockIdx.x * plan.n_classes * n_entries;
  if (plan.sharing != kClusters) {
    windows.find_keys(keys, times, {key, starts[blockIdx.x].identity});
    windows.label_by_rank(keys, labels);
  }
  // The keys make way for each class's share of all the windows.
  const double weight = max(Windows::sum(n_windows, [&](Index w) { return windows.seen[w]; }), 1.0);
  Windows::share_out(plan.n_classes, [&](Index c) {
    double own = 0;
    for (Index w = 0; w < n_windows; ++w) own += labels[w] == c ? windows.seen[w] : 0;
    keys[c] = own < kFewWindows ? (plan.sharing == kSeeds ? 0.25 : 1) / weight : 0;
  });
  Windows::share_out(n_entries, [&](Index entry) {
    double all = 0;
    for (Index c = 0; c < plan.n_classes; ++c) sums[c * n_entries + entry] = 0;
    for (Index w = 0; w < n_windows; ++w) {
      const double own = windows.seen[w] * windows.statistic(w, entry);
      if (labels[w] < plan.n_classes) sums[labels[w] * n_entries + entry] += own;
      all += own;
    }
    for (Index c = 0; c < plan.n_classes; ++c) sums[c * n_entries + entry] += keys[c] * all;
  });
}
