// The tcgen05 instructions that a whole warp runs: allocation, loads, stores and waits. And the fences.
#include "memory.h"
#include "tensor_memory.h"

namespace tcemu {
namespace {

enum class Shape : u32 { L32x32b, L16x64b, L16x128b, L16x256b, L16x32bx2 };  // as the decoder numbers them

TensorMemory& memory_of(Warp& warp) { return *warp.block->tensor_memory; }

bool in_pairs(const Warp& warp) { return warp.block->program.cta_group == 2; }

u32 uniform(Warp& warp, u32 row, const char* what) {
  const u32* lanes = warp.row(row);
  for (u32 lane = 1; lane < kLanes; ++lane)
    if (lanes[lane] != lanes[0]) fail("divergence", lane, "the lanes give different %s", what);
  return lanes[0];
}

// Input: the number of columns.
Mask allocate(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  const u32 offset = shared_offset(warp, op.addresses[0], 0, 4, 4);
  if (in_pairs(warp) && !memory_of(warp).meet_peer(warp)) return active;
  const std::optional<u32> address = memory_of(warp).allocate(warp, op, uniform(warp, op.rows[0], "column counts"));
  if (!address && in_pairs(warp)) fail("unsupported", 0, "a pair of blocks that waits for room in tensor memory");
  if (!address) return active;
  Accessor who = warp.accessor(op, kSeveralLanes);
  who.async_proxy = true;  // Triton lets TMA overwrite this word with no proxy fence
  write_shared(*warp.block, offset, reinterpret_cast<const u8*>(&*address), 4, who);
  return 0;
}

// Inputs: the address, and the number of columns.
Mask deallocate(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  const u32 address = uniform(warp, op.rows[0], "addresses in tensor memory");
  const u32 columns = uniform(warp, op.rows[1], "column counts");
  TensorMemory& memory = memory_of(warp);
  if (in_pairs(warp)) {
    memory.check_pair_is_done(warp, op, address, columns);
    if (!memory.meet_peer(warp)) return active;
  }
  memory.deallocate(warp, op, address, columns);
  return 0;
}

Mask relinquish(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  memory_of(warp).relinquish(op);
  return 0;
}

struct Position {
  u32 lane, column;
};

// The word that one register of one thread stands for, counted from the instruction's address.
Position position_of(Shape shape, u32 thread, u32 index) {
  switch (shape) {
    case Shape::L32x32b:
      return {thread, index};
    case Shape::L16x64b:
      return {thread / 4 + thread % 2 * 8, thread / 2 % 2 + index * 2};
    case Shape::L16x128b:
      return {thread / 4 + index % 2 * 8, thread % 4 + index / 2 * 4};
    case Shape::L16x256b:
      return {thread / 4 + index / 2 % 2 * 8, thread % 4 * 2 + index % 2 + index / 4 * 8};
    default:
      return {thread % 16, index};
  }
}

// The rows are the registers, then the address.
// Options: the shape, whether a register holds the low halves of two columns, the columns between 16x32bx2's halves.
template <bool stores> Mask transfer(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  TensorMemory& memory = memory_of(warp);
  const Shape shape = Shape(op.options[0]);
  const u32 registers = u32(op.rows.size()) - 1, words = op.options[1] ? 2 : 1, second_half = op.options[2];
  const u32 address = uniform(warp, op.rows.back(), "addresses in tensor memory");
  const u32 first_lane = address >> 16, first_column = address & 0xFFFF;
  const u32 lanes = shape == Shape::L32x32b ? kLanes : kLaneGroup, own = warp.index % 4 * kLanes;
  if (first_lane < own || first_lane + lanes > own + kLanes)
    fail("out of bounds", 0, "touches lanes %u to %u of tensor memory, and warp %u can reach only %u to %u", first_lane,
         first_lane + lanes - 1, warp.index, own, own + kLanes - 1);
  if (first_lane % kLaneGroup) fail("misaligned", 0, "lane %u of tensor memory is not a multiple of 16", first_lane);

  const u32 columns = (position_of(shape, kLanes - 1, registers - 1).column + 1) * words;
  for (u32 half = 0; half < (second_half ? 2 : 1); ++half) {
    const TensorRegion region{(lanes == kLanes ? 3u : 1u) << first_lane / kLaneGroup, first_column + half * second_half,
                              columns};
    if (!stores) memory.check_written(region, 0);
    memory.touch(region, {warp, 0, op.line, stores, warp.agent, TensorMemory::kRunning});
  }
  for (u32 index = 0; index < registers; ++index)
    for (u32 thread = 0; thread < kLanes; ++thread) {
      const Position at = position_of(shape, thread, index);
      u32* word = memory.column(first_column + at.column * words + thread / 16 * second_half) + first_lane + at.lane;
      u32& value = warp.row(op.rows[index])[thread];
      if (!stores) value = words == 1 ? *word : (*word & 0xFFFF) | word[kTensorLanes] << 16;
      else if (words == 1) *word = value;
      else *word = value & 0xFFFF, word[kTensorLanes] = value >> 16;
    }
  return 0;
}

template <bool for_stores> Mask wait(Warp& warp, const Op&, Mask active) {
  if (!warp.converged(active)) return active;
  memory_of(warp).wait(warp, for_stores);
  return 0;
}

Mask fence_before_sync(Warp& warp, const Op&, Mask) {
  memory_of(warp).fence_before_sync(warp);
  return 0;
}

Mask fence_after_sync(Warp& warp, const Op&, Mask) {
  memory_of(warp).fence_after_sync(warp);
  return 0;
}

}  // namespace

void add_tensor_memory_operations(Operations& table) {
  table["tcgen05.alloc"] = allocate;
  table["tcgen05.dealloc"] = deallocate;
  table["tcgen05.relinquish_alloc_permit"] = relinquish;
  table["tcgen05.ld"] = transfer<false>;
  table["tcgen05.st"] = transfer<true>;
  table["tcgen05.wait::ld"] = wait<false>;
  table["tcgen05.wait::st"] = wait<true>;
  table["tcgen05.fence::before_thread_sync"] = fence_before_sync;
  table["tcgen05.fence::after_thread_sync"] = fence_after_sync;
}

}  // namespace tcemu
