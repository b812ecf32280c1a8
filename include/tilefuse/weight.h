// The matrices that products take: plain, packed or quantized.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "tilefuse/context.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

/// The bits of a weight, then of the activations. "A8" rounds them at run time; "A16" does not.
enum class Scheme : std::uint8_t { kW8A8, kW8A16, kW4A8, kW4A16 };

/// From "w8a8", "w8a16", "w4a8" or "w4a16". `op` starts the error message.
TILEFUSE_API Scheme parse_scheme(std::string_view name, const char* op = "parse_scheme");
TILEFUSE_API const char* scheme_name(Scheme scheme);

inline constexpr std::int64_t kWholeRow = -1;

struct Quantization {
  Scheme scheme = Scheme::kW8A8;
  /// The inputs that share a scale: a multiple of 32, or kWholeRow. The last group may be short.
  std::int64_t group_size = kWholeRow;
  /// For "a8": x is rounded to multiples of this, from -128 to 127 of them. Not given: scales are
  /// found at run time, one for every 32 to 256 elements of a row.
  std::optional<double> input_scale = {};
};

/// An [out, in] matrix: a view of a plain tensor, or packed, or quantized. Cheap to copy.
class Weight {
 public:
  /// Borrows `plain`, which must outlive the Weight.
  Weight(const Tensor& plain) : tensor_(plain) {}  // NOLINT(google-explicit-constructor)

  const Dims& shape() const { return tensor_.shape; }
  /// Of the tensor that it was made from.
  DType dtype() const { return tensor_.dtype; }
  /// True of a quantized weight too.
  bool is_packed() const { return storage_ != nullptr; }
  TILEFUSE_API std::optional<Quantization> quantization() const;
  TILEFUSE_API std::int64_t nbytes() const;

 private:
  friend struct WeightAccess;
  struct Storage;

  Tensor tensor_;
  std::shared_ptr<const Storage> storage_;
};

/// A lossless copy of an [out, in] or [experts, out, in] tensor in the order the kernels read it.
TILEFUSE_API Weight pack(const Tensor& weight, const Context& context = {});

struct QuantizeOptions {
  /// Default: 128 for 4 bits, and kWholeRow for 8.
  std::optional<std::int64_t> group_size = {};
  /// Whether each group has a zero point of its own. Default: for 4 bits, but not for 8.
  std::optional<bool> zero_points = {};
  std::optional<double> input_scale = {};
};

/// Rounds an [out, in] or [experts, out, in] tensor, to the same bits on every CPU. A group that
/// holds NaN or infinity becomes NaN.
TILEFUSE_API Weight quantize(const Tensor& weight, Scheme scheme,
                             const QuantizeOptions& options = {}, const Context& context = {});

/// Writes the weight's values to `out`, which has its shape and, unless it is quantized, its type.
TILEFUSE_API void dequantize(const Weight& weight, const Tensor& out, const Context& context = {});

/// A quantized weight in the form that files hold: value = scale * (code - zero). For several
/// experts, all but `order` have that axis first.
struct Codes {
  Tensor codes;  ///< uint8 [out, in], or [out, ceil(in / 2)] with the first of two in the low half.
  Tensor scales;  ///< Floating point [out, groups]. 16 significant bits are kept.
  Tensor zeros;   ///< uint8 [out, groups]
  /// int32 [in], if the inputs are stored out of order: place i holds input order[i].
  std::optional<Tensor> order = {};
};

/// The weight of this shape and nominal type that has these codes.
TILEFUSE_API Weight from_codes(const Codes& codes, const Dims& shape, DType dtype,
                               const Quantization& quantization, const Context& context = {});

/// Tensors without data, of the types and shapes that to_codes() writes.
TILEFUSE_API Codes codes_like(const Weight& weight);

TILEFUSE_API void to_codes(const Weight& weight, const Codes& out, const Context& context = {});

}  // namespace tilefuse
