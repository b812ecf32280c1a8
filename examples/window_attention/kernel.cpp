// Made of the tile product and the online softmax. A hidden key gets a weight of 0, so unlike in
// the built-in attention, a NaN among a tile's values reaches all of the tile's queries.
#include <tilefuse/kernel.h>

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kMaxQueries = 48;

void apply_gate(float* out, const float* gate, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    const Vec x = load(gate + i);
    const Vec small = exp_nonpositive(x > 0 ? -x : x);
    store(out + i, load(out + i) * (x < 0 ? small : broadcast(1)) / (1 + small));
  }
}

}  // namespace

void window_attention(const KernelTask& task) {
  const OperatorCall& call = task.call;
  const Index tokens = call.length("tokens"), dim = call.length("dim");
  const Index window = call.length("window");
  const auto [query_tile, key_tile, stride, unused] = task.schedule.tile;
  const Index tiles = ceil_div(tokens, query_tile);
  const Index head = task.unit / tiles * tokens;  // Its first row.
  const Index first = task.unit % tiles * query_tile;
  const Index queries = min_of(query_tile, tokens - first);
  const Matrix q{task.scratch, stride}, out{q[query_tile], stride}, rows{out[query_tile], stride};
  const Matrix turned{rows[key_tile], key_tile}, scores{turned[stride], key_tile};

  read_rows(call.tensor("q"), head + first, queries, q);
  scale_row(q.data, queries * stride, 1 / __builtin_sqrtf(static_cast<float>(dim)));
  fill(out.data, (query_tile + key_tile) * stride, 0);  // And `rows`, which follows it.
  OnlineSoftmax softmax[kMaxQueries];

  for (Index key = max_of(first + 1 - window, 0); key < first + queries; key += key_tile) {
    const Index keys = min_of(key_tile, first + queries - key);
    read_rows(call.tensor("k"), head + key, keys, rows);
    transpose(rows, keys, dim, turned);
    fill(scores.data, queries * key_tile, 0);
    add_product(scores, q, turned, queries, keys, dim);
    for (Index i = 0; i < queries; ++i) {
      const Index own = first + i - key;
      for (Index j = 0; j < min_of(own + 1 - window, keys); ++j) scores[i][j] = -kInfinity;
      for (Index j = max_of(own + 1, 0); j < keys; ++j) scores[i][j] = -kInfinity;
      scale_row(out[i], dim, softmax[i].add(scores[i], keys));
    }
    read_rows(call.tensor("v"), head + key, keys, rows);
    add_product(out, scores, rows, queries, dim, keys);
  }

  for (Index i = 0; i < queries; ++i) scale_row(out[i], dim, softmax[i].normalizer());
  if (call.find("gate") != nullptr) {
    read_rows(call.tensor("gate"), head + first, queries, q);
    apply_gate(out.data, q.data, queries * stride);
  }
  write_rows(out, call.tensor("out"), head + first, queries);
}

}  // namespace tilefuse::TILEFUSE_ISA
