#include "ops/rope.h"

#include <cmath>

#include "core/scalar.h"
#include "ops/dispatch.h"
#include "tilefuse/rope.h"

namespace tilefuse {

void check_inv_freq(const Checks& checks, Argument inv_freq, Index dim) {
  if (inv_freq.tensor->dtype != DType::kFloat64) checks.floating(inv_freq);
  checks.well_formed(inv_freq);
  checks.rank(inv_freq, 1, 1, "[pairs]");
  if (2 * inv_freq.tensor->shape[0] > dim) {
    checks.fail(inv_freq.name, " has ", inv_freq.tensor->shape[0], " entries; expected at most ",
                dim / 2, ", half of dim");
  }
}

Dims rotary_table_shape(const Tensor& positions, const Tensor& inv_freq) {
  const Checks checks("rope");
  checks.integral({"position_ids", positions});
  checks.rank({"position_ids", positions}, 2, 2, "[batch, tokens]");
  check_inv_freq(checks, {"inv_freq", inv_freq}, kMaxElements);
  return {positions.shape[0], positions.shape[1], 2 * inv_freq.shape[0]};
}

void make_rotary_tables(const Tensor& positions, const Tensor& inv_freq, double scale,
                        const Tensor& cos, const Tensor& sin) {
  const auto number = [](Span span, Index i) {
    return static_cast<float>(load_element(span.at(i), span.dtype));
  };
  const Rows places(as_column(positions));
  const Rows tables[] = {Rows(cos), Rows(sin)};
  const Span steps = Rows(inv_freq).row(0);
  const Index pairs = inv_freq.shape[0];
  for (Index token = 0; token < places.count(); ++token) {
    for (Index pair = 0; pair < pairs; ++pair) {
      const float angle = number(places.row(token), 0) * number(steps, pair);
      const float values[] = {std::cos(angle), std::sin(angle)};
      for (int i = 0; i < 2; ++i) {
        const Span row = tables[i].row(token);
        store_element(row.at(pair), row.dtype, values[i] * scale);
        std::memcpy(row.at(pairs + pair), row.at(pair), row.step);
      }
    }
  }
}

void rope(const Tensor& x, const Tensor& positions, const Tensor& inv_freq, const Tensor& out,
          const RopeOptions& options, const Context& context) {
  const Checks checks("rope");
  checks.floating({"x", x});
  checks.rank({"x", x}, 3, 3, "[tokens, heads, dim]");
  checks.integral({"positions", positions});
  checks.shape({"positions", positions}, {x.shape[0]}, "one for each token of x");
  check_inv_freq(checks, {"inv_freq", inv_freq}, x.shape[2]);
  checks.same_dtype({"out", out}, {"x", x});
  checks.shape({"out", out}, x.shape, "like x");
  checks.writable({"out", out}, {{"positions", positions}, {"inv_freq", inv_freq}}, {{"x", x}});
  dispatch("rope",
           RopeProblem{.tokens = x.shape[0],
                       .heads = x.shape[1],
                       .pairs = inv_freq.shape[0],
                       .interleaved = options.interleaved,
                       .x = Rows(x),
                       .out = Rows(out),
                       .positions = Rows(as_column(positions)),
                       .inv_freq = Rows(inv_freq)},
           context);
}

}  // namespace tilefuse
