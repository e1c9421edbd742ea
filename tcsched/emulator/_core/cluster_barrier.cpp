// barrier.cluster. It counts warps, and does not wait for those that have exited.
#include "machine.h"

namespace tcemu {
namespace {

Mask arrive(Warp& warp, const Op& op, Mask active) {
  if (active != warp.live) return active;
  if (warp.cluster_arrivals > warp.cluster_waits)
    fail("bad operand", first_lane(active), "arrives at the cluster's barrier again before barrier.cluster.wait");
  Cluster& cluster = warp.block->cluster;
  ++warp.cluster_arrivals;
  warp.arrive_into(cluster.barrier.arriving, op.semantics);
  ++warp.block->events;
  open_cluster_barrier_if_full(cluster);
  return 0;
}

Mask wait(Warp& warp, const Op&, Mask active) {
  const Cluster& cluster = warp.block->cluster;
  const bool is_open = warp.cluster_waits < warp.cluster_arrivals && warp.cluster_waits < cluster.barrier.phases;
  if (active != warp.live || !is_open) return active;
  warp.clock.join(cluster.barrier.completed, cluster.agents.count);
  warp.clock.cluster_phases = ++warp.cluster_waits;
  return 0;
}

}  // namespace

void open_cluster_barrier_if_full(Cluster& cluster) {
  ClusterBarrier& barrier = cluster.barrier;
  bool anyone_came = false;
  for (const Block& block : cluster.blocks)
    for (const Warp& warp : block.warps) {
      if (warp.cluster_arrivals > barrier.phases) anyone_came = true;
      else if (warp.live) return;
    }
  if (!anyone_came) return;
  ++barrier.phases;
  barrier.completed.join(barrier.arriving, cluster.agents.count);
}

void add_cluster_barrier_operations(Operations& table) {
  table["barrier.cluster.arrive"] = arrive;
  table["barrier.cluster.wait"] = wait;
}

}  // namespace tcemu
