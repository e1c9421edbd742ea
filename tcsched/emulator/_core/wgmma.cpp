// wgmma. Each warp computes its own 16 rows at once, but the registers stay busy, and the operands in shared memory
// count as being read, until a wait_group covers the instruction.
#include "matrix_descriptor.h"

namespace tcemu {
namespace {

constexpr u32 kWarpsPerGroup = 4, kRowsPerWarp = 16;

u32 agent_of(const Warp& warp) {
  const Agents& agents = warp.block->agents;
  return agents.first_mma + warp.block->rank * agents.mmas_per_block + warp.index / kWarpsPerGroup;
}

// Reads `count` rows from `first` on, through the descriptor in register `row`.
Tile read_operand(float* values, Warp& warp, const Op& op, u32 row, bool mn_major, u32 first, u32 count, Element type) {
  const u64* lanes = warp.wide_row(row);
  for (u32 lane = 1; lane < kLanes; ++lane)
    if (lanes[lane] != lanes[0]) fail("divergence", lane, "the lanes give different matrix descriptors");
  const MatrixDescriptor from(lanes[0], lanes[0] >> 62 ? 256 >> (lanes[0] >> 62) : 0, 0);
  const Accessor who{&warp.clock, warp.agent, agent_of(warp), warp.wgmmas, kSeveralLanes, op.line, true};
  return read_operand(values, *warp.block, who, from, mn_major, first, count, type);
}

void claim_registers(Warp& warp, const Op& op, u32 count) {
  if (warp.index / kWarpsPerGroup >= warp.block->threads / kLanes / kWarpsPerGroup)
    fail("divergence", 0, "wgmma needs a whole warpgroup of 128 threads");
  ++warp.wgmmas;
  if (!warp.block->races) return;
  if (!warp.wgmma_fences) fail("missing fence", 0, "no wgmma.fence came before the first wgmma");
  for (u32 i = 0; i < count; ++i) {
    WgmmaUse& use = warp.wgmma_uses[op.rows[i]];
    if (use.fences_needed > warp.wgmma_fences)
      fail("missing fence", 0, "no wgmma.fence since line %u used one of these registers", use.line);
    use = {warp.wgmmas, 0, op.line};
  }
}

// D <- A's registers or descriptor, B's descriptor, whether to add to D.
// Options: registers of A, N, the types of A, B and D, saturates, negates, A is M-major, B is N-major.
Mask multiply_async(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  const u32 a_registers = op.options[0], n = op.options[1];
  const Element a_type = Element(op.options[2]), b_type = Element(op.options[3]);
  const Accumulation accumulation{Element(op.options[4]), op.options[5] != 0};
  const u32 depth = kDepthBytes / bytes_of(a_type), *a_rows = &op.rows[op.outputs];
  const Mask adds = warp.predicate(op.rows.back());
  if (adds && adds != kAllLanes) fail("divergence", first_lane(~adds), "the lanes disagree on scale-d");
  claim_registers(warp, op, op.outputs + a_registers);

  // The matmul is computed transposed, so that only the small operand has to be transposed.
  alignas(32) float a[kRowsPerWarp * 32], a_by_k[kRowsPerWarp * 32], b[kMaxColumns * 32], product[kMaxColumns * 16];
  if (a_registers) {
    widen_fragment(a, warp, a_rows, a_registers, a_type);
    for (u32 half = 0; half < 2; ++half)
      transpose(a_by_k + half * depth * 8, a + half * depth * 8, kRowsPerWarp, depth / 2);
  } else {
    const u32 first = warp.index % kWarpsPerGroup * kRowsPerWarp;
    read_operand(op.options[7] ? a_by_k : a, warp, op, a_rows[0], op.options[7], first, kRowsPerWarp, a_type);
    if (!op.options[7]) transpose(a_by_k, a, kRowsPerWarp, depth);
  }
  if (op.options[6])
    for (u32 i = 0; i < kRowsPerWarp * depth; ++i) a_by_k[i] = -a_by_k[i];
  const Tile b_tile = read_operand(b, warp, op, op.rows[op.rows.size() - 2], op.options[8], 0, n, b_type);
  multiply(product, b_tile, a_by_k, n, kRowsPerWarp, depth);

  const u32* d = op.rows.data();
  for (u32 column = 0; column < n; column += 8) {
    alignas(32) float by_rows[kRowsPerWarp * 8];
    transpose(by_rows, product + column * kRowsPerWarp, 8, kRowsPerWarp);
    for (u32 row = 0; row < kRowsPerWarp; row += 8, d += accumulation.type == Element::F16 ? 1 : 2)
      accumulate_fragment(warp, d, adds ? d : nullptr, by_rows + row * 8, accumulation);
  }
  warp.block->count_macs(op, kRowsPerWarp * n * depth);
  return 0;
}

Mask fence(Warp& warp, const Op&, Mask active) {
  if (!warp.converged(active)) return active;
  ++warp.wgmma_fences;
  return 0;
}

Mask commit_group(Warp& warp, const Op&, Mask active) {
  if (!warp.converged(active)) return active;
  warp.wgmma_groups.push_back(warp.wgmmas);
  return 0;
}

// A wgmma is the whole warpgroup's work, so it cannot end before all four warps have issued it.
// Options: how many of the latest groups may stay in flight.
Mask wait_group(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  const std::vector<u32>& groups = warp.wgmma_groups;
  const u32 last = groups.size() > op.options[0] ? groups[groups.size() - 1 - op.options[0]] : 0;
  if (last <= warp.wgmmas_waited) return 0;
  for (u32 i = 0; i < kWarpsPerGroup; ++i)
    if (warp.block->warps[warp.index - warp.index % kWarpsPerGroup + i].wgmmas < last) return active;
  warp.wgmmas_waited = last;
  warp.clock.seen[agent_of(warp)] = std::max(warp.clock.seen[agent_of(warp)], last);
  return 0;
}

}  // namespace

// Compilers shuffle busy accumulators between virtual registers, and ptxas removes those moves. So a move hands the
// state on, and only a real use is a fault.
void check_against_wgmma(Warp& warp, const Op& op, Mask active) {
  if (!warp.block->races) return;
  if (op.copies) {
    WgmmaUse merged;
    for (size_t i = op.outputs; i < op.rows.size(); ++i) {
      const WgmmaUse& use = warp.wgmma_uses[op.rows[i]];
      if (use.busy_until > merged.busy_until || use.fences_needed > merged.fences_needed) merged = use;
    }
    warp.wgmma_uses[op.rows[0]] = merged;
    return;
  }
  for (size_t i = 0; i < op.rows.size(); ++i) {
    WgmmaUse& use = warp.wgmma_uses[op.rows[i]];
    if (use.busy_until > warp.wgmmas_waited)
      fail("race", first_lane(active), "uses a register of the wgmma at line %u without having waited for it",
           use.line);
    // A register that no wgmma has had yet may be a constant, which many instructions read.
    if (i < op.outputs || use.busy_until) use = {0, warp.wgmma_fences + 1, op.line};
  }
}

void add_wgmma_operations(Operations& table) {
  table["wgmma"] = multiply_async;
  table["wgmma.fence"] = fence;
  table["wgmma.commit_group"] = commit_group;
  table["wgmma.wait_group"] = wait_group;
}

}  // namespace tcemu
