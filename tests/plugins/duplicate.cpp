// A sound operator, and then one with a name that is taken.
#include <tilefuse/plugin.h>

TILEFUSE_PLUGIN {
  std::vector<tilefuse::OperatorDefinition> all;
  for (const char* name : {"innocent", "rope"}) {
    all.push_back({.name = name,
                   .inputs = {{"x", "n"}},
                   .outputs = {{"out", "n"}},
                   .schedule = [](const auto&, const auto&) { return tilefuse::Schedule{}; },
                   .kernels = {[](const tilefuse::KernelTask&) {}},
                   .reference = [](const auto&) {}});
  }
  return all;
}
