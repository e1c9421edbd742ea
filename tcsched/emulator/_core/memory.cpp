#include "memory.h"

#include <cinttypes>

namespace tcemu {
namespace {

u8* local_bytes(Warp& warp, u64 address, u32 size, u32 lane) {
  const u32 bytes = warp.block->program.local_bytes;
  check_within("local", address, size, 0, bytes, lane);
  return warp.local + size_t{lane} * bytes + address;
}

// Calls visit(lane, size), with the size a constant in the commonest case, so that the inlined checks shrink.
template <class Visit> void each_lane(const Access& access, Visit visit) {
  if (access.size == 16)
    for (u32 lane : each(access.lanes)) visit(lane, std::integral_constant<u32, 16>{});
  else
    for (u32 lane : each(access.lanes)) visit(lane, access.size);
}

Accessor accessor_for(const Warp& warp, const Op& op, Order order, u32 lane) {
  Accessor who = warp.accessor(op, order == Order::Collective ? kSeveralLanes : lane);
  if (order == Order::InFlight) who.epoch = kInFlight;
  return who;
}

// Calls `run` once for each space that the lanes of a generic access point into.
template <class Run> void split_by_space(const Access& generic, Run run) {
  for (Mask left = generic.lanes; left;) {
    Access part = generic;
    part.space = resolve(Space::Generic, generic.address[first_lane(left)]).space;
    part.lanes = 0;
    for (u32 lane : each(left)) {
      const Location location = resolve(Space::Generic, generic.address[lane]);
      part.address[lane] = location.address;
      part.lanes |= Mask{location.space == part.space} << lane;
    }
    run(part);
    left &= ~part.lanes;
  }
}

void prepare(Warp& warp, const Op& op, const Access& access) {
  u64 any_bits = 0;
  for (u64 address : access.address) any_bits |= address;
  for (u32 lane : each(any_bits & (access.size - 1) ? access.lanes : 0))
    check_alignment(access.address[lane], access.size, lane);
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
  const Location location = resolve(operand.space, address_of(warp, operand, lane));
  if (location.space != Space::Shared)
    fail("out of bounds", lane, "%#" PRIx64 " is not a shared address", location.address);
  check_alignment(location.address, alignment, lane);
  shared_bytes(*warp.block, location.address, size, lane);
  return u32(location.address);
}

void fail_outside(const char* space, s64 offset, u64 size, u64 available, u32 lane) {
  fail("out of bounds", lane, "touches %" PRIu64 " bytes at offset %" PRId64 " of %" PRIu64 " bytes of %s memory", size,
       offset, available, space);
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
  const u64* at = access.address;
  const auto load_from = [&](auto source) {
    each_lane(access, [&](u32 lane, auto size) { copy_piece(pieces[lane].bytes, source(lane, size), size); });
  };
  if (access.space == Space::Global)
    load_from([&](u32 lane, auto size) { return block.global.read(at[lane], size, warp.thread(lane), op.line); });
  else if (access.space == Space::Shared)
    load_from([&](u32 lane, auto size) {
      return read_shared(block, at[lane], size, accessor_for(warp, op, access.order, lane));
    });
  else if (access.space == Space::Local)
    load_from([&](u32 lane, u32 size) { return local_bytes(warp, at[lane], size, lane); });
  else load_from([&](u32 lane, u32 size) { return read_param(block, at[lane], size, lane); });
  if (access.space == Space::Shared && access.order != Order::Strong && block.races && block.races->has_atomics())
    for (u32 lane : each(access.lanes))
      block.races->read_beside_atomics(u32(at[lane]), access.size, accessor_for(warp, op, access.order, lane));
}

void store(Warp& warp, const Op& op, const Access& access, const Piece* pieces) {
  if (access.space == Space::Generic)
    return split_by_space(access, [&](const Access& part) { store(warp, op, part, pieces); });
  prepare(warp, op, access);
  Block& block = *warp.block;
  const u64* at = access.address;
  if (access.space == Space::Param) fail("out of bounds", first_lane(access.lanes), "writes to a kernel parameter");
  if (access.space == Space::Global)
    for (u32 lane : each(access.lanes)) block.global.write(at[lane], pieces[lane].bytes, access.size, lane);
  else if (access.space == Space::Local)
    for (u32 lane : each(access.lanes))
      copy_piece(local_bytes(warp, at[lane], access.size, lane), pieces[lane].bytes, access.size);
  else if (access.order == Order::Strong)
    for (u32 lane : each(access.lanes)) {
      copy_piece(shared_bytes(block, at[lane], access.size, lane), pieces[lane].bytes, access.size);
      if (block.races) block.races->strong_write(u32(at[lane]), access.size, warp.accessor(op, lane));
    }
  else
    each_lane(access, [&](u32 lane, auto size) {
      write_shared(block, at[lane], pieces[lane].bytes, size, accessor_for(warp, op, access.order, lane));
    });
}

}  // namespace tcemu
