#pragma once

#include <cstdint>

namespace tilefuse {

/// Plain weights and attention have one kernel for few rows and another for many, which round
/// differently. Naming one makes a row's bits independent of how many rows come with it.
enum class Summation : std::uint8_t { kFastest, kAsForFewRows, kAsForManyRows };

}  // namespace tilefuse
