#include "backends/reference/products.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/reference/attention.h"
#include "backends/reference/rowwise.h"

namespace tilefuse::reference {
namespace {

double decoded(const WeightView& weight, Index column, Index k) {
  const QuantizedFormat& format = *weight.format;
  const std::byte* const start = weight.at(column, 0);
  const Index place = k % format.codes_per_word();
  const auto header = load_unaligned<std::uint32_t>(start + format.header_offset(k));
  const auto word = load_unaligned<std::uint32_t>(start + format.word_offset(k - place));
  const double code = (word >> place * format.bits) % (1U << format.bits);
  return std::bit_cast<float>(header & ~kZeroPointMask) * (code - (header & kZeroPointMask));
}

double seen(const Patches& patches, Index position, Index k) {
  const Patches::Tap tap = patches.tap(k);
  const Index row = position / patches.out_width * patches.stride[0] + tap.row;
  const Index column = position % patches.out_width * patches.stride[1] + tap.column;
  const bool inside = row >= 0 && row < patches.size[0] && column >= 0 && column < patches.size[1];
  return inside ? get(patches.row(tap.channel, row), column) : 0;
}

double element(const WeightView& weight, Index column, Index k) {
  if (weight.format != nullptr) return decoded(weight, column, k);
  if (weight.patches != nullptr) return seen(*weight.patches, column, k);
  return load_element(weight.at(column, k), weight.dtype);
}

/// Which code a value gets is defined in float32, since ties are common in 16-bit data.
void round_span(std::span<double> values, float given_step) {
  float largest = 0;
  double poison = 0;
  for (double& value : values) {
    value = static_cast<float>(value);
    largest = std::max(largest, static_cast<float>(std::fabs(value)));
    poison += value * 0;
  }
  const bool uses_lowest_code = is_power_of_two(largest) && std::ranges::max(values) < largest;
  const float step = given_step > 0 ? given_step : int8_step(largest, uses_lowest_code);
  for (double& value : values) {
    const double code = std::nearbyint(static_cast<float>(value) * (1 / step));
    value = std::clamp(code, -128.0, 127.0) * step + poison;
  }
}

Values operand_for(const WeightView& weight, const Values& x) {
  Values values = x;
  if (weight.format == nullptr) return values;
  const QuantizedFormat& format = *weight.format;
  const Index count = std::ssize(x);
  for (Index k = 0; format.order != nullptr && k < count; ++k) values[k] = x[format.order[k]];
  for (Index k = 0; format.rounds_input && k < count; k += format.span) {
    round_span(std::span(values).subspan(k, min_of(format.span, count - k)), format.input_step);
  }
  return values;
}

Values sums_of(const Term& term, const Values& input, Index row, Index columns) {
  const Values x = operand_for(term.weight, input);
  Values out(columns);
  for (Index i = 0; i < columns; ++i) {
    const Index column = term.first_column + i;
    double total = 0;
    for (Index k = 0; k < std::ssize(x); ++k) total += x[k] * element(term.weight, column, k);
    total += get(term.bias, 0, column);
    if (term.scale.data != nullptr) total *= get(term.scale, column);
    if (term.row_affine != nullptr)
      total = total * term.row_affine[row].scale + term.row_affine[row].shift;
    out[i] = total + get(term.residual, row, column);
  }
  return out;
}

void solve_row(const Product& product, const Values& x, Index row, const RopeProblem* rotation) {
  const Values out = multiply(product, x, row, product.width());
  if (product.heads == nullptr) return write(product.out.row(row), out);
  const HeadOutput& heads = *product.heads;
  const Slot slot = heads.slot_of(row);
  for (Index head = 0; slot.page >= 0 && head < heads.heads; ++head) {
    Values values(out.begin() + head * heads.dim, out.begin() + (head + 1) * heads.dim);
    if (heads.norm != nullptr) values = normalized(*heads.norm, values);
    store_row(heads.rotates ? rotated(*rotation, row, values) : values,
              heads.values.row(slot.page, head, slot.token),
              heads.scales.row(slot.page, head, slot.token).data);
  }
}

}  // namespace

Values multiply(const Product& product, const Values& x, Index row, Index columns) {
  Values out = sums_of(product.term, x, row, columns);
  const Values factors =
      product.gated ? sums_of(product.factor, x, row, columns) : Values(columns, 1);
  for (Index i = 0; i < columns; ++i) out[i] = activate(product.activation, out[i]) * factors[i];
  return out;
}

Values read_input(const Input& input, Index row) {
  Values x = read(input.x.row(row), input.x.width());
  for (const Rows& part : input.more) {
    const Values more = read(part.row(row), part.width());
    x.insert(x.end(), more.begin(), more.end());
  }
  return input.norm != nullptr ? normalized(*input.norm, x) : x;
}

void solve(const LinearProblem& problem) {
  for (Index row = 0; row < problem.rows(); ++row) {
    const Values x = read_input(problem.input, row);
    for (const Product& product : problem.all()) solve_row(product, x, row, problem.rotation);
  }
}

void solve(const FfnProblem& problem) {
  for (Index row = 0; row < problem.input.x.count(); ++row) {
    const Values hidden = multiply(problem.up, read_input(problem.input, row), row, problem.hidden);
    solve_row(problem.down, hidden, row, nullptr);
  }
}

void solve(const ConvProblem& problem) {
  for (Index image = 0; image < problem.images; ++image) {
    for (Index row = 0; row < problem.filter.count(); ++row) {
      const ConvProduct product(problem, image, row / problem.group_channels());
      solve_row(product.get(), read(problem.filter.row(row), problem.filter.width()), row, nullptr);
    }
  }
}

}  // namespace tilefuse::reference
