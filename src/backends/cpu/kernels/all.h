// Every kernel, and the table of them for the instruction set being compiled.
#pragma once

#include "backends/cpu/kernels/activation.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/attention_backward_steps.h"
#include "backends/cpu/kernels/attention_merge.h"
#include "backends/cpu/kernels/cross_entropy.h"
#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/indexer.h"
#include "backends/cpu/kernels/kv_cache.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/moe.h"
#include "backends/cpu/kernels/norm_backward.h"
#include "backends/cpu/kernels/probe.h"
#include "backends/cpu/kernels/rope.h"

namespace tilefuse::TILEFUSE_ISA {

constexpr KernelTable make_table() {
  return {
      .tile = {kOuterRows, kOuterColumns, kDotRows, kInPlaceRows, kInPlaceDotRows, kTileColumns},
      .has_bfloat16_unit = kHasBFloat16Unit,
      .attention = attention,
      .merge_cuts = merge_cuts,
      .start_backward = start_backward,
      .attention_backward = attention_backward,
      .finish_backward = finish_backward,
      .merge_results = merge_results,
      .rank_keys = rank_keys,
      .store_row = store_row,
      .add_weighted = add_weighted,
      .store_sums = store_sums,
      .linear = linear,
      .norm = norm,
      .norm_backward = norm_backward,
      .activation = activation,
      .cross_entropy = cross_entropy,
      .elementwise = elementwise,
      .rope = rope,
      .rope_tables = make_rope_tables,
      .stage_rows = stage_operand,
      .decode_panel = decode_panel,
      .probe_multiply_adds = probe_multiply_adds,
      .probe_reads = probe_reads};
}

}  // namespace tilefuse::TILEFUSE_ISA
