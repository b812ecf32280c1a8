// Custom operators as nodes, and the patterns that they declare.
#pragma once

#include "graph/import.h"
#include "graph/pattern.h"

namespace tilefuse::graph {

/// They borrow from `settings`.
std::vector<NamedValue> attributes_of(const Settings& settings);

Node* lower_custom(const RegisteredOperator& op, Reading& reading);

/// Throws ValueError for one that is malformed, or whose match would not say enough.
Pattern pattern_of(const RegisteredOperator& op);

/// Of all that are registered by now.
std::vector<std::pair<Rule, Pattern>> custom_rules();

}  // namespace tilefuse::graph
