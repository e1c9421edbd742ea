// mbarrier objects. Their state lives beside shared memory, not in it, since PTX keeps it opaque.
#include "memory.h"

namespace tcemu {
namespace {

constexpr u32 kMaxCount = (1 << 20) - 1;

void finish_phase_if_due(Block& block, MBarrier& barrier) {
  ++block.events;
  if (barrier.pending || barrier.pending_bytes) return;
  ++barrier.phase;
  barrier.pending = barrier.expected;
  barrier.arriving.seen[barrier.agent] = barrier.epoch++;
  barrier.completed.join(barrier.arriving, block.agents.count);
}

// Lands async work, oldest first, but only as much as it takes to end the phase.
void deliver(Block& block, MBarrier& barrier) {
  const u32 phase = barrier.phase;
  while (barrier.phase == phase && !barrier.in_flight.empty() && barrier.pending <= barrier.arrivals_in_flight) {
    const Delivery& next = barrier.in_flight.front();
    for (const AsyncCopy& copy : next.copies) land(block, copy, copy.lanes, barrier.agent, barrier.epoch);
    for (u32 done = 0; block.races && done < next.bytes; done += 16)
      block.races->land(next.offset + done, 16, barrier.agent, barrier.epoch, kSeveralLanes);
    if (next.arrivals > barrier.pending) fail("bad operand", 0, "the arrivals of line %u exceed the count", next.line);
    barrier.pending -= next.arrivals;
    barrier.arrivals_in_flight -= next.arrivals;
    barrier.pending_bytes -= next.bytes;
    barrier.in_flight.pop_front();
    finish_phase_if_due(block, barrier);
  }
}

// Input: the count.
Mask initialize(Warp& warp, const Op& op, Mask active) {
  Block& block = *warp.block;
  for (u32 lane : each(active)) {
    const u32 offset = shared_offset(warp, op.addresses[0], lane, 8, 8), count = warp.row(op.rows[0])[lane];
    if (count < 1 || count > kMaxCount) fail("bad operand", lane, "an mbarrier cannot count %u arrivals", count);
    const u64 opaque = count;
    write_shared(block, offset, reinterpret_cast<const u8*>(&opaque), 8, warp.accessor(op, lane));
    MBarrier& barrier = block.mbarriers[offset];
    if (!barrier.in_flight.empty()) fail("race", lane, "resets an mbarrier that a copy has yet to signal");
    if (!barrier.agent) {
      if (block.agents.count == kMaxAgents) fail("unsupported", lane, "too many mbarriers in one block");
      barrier.agent = block.agents.count++;
    }
    ++barrier.epoch;
    barrier.valid = true;
    barrier.ready_for_tma = false;
    barrier.init_thread = warp.thread(lane), barrier.init_epoch = warp.epoch, barrier.init_line = op.line;
    barrier.expected = barrier.pending = count;
    barrier.pending_bytes = barrier.phase = 0;
  }
  return 0;
}

Mask invalidate(Warp& warp, const Op& op, Mask active) {
  for (u32 lane : each(active)) mbarrier_at(warp, op, op.addresses[0], lane);
  for (u32 lane : each(active)) warp.block->mbarriers[shared_offset(warp, op.addresses[0], lane, 8, 8)].valid = false;
  return 0;
}

Mask fence_initialization(Warp& warp, const Op&, Mask) {
  for (auto& [offset, barrier] : warp.block->mbarriers)
    barrier.ready_for_tma |= barrier.init_thread / kLanes == warp.index;
  return 0;
}

void expect_bytes(const Warp& warp, MBarrier& barrier, u32 bytes, u32 lane) {
  barrier.ready_for_tma |= bytes && barrier.init_thread == warp.thread(lane);
  barrier.pending_bytes += bytes;
  if (barrier.pending_bytes > kMaxCount) fail("bad operand", lane, "an mbarrier expects at most %u bytes", kMaxCount);
}

Mask expect(Warp& warp, const Op& op, Mask active) {
  for (u32 lane : each(active))
    expect_bytes(warp, mbarrier_at(warp, op, op.addresses[0], lane), warp.row(op.rows[0])[lane], lane);
  return 0;
}

// phase <- arrivals, bytes to expect. Options: releases.
Mask arrive(Warp& warp, const Op& op, Mask active) {
  // Every lane touches its barrier before any arrives, so that the release covers them all.
  MBarrier* barriers[kLanes];
  for (u32 lane : each(active)) barriers[lane] = &mbarrier_at(warp, op, op.addresses[0], lane);
  const MBarrier* released = nullptr;
  for (u32 lane : each(active)) {
    MBarrier& barrier = *barriers[lane];
    const u32 arrivals = warp.row(op.rows[1])[lane];
    if (arrivals < 1 || arrivals > barrier.pending)
      fail("race", lane, "arrives %u times at an mbarrier whose phase lacks %u arrivals", arrivals, barrier.pending);
    if (op.options[0] && released != &barrier) warp.release_into(barrier.arriving);
    released = &barrier;
    expect_bytes(warp, barrier, warp.row(op.rows[2])[lane], lane);
    warp.wide_row(op.rows[0])[lane] = barrier.phase;
    barrier.pending -= arrivals;
    finish_phase_if_due(*warp.block, barrier);
  }
  return 0;
}

// cp.async.mbarrier.arrive: the thread's copies so far signal the barrier. Options: adds to the count first.
Mask arrive_after_copies(Warp& warp, const Op& op, Mask active) {
  std::vector<AsyncCopy>& copies = warp.async_copies;
  for (Mask left = active; left;) {
    const u32 first = first_lane(left);
    MBarrier& barrier = mbarrier_at(warp, op, op.addresses[0], first);
    Mask lanes = 0;
    for (u32 lane : each(left)) lanes |= Mask{&mbarrier_at(warp, op, op.addresses[0], lane) == &barrier} << lane;
    Delivery delivery{warp.thread(first), op.line, count_lanes(lanes), 0, 0, copies};
    for (AsyncCopy& copy : delivery.copies) copy.lanes &= lanes;
    for (AsyncCopy& copy : copies) copy.lanes &= ~lanes;
    if (op.options[0]) barrier.pending += delivery.arrivals;
    barrier.arrivals_in_flight += delivery.arrivals;
    barrier.in_flight.push_back(std::move(delivery));
    left &= ~lanes;
  }
  forget_landed_copies(warp);
  ++warp.block->events;
  return 0;
}

// done <- parity, or the phase that an arrive gave. Options: acquires.
// PTX lets the wait block for a while. Here it blocks until nothing else can run, which spares the spinning.
template <bool by_parity> Mask wait(Warp& warp, const Op& op, Mask active) {
  Mask done = 0;
  const MBarrier* acquired = nullptr;
  for (u32 lane : each(active)) {
    MBarrier& barrier = mbarrier_at(warp, op, op.addresses[0], lane);
    const u64 phase = by_parity ? warp.row(op.rows[1])[lane] : warp.wide_row(op.rows[1])[lane];
    if (phase % 2 == barrier.phase % 2) deliver(*warp.block, barrier);
    if (phase % 2 == barrier.phase % 2) {
      if (!warp.timed_out) return active;
      continue;
    }
    done |= 1u << lane;
    if (op.options[0] && acquired != &barrier) warp.clock.join(barrier.completed, warp.block->agents.count);
    acquired = &barrier;
  }
  warp.timed_out = false;
  warp.set_predicate(op.rows[0], done, active);
  return 0;
}

}  // namespace

MBarrier& mbarrier_at(Warp& warp, const Op& op, const Address& operand, u32 lane) {
  Block& block = *warp.block;
  const u32 offset = shared_offset(warp, operand, lane, 8, 8);
  const auto found = block.mbarriers.find(offset);
  if (found == block.mbarriers.end() || !found->second.valid)
    fail("race", lane, "uses shared address %#x as an mbarrier, and no mbarrier.init came before", offset);
  read_shared(block, offset, 8, warp.accessor(op, lane));
  check_backlog(found->second.in_flight.size(), lane);
  return found->second;
}

// One arrival, which stands for an agent's work up to `epoch`.
void arrive_on_completion(Warp& warp, MBarrier& barrier, u32 lane, u32 agent, u32 epoch) {
  if (!barrier.pending) fail("race", lane, "arrives at an mbarrier whose phase lacks no arrivals");
  warp.release_into(barrier.arriving);
  barrier.arriving.seen[agent] = std::max(barrier.arriving.seen[agent], epoch);
  --barrier.pending;
  finish_phase_if_due(*warp.block, barrier);
}

void add_mbarrier_operations(Operations& table) {
  table["mbarrier.init"] = initialize;
  table["mbarrier.inval"] = invalidate;
  table["mbarrier.expect_tx"] = expect;
  table["mbarrier.arrive"] = arrive;
  table["mbarrier.wait.parity"] = wait<true>;
  table["mbarrier.wait"] = wait<false>;
  table["cp.async.mbarrier.arrive"] = arrive_after_copies;
  table["fence.mbarrier_init"] = fence_initialization;
}

}  // namespace tcemu
