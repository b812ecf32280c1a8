// Reading the tuples of tilefuse._hf.recipes, in which an index into a list stands for each tensor.
#pragma once

#include "call.h"
#include "ops/layer.h"

namespace tilefuse::python {

class RecipeReader {
 public:
  RecipeReader(Call& call, nb::handle members) : call_(call), members_(members) {}

  Norm norm(nb::handle recipe);
  FeedForward feed_forward(nb::handle recipe);
  Layer layer(nb::handle recipe);

 private:
  nb::handle member(nb::handle index) const;
  std::optional<Tensor> optional_tensor(const char* name, nb::handle index);
  std::optional<Norm> optional_norm(nb::handle recipe);
  SublayerNorms norms(nb::handle recipe);
  Affine affine(const char* name, nb::handle recipe);
  std::optional<Affine> optional_affine(const char* name, nb::handle recipe);
  SelfAttention attention(nb::handle recipe);

  Call& call_;
  nb::handle members_;
};

/// The items of a tuple, one after another. A braced list reads them in order.
class Fields {
 public:
  explicit Fields(nb::handle tuple) : tuple_(tuple) {}

  nb::handle next() {
    PyObject* const item = PyTuple_GetItem(tuple_.ptr(), position_++);
    if (item == nullptr) throw nb::python_error();
    return item;
  }

 private:
  nb::handle tuple_;
  Py_ssize_t position_ = 0;
};

}  // namespace tilefuse::python
