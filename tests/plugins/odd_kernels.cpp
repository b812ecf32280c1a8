#include <tilefuse/kernel.h>

namespace tilefuse::TILEFUSE_ISA {

void faulty_copy(const KernelTask& task) {
  const Index fault = task.schedule.tile[0];
  const Index width = task.call.length("width");
  const Matrix row{task.scratch, 0};
  Tensor out = task.call.tensor("out");
  read_rows(task.call.tensor("x"), task.unit, 1, row);
  if (fault == 0 && width > 16 && width % 16 != 0) row[0][width - 1] *= 1.02F;
  if (fault == 1 && task.unit == 6) return;
  if (fault == 2 && out.strides[1] == 1 && out.strides[0] > width) ++out.shape.back();
  if (fault == 3 && task.schedule.tile[1] > 1) row[0][0] *= 1.000001F;
  if (fault == 4 && kLanes < 8) row[0][0] += 1;
  write_rows(row, out, task.unit, 1);
}

void pick_rows(const KernelTask& task) {
  const OperatorCall& call = task.call;
  const Index kept = call.length("kept");
  const Matrix rows{task.shared, task.schedule.tile[0]};
  if (call.text("then") == "throw") throw std::runtime_error("it was told to throw");
  if (task.phase == 0 && task.unit < kept) {
    const Matrix row{rows[task.unit], 0};
    read_rows(call.tensor("x"), task.unit * call.length("step"), 1, row);
    scale_row(row.data, rows.stride, call.number("negate") != 0 ? -1 : 1);
    write_rows(row, call.tensor("picked"), task.unit, 1);
  }
  if (task.phase == 1 && task.unit == kept) {
    float one = 1;
    const Matrix total{task.scratch, 0};
    fill(total.data, rows.stride, 0);
    add_transposed_product(total, {&one, 0}, rows, 1, rows.stride, kept);
    write_rows(total, call.tensor("total"), 0, 1);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
