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

// Gives each lane's accessor. It copies the warp's fields, which a loop that writes bytes would have to read again.
auto accessors_for(const Warp& warp, const Op& op, Order order) {
  Accessor first = warp.accessor(op, kSeveralLanes);
  if (order == Order::InFlight) first.epoch = kInFlight;
  return [first, is_collective = order == Order::Collective](u32 lane) {
    Accessor who = first;
    if (!is_collective) who.lane = lane;
    return who;
  };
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

SharedPlace place_of(Block& own, u64 address, bool any_block, u32 lane) {
  Cluster& cluster = own.cluster;
  const u64 rank = address >> kRankShift;
  if (rank >= cluster.size)
    fail("out of bounds", lane, "shared address %#" PRIx64 " is in none of the cluster's %u blocks", address,
         cluster.size);
  if (rank != own.rank && !any_block)
    fail("out of bounds", lane,
         "%#" PRIx64 " is in the block of rank %" PRIu64 ", and this takes only a .shared::cta address", address, rank);
  return {cluster.blocks[rank], u32(address & ((1 << kRankShift) - 1))};
}

// Calls run(block, access) for each block whose shared memory the lanes point into, with offsets for addresses.
template <class Run> void split_by_block(Warp& warp, const Op& op, const Access& whole, Run run) {
  Block& own = *warp.block;
  if (own.cluster.size == 1) return run(own, whole);
  for (Mask left = whole.lanes; left;) {
    const u32 first = first_lane(left);
    Block& owner = place_of(own, whole.address[first], whole.any_block, first).block;
    Access part = whole;
    part.lanes = 0;
    for (u32 lane : each(left)) {
      part.lanes |= Mask{whole.address[lane] >> kRankShift == owner.rank} << lane;
      part.address[lane] -= owner.rank << kRankShift;
    }
    note_access(owner, warp, op, first);
    run(owner, part);
    left &= ~part.lanes;
  }
}

void load_shared(Block& owner, Warp& warp, const Op& op, const Access& access, Piece* pieces) {
  const u64* at = access.address;
  const auto accessor = accessors_for(warp, op, access.order);
  each_lane(access, [&](u32 lane, auto size) {
    const u8* bytes = read_shared(owner, at[lane], size, accessor(lane));
    copy_piece(pieces[lane].bytes, bytes, size);
  });
  if (access.order != Order::Strong && owner.races && owner.races->has_atomics())
    for (u32 lane : each(access.lanes)) owner.races->read_beside_atomics(u32(at[lane]), access.size, accessor(lane));
}

void store_shared(Block& owner, Warp& warp, const Op& op, const Access& access, const Piece* pieces) {
  const u64* at = access.address;
  const auto accessor = accessors_for(warp, op, access.order);
  if (access.order == Order::Strong)
    for (u32 lane : each(access.lanes)) {
      copy_piece(shared_bytes(owner, at[lane], access.size, lane), pieces[lane].bytes, access.size);
      if (owner.races) owner.races->strong_write(u32(at[lane]), access.size, warp.accessor(op, lane));
    }
  else
    each_lane(access,
              [&](u32 lane, auto size) { write_shared(owner, at[lane], pieces[lane].bytes, size, accessor(lane)); });
}

std::unique_lock<std::mutex> lock_if_strong(Block& block, const Access& access) {
  return access.order == Order::Strong ? block.global.lock_for_strong_access() : std::unique_lock<std::mutex>();
}

void prepare(Warp& warp, const Op& op, const Access& access) {
  u64 any_bits = 0;
  for (u64 address : access.address) any_bits |= address;
  for (u32 lane : each(any_bits & (access.size - 1) ? access.lanes : 0))
    check_alignment(access.address[lane], access.size, lane);
  if (tcemu_counts* counts = warp.block->counts_for(op)) {
    if (access.space == Space::Shared) count_shared(*counts, access);
    if (access.space == Space::Global) count_global(*counts, access);
  }
}

}  // namespace

void fail_misaligned(u64 address, u64 alignment, u32 lane) {
  fail("misaligned", lane, "address %#" PRIx64 " is not a multiple of %" PRIu64, address, alignment);
}

SharedPlace shared_place(Warp& warp, const Address& operand, u32 lane, u32 size, u32 alignment) {
  const Location location = resolve(operand.space, address_of(warp, operand, lane));
  if (location.space != Space::Shared)
    fail("out of bounds", lane, "%#" PRIx64 " is not a shared address", location.address);
  check_alignment(location.address, alignment, lane);
  Block& own = *warp.block;
  if (own.cluster.size == 1) {
    shared_bytes(own, location.address, size, lane);
    return {own, u32(location.address)};
  }
  const SharedPlace place = place_of(own, location.address, operand.any_block, lane);
  shared_bytes(place.block, place.offset, size, lane);
  return place;
}

u32 shared_offset(Warp& warp, const Address& operand, u32 lane, u32 size, u32 alignment) {
  Address own = operand;
  own.any_block = false;
  return shared_place(warp, own, lane, size, alignment).offset;
}

Mask multicast_ranks(const Warp& warp, u32 mask, u32 lane) {
  const u32 ranks = mask & 0xFFFF, size = warp.block->cluster.size;
  if (!ranks || ranks >> size) fail("bad operand", lane, "multicasts by the mask %#x in a cluster of %u", ranks, size);
  return ranks;
}

void check_has_started(const Block& owner, const Warp& warp, u32 lane) {
  if (&owner != warp.block && owner.races && !warp.clock.cluster_phases)
    fail("race", lane,
         "touches the shared memory of the block of rank %u before any barrier.cluster shows that it has started",
         owner.rank);
}

void note_access(Block& owner, const Warp& warp, const Op& op, u32 lane, const MBarrier* signalled) {
  if (&owner == warp.block) return;
  check_has_started(owner, warp, lane);
  owner.note({warp.thread(lane), op.line, warp.agent, warp.epoch, warp.cluster_arrivals + 1, signalled,
              signalled ? signalled->epoch : 0});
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
  if (access.space == Space::Global) {
    const auto lock = lock_if_strong(block, access);
    load_from([&](u32 lane, auto size) { return block.global.read(at[lane], size, warp, op, lane); });
  } else if (access.space == Space::Shared) {
    split_by_block(warp, op, access,
                   [&](Block& owner, const Access& part) { load_shared(owner, warp, op, part, pieces); });
  } else if (access.space == Space::Local) {
    load_from([&](u32 lane, u32 size) { return local_bytes(warp, at[lane], size, lane); });
  } else {
    load_from([&](u32 lane, u32 size) { return read_param(block, at[lane], size, lane); });
  }
}

void store(Warp& warp, const Op& op, const Access& access, const Piece* pieces) {
  if (access.space == Space::Generic)
    return split_by_space(access, [&](const Access& part) { store(warp, op, part, pieces); });
  prepare(warp, op, access);
  Block& block = *warp.block;
  const u64* at = access.address;
  if (access.space == Space::Param) fail("out of bounds", first_lane(access.lanes), "writes to a kernel parameter");
  if (access.space == Space::Global) {
    const auto lock = lock_if_strong(block, access);
    for (u32 lane : each(access.lanes)) block.global.write(at[lane], pieces[lane].bytes, access.size, warp, op, lane);
  } else if (access.space == Space::Local) {
    for (u32 lane : each(access.lanes))
      copy_piece(local_bytes(warp, at[lane], access.size, lane), pieces[lane].bytes, access.size);
  } else {
    split_by_block(warp, op, access,
                   [&](Block& owner, const Access& part) { store_shared(owner, warp, op, part, pieces); });
  }
}

}  // namespace tcemu
