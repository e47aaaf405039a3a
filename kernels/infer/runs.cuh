// The records of a search for a maximum.

#pragma once

#include "common/base.cuh"

struct Survey {
  enum {
#include "gpustats.infer._records:Survey"
  };
};

struct Run {
  enum {
#include "gpustats.infer._records:Run"
  };
};

struct Phase {
  enum {
#include "gpustats.infer._records:Phase"
  };
};

struct Stop {
  enum {
#include "gpustats._fitting.stopping:Stop"
  };
};

struct Reason {
  enum {
#include "gpustats._fitting.errors:Reason"
  };
};

struct Rules {
#include "gpustats.infer._records:Rules"
};

struct Search {
#include "gpustats.infer._records:Search"
};

// What counts as one nat. Light rows shrink every gain, unless a prior sets the scale.
__device__ inline double unit_of(const double* survey, bool has_prior) {
  return has_prior ? 1 : min(survey[Survey::kWeight] / survey[Survey::kNRows], 1.0);
}
