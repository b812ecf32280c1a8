#include "diversion.h"

#include <utility>

#include "bindings.h"
#include "problem/uniform_backend.h"

namespace tilefuse::python {
namespace {

thread_local bool below_dispatcher = false;

struct Refusal {
  static constexpr const char* kName = kCheckingBackend;
  [[noreturn]] static void run(const auto& /*problem*/) { throw Diverted(); }
};

nb::object py_directly(nb::handle function, const nb::args& arguments) {
  struct Scope {
    bool before = std::exchange(below_dispatcher, true);
    ~Scope() { below_dispatcher = before; }
  } const scope;
  return function(*arguments);
}

}  // namespace

const Torch& torch() {
  // Not a guarded static: importing can release the GIL, and a thread waiting on the guard holds
  // it.
  static const Torch* functions = nullptr;
  if (functions == nullptr) functions = new Torch;
  return *functions;
}

bool is_below_dispatcher() { return below_dispatcher; }

bool is_watched() {
  const Torch& state = torch();
  const auto number = [](const nb::object& value) { return PyLong_AsLong(value.ptr()); };
  return is_true(state.is_tracing()) || number(state.mode_count()) > 0 ||
         is_true(state.has_transforms()) || number(state.forward_ad.attr(state.current_level)) >= 0;
}

ProfilerRange::ProfilerRange(const char* op) {
  if (op == nullptr || !is_true(torch().profiler.attr(torch().is_profiling))) return;
  range_ = torch()
               .internals.attr("_profiler")
               .attr("_RecordFunctionFast")(nb::str("tilefuse::{}").format(op));
  range_.attr("__enter__")();
}

ProfilerRange::~ProfilerRange() {
  if (!range_.is_valid()) return;
  PyObject* const result =
      PyObject_CallMethod(range_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
  if (result == nullptr) PyErr_WriteUnraisable(range_.ptr());
  Py_XDECREF(result);
}

const Backend& checking_backend() {
  static const UniformBackend<Refusal> backend;
  return backend;
}

void bind_diversion(nb::module_& module) {
  const nb::exception<Diverted> diverted(module, "DivertedError");
  module.def("is_watched", [] { return is_true(torch().is_autocast_enabled()) || is_watched(); });
  module.def("directly", py_directly);
}

}  // namespace tilefuse::python
