// The building blocks of a custom kernel. tilefuse_add_plugin() compiles a file that includes this
// once for each instruction set, so all of that file belongs in namespace tilefuse::TILEFUSE_ISA.
//
// Public are the names of this file, and these of the vector layer:
//
//   Index, ceil_div, round_up, min_of, max_of
//   Vec, kLanes                   a vector of floats, with arithmetic, comparisons and ?:
//   load, store, broadcast, fill  at any alignment; fill writes whole vectors
//   multiply_add, sum_lanes, max_lanes, lane_numbers, exp_nonpositive, kInfinity
#pragma once

#include "backends/cpu/kernels/math.h"
#include "backends/cpu/kernels/unit.h"
#include "backends/cpu/simd/transpose.h"
#include "tilefuse/operator.h"

namespace tilefuse::TILEFUSE_ISA {

/// Floats in scratch. Rows are read and written up to a multiple of 16, so a stride is one too.
struct Matrix {
  float* data;
  Index stride;

  TILEFUSE_INLINE float* operator[](Index row) const { return data + row * stride; }
};

namespace detail {

TILEFUSE_INLINE Span row_of(const Tensor& tensor, Index row) {
  const Index bytes = element_bytes(tensor.dtype);
  auto* data = static_cast<std::byte*>(tensor.data);
  for (int axis = tensor.rank() - 2; axis >= 0; row /= tensor.shape[axis--])
    data += row % tensor.shape[axis] * tensor.strides[axis] * bytes;
  return {data, tensor.strides.back() * bytes, tensor.dtype};
}

struct Product {
  Matrix sums;
  const float* a;
  Index row_stride, depth_stride;
  Matrix b;
  Index columns, depth;
};

template <int kRows, int kVectors>
TILEFUSE_INLINE void add_tiles(const Product& product, Index row, Index column) {
  for (; column + Index{kVectors} * kLanes <= product.columns; column += Index{kVectors} * kLanes) {
    Tile<FloatUnit, kRows, kVectors> tile;
    const float* a = product.a + row * product.row_stride;
    const float* b = product.b.data + column;
    for (Index k = product.depth; k > 0; --k, a += product.depth_stride, b += product.b.stride) {
      tile.step([&](Index r) { return broadcast_word(a + r * product.row_stride); },
                [&](Index v) { return load(b + v * kLanes); });
    }
    tile.for_each([&](Index r, Index offset, Vec sum) {
      float* const total = product.sums[row + r] + column + offset;
      store(total, load(total) + sum);
    });
  }
  if constexpr (kVectors > 1) add_tiles<kRows, kVectors / 2>(product, row, column);
}

template <int kRows = kOuterRows>
void add_rows(const Product product, Index row, Index rows) {
  for (; row + kRows <= rows; row += kRows) add_tiles<kRows, kOuterVectors>(product, row, 0);
  if constexpr (kRows > 1) add_rows<kRows / 2>(product, row, rows);
}

}  // namespace detail

/// A tensor is seen as a list of rows along its last axis.
inline Index row_count(const Tensor& tensor) {
  Index count = 1;
  for (int axis = 0; axis < tensor.rank() - 1; ++axis) count *= tensor.shape[axis];
  return count;
}

/// From a floating-point tensor of any strides. Zeros
/// follow each row, up to a multiple of 16.
inline void read_rows(const Tensor& tensor, Index first, Index count, Matrix rows) {
  for (Index i = 0; i < count; ++i)
    widen(detail::row_of(tensor, first + i), tensor.shape.back(), rows[i]);
}

inline void write_rows(Matrix rows, const Tensor& tensor, Index first, Index count) {
  for (Index i = 0; i < count; ++i)
    narrow(rows[i], tensor.shape.back(), detail::row_of(tensor, first + i));
}

/// The tile product: sums[rows, columns] += a[rows, depth] b[depth, columns]
inline void add_product(Matrix sums, Matrix a, Matrix b, Index rows, Index columns, Index depth) {
  detail::add_rows({sums, a.data, a.stride, 1, b, round_up(columns, kLanes), depth}, 0, rows);
}

/// The same for an `a` that lies as [depth, rows].
inline void add_transposed_product(Matrix sums, Matrix a, Matrix b, Index rows, Index columns,
                                   Index depth) {
  detail::add_rows({sums, a.data, 1, a.stride, b, round_up(columns, kLanes), depth}, 0, rows);
}

/// Both have room for `rows` and `columns` up to multiples of 16.
inline void transpose(Matrix source, Index rows, Index columns, Matrix target) {
  transpose(source.data, source.stride, rows, columns, target.data, target.stride);
}

/// A softmax over scores that come a tile at a time.
class OnlineSoftmax {
 public:
  /// Turns `count` scores, with -infinity for a hidden one, into weights. Returns the factor for
  /// whatever was summed with earlier weights. Writes up to a multiple of 16.
  float add(float* scores, Index count) {
    for (Index i = count; i < round_up(count, kLanes); ++i) scores[i] = -kInfinity;
    Vec largest = broadcast(largest_);
    for (Index i = 0; i < count; i += kLanes) largest = max_or_second(load(scores + i), largest);
    const float before = std::exchange(largest_, max_lanes(largest));
    const float origin = largest_ == -kInfinity ? 0 : largest_;
    const float factor = exp_nonpositive(broadcast(before - origin))[0];
    sum_ = sum_ * factor +
           sum_lanes(exp_and_sum(scores, ceil_div(count, kLanes), kLanes, broadcast(origin)));
    return factor;
  }

  /// The factor that makes all weights so far sum to 1, or 0 if every score was hidden.
  float normalizer() const { return sum_ == 0 ? 0 : 1 / sum_; }

 private:
  float largest_ = -kInfinity;
  float sum_ = 0;
};

/// Up to a whole vector.
inline void scale_row(float* row, Index count, float factor) {
  for (Index i = 0; i < count; i += kLanes) store(row + i, load(row + i) * factor);
}

}  // namespace tilefuse::TILEFUSE_ISA
