#include "backends/reference/reference_backend.h"

#include "backends/reference/attention.h"
#include "backends/reference/elementwise.h"
#include "backends/reference/moe.h"
#include "backends/reference/products.h"
#include "backends/reference/rowwise.h"
#include "problem/uniform_backend.h"

namespace tilefuse {
namespace {

struct PlainLoops {
  static constexpr const char* kName = "reference";
  static void run(const auto& problem) { reference::solve(problem); }
};

}  // namespace

const Backend& reference_backend() {
  static const UniformBackend<PlainLoops> backend;
  return backend;
}

}  // namespace tilefuse
