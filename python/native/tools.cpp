// What the profiler, the command line and the tests need beyond the operators.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>

#include "backends/cpu/isa.h"
#include "bindings.h"
#include "call.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "ops/dispatch.h"
#include "schedule/balance.h"
#include "schedule/plan_cache.h"

namespace tilefuse::python {
namespace {

using namespace nb::literals;

/// Any that is built in, so that a plan can be made for a CPU other than this one.
const CpuBackend& cpu_named(const std::string& name) {
  std::string accepted;
  for (const Isa& isa : built_in_isas()) {
    if (name == isa.backend.name()) return isa.backend;
    accepted += concat(accepted.empty() ? "" : ", ", isa.backend.name());
  }
  fail("isa", "got '", name, "'; expected one of ", accepted);
}

using MachineDescription = std::tuple<std::string, int, Index, Index, Index>;

Machine machine_from(const MachineDescription& description) {
  const auto& [isa, cores, l1, l2, l3] = description;
  return {cores, {l1, l2, l3}, cpu_named(isa).kernels().tile};
}

nb::dict host() {
  const Context context = current_context();
  const Resources resources = resources_of(context);
  nb::dict facts;
  facts["isa"] = backend_of(context).name();
  facts["threads"] = resources.executor.threads();
  facts["pool"] = &resources.executor == &default_executor() ? "tilefuse" : "torch";
  facts["l1"] = resources.caches.l1;
  facts["l2"] = resources.caches.l2;
  facts["l3"] = resources.caches.l3;
  return facts;
}

nb::dict describe(const Balance& balance, Index worker_floats) {
  nb::dict facts;
  facts["claims"] = balance.claims;
  facts["loads"] = balance.loads;
  facts["scratch_bytes_per_core"] = worker_floats * kFloatBytes;
  return facts;
}

nb::dict describe_attention(const MachineDescription& description, Index batch, Index kv_heads,
                            Index group, Index q_len, Index kv_len, Index dim, Index value_dim,
                            bool causal) {
  const AttentionShape shape{batch,  kv_heads, group,     q_len,
                             kv_len, dim,      value_dim, {.right = causal ? 0 : kUnbounded}};
  const AttentionPlan plan = plan_attention(bucket_of(shape), machine_from(description));
  nb::dict facts = describe(balance_of(shape, plan), plan.scratch_floats());
  const bool few = plan.has_few_queries(q_len * group);
  facts["kernel"] = few ? "keys in lanes" : "queries in lanes";
  facts["query_tile"] = plan.query_tile;
  facts["key_tile"] = plan.layout(few).key_tile;
  facts["working_set_bytes"] = plan.layout(few).floats * kFloatBytes;
  return facts;
}

nb::dict describe_linear(const MachineDescription& description, Index rows, Index columns,
                         Index depth, bool packed) {
  const LinearShape shape{.rows = rows,
                          .columns = columns,
                          .depth = depth,
                          .layout = packed ? WeightLayout::kPanels : WeightLayout::kRows};
  const LinearPlan plan = plan_linear(bucket_of(shape), machine_from(description));
  nb::dict facts = describe(balance_of(shape, plan), plan.scratch.floats);
  const bool by_dots = !packed && plan.feed != WeightFeed::kStaged;
  facts["kernel"] = kernel_of(shape, plan);
  facts["block_rows"] = plan.block_rows;
  facts["block_columns"] = plan.block_columns;
  facts["depth_piece"] = by_dots ? plan.dot_depth : plan.outer_depth;
  facts["rows_per_pass"] = plan.pass_rows;
  facts["working_set_bytes"] = plan.l2_bytes;
  return facts;
}

/// Runs `probe(backend, part)` for `parts` parts on all threads.
template <class Probe>
void run_probe(Index parts, const Probe& probe) {
  const Context context = current_context();
  const CpuBackend& backend = cpu_named(backend_of(context).name());
  const nb::gil_scoped_release released;
  std::atomic<float> sink;
  run_tasks(*context.executor, {context.executor->threads()}, parts,
            [&](Range run, int /*worker*/) {
              for (Index part = run.begin; part < run.end; ++part) sink = probe(backend, part);
            });
}

/// `unit` is "int4", "int8", or the type of x.
void probe_multiply_adds(Index parts, Index flops_each, const std::string& unit) {
  run_probe(parts, [&](const CpuBackend& backend, Index /*part*/) {
    if (unit.starts_with("int"))
      return backend.integers().probe(flops_each, unit == "int4" ? 4 : 8);
    return backend.kernels().probe_multiply_adds(flops_each, unit == "bfloat16");
  });
}

void probe_reads(nb::handle array, Index parts, Index runs) {
  const Imported memory = import_tensor("probe_reads", "array", array);
  const Index bytes = memory.tensor.numel() * dtype_size(memory.tensor.dtype) / parts;
  run_probe(parts, [&](const CpuBackend& backend, Index part) {
    return backend.kernels().probe_reads(
        static_cast<const std::byte*>(memory.tensor.data) + part * bytes, bytes, runs);
  });
}

nb::list records_of(const Profile& profile) {
  nb::list records;
  for (const ProfileRecord& record : profile.records()) {
    nb::list spans;
    for (const WorkerSpan& span : record.spans)
      spans.append(nb::make_tuple(span.worker, span.start, span.seconds));
    records.append(nb::make_tuple(record.op, record.seconds, record.flops, record.bytes,
                                  record.start, record.unit, record.plan, record.threads,
                                  nb::tuple(spans)));
  }
  return records;
}

void override_context(const std::optional<std::string>& backend,
                      const std::optional<std::tuple<Index, Index, Index>>& caches,
                      std::optional<int> threads) {
  static std::unique_ptr<ThreadPool> pool;
  pool = threads ? std::make_unique<ThreadPool>(*threads) : nullptr;
  overrides() = {.executor = pool.get()};
  if (backend) overrides().backend = &find_backend(*backend);
  if (caches)
    overrides().caches = {std::get<0>(*caches), std::get<1>(*caches), std::get<2>(*caches)};
}

}  // namespace

void bind_tools(nb::module_& module) {
  nb::class_<Profile>(module, "Recorder")
      .def(nb::init<>())
      .def("count", [](const Profile& self) { return self.records().size(); })
      .def("records", records_of);
  module.def("available_isas", available_isas);
  module.def("host", host);
  module.def("plan_attention", describe_attention);
  module.def("plan_linear", describe_linear);
  module.def("probe_multiply_adds", probe_multiply_adds);
  module.def("probe_reads", probe_reads);
  module.def("poison_scratch",
             [](bool is_on) { scratch_override() = is_on ? &kPoisonedScratch : &kPooledScratch; });
  module.def("empty_pool", empty_pool);
  module.def("pool_allocations", [] { return pool_stats().allocations; });
  module.def("pool_allocated_bytes", [] { return pool_stats().allocated_bytes; });
  module.def("override_context", override_context, "backend"_a = nb::none(),
             "caches"_a = nb::none(), "threads"_a = nb::none());
}

}  // namespace tilefuse::python
