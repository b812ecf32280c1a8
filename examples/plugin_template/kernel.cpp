// One unit's work. This file is compiled once for each instruction set.
#include <tilefuse/kernel.h>

namespace tilefuse::TILEFUSE_ISA {

void squared_relu(const KernelTask& task) {
  const Tensor& x = task.call.tensor("x");
  const auto gain = static_cast<float>(task.call.number("gain"));
  const Index block = task.schedule.tile[0];
  const Index first = task.unit * block;
  const Index count = min_of(block, row_count(x) - first);
  const Matrix rows{task.scratch, task.schedule.tile[1]};

  read_rows(x, first, count, rows);
  for (Index i = 0; i < count * rows.stride; i += kLanes) {
    const Vec value = load(rows.data + i);
    const Vec positive = value < 0 ? Vec{} : value;  // NaN stays NaN.
    store(rows.data + i, positive * positive * gain);
  }
  write_rows(rows, task.call.tensor("out"), first, count);
}

}  // namespace tilefuse::TILEFUSE_ISA
