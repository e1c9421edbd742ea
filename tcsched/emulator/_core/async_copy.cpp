// cp.async and its groups. The bytes move at once, but stay marked as in flight until a wait covers them.
#include "memory.h"

namespace tcemu {
namespace {

// Input: how many bytes to read; zeros fill the rest. Options: size.
Mask start_copy(Warp& warp, const Op& op, Mask active) {
  const u32 size = op.options[0];
  const u32* wanted = warp.row(op.rows[0]);
  Piece pieces[kLanes] = {};
  Access source = access_at(warp, op.addresses[1], active, size, Order::Plain);
  for (u32 lane : each(active)) {
    if (wanted[lane] == size) continue;
    source.lanes &= ~(1u << lane);
    if (wanted[lane] > size) fail("bad operand", lane, "src-size %u is more than cp-size %u", wanted[lane], size);
    if (wanted[lane] == 0) continue;
    check_alignment(source.address[lane], size, lane);
    const u8* bytes = warp.block->global.read(source.address[lane], wanted[lane], warp, op, lane);
    std::memcpy(pieces[lane].bytes, bytes, wanted[lane]);
    if (tcemu_counts* counts = warp.block->counts_for(op))
      count_global_range(*counts, source.address[lane], wanted[lane]);
  }
  load(warp, op, source, pieces);
  const Access target = access_at(warp, op.addresses[0], active, size, Order::InFlight);
  store(warp, op, target, pieces);
  if (!warp.block->races) return 0;
  check_backlog(warp.async_copies.size(), first_lane(active));
  AsyncCopy& copy = warp.async_copies.emplace_back();
  copy.lanes = active;
  copy.size = size;
  for (u32 lane = 0; lane < kLanes; ++lane) copy.offset[lane] = u32(target.address[lane]) % (1 << kRankShift);
  std::copy_n(warp.async_groups, kLanes, copy.group);
  return 0;
}

Mask commit_group(Warp& warp, const Op&, Mask active) {
  for (u32 lane : each(active)) ++warp.async_groups[lane];
  return 0;
}

// Options: how many of the latest groups may stay in flight.
Mask wait_group(Warp& warp, const Op& op, Mask active) {
  for (AsyncCopy& copy : warp.async_copies) {
    Mask due = 0;
    for (u32 lane = 0; lane < kLanes; ++lane)
      due |= Mask{warp.async_groups[lane] - copy.group[lane] > op.options[0]} << lane;
    land(*warp.block, copy, due & active & copy.lanes, warp.agent, warp.epoch);
    copy.lanes &= ~(due & active);
  }
  forget_landed_copies(warp);
  return 0;
}

}  // namespace

void land(Block& block, const AsyncCopy& copy, Mask lanes, u32 agent, u32 epoch) {
  for (u32 lane : each(lanes)) block.races->land(copy.offset[lane], copy.size, agent, epoch, lane);
}

void forget_landed_copies(Warp& warp) {
  std::vector<AsyncCopy>& copies = warp.async_copies;
  copies.erase(std::remove_if(copies.begin(), copies.end(), [](const AsyncCopy& c) { return !c.lanes; }), copies.end());
}

void add_async_copies(Operations& table) {
  table["cp.async"] = start_copy;
  table["cp.async.commit_group"] = commit_group;
  table["cp.async.wait_group"] = wait_group;
}

}  // namespace tcemu
