// mbarrier objects. Their state lives beside shared memory, not in it, since PTX keeps it opaque.
#include "memory.h"

namespace tcemu {
namespace {

constexpr u32 kMaxCount = (1 << 20) - 1;

void finish_phase_if_due(MBarrier& barrier) {
  Block& block = *barrier.block;
  ++block.events;
  if (barrier.pending || barrier.pending_bytes) return;
  ++barrier.phase;
  barrier.pending = barrier.expected;
  barrier.arriving.seen[barrier.agent] = barrier.epoch++;
  barrier.completed.join(barrier.arriving, block.agents.count);
}

// Lands async work, oldest first, but only as much as it takes to end the phase.
void deliver(MBarrier& barrier) {
  const u32 phase = barrier.phase;
  while (barrier.phase == phase && !barrier.in_flight.empty() && barrier.pending <= barrier.arrivals_in_flight) {
    const Delivery& next = barrier.in_flight.front();
    Block& target = *next.target;
    for (const AsyncCopy& copy : next.copies) land(target, copy, copy.lanes, barrier.agent, barrier.epoch);
    for (u32 done = 0; target.races && done < next.bytes; done += 16)
      target.races->land(next.offset + done, std::min(16u, next.bytes), barrier.agent, barrier.epoch, kSeveralLanes);
    if (&target != barrier.block) target.note({next.thread, next.line, barrier.agent, barrier.epoch});
    barrier.arriving.after_grid_wait |= next.after_grid_wait;
    if (next.arrivals > barrier.pending) fail("bad operand", 0, "the arrivals of line %u exceed the count", next.line);
    barrier.pending -= next.arrivals;
    barrier.arrivals_in_flight -= next.arrivals;
    barrier.pending_bytes -= next.bytes;
    barrier.in_flight.pop_front();
    finish_phase_if_due(barrier);
  }
}

// Finds an mbarrier, and checks that its set-up came first.
MBarrier& initialized(Warp& warp, const Op& op, SharedPlace place, u32 lane) {
  check_has_started(place.block, warp, lane);
  const auto found = place.block.mbarriers.find(place.offset);
  if (found == place.block.mbarriers.end() || !found->second.valid)
    fail("race", lane, "uses shared address %#x as an mbarrier, and no mbarrier.init came before", place.offset);
  MBarrier& barrier = found->second;
  const bool is_published = barrier.published_by && barrier.published_by <= warp.clock.cluster_phases;
  if (place.block.races && !is_published) place.block.races->check_read(place.offset, 8, warp.accessor(op, lane));
  check_backlog(barrier.in_flight.size(), lane);
  return barrier;
}

MBarrier& own_mbarrier(Warp& warp, const Op& op, u32 lane) {
  return mbarrier_at(warp, op, {*warp.block, shared_offset(warp, op.addresses[0], lane, 8, 8)}, lane);
}

MBarrier& any_mbarrier(Warp& warp, const Op& op, u32 lane) {
  return mbarrier_at(warp, op, shared_place(warp, op.addresses[0], lane, 8, 8), lane);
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
      if (block.agents.count == kMaxAgents) fail("unsupported", lane, "too many mbarriers in one cluster");
      barrier.block = &block;
      barrier.agent = block.agents.count++;
    }
    ++barrier.epoch;
    barrier.valid = true;
    barrier.ready_for_tma = false;
    barrier.published_by = 0;
    barrier.init_thread = warp.thread(lane), barrier.init_epoch = warp.epoch, barrier.init_line = op.line;
    barrier.expected = barrier.pending = count;
    barrier.pending_bytes = barrier.phase = 0;
  }
  return 0;
}

Mask invalidate(Warp& warp, const Op& op, Mask active) {
  MBarrier* barriers[kLanes];
  for (u32 lane : each(active)) barriers[lane] = &own_mbarrier(warp, op, lane);
  for (u32 lane : each(active)) barriers[lane]->valid = false;
  return 0;
}

// After this, even a relaxed barrier.cluster makes the warp's mbarriers ready for the other warps and blocks.
Mask fence_initialization(Warp& warp, const Op&, Mask) {
  for (auto& [offset, barrier] : warp.block->mbarriers) {
    if (barrier.init_thread / kLanes != warp.agent) continue;
    barrier.ready_for_tma = true;
    if (!barrier.published_by) barrier.published_by = warp.cluster_arrivals + 1;
  }
  return 0;
}

void expect_bytes(const Warp& warp, MBarrier& barrier, u32 bytes, u32 lane) {
  barrier.ready_for_tma |= bytes && barrier.init_thread == warp.thread(lane);
  barrier.pending_bytes += bytes;
  if (barrier.pending_bytes > kMaxCount) fail("bad operand", lane, "an mbarrier expects at most %u bytes", kMaxCount);
}

Mask expect(Warp& warp, const Op& op, Mask active) {
  for (u32 lane : each(active)) expect_bytes(warp, any_mbarrier(warp, op, lane), warp.row(op.rows[0])[lane], lane);
  return 0;
}

// phase <- arrivals, bytes to expect.
Mask arrive(Warp& warp, const Op& op, Mask active) {
  // Every lane touches its barrier before any arrives, so that the release covers them all.
  MBarrier* barriers[kLanes];
  for (u32 lane : each(active)) barriers[lane] = &any_mbarrier(warp, op, lane);
  const MBarrier* released = nullptr;
  for (u32 lane : each(active)) {
    MBarrier& barrier = *barriers[lane];
    const u32 arrivals = warp.row(op.rows[1])[lane];
    if (arrivals < 1 || arrivals > barrier.pending)
      fail("race", lane, "arrives %u times at an mbarrier whose phase lacks %u arrivals", arrivals, barrier.pending);
    if (released != &barrier) warp.arrive_into(barrier.arriving, op.semantics);
    released = &barrier;
    expect_bytes(warp, barrier, warp.row(op.rows[2])[lane], lane);
    warp.wide_row(op.rows[0])[lane] = barrier.phase;
    barrier.pending -= arrivals;
    finish_phase_if_due(barrier);
  }
  return 0;
}

// cp.async.mbarrier.arrive: the thread's copies so far signal the barrier. Options: adds to the count first.
Mask arrive_after_copies(Warp& warp, const Op& op, Mask active) {
  std::vector<AsyncCopy>& copies = warp.async_copies;
  for (Mask left = active; left;) {
    const u32 first = first_lane(left);
    MBarrier& barrier = own_mbarrier(warp, op, first);
    Mask lanes = 0;
    for (u32 lane : each(left)) lanes |= Mask{&own_mbarrier(warp, op, lane) == &barrier} << lane;
    Delivery delivery{warp.thread(first),         op.line, count_lanes(lanes), warp.block, 0, 0,
                      warp.clock.after_grid_wait, copies};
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

// done <- parity, or the phase that an arrive gave.
// PTX lets the wait block for a while. Here it blocks until nothing else can run, which spares the spinning.
template <bool by_parity> Mask wait(Warp& warp, const Op& op, Mask active) {
  Mask done = 0;
  const MBarrier* acquired = nullptr;
  for (u32 lane : each(active)) {
    MBarrier& barrier = own_mbarrier(warp, op, lane);
    const u64 phase = by_parity ? warp.row(op.rows[1])[lane] : warp.wide_row(op.rows[1])[lane];
    if (phase % 2 == barrier.phase % 2) deliver(barrier);
    if (phase % 2 == barrier.phase % 2) {
      if (!warp.timed_out) return active;
      continue;
    }
    done |= 1u << lane;
    if (acquired == &barrier) continue;
    acquired = &barrier;
    barrier.awaited_epoch = barrier.epoch - 1;
    if (!op.semantics.acquires && !warp.after_fence) warp.after_fence = std::make_unique<Clock>();
    warp.join_into(op.semantics.acquires ? warp.clock : *warp.after_fence, barrier.completed);
  }
  warp.timed_out = false;
  warp.set_predicate(op.rows[0], done, active);
  return 0;
}

}  // namespace

MBarrier& mbarrier_at(Warp& warp, const Op& op, SharedPlace place, u32 lane) {
  MBarrier& barrier = initialized(warp, op, place, lane);
  if (place.block.races) place.block.races->record_read(place.offset, 8, warp.accessor(op, lane));
  note_access(place.block, warp, op, lane, &barrier);
  return barrier;
}

// Another block's copy is done with the mbarrier once it has landed, whatever the warp that started it does next.
MBarrier& mbarrier_for_copy(Warp& warp, const Op& op, SharedPlace place, u32 lane) {
  return &place.block == warp.block ? mbarrier_at(warp, op, place, lane) : initialized(warp, op, place, lane);
}

void signal_on_landing(Warp& warp, const Op& op, u32 lane, MBarrier& barrier, SharedPlace target, u32 bytes) {
  barrier.in_flight.push_back(
      {warp.thread(lane), op.line, 0, &target.block, target.offset, bytes, warp.clock.after_grid_wait, {}});
  ++warp.block->events;
}

// One arrival, which stands for an agent's work up to `epoch`.
void arrive_on_completion(Warp& warp, MBarrier& barrier, u32 lane, u32 agent, u32 epoch) {
  if (!barrier.pending) fail("race", lane, "arrives at an mbarrier whose phase lacks no arrivals");
  warp.release_into(barrier.arriving);
  barrier.arriving.seen[agent] = std::max(barrier.arriving.seen[agent], epoch);
  --barrier.pending;
  finish_phase_if_due(barrier);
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
