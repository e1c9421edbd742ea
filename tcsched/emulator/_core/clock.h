// Vector clocks: what each warp knows to have happened.
//
// An agent is anything in a cluster that touches memory in an order of its own: a warp, a warpgroup's wgmmas, a
// thread's tcgen05 MMAs, a warp's bulk stores, or the copies that land on one mbarrier. Each counts its own epochs,
// from
// 1. An access happened before now if the warp has seen that agent's epoch, and only a barrier or a wait lets it see
// one.
#pragma once

#include <algorithm>
#include <memory>

#include "program.h"

namespace tcemu {

constexpr u32 kMaxAgents = 1000;
constexpr u32 kMaxMmaThreads = 4;  // that issue tcgen05.mma

// The bulk stores that some lanes of a warp have waited for. The other lanes learn of it when the warp next meets.
struct AwaitedStores {
  u32 agent, epoch;
  Mask lanes;
};

struct GridClock;

// It is large, so only the entries of the agents that exist are ever copied or cleared.
struct Clock {
  u32 seen[kMaxAgents];
  u32 fenced[kMaxAgents];  // the part of `seen` that a fence.proxy.async has made visible to the async proxy
  AwaitedStores awaited;
  u32 cluster_phases;    // of barrier.cluster that have ended, which even a relaxed one tells
  bool after_grid_wait;  // griddepcontrol.wait
  std::shared_ptr<const GridClock> grid;

  void clear(u32 agents) {
    std::fill_n(seen, agents, 0), std::fill_n(fenced, agents, 0);
    awaited = {}, cluster_phases = 0, after_grid_wait = false, grid = nullptr;
  }

  void take_in(const AwaitedStores& stores) { seen[stores.agent] = std::max(seen[stores.agent], stores.epoch); }

  void join(const Clock& other, u32 agents) {
    for (u32 agent = 0; agent < agents; ++agent) {
      seen[agent] = std::max(seen[agent], other.seen[agent]);
      fenced[agent] = std::max(fenced[agent], other.fenced[agent]);
    }
    cluster_phases = std::max(cluster_phases, other.cluster_phases);
    after_grid_wait |= other.after_grid_wait;
    if (other.grid && other.grid != grid) join_grid(other.grid);
  }
  void join_grid(const std::shared_ptr<const GridClock>& other);  // ordering.cpp
};

// Agents are numbered by kind, in this order, and within a kind by block. A warp's bulk stores are two agents: one
// reads shared memory, and one writes global memory, which takes longer. Those before that one can read shared memory.
struct Agents {
  u32 first_mma, first_bulk_store, first_bulk_write, first_mbarrier, count;
  u32 warps_per_block, mmas_per_block;
  const char* mma_name;

  std::string name_warp(u32 agent) const {
    const std::string name = "warp " + std::to_string(agent % warps_per_block);
    return first_mma == warps_per_block ? name
                                        : name + " of the block of rank " + std::to_string(agent / warps_per_block);
  }
};

}  // namespace tcemu
