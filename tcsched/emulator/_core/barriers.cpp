// bar and barrier, for blocks and for warps, and the fences.
//
// A lane that waits runs the instruction again on each turn, and passes once its bit is in `past_barrier`.
#include "machine.h"

namespace tcemu {
namespace {

void open_if_full(Block& block, NamedBarrier& barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : block.live_warps)) return;
  for (u32 index : each(barrier.waiting)) {
    Warp& warp = block.warps[index];
    warp.clock.join(barrier.clock, block.agents.count);
    warp.past_barrier = warp.live;
    warp.at_barrier = 0;
    warp.barrier_yes = barrier.yes;
    warp.barrier_no = barrier.no;
  }
  barrier.clear(block.agents.count);
}

// The inputs are the barrier's number, its thread count (0 for the whole block) and a vote.
void arrive(Warp& warp, const Op& op, u32 lane, bool waits) {
  Block& block = *warp.block;
  const u32 number = warp.row(op.rows[op.outputs])[lane], threads = warp.row(op.rows[op.outputs + 1])[lane];
  if (number > 15 || threads % kLanes)
    fail("bad operand", lane, "barrier %u of %u threads: there are 16, and they count whole warps", number, threads);
  NamedBarrier& barrier = block.barriers[number];
  const auto warps_meant = [&](u32 expected) { return expected ? expected : u32(block.warps.size()); };
  if (barrier.arrived && warps_meant(barrier.expected) != warps_meant(threads / kLanes))
    fail("bad operand", lane, "warps disagree on how many threads barrier %u counts", number);
  barrier.expected = threads / kLanes;
  ++barrier.arrived;
  barrier.waiting |= Mask{waits} << warp.index;
  barrier.yes += count_lanes(warp.barrier_votes & warp.live);
  barrier.no += count_lanes(~warp.barrier_votes & warp.live);
  warp.release_into(barrier.clock);
  ++block.events;
  open_if_full(block, barrier);
}

bool has_arrived(const Warp& warp) {
  for (const auto& [number, barrier] : warp.block->barriers)
    if (has_lane(barrier.waiting, warp.index)) return true;
  return false;
}

// For bar.red, the outputs are the numbers of threads that voted yes and no.
Mask synchronize(Warp& warp, const Op& op, Mask active) {
  if (const Mask coming = active & ~warp.past_barrier & ~warp.at_barrier) {
    warp.at_barrier |= coming;
    warp.barrier_votes = (warp.barrier_votes & ~coming) | (warp.predicate(op.rows.back()) & coming);
  }
  if (warp.at_barrier == warp.live && !has_arrived(warp)) arrive(warp, op, first_lane(active), true);
  const Mask passing = active & warp.past_barrier;
  warp.past_barrier &= ~passing;
  for (u32 lane : each(op.outputs ? passing : 0)) {
    warp.row(op.rows[0])[lane] = warp.barrier_yes;
    warp.row(op.rows[1])[lane] = warp.barrier_no;
  }
  return active & ~passing;
}

Mask arrive_only(Warp& warp, const Op& op, Mask active) {
  if (active != warp.live) return active;
  arrive(warp, op, first_lane(active), false);
  return 0;
}

Mask synchronize_warp(Warp& warp, const Op& op, Mask active) {
  warp.at_warp_barrier |= active & ~warp.past_warp_barrier;
  for (u32 lane : each(active)) {
    const Mask members = (warp.row(op.rows[0])[lane] | 1u << lane) & warp.live;
    if (members & ~warp.at_warp_barrier) continue;
    warp.at_warp_barrier &= ~members;
    warp.past_warp_barrier |= members;
    warp.order_lanes();
  }
  const Mask passing = active & warp.past_warp_barrier;
  warp.past_warp_barrier &= ~passing;
  return active & ~passing;
}

// A fence turns the relaxed accesses and barriers around it into releases and acquires.
Mask memory_fence(Warp& warp, const Op& op, Mask) {
  const Semantics fence = op.semantics;
  if (fence.scope >= Scope::Cluster || warp.block->cluster.size == 1) {
    if (fence.acquires && warp.after_fence) warp.join_into(warp.clock, *warp.after_fence);
    if (fence.releases && !warp.before_fence) warp.before_fence = std::make_unique<Clock>();
    if (fence.releases) warp.release_into(*warp.before_fence);
  }
  if (fence.scope == Scope::Gpu && warp.block->global.follows_ordering()) fence_grid(warp, fence);
  return 0;
}

Mask async_proxy_fence(Warp& warp, const Op&, Mask) {
  Clock& clock = warp.clock;
  for (u32 agent = 0; agent < warp.block->agents.count; ++agent)
    clock.fenced[agent] = std::max(clock.fenced[agent], clock.seen[agent]);
  clock.fenced[warp.agent] = warp.epoch++;
  return 0;
}

}  // namespace

// A barrier of the whole block does not wait for warps that have exited.
void retire_warp(Warp& warp) {
  Block& block = *warp.block;
  --block.live_warps;
  ++block.events;
  for (auto& [number, barrier] : block.barriers) open_if_full(block, barrier);
  open_cluster_barrier_if_full(block.cluster);
}

void add_barrier_operations(Operations& table) {
  table["bar.sync"] = synchronize;
  table["bar.arrive"] = arrive_only;
  table["bar.warp"] = synchronize_warp;
  table["fence"] = memory_fence;
  table["fence.proxy.async"] = async_proxy_fence;
}

}  // namespace tcemu
