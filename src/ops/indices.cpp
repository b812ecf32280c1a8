#include "ops/indices.h"

namespace tilefuse {

std::vector<Index> checked_indices(const Checks& checks, Argument indices, Index limit,
                                   const char* owner, const char* things) {
  const Rows rows(*indices.tensor);
  std::vector<Index> values;
  values.reserve(indices.tensor->numel());
  for (Index row = 0; rows.width() > 0 && row < rows.count(); ++row) {
    const Span span = rows.row(row);
    for (Index i = 0; i < rows.width(); ++i) {
      const Index value = values.emplace_back(index_at(span, i));
      if (value < 0 || value >= limit) {
        checks.fail(indices.name, " has ", value, " for token ", row, "; expected 0 to ", limit - 1,
                    ", as ", owner, " has ", limit, " ", things);
      }
    }
  }
  return values;
}

Offsets::Offsets(const Checks& checks, Argument argument, Index runs, Argument packed,
                 const char* meaning, const char* things)
    : checks_(checks), name_(argument.name), packed_(packed), things_(things) {
  checks.integral(argument);
  checks.shape(argument, {runs + 1}, meaning);
  values_ = Rows(*argument.tensor).row(0);
  if (index_at(values_, 0) != 0)
    checks.fail(name_, "[0] is ", index_at(values_, 0), "; expected 0");
}

Range Offsets::next() {
  const Range run{end_, index_at(values_, ++place_)};
  const Index count = packed_.tensor->shape[0];
  if (run.end < run.begin || run.end > count) {
    checks_.fail(name_, "[", place_, "] is ", run.end, "; expected ", run.begin, " to ", count,
                 ", as offsets never decrease and ", packed_.name, " has ", count, " ", things_);
  }
  end_ = run.end;
  return run;
}

}  // namespace tilefuse
