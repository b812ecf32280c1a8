#include "schedule/moe.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "support.h"

namespace tilefuse::test {
namespace {

struct AnyExperts {
  Array plain;
  Weight weight;

  AnyExperts(Random& random, DType dtype, const Dims& shape, bool may_round_input)
      : plain(random.array(dtype, shape, 1 / std::sqrt(static_cast<double>(shape.back() + 1)))),
        weight(plain.tensor()) {
    const Scheme scheme = may_round_input ? static_cast<Scheme>(random.between(0, 3))
                                          : random.pick({Scheme::kW8A16, Scheme::kW4A16});
    if (random.one_in(2)) weight = random.one_in(2) ? pack(plain) : quantize(plain, scheme);
  }
};

/// Sometimes all the same, and a token may name an expert twice.
Array random_ids(Random& random, const Dims& shape, Index experts) {
  const Index least = random.one_in(4) ? experts - 1 : 0;
  Array ids(random.pick({DType::kInt32, DType::kInt64}), shape, random.layout());
  for (Index i = 0; i < ids.tensor().numel(); ++i)
    ids.set(i, static_cast<double>(random.between(least, experts - 1)));
  return ids;
}

TEST(Moe, RandomLayersMatchTheReference) {
  for (int seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.float_type();
    const Index experts = random.between(1, 6);
    const Index tokens = random.pick<Index>({1, random.between(0, 9), random.between(10, 60)});
    const Index depth = random.between(0, 90);
    const Index hidden = random.between(0, 50);
    const Index width = random.pick<Index>({random.between(0, 70), 300});
    const Array x = random.array(dtype, {tokens, depth});
    const Array ids = random_ids(random, {tokens, random.between(0, 3)}, experts);
    const Array weights = random.array(random.float_type(), ids.tensor().shape);
    const AnyExperts gate_up(random, dtype, {experts, 2 * hidden, depth}, true);
    const AnyExperts down(random, dtype, {experts, width, hidden}, false);
    const AnyExperts shared_up(random, dtype, {42, depth}, true);
    const AnyExperts shared_down(random, dtype, {width, 21}, false);
    const Array shared_weights = random.array(dtype, {tokens});
    const Array residual = random.array(dtype, {tokens, width});
    MoeOptions options{random.pick({Activation::kSilu, Activation::kGeluTanh})};
    if (random.one_in(2)) options.shared = {shared_up.weight, shared_down.weight};
    if (options.shared && random.one_in(2)) options.shared->weights = shared_weights;
    if (random.one_in(2)) options.residual = residual;
    expect_conformance(random, {{dtype, {tokens, width}, 2 * tolerance(dtype)}},
                       [&](const std::vector<Array>& out, const Context& context) {
                         moe(x, ids, weights, gate_up.weight, down.weight, out[0], options,
                             context);
                       });
  }
}

TEST(Moe, RandomStepsMatchTheReference) {
  for (int seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.float_type();
    const Index experts = random.between(1, 6);
    const Index tokens = random.between(0, 40);
    const Index depth = random.between(0, 130);
    const Index width = random.between(0, 80);
    const Array x = random.array(dtype, {tokens, depth});
    const Array ids = random_ids(random, {tokens, random.between(0, 3)}, experts);
    const Array weights = random.array(random.float_type(), ids.tensor().shape);
    const Index count = ids.tensor().numel();
    const Array rows(dtype, {count, depth}, random.layout());
    const Array offsets(DType::kInt32, {experts + 1}, random.layout());
    const Array places(DType::kInt64, ids.tensor().shape, random.layout());
    moe_permute(x, ids, {rows, offsets, places});

    GroupedLinearOptions options{.activation =
                                     random.pick({Activation::kNone, Activation::kGeglu})};
    const Index columns = is_gated(options.activation) ? 2 * width : width;
    const AnyExperts matrices(random, dtype, {experts, columns, depth}, true);
    const Array bias = random.array(random.float_type(), {experts, columns});
    if (random.one_in(2)) options.bias = bias;
    if (random.one_in(2)) options.on_group = [](Index, Index, Index) {};
    expect_conformance(
        random,
        {{dtype, {count, width}, tolerance(dtype)}, {dtype, {tokens, depth}, tolerance(dtype)}},
        [&](const std::vector<Array>& out, const Context& context) {
          grouped_linear(rows, matrices.weight, offsets, out[0], options, context);
          moe_combine(rows, places, weights, out[1], x.tensor(), context);
        });
  }
}

TEST(Moe, RandomRoutingMatchesTheReference) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.float_type();
    RouteOptions options{random.pick({Scoring::kSoftmax, Scoring::kSigmoid}), random.one_in(2),
                         random.pick({1.0, 2.5})};
    options.groups = random.between(1, 4);
    options.top_groups = random.between(1, options.groups);
    const Index size = random.between(1, 9);
    const Array logits = random.array(dtype, {random.between(1, 30), options.groups * size}, 3);
    for (const double special : {double{NAN}, double{INFINITY}, -double{INFINITY}, 1.0, 1.0})
      logits.set(random.between(0, logits.tensor().numel() - 1), special);
    const Array bias = random.array(DType::kFloat32, {options.groups * size}, 0.3);
    if (random.one_in(2)) options.correction_bias = bias;
    const Dims shape = route_shape(logits, random.between(0, options.top_groups * size));
    expect_conformance(random, {{dtype, shape, tolerance(dtype)}, {DType::kInt32, shape, 0}},
                       [&](const std::vector<Array>& out, const Context& context) {
                         moe_route(logits, out[0], out[1], options, context);
                       });
  }
}

std::vector<Group> groups_of(const std::vector<Index>& sizes) {
  std::vector<Group> groups;
  Index row = 0;
  for (const Index size : sizes) {
    groups.push_back({std::ssize(groups), {row, row + size}});
    row += size;
  }
  return groups;
}

TEST(MoeSchedule, TasksCoverEachGroupOnceAndShareOutEvenlyHoweverUnevenTheGroups) {
  const LinearShape shape{.columns = 2048, .depth = 768, .layout = WeightLayout::kPanels};
  const std::vector<Index> cases[] = {
      {4096}, {1, 1, 1, 1, 1, 1, 1, 1}, {1}, {500, 1, 1, 1, 2, 1, 1}, std::vector<Index>(64, 64)};
  for (const std::vector<Index>& sizes : cases) {
    for (const int cores : {2, 8}) {
      const Machine machine{cores, {32 << 10, 512 << 10, 32 << 20}, {6, 16, 6, 128, 48, 16}};
      const std::vector<Group> groups = groups_of(sizes);
      const GroupedPlan plan = plan_grouped(shape, groups, machine);
      std::map<Index, Index> covered;
      for (const GroupedPlan::Wave& wave : plan.waves) {
        EXPECT_LE(wave.rows.size(), wave_rows(groups, machine));
        std::vector<Index> loads(cores);
        Index total = 0;
        for (Index i = wave.tasks.begin; i < wave.tasks.end; ++i) {
          const GroupedPlan::Task& task = plan.tasks[i];
          const Index area = task.rows.size() * task.columns.size();
          covered[plan.pieces[task.piece].group.matrix] += area;
          *std::ranges::min_element(loads) += area;
          total += area;
        }
        EXPECT_LE(std::ranges::max(loads) * cores, total * 6 / 5);
      }
      for (const Group& group : groups)
        EXPECT_EQ(covered[group.matrix], group.rows.size() * shape.columns);
    }
  }
}

}  // namespace
}  // namespace tilefuse::test
