// Checked and counted accesses, in every space.
#pragma once

#include "machine.h"

namespace tcemu {

struct alignas(16) Piece {
  u8 bytes[16];
};

enum class Order {
  Plain,
  Strong,      // volatile, relaxed or stronger
  Collective,  // the warp as a whole moves the pieces, and any lane may be the one that does
  InFlight,    // cp.async
};

// One instruction's access: a piece of up to 16 bytes for each lane in `lanes`.
struct Access {
  Space space;
  Mask lanes;
  u32 size;
  Order order;
  bool any_block;
  u64 address[kLanes];
};

inline u64 address_of(Warp& warp, const Address& operand, u32 lane) {
  const u64 address = (operand.wide ? warp.wide_row(operand.row)[lane] : warp.row(operand.row)[lane]) + operand.offset;
  return operand.space == Space::Shared ? u32(address) : address;
}

inline Access access_at(Warp& warp, const Address& operand, Mask lanes, u32 size, Order order) {
  Access access;
  access.space = operand.space, access.lanes = lanes, access.size = size, access.order = order;
  access.any_block = operand.any_block;
  for (u32 lane = 0; lane < kLanes; ++lane) access.address[lane] = address_of(warp, operand, lane);
  return access;
}

struct Location {
  Space space;
  u64 address;
};

// Finds the space that a generic address points into.
inline Location resolve(Space space, u64 address) {
  if (space != Space::Generic) return {space, address};
  const Space window = Space(address >> kWindowShift);
  if (window != Space::Shared && window != Space::Local && window != Space::Param) return {Space::Global, address};
  return {window, address & ((u64{1} << kWindowShift) - 1)};
}

void load(Warp&, const Op&, const Access&, Piece* pieces);
void store(Warp&, const Op&, const Access&, const Piece* pieces);

// The parts of those, for instructions that move memory in shapes of their own.
[[noreturn]] void fail_misaligned(u64 address, u64 alignment, u32 lane);
inline void check_alignment(u64 address, u64 alignment, u32 lane) {
  if (address & (alignment - 1)) fail_misaligned(address, alignment, lane);
}

// A place in the shared memory of one block of the cluster.
struct SharedPlace {
  Block& block;
  u32 offset;
};
SharedPlace shared_place(Warp&, const Address&, u32 lane, u32 size, u32 alignment);
u32 shared_offset(Warp&, const Address&, u32 lane, u32 size, u32 alignment);  // in the warp's own block

// The blocks that a multicast's mask names.
Mask multicast_ranks(const Warp&, u32 mask, u32 lane);
// For each access to shared memory that may be another block's.
void check_has_started(const Block& owner, const Warp&, u32 lane);
void note_access(Block& owner, const Warp&, const Op&, u32 lane, const MBarrier* signalled = nullptr);

const u8* read_param(const Block&, u64 address, u32 size, u32 lane);

[[noreturn]] void fail_outside(const char* space, s64 offset, u64 size, u64 available, u32 lane);
inline void check_within(const char* space, u64 address, u64 size, u64 start, u64 end, u32 lane) {
  if (address < start || address > end || size > end - address)
    fail_outside(space, s64(address - start), size, end - start, lane);
}

inline u8* shared_bytes(Block& block, u64 address, u32 size, u32 lane) {
  check_within("shared", address, size, kSharedStart, block.shared_end, lane);
  return block.shared.data() + address;
}

[[gnu::always_inline]] inline const u8* read_shared(Block& block, u64 address, u32 size, const Accessor& who) {
  const u8* bytes = shared_bytes(block, address, size, who.lane);
  if (block.races && !block.races->read(u32(address), size, who) && !block.cluster.unwritten_read.line)
    block.cluster.unwritten_read = {who.line, u32(address), who.warp, who.lane % kLanes};
  return bytes;
}

[[gnu::always_inline]] inline void write_shared(Block& block, u64 address, const u8* data, u32 size,
                                                const Accessor& who) {
  u8* bytes = shared_bytes(block, address, size, who.lane);
  if (block.races) block.races->write(u32(address), size, who, bytes, data);
  copy_piece(bytes, data, size);
}

// mbarrier.cpp
MBarrier& mbarrier_at(Warp&, const Op&, SharedPlace, u32 lane);
MBarrier& mbarrier_for_copy(Warp&, const Op&, SharedPlace, u32 lane);
void signal_on_landing(Warp&, const Op&, u32 lane, MBarrier&, SharedPlace target, u32 bytes);
void arrive_on_completion(Warp&, MBarrier&, u32 lane, u32 agent, u32 epoch);

// counters.cpp
void count_shared(tcemu_counts&, const Access&);
void count_global(tcemu_counts&, const Access&);
void count_global_range(tcemu_counts&, u64 address, u64 bytes);

}  // namespace tcemu
