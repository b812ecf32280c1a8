// Operators that are wrong on purpose, and one that uses what the examples do not.
#include <tilefuse/plugin.h>

TILEFUSE_DECLARE_KERNEL(faulty_copy);
TILEFUSE_DECLARE_KERNEL(pick_rows);

namespace {

using namespace tilefuse;

OperatorDefinition faulty(const char* name, int fault) {
  return {.name = name,
          .inputs = {{"x", "rows, width"}},
          .outputs = {{"out", "rows, width"}},
          .schedule =
              [=](const OperatorCall& call, const Hardware& hardware) {
                return Schedule{.units = call.length("rows"),
                                .scratch_floats = call.length("width") + 32,
                                .tile = {fault, hardware.threads}};
              },
          .kernels = faulty_copy_kernels,
          .reference =
              [](const OperatorCall& call) {
                std::copy_n(call.values("x"), call.length("rows") * call.length("width"),
                            call.values("out"));
              }};
}

/// Every `step`th row of x, and the sum of those, made in a second phase.
OperatorDefinition every_nth() {
  return {.name = "every_nth",
          .inputs = {{"x", "rows, width"}},
          .outputs = {{"picked", "kept, width"}, {"total", "width", "float32"}},
          .attributes = {{"step", AttributeSpec::kInteger, 2, 3},
                         {"negate", AttributeSpec::kFlag, 0, 1},
                         {"then", AttributeSpec::kText, "nothing"}},
          .infer =
              [](OperatorCall& call) {
                if (call.length("step") < 1) throw ValueError("step is below 1");
                call.lengths["kept"] =
                    (call.length("rows") + call.length("step") - 1) / call.length("step");
              },
          .schedule =
              [](const OperatorCall& call, const Hardware&) {
                const std::int64_t stride = (call.length("width") + 15) / 16 * 16;
                return Schedule{
                    call.length("kept") + 1, 2, stride, call.length("kept") * stride, {stride}};
              },
          .kernels = pick_rows_kernels,
          .reference =
              [](const OperatorCall& call) {
                const std::int64_t width = call.length("width");
                for (std::int64_t i = 0; i < call.length("kept") * width; ++i) {
                  const double x =
                      call.values("x")[i / width * call.length("step") * width + i % width];
                  call.values("total")[i % width] += call.values("picked")[i] =
                      call.number("negate") != 0 ? -x : x;
                }
              }};
}

}  // namespace

TILEFUSE_PLUGIN {
  return {faulty("wrong_in_a_tail", 0),   faulty("forgets_a_row", 1),
          faulty("writes_past_a_row", 2), faulty("depends_on_threads", 3),
          faulty("wrong_on_portable", 4), every_nth()};
}
