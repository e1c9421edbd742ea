// Vector clocks: what each warp knows to have happened.
//
// An agent is anything that touches shared memory in an order of its own: a warp, a warpgroup's wgmmas, a thread's
// tcgen05 MMAs, a warp's bulk stores, or the copies that land on one mbarrier. Each counts its own epochs, from 1. An
// access happened before now if the warp has seen that agent's epoch, and only a barrier or a wait lets it see one.
#pragma once

#include <algorithm>

#include "program.h"

namespace tcemu {

constexpr u32 kMaxAgents = 256;
constexpr u32 kMaxMmaThreads = 4;  // that issue tcgen05.mma

// The bulk stores that some lanes of a warp have waited for. The other lanes learn of it when the warp next meets.
struct AwaitedStores {
  u32 agent, epoch;
  Mask lanes;
};

struct Clock {
  u32 seen[kMaxAgents];
  u32 fenced[kMaxAgents];  // the part of `seen` that a fence.proxy.async has made visible to the async proxy
  AwaitedStores awaited;

  void take_in(const AwaitedStores& stores) { seen[stores.agent] = std::max(seen[stores.agent], stores.epoch); }

  void join(const Clock& other, u32 agents) {
    for (u32 agent = 0; agent < agents; ++agent) {
      seen[agent] = std::max(seen[agent], other.seen[agent]);
      fenced[agent] = std::max(fenced[agent], other.fenced[agent]);
    }
  }
};

// Agents are numbered by kind, in this order. Those before the mbarriers can read.
struct Agents {
  u32 first_mma, first_bulk_store, first_mbarrier, count;
  const char* mma_name;
};

}  // namespace tcemu
