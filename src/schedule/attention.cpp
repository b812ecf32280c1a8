#include "schedule/attention.h"

#include "schedule/plan_cache.h"
#include "schedule/tiling.h"

namespace tilefuse {
namespace {

// Measured on Zen 3 and Zen 5.
constexpr Index kMaxQueryTile = 512;
constexpr Index kMaxKeyTile = 128;
constexpr Index kMaxFewKeyTile = 512;
constexpr Index kTasksPerCore = 6;
constexpr double kMultiplyAddsPerWorker = 50e3;
constexpr Index kMaxRowsToCutKeys = 128;
constexpr Index kMinKeysPerTask = 1024;
constexpr Index kKeysPerRow = 32;  // Keeps the unmerged states small beside the keys.
constexpr Index kSpareKeys = 4;    // A register tile may run this far past the last key.

}  // namespace

AttentionScratch attention_scratch(const AttentionShape& shape, Index query_tile, Index key_tile,
                                   Index panel) {
  constexpr Index kPointerFloats = sizeof(void*) / kFloatBytes;
  const Index rows = round_up(query_tile, panel);
  AttentionScratch scratch{.key_tile = key_tile};
  scratch.query_stride = round_up(shape.dim, kLineFloats);
  scratch.output_stride = round_up(shape.value_dim, 2 * kLineFloats);  // A line of 16-bit values.
  scratch.key_stride = padded_stride(scratch.query_stride);
  scratch.value_stride = padded_stride(scratch.output_stride);
  const Index keys = scratch.score_stride = round_up(key_tile + kSpareKeys, kLineFloats);

  ScratchLayout layout;
  scratch.queries = layout.add(rows * scratch.query_stride);
  scratch.outputs = layout.add(rows * scratch.output_stride);
  for (Index* per_row : {&scratch.maxima, &scratch.sums, &scratch.factors, &scratch.query_positions,
                         &scratch.slopes, &scratch.streams_low, &scratch.streams_high}) {
    *per_row = layout.add(rows);
  }
  scratch.keys = layout.add(key_tile * scratch.key_stride);
  scratch.values = layout.add(key_tile * scratch.value_stride);
  scratch.key_rows = layout.add(2 * keys * kPointerFloats);  // The next tile's too.
  scratch.value_rows = layout.add(keys * kPointerFloats);
  for (Index* per_key : {&scratch.key_positions, &scratch.key_scales, &scratch.value_scales}) {
    *per_key = layout.add(keys);
  }
  scratch.scores = layout.add(panel * keys);
  scratch.bias = layout.add(panel * keys);
  scratch.staging = layout.add(panel * keys);
  scratch.transit = scratch.keys;
  const Index transit = panel * max_of(scratch.key_stride, scratch.value_stride);
  layout.add(max_of(scratch.transit + transit - layout.floats(), 0));
  scratch.zeros = layout.add(scratch.output_stride);
  scratch.floats = layout.floats();
  return scratch;
}

Index AttentionPlan::keys_per_task(Index rows) const {
  if (rows > kMaxRowsToCutKeys || takes_all_as_many) return kUnbounded;
  return round_up(max_of(kMinKeysPerTask, kKeysPerRow * rows),
                  layout(has_few_queries(rows)).key_tile);
}

AttentionShape bucket_of(AttentionShape shape) {
  shape.batch = length_bucket(shape.batch);
  shape.q_len = length_bucket(shape.q_len);
  shape.kv_len = length_bucket(shape.kv_len);
  return shape;
}

AttentionPlan plan_attention(const AttentionShape& shape, const Machine& machine) {
  AttentionPlan plan{.takes_all_as_many = shape.summation == Summation::kAsForManyRows};
  const Index panel = plan.panel = machine.tile.queries;
  const Index rows = max_of(shape.q_len * shape.group, 1);
  const Index heads = max_of(shape.batch * shape.kv_heads, 1);
  // The rest of the cache is for the inputs on their way through.
  const Index budget = machine.caches.l2 * 3 / 4 / kFloatBytes;
  const auto floats = [&](Index query_tile, Index key_tile) {
    return attention_scratch(shape, query_tile, key_tile, panel).floats;
  };

  // A panel's scores stay in L1 from one product to the next; half the budget is kept for queries.
  Index& key_tile = plan.many.key_tile;
  key_tile = fit(min_of(kMaxKeyTile, machine.caches.l1 / 2 / kFloatBytes / panel), kLineFloats);
  while (key_tile > kLineFloats && floats(0, key_tile) > budget / 2) {
    key_tile -= kLineFloats;
  }
  // A few queries wait for memory, and nothing is fetched during a softmax: longer tiles are
  // better.
  Index few_key_tile = kMaxFewKeyTile;
  while (few_key_tile > kLineFloats && floats(1, few_key_tile) > budget) few_key_tile /= 2;
  if (floats(1, kLineFloats) * kFloatBytes > machine.caches.l2) {
    key_tile = few_key_tile = kLineFloats - kSpareKeys;
  }
  if (shape.key_tile > 0) key_tile = few_key_tile = shape.key_tile;
  plan.few = attention_scratch(shape, 1, few_key_tile, panel);

  const Index keys = min_of(shape.kv_len, shape.reach.left + shape.reach.right + 1);
  const double work = static_cast<double>(heads) * static_cast<double>(max_of(rows, 4)) *
                      static_cast<double>(keys) * static_cast<double>(shape.dim + shape.value_dim);
  plan.split.workers = workers_for(work, kMultiplyAddsPerWorker, machine);

  // Every tile of queries stages the keys again, so tiles are as long as balance allows.
  const Index tasks = plan.split.workers > 1 ? kTasksPerCore * plan.split.workers : 1;
  const Index cuts = max_of(1, keys / plan.keys_per_task(rows));
  Index longest =
      fit(min_of(kMaxQueryTile, round_up(rows / ceil_div(tasks, heads * cuts), panel)), panel);
  while (longest > panel && floats(longest, key_tile) > budget) longest -= panel;
  plan.query_tile = shape.query_tile > 0 ? shape.query_tile : even_piece(rows, longest, panel);
  plan.many = attention_scratch(shape, plan.query_tile, key_tile, panel);
  return plan;
}

}  // namespace tilefuse
