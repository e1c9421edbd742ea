#include "memory.h"

#include <cinttypes>

namespace tcemu {
namespace {

void check_within(const char* space, u64 address, u64 size, u64 start, u64 end, u32 lane) {
  if (address < start || address > end || size > end - address)
    fail("out of bounds", lane, "touches %" PRIu64 " bytes at offset %" PRId64 " of %" PRIu64 " bytes of %s memory",
         size, s64(address - start), end - start, space);
}

u8* shared_bytes(Block& block, u64 address, u32 size, u32 lane) {
  check_within("shared", address, size, kSharedStart, block.shared_end, lane);
  return block.shared.data() + address;
}

u8* local_bytes(Warp& warp, u64 address, u32 size, u32 lane) {
  const u32 bytes = warp.block->program.local_bytes;
  check_within("local", address, size, 0, bytes, lane);
  return warp.local + size_t{lane} * bytes + address;
}

Accessor accessor_for(const Warp& warp, const Op& op, const Access& access, u32 lane) {
  Accessor who = warp.accessor(op, access.order == Order::Collective ? kSeveralLanes : lane);
  if (access.order == Order::InFlight) who.epoch = kInFlight;
  return who;
}

// Calls `run` once for each space that the lanes of a generic access point into.
template <class Run>
void split_by_space(const Access& generic, Run run) {
  for (Mask left = generic.lanes; left;) {
    Access part = generic;
    part.space = resolve(Space::Generic, generic.address[first_lane(left)]).space;
    part.lanes = 0;
    for (u32 lane : each(left)) {
      const Place place = resolve(Space::Generic, generic.address[lane]);
      part.address[lane] = place.address;
      part.lanes |= Mask{place.space == part.space} << lane;
    }
    run(part);
    left &= ~part.lanes;
  }
}

void prepare(Warp& warp, const Op& op, const Access& access) {
  for (u32 lane : each(access.lanes)) check_alignment(access.address[lane], access.size, lane);
  if (access.space == Space::Global && access.order == Order::Strong) warp.block->global.note_ordering();
  if (tcemu_counts* counts = warp.block->counts_for(op)) {
    if (access.space == Space::Shared) count_shared(*counts, access);
    if (access.space == Space::Global) count_global(*counts, access);
  }
}

}  // namespace

void fail_misaligned(u64 address, u64 alignment, u32 lane) {
  fail("misaligned", lane, "address %#" PRIx64 " is not a multiple of %" PRIu64, address, alignment);
}

u32 shared_offset(Warp& warp, const Address& operand, u32 lane, u32 size, u32 alignment) {
  const Place place = resolve(operand.space, address_of(warp, operand, lane));
  if (place.space != Space::Shared) fail("out of bounds", lane, "%#" PRIx64 " is not a shared address", place.address);
  check_alignment(place.address, alignment, lane);
  shared_bytes(*warp.block, place.address, size, lane);
  return u32(place.address);
}

const u8* read_shared(Block& block, u64 address, u32 size, const Accessor& who) {
  const u8* bytes = shared_bytes(block, address, size, who.lane);
  if (block.races && !block.races->read(u32(address), size, who) && !block.unwritten_read_line) {
    block.unwritten_read_line = who.line;
    block.unwritten_read_offset = u32(address);
    block.unwritten_read_thread = who.warp * kLanes + who.lane % kLanes;
  }
  return bytes;
}

void write_shared(Block& block, u64 address, const u8* data, u32 size, const Accessor& who) {
  u8* bytes = shared_bytes(block, address, size, who.lane);
  if (block.races) block.races->write(u32(address), size, who, bytes, data);
  copy_piece(bytes, data, size);
}

const u8* read_param(const Block& block, u64 address, u32 size, u32 lane) {
  check_within("parameter", address, size, 0, block.launch.param_bytes, lane);
  return static_cast<const u8*>(block.launch.params) + address;
}

void load(Warp& warp, const Op& op, const Access& access, Piece* pieces) {
  if (access.space == Space::Generic)
    return split_by_space(access, [&](const Access& part) { load(warp, op, part, pieces); });
  prepare(warp, op, access);
  Block& block = *warp.block;
  const u32 size = access.size;
  for (u32 lane : each(access.lanes)) {
    const u64 at = access.address[lane];
    const u8* source = access.space == Space::Global   ? block.global.read(at, size, lane)
                       : access.space == Space::Shared ? read_shared(block, at, size, accessor_for(warp, op, access, lane))
                       : access.space == Space::Local  ? local_bytes(warp, at, size, lane)
                                                       : read_param(block, at, size, lane);
    copy_piece(pieces[lane].bytes, source, size);
  }
}

void store(Warp& warp, const Op& op, const Access& access, const Piece* pieces) {
  if (access.space == Space::Generic)
    return split_by_space(access, [&](const Access& part) { store(warp, op, part, pieces); });
  prepare(warp, op, access);
  Block& block = *warp.block;
  const u32 size = access.size;
  for (u32 lane : each(access.lanes)) {
    const u64 at = access.address[lane];
    const u8* data = pieces[lane].bytes;
    if (access.space == Space::Global) {
      block.global.write(at, data, size, lane);
    } else if (access.space == Space::Local) {
      copy_piece(local_bytes(warp, at, size, lane), data, size);
    } else if (access.space == Space::Param) {
      fail("out of bounds", lane, "writes to a kernel parameter");
    } else if (access.order == Order::Strong) {
      copy_piece(shared_bytes(block, at, size, lane), data, size);
      if (block.races) block.races->strong_write(u32(at), size, warp.accessor(op, lane));
    } else {
      write_shared(block, at, data, size, accessor_for(warp, op, access, lane));
    }
  }
}

}  // namespace tcemu
