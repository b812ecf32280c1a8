// The plain operators that a graph is left with where no pattern fits.
#pragma once

#include "core/profile.h"
#include "core/rows.h"

namespace tilefuse {

enum class Function : std::uint8_t {
  kCopy,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,  ///< To `number`.
  kTanh,
  kSigmoid,
  kRound,
  kClamp,  ///< From `number` to `limit`.
  kNot,
  kFill,  ///< `number` where b is true, and otherwise a.
  // These take whole rows. The first two give one number for each.
  kMean,
  kVariance,
  kSoftmax,
  kSafeSoftmax  ///< Of a row that is all -inf: zeros, and not NaN.
};

/// Rows may also be bool or int8. To int8, values are cut towards zero and saturate.
struct ElementwiseProblem {
  Function function = Function::kCopy;
  Rows a = {}, b = {}, out = {};
  float number = 0, limit = 0;

  TILEFUSE_INLINE bool takes_whole_rows() const { return function >= Function::kMean; }
};

inline Cost cost_of(const ElementwiseProblem& problem) {
  return {0, problem.a.nbytes() + problem.b.nbytes() + problem.out.nbytes()};
}

}  // namespace tilefuse
