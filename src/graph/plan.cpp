#include "graph/plan.h"

#include <algorithm>

#include "graph/arena.h"
#include "graph/import.h"
#include "graph/strides.h"
#include "ops/checks.h"

namespace tilefuse::graph {
namespace {

using Home = Place::Home;

Index bytes_of(const Tensor& tensor) { return tensor.numel() * dtype_size(tensor.dtype); }

Place viewed(Place place, const Tensor& view) {
  place.tensor = view;
  return place;
}

bool is_same(const Place& a, const Place& b) {
  bool same = a.home == b.home && a.index == b.index && a.offset == b.offset;
  for (int axis = 0; axis < a.tensor.rank(); ++axis)
    same = same && (a.tensor.shape[axis] == 1 || a.tensor.strides[axis] == b.tensor.strides[axis]);
  return same;
}

std::vector<TensorType> types_of_results(const Node& node) {
  if (node.op == Op::kCustom) return node.settings.results;
  if (node.op == Op::kAddNorm) return {2, {node.at(kX)->dtype, node.shape}};
  std::vector<TensorType> types;
  for (std::size_t i = 1; i < node.inputs.size(); ++i)
    types.push_back({node.at(i)->dtype, node.at(i)->shape});
  return types;
}

class Planner {
 public:
  Planner(const Ir& ir, const std::vector<Node*>& order, const std::vector<Tensor>& given,
          const Lengths& lengths)
      : lengths_(lengths), wishes_(order.size()), items_(order.size()) {
    for (const Node* node : order) {
      plan_.places.push_back({at_node(node->name, [&] { return dense_like(*node, lengths); })});
      if (node->op == Op::kItem) items_[node->at(0)->position].push_back(node);
    }
    const auto given_place = [&](std::size_t index) {
      Tensor tensor = given[index];
      tensor.data = nullptr;
      return Place{tensor, Home::kGiven, static_cast<Index>(index)};
    };
    for (std::size_t i = 0; i < ir.inputs.size(); ++i) {
      const Index position = ir.inputs[i]->position;
      const bool is_needed =
          position >= 0 && position < std::ssize(order) && order[position] == ir.inputs[i];
      if (is_needed) plan_.places[position] = given_place(i);
    }
    for (std::size_t i = 0; i < ir.outputs.size(); ++i)
      wish(*ir.outputs[i], given_place(ir.inputs.size() + i));
    for (auto node = order.rbegin(); node != order.rend(); ++node) pass_wish_on(**node);
    for (const Node* node : order) at_node(node->name, [&] { place(*node); });
    for (std::size_t i = 0; i < ir.outputs.size(); ++i) {
      const Place target = given_place(ir.inputs.size() + i);
      if (!is_same(place_of(*ir.outputs[i]), target)) copy(*ir.outputs[i], *ir.outputs[i], target);
    }
  }

  Plan finish() {
    Arena arena = pack_arena(lifetimes_);
    plan_.arena_offsets = std::move(arena.offsets);
    plan_.memory.arena = arena.bytes;
    plan_.memory.largest_live_set = arena.largest_live_set;
    return std::move(plan_);
  }

 private:
  Place& place_of(const Node& node) { return plan_.places[node.position]; }

  /// A layout in which the value would spare a copy. An output's comes first.
  void wish(const Node& node, const Place& place) {
    std::optional<Place>& known = wishes_[node.position];
    if (!known || (known->home != Home::kGiven && place.home == Home::kGiven)) known = place;
  }

  void pass_wish_on(const Node& node) {
    std::optional<Place> wanted = wishes_[node.position];
    if (node.op == Op::kReshape) {
      if (!wanted) wanted = Place{place_of(node).tensor, Home::kArena};
      const Node& input = *node.at(0);
      if (const auto view = reshaped(wanted->tensor, place_of(input).tensor.shape))
        wish(input, viewed(*wanted, *view));
    } else if (node.op == Op::kPermute && wanted) {
      Index back[kMaxRank];
      for (int i = 0; i < node.axes(); ++i) back[node.settings.axes[i]] = i;
      wish(*node.at(0), viewed(*wanted, permuted(wanted->tensor, back)));
    }
  }

  Place in_arena(const Tensor& layout) {
    const Index step = std::ssize(plan_.steps);
    lifetimes_.push_back({bytes_of(layout), step, step});
    return {layout, Home::kArena, std::ssize(lifetimes_) - 1};
  }

  /// Kernels write rows fast, so a wish for gaps within them is not granted.
  Place memory_for(const Node& node) {
    const std::optional<Place>& wanted = wishes_[node.position];
    const bool is_granted = wanted && (node.axes() == 0 || wanted->tensor.strides.back() == 1 ||
                                       wanted->tensor.numel() == wanted->tensor.shape.back() ||
                                       is_same(*wanted, viewed(*wanted, place_of(node).tensor)));
    if (is_granted && wanted->home == Home::kGiven) return *wanted;
    return in_arena(is_granted ? wanted->tensor : place_of(node).tensor);
  }

  void keep_until_this_step(const Node& value) {
    const Place& place = place_of(value);
    if (place.home == Home::kArena) lifetimes_[place.index].last_step = std::ssize(plan_.steps);
  }

  void add_step(Step step) {
    Index bytes = 0;
    for (const Place& result : step.results) bytes += bytes_of(result.tensor);
    plan_.memory.written += bytes;
    if (bytes > 0) plan_.steps.push_back(std::move(step));
  }

  void copy(const Node& node, const Node& source, const Place& target) {
    keep_until_this_step(source);
    add_step({&node, {target}, place_of(source)});
  }

  void place(const Node& node) {
    if (node.op == Op::kConstant || node.op == Op::kNumber) {
      place_of(node).tensor = node.value;
    } else if (is_view(node.op)) {
      place_of(node) = view_for(node);
    } else if (node.op != Op::kInput && node.op != Op::kItem && !node.inlined) {
      for_each_read(node, [&](const Node& value) { keep_until_this_step(value); });
      add_step({&node, results_for(node)});
    }
  }

  std::vector<Place> results_for(const Node& node) {
    if (!node.has_items()) return {place_of(node) = memory_for(node)};
    std::vector<Place> results;
    const std::vector<const Node*>& items = items_[node.position];
    for (const auto& [dtype, shape] : types_of_results(node)) {
      const auto item = std::ranges::find(items, std::ssize(results),
                                          [](const Node* one) { return one->settings.axis; });
      results.push_back(
          item != items.end()
              ? place_of(**item) = memory_for(**item)
              : in_arena(dense_like({.op = node.op, .dtype = dtype, .shape = shape}, lengths_)));
    }
    return results;
  }

  Place view_for(const Node& node) {
    Place place = place_of(*node.at(0));
    const Tensor dense = place_of(node).tensor;
    if (node.op == Op::kPermute) return viewed(place, permuted(place.tensor, node.settings.axes));
    if (node.op == Op::kExpand) return viewed(place, expanded(place.tensor, dense.shape));
    if (node.op == Op::kSlice) return slice_of(place, node, dense.shape);
    if (const auto view = reshaped(place.tensor, dense.shape)) return viewed(place, *view);
    const Place copied = in_arena(dense);
    copy(node, *node.at(0),
         viewed(copied, Tensor::dense(nullptr, dense.dtype, place.tensor.shape)));
    return copied;
  }

  Place slice_of(Place place, const Node& node, const Dims& shape) const {
    const auto axis = static_cast<int>(node.settings.axis);
    const Index begin = node.settings.begin.value(lengths_);
    const Index step = node.settings.step;
    Tensor& tensor = place.tensor;
    const Index size = std::exchange(tensor.shape[axis], shape[axis]);
    if (shape[axis] == 0) return place;
    if (begin < 0 || begin >= size || shape[axis] - 1 > (size - 1 - begin) / step)
      fail("slice", "it takes ", shape[axis], " from ", begin, "; expected a part of ", size);
    if (tensor.numel() > 0) place.offset += begin * tensor.strides[axis] * dtype_size(tensor.dtype);
    if (shape[axis] > 1) tensor.strides[axis] *= step;
    return place;
  }

  const Lengths& lengths_;
  Plan plan_;
  std::vector<std::optional<Place>> wishes_;
  std::vector<std::vector<const Node*>> items_;
  std::vector<Lifetime> lifetimes_;
};

}  // namespace

Tensor dense_like(const Node& node, const Lengths& lengths) {
  Tensor anywhere = Tensor::dense(&node, node.dtype, {});
  anywhere = expanded(anywhere, values_of(node.shape, lengths));
  Checks(name_of(node.op)).well_formed({"its result", anywhere});
  return Tensor::dense(nullptr, node.dtype, anywhere.shape);
}

Plan make_plan(const Ir& ir, const std::vector<Node*>& order, const std::vector<Tensor>& given,
               const Lengths& lengths) {
  return Planner(ir, order, given, lengths).finish();
}

}  // namespace tilefuse::graph
