// Registering custom operators, which the registry and the graph both have to accept.
#include <dlfcn.h>

#include <mutex>

#include "graph/custom.h"
#include "tilefuse/plugin.h"

namespace tilefuse {
namespace {

void register_all(std::vector<OperatorDefinition> definitions) {
  std::vector<RegisteredOperator> all;
  for (OperatorDefinition& definition : definitions) {
    const RegisteredOperator& op = all.emplace_back(std::move(definition));
    check_definition(op);
    if (graph::is_graph_operator(op.definition.name))
      fail(op.name(), "graphs have an operator of this name; expected a name of its own");
    if (!op.definition.pattern.empty()) graph::pattern_of(op);
  }
  add_operators(std::move(all));
}

template <class Function>
Function* entry_point(void* library, const char* name, const std::string& path) {
  void* const address = dlsym(library, name);
  if (address == nullptr)
    fail("load_plugin", "'", path, "' lacks ", name, "; expected a library with TILEFUSE_PLUGIN");
  return reinterpret_cast<Function*>(address);
}

}  // namespace

void register_operator(OperatorDefinition definition) { register_all({std::move(definition)}); }

std::vector<std::string> load_plugin(const std::string& path) {
  // Without a slash, dlopen would search the system's folders, and not the current one.
  const std::string file = path.find('/') == std::string::npos ? "./" + path : path;
  if (path.find('\0') != std::string::npos)
    fail("load_plugin", "the path has a NUL; expected none");
  // It is never closed: operators, and exceptions on their way, point into it.
  void* const library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    fail("load_plugin", "cannot load '", path, "' (", dlerror(), "); expected a shared library");
  const std::string_view version =
      entry_point<const char*()>(library, "tilefuse_plugin_version", path)();
  if (version != TILEFUSE_PLUGIN_VERSION)
    fail("load_plugin", "'", path, "' was built for tilefuse ", version, "; expected ",
         TILEFUSE_PLUGIN_VERSION, ", so build it again");

  static std::mutex mutex;
  static std::map<void*, std::vector<std::string>> loaded;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find(library); found != loaded.end()) return found->second;
  std::vector<OperatorDefinition> definitions;
  entry_point<void(std::vector<OperatorDefinition>*)>(library, "tilefuse_plugin_operators",
                                                      path)(&definitions);
  std::vector<std::string> names;
  names.reserve(definitions.size());
  for (const OperatorDefinition& definition : definitions) names.push_back(definition.name);
  try {
    register_all(std::move(definitions));
  } catch (const std::invalid_argument& error) {
    fail("load_plugin", "in '", path, "', ", error.what());
  }
  return loaded[library] = names;
}

}  // namespace tilefuse
