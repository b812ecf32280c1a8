#include <tilefuse/kernel.h>

namespace tilefuse::TILEFUSE_ISA {
namespace {

void read_features(const Tensor& tensor, Index first, Index count, Matrix rows) {
  read_rows(tensor, first, count, rows);
  for (Index i = 0; i < count * rows.stride; i += kLanes) {
    const Vec x = load(rows.data + i);
    store(rows.data + i, x > 0 ? x + 1 : exp_nonpositive(x > 0 ? Vec{} : x));
  }
}

}  // namespace

// The values get one more column, of ones, whose result is the sum of the weights.
void linear_attention(const KernelTask& task) {
  const OperatorCall& call = task.call;
  const Index tokens = call.length("tokens"), dim = call.length("dim");
  const Index ones = call.length("value_dim");
  const auto [chunk, padded_dim, width, unused] = task.schedule.tile;
  float* free = task.scratch;
  const auto take = [&](Index rows, Index stride) {
    return Matrix{std::exchange(free, free + rows * stride), stride};
  };
  const Matrix state = take(padded_dim, width), q = take(chunk, padded_dim),
               k = take(chunk, padded_dim);
  const Matrix turned_k = take(padded_dim, chunk), v = take(chunk, width),
               weights = take(chunk, chunk), out = take(chunk, width);
  fill(task.scratch, free - task.scratch, 0);

  for (Index token = 0; token < tokens; token += chunk) {
    const Index first = task.unit * tokens + token;
    const Index count = min_of(chunk, tokens - token);
    read_features(call.tensor("q"), first, count, q);
    read_features(call.tensor("k"), first, count, k);
    read_rows(call.tensor("v"), first, count, v);
    for (Index i = 0; i < count; ++i) v[i][ones] = 1;

    fill(weights.data, chunk * (chunk + width), 0);  // And `out`, which follows it.
    transpose(k, count, dim, turned_k);
    add_product(weights, q, turned_k, count, count, dim);
    for (Index i = 0; i < count; ++i) {
      for (Index j = i + 1; j < count; ++j) weights[i][j] = 0;
    }
    add_product(out, weights, v, count, width, count);
    add_product(out, q, state, count, width, dim);
    add_transposed_product(state, k, v, dim, width, count);

    const auto eps = static_cast<float>(call.number("eps"));
    for (Index i = 0; i < count; ++i) scale_row(out[i], ones, 1 / (out[i][ones] + eps));
    write_rows(out, call.tensor("out"), first, count);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
