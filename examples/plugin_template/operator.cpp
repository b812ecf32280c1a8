// A template to copy: out = gain * relu(x)^2. This file has the definition and the schedule.
#include <tilefuse/plugin.h>

#include <algorithm>

TILEFUSE_DECLARE_KERNEL(squared_relu);

namespace {

using tilefuse::OperatorCall;

std::int64_t elements_of(const OperatorCall& call) {
  std::int64_t count = 1;
  for (const std::int64_t size : call.tensor("x").shape) count *= size;
  return count;
}

// A unit is as many rows as fill half of a core's first cache.
tilefuse::Schedule schedule(const OperatorCall& call, const tilefuse::Hardware& hardware) {
  const std::int64_t rows = elements_of(call) / call.length("width");
  const std::int64_t stride = (call.length("width") + 15) / 16 * 16;
  const std::int64_t block = std::max<std::int64_t>(hardware.caches.l1 / 2 / 4 / stride, 1);
  return {.units = (rows + block - 1) / block,
          .scratch_floats = block * stride,
          .tile = {block, stride},
          .flops = 2 * elements_of(call)};
}

// `tilefuse check` sets the kernel against this.
void reference(const OperatorCall& call) {
  for (std::int64_t i = 0; i < elements_of(call); ++i) {
    const double positive = std::max(call.values("x")[i], 0.0);
    call.values("out")[i] = call.number("gain") * positive * positive;
  }
}

}  // namespace

TILEFUSE_PLUGIN {
  return {{.name = "squared_relu",
           .summary = "gain * relu(x)^2",
           .inputs = {{"x", "..., width"}},
           .outputs = {{"out", "..., width"}},
           .attributes = {{.name = "gain", .fallback = 1, .examples = {0.5, -2}}},
           .schedule = schedule,
           .kernels = squared_relu_kernels,
           .reference = reference,
           .pattern = "pow(relu(x), 2)"}};
}
