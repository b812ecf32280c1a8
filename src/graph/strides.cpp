#include "graph/strides.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace tilefuse::graph {
namespace {

/// Drops the axes of size 1, and joins neighbours that are evenly spaced in every tensor.
void join_axes(std::span<Tensor> tensors) {
  const Dims shape = tensors[0].shape;
  int count = 0;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const bool continues = count > 0 && std::ranges::all_of(tensors, [&](const Tensor& tensor) {
                             return tensor.strides[count - 1] == tensor.strides[axis] * shape[axis];
                           });
    count += continues ? 0 : 1;
    for (Tensor& tensor : tensors) {
      tensor.shape[count - 1] = shape[axis] * (continues ? tensor.shape[count - 1] : 1);
      tensor.strides[count - 1] = tensor.strides[axis];
    }
  }
  for (Tensor& tensor : tensors) {
    tensor.shape = count > 0 ? Dims(std::span(tensor.shape.begin(), count)) : Dims{1};
    tensor.strides = count > 0 ? Dims(std::span(tensor.strides.begin(), count)) : Dims{1};
  }
}

}  // namespace

std::optional<Tensor> reshaped(const Tensor& tensor, const Dims& shape) {
  Tensor result = Tensor::dense(tensor.data, tensor.dtype, shape);
  if (tensor.numel() == 0) return result;
  Tensor runs = tensor;
  join_axes({&runs, 1});
  int run = runs.rank() - 1;
  Index used = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (used == runs.shape[run] && run > 0) {
      --run;
      used = 1;
    }
    result.strides[axis] = runs.strides[run] * used;
    used *= shape[axis];
    if (runs.shape[run] % used != 0) return std::nullopt;
  }
  return result;
}

Tensor permuted(const Tensor& tensor, std::span<const Index> axes) {
  Tensor result = tensor;
  for (int i = 0; i < tensor.rank(); ++i) {
    result.shape[i] = tensor.shape[static_cast<int>(axes[i])];
    result.strides[i] = tensor.strides[static_cast<int>(axes[i])];
  }
  return result;
}

Tensor expanded(const Tensor& tensor, const Dims& shape) {
  Tensor result{tensor.data, tensor.dtype, shape, shape};
  for (int axis = 0; axis < shape.size(); ++axis) {
    const int own = axis - shape.size() + tensor.rank();
    result.strides[axis] = own >= 0 && tensor.shape[own] != 1 ? tensor.strides[own] : 0;
  }
  return result;
}

void coalesce(std::span<Tensor> tensors) {
  const Tensor first = tensors[0];
  Index axes[kMaxRank];
  const auto key = [&](int axis) { return std::pair(-std::abs(first.strides[axis]), axis); };
  for (int axis = 0; axis < first.rank(); ++axis) {
    int place = 0;
    for (int other = 0; other < first.rank(); ++other) place += key(other) < key(axis) ? 1 : 0;
    axes[place] = axis;
  }
  for (Tensor& tensor : tensors) tensor = permuted(tensor, axes);
  join_axes(tensors);
}

}  // namespace tilefuse::graph
