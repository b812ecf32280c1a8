// The inside of a Weight, for the library's own use.
#pragma once

#include <vector>

#include "core/memory_pool.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "schedule/rowwise.h"
#include "tilefuse/weight.h"

namespace tilefuse {

struct Weight::Storage {
  Buffer memory;
  Index matrix_bytes = 0;
  std::optional<Quantization> quantization = {};
  QuantizedFormat format = {};
  std::vector<std::int32_t> order = {};
};

struct WeightAccess {
  using Storage = Weight::Storage;

  /// Of a packed weight, only the data pointer, type and shape mean anything.
  static const Tensor& tensor(const Weight& weight) { return weight.tensor_; }

  /// The tensor that an output must not overlap: null for a packed weight, or none.
  static const Tensor* plain(const Weight* weight) {
    return weight == nullptr || weight->is_packed() ? nullptr : &weight->tensor_;
  }

  /// One [out, in] matrix.
  static WeightView view(const Weight& weight, Index expert = 0);

  /// From one expert's matrix to the next.
  static Index matrix_bytes(const Weight& weight);

  /// Gives `storage` memory for panels of this size.
  static Weight allocate(DType dtype, const Dims& shape, Index panel_bytes,
                         std::shared_ptr<Storage> storage);
};

inline Index experts_of(const Dims& shape) { return shape.size() == 3 ? shape[0] : 1; }
inline Index columns_of(const Dims& shape) { return shape[shape.size() - 2]; }

/// Floating point, and [out, in] or [experts, out, in].
void check_weight(const Checks& checks, const Tensor& weight);

/// Calls `visit(expert, columns, scratch)` for each panel of a weight of this shape, on all
/// threads. `scratch` has `scratch_floats`.
template <class Visit>
void for_each_panel(const Dims& shape, Index scratch_floats, const Context& context,
                    const Visit& visit) {
  const Index panels = shape.back() > 0 ? ceil_div(columns_of(shape), kPanelColumns) : 0;
  const Index units = experts_of(shape) * panels;
  const Resources resources = resources_of(context);
  const Machine machine{resources.executor.threads(), resources.caches, {}};
  const Split split =
      plan_rowwise(units, kPanelColumns * shape.back() * kFloatBytes, machine).split;
  const Index stride = round_up(scratch_floats, kLineFloats);
  const Buffer scratch(split.workers * stride * kFloatBytes);
  run_tasks(resources.executor, split, units, [&](Range run, int worker) {
    for (Index unit = run.begin; unit < run.end; ++unit) {
      const Index first = unit % panels * kPanelColumns;
      visit(unit / panels, Range{first, min_of(first + kPanelColumns, columns_of(shape))},
            scratch.floats() + worker * stride);
    }
  });
}

/// dequantize() for a quantized weight.
void write_quantized_values(const Weight& weight, const Tensor& out, const Context& context);

/// Row ids[i] of a quantized [out, in] weight to row i of `out`: an embedding that shares it.
void look_up_rows(const Weight& weight, const Tensor& ids, const Tensor& out);

}  // namespace tilefuse
