// Weighted sums of rows, which join the results of experts.
#pragma once

#include "backends/cpu/kernels/codec.h"

namespace tilefuse::TILEFUSE_ISA {

inline void add_weighted(Span source, float weight, Index width, float* sums) {
  read_span(source, width, [=](Index i, Vec value) {
    store(sums + i, multiply_add(value, broadcast(weight), load(sums + i)));
  });
}

inline void store_sums(const float* sums, Index width, Span target) { narrow(sums, width, target); }

}  // namespace tilefuse::TILEFUSE_ISA
