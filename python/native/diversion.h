// Whether a call on PyTorch's tensors may run directly. It may not if something in PyTorch is
// waiting to see it: autograd, autocast, a tracer, a mode, a transform or a subclass. It is then
// checked, so that errors are the same either way, and Python takes it to `torch.ops.tilefuse`.
#pragma once

#include <stdexcept>

#include "exchange.h"
#include "tilefuse/context.h"

namespace tilefuse::python {

struct Diverted : std::runtime_error {
  Diverted() : std::runtime_error("the call has to go through PyTorch's dispatcher") {}
};

/// Looked up once, and never released. Use it only for a PyTorch tensor.
struct Torch {
  nb::object module = nb::module_::import_("torch");
  nb::object internals = module.attr("_C");
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  nb::object is_autocast_enabled = internals.attr("_is_any_autocast_enabled");
  nb::object is_tracing = internals.attr("_is_tracing");
  nb::object mode_count = internals.attr("_len_torch_dispatch_stack");
  nb::object has_transforms = internals.attr("_are_functorch_transforms_active");
  nb::object forward_ad = nb::module_::import_("torch.autograd.forward_ad");
  nb::object increment_version = module.attr("autograd").attr("graph").attr("increment_version");
  nb::object is_neg = module.attr("Tensor").attr("is_neg");
  nb::object profiler = nb::module_::import_("torch.autograd.profiler");
  nb::object is_profiling = nb::steal(PyUnicode_InternFromString("_is_profiler_enabled"));
  nb::object requires_grad = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object current_level = nb::steal(PyUnicode_InternFromString("_current_level"));
};

const Torch& torch();

inline bool is_true(const nb::object& object) { return object.is(Py_True); }

/// Whether this thread is inside `_native.directly`, which is how the dispatcher's kernels call.
bool is_below_dispatcher();

/// Whether every operator is being watched, whatever its tensors.
bool is_watched();

/// While torch.profiler runs, it sees this as a range "tilefuse::op".
class ProfilerRange {
 public:
  /// Null: nothing is noted.
  explicit ProfilerRange(const char* op);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;

 private:
  nb::object range_;
};

/// Throws Diverted in place of any work.
const Backend& checking_backend();

}  // namespace tilefuse::python
