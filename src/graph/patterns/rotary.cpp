// The rotary embedding: with tables as wide as a head, or half as wide, by halves or interleaved.
#include "graph/rule.h"

namespace tilefuse::graph {
namespace {

/// Whether two slices are the two elements of every pair along the last axis.
bool are_pairs(const Node& one, const Node& other, bool interleaved) {
  const Node& x = *one.at(0);
  const Index step = interleaved ? 2 : 1;
  const auto takes = [&](const Node& slice, const Size& begin) {
    return slice.settings.axis == x.axes() - 1 && slice.settings.begin == begin &&
           slice.settings.step == step && slice.size(-1) * 2 == x.size(-1);
  };
  return takes(one, 0) && takes(other, interleaved ? 1 : one.size(-1));
}

bool joins_two_along_last(const Node& concat) {
  return concat.inputs.size() == 2 && concat.settings.axis == concat.axes() - 1;
}

Node* by_whole_tables(Match& m) {
  if (!are_pairs(*m["one"], *m["other"], false) || !joins_two_along_last(*m["turned"]))
    return m.refuse("the parts that change places are not the halves of the last axis");
  if (m["x"]->shape != m.root.shape) return m.refuse("its tables broadcast the result");
  return m.make(Op::kRope, {m["x"], m["cos"], m["sin"]});
}

/// Gives each element of a pair the pair's entry.
Node* widened(Ir& ir, Node* table, const Size& pairs, bool interleaved) {
  Shape shape = table->shape;
  shape.back() = pairs;
  table = ir.expand(table, shape);
  const int place = table->axes() - (interleaved ? 0 : 1);
  shape.insert(shape.begin() + place, 1);
  table = ir.reshape(table, shape);
  shape[place] = 2;
  table = ir.expand(table, shape);
  shape.pop_back();
  shape.back() = pairs * 2;
  return ir.reshape(table, shape);
}

Node* by_half_tables(Match& m) {
  const Node& one = *m["one"];
  const bool interleaved = m["stacked"] != nullptr;
  Shape stacked = one.shape;
  stacked.emplace_back(1);
  const bool is_joined = interleaved
                             ? m["stacked"]->shape == stacked && m.root.at(1)->shape == stacked
                             : m.root.shape == m["x"]->shape;
  if (!are_pairs(one, *m["other"], interleaved) || !joins_two_along_last(m.root) || !is_joined ||
      m["first"]->shape != one.shape || m["second"]->shape != one.shape || one.axes() == kMaxRank ||
      m["cos"]->axes() == 0 || m["sin"]->axes() == 0) {
    return m.refuse("its parts are not the two elements of each pair along the last axis");
  }
  const auto table = [&](const char* name) {
    return widened(m.ir, m[name], one.size(-1), interleaved);
  };
  Node* const rope = m.ir.add({Op::kRope,
                               {m["x"], table("cos"), table("sin")},
                               m.root.dtype,
                               m["x"]->shape,
                               {.interleaved = interleaved}});
  return m.ir.reshape(rope, m.root.shape);
}

}  // namespace

Rules rotary_rules() {
  return {
      {"rotary embedding",
       "add(mul(x, cos), mul(turned:concat(mul(other:slice(x), -1), one:slice(x)), sin))",
       by_whole_tables},
      {"rotary embedding",
       "concat(stacked:reshape?(first:sub(mul(one:slice(x), cos), mul(other:slice(x), sin))), "
       "reshape?(second:add(mul(other, cos), mul(one, sin))))",
       by_half_tables},
  };
}

}  // namespace tilefuse::graph
