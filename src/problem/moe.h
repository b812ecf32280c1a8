// The validated steps of an expert layer. Indices have been checked and copied.
#pragma once

#include <vector>

#include "problem/linear.h"

namespace tilefuse {

struct RouteProblem {
  Rows logits;
  Rows bias = {};
  Rows weights, ids;
  bool sigmoid = false;
  bool normalize = true;
  double scale = 1;
  Index groups = 1;
  Index top_groups = 1;
};

/// Rows that take the same matrix. Never empty, and each begins where the last ended.
struct Group {
  Index matrix = 0;
  Range rows;
};

/// A product whose weight and bias are the first of several.
struct GroupedProduct {
  Product first;
  Index matrix_bytes = 0;  ///< From one to the next.

  Product of(Index matrix) const;
};

struct GroupedProblem {
  Input input;
  GroupedProduct product;
  std::span<const Group> groups;
};

/// out[i] = residual[i] + the sum over k of weights[i][k] * rows[i * terms + k]
struct CombineProblem {
  Rows rows;
  Index terms = 1;
  Rows weights = {};  ///< Not given: ones.
  Rows residual = {};
  Rows out;
};

/// Feed-forward blocks of one shape. Each has a group of rows, and a row is one of the tokens.
struct ExpertSet {
  GroupedProduct up, down;  ///< Without outputs.
  Index hidden = 0;
  std::vector<Group> groups = {};
  std::vector<Index> tokens = {};
  std::vector<float> weights = {};
};

/// A token's terms are added in the order of the sets and their rows, whatever other tokens come.
struct MoeProblem {
  Input input;
  std::vector<ExpertSet> sets = {};
  Rows residual = {};
  Rows out = {};
};

Cost cost_of(const RouteProblem& problem);
Cost cost_of(const GroupedProblem& problem);
Cost cost_of(const CombineProblem& problem);
Cost cost_of(const MoeProblem& problem);

}  // namespace tilefuse
