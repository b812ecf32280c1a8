// Reading tensors of indices, whose contents are checked as they are read.
#pragma once

#include <vector>

#include "core/rows.h"
#include "core/scalar.h"
#include "ops/checks.h"

namespace tilefuse {

inline Index index_at(Span span, Index i) {
  return span.dtype == DType::kInt32 ? load_unaligned<std::int32_t>(span.at(i))
                                     : load_unaligned<std::int64_t>(span.at(i));
}

/// All elements of an integral [..., count] tensor, each of which must be below `limit`. That is
/// how many `things` `owner` has.
std::vector<Index> checked_indices(const Checks& checks, Argument indices, Index limit,
                                   const char* owner, const char* things);

/// Reads offsets into the first axis of `packed`, one run after another.
class Offsets {
 public:
  /// `meaning` says why there are `runs + 1`; `things` is what `packed` has along that axis.
  Offsets(const Checks& checks, Argument argument, Index runs, Argument packed,
          const char* meaning = "one offset more than there are sequences",
          const char* things = "tokens");

  Index end() const { return end_; }
  Range next();

 private:
  const Checks& checks_;
  const char* name_;
  Argument packed_;
  const char* things_;
  Span values_;
  Index place_ = 0;
  Index end_ = 0;
};

}  // namespace tilefuse
