// Sets a cluster up, runs it, and makes the checks that come after its end. Most clusters are one block.
#include "tensor_memory.h"

namespace tcemu {
namespace {

// What unwritten shared memory holds: NaN at first, then a huge number and zero if the cluster has to be replayed.
constexpr u8 kFirstFill = 0xFF;
constexpr u8 kReplayFills[] = {0x7B, 0x00};

Agents number_agents(const Program& program, const tcemu_launch_args& launch, u32 blocks, bool follows_ordering) {
  Agents agents{};
  agents.warps_per_block = (launch.block[0] * launch.block[1] * launch.block[2] + kLanes - 1) / kLanes;
  agents.mmas_per_block = program.has_wgmma     ? (agents.warps_per_block + 3) / 4
                          : program.has_tcgen05 ? kMaxMmaThreads
                                                : 0;
  const u32 warps = blocks * agents.warps_per_block, storing_warps = program.has_bulk_stores ? warps : 0;
  agents.first_mma = warps;
  agents.first_bulk_store = agents.first_mma + blocks * agents.mmas_per_block;
  agents.first_bulk_write = agents.first_bulk_store + storing_warps;
  agents.count = agents.first_mbarrier = agents.first_bulk_write + (follows_ordering ? storing_warps : 0);
  agents.mma_name = program.has_wgmma ? "wgmma" : "tcgen05.mma";
  if (agents.count > kMaxAgents) throw "unsupported: too many warps in one cluster\n  in kernel " + program.name;
  return agents;
}

void run_once(Cluster& cluster, u8 fill) {
  cluster.barrier.phases = 0;
  cluster.barrier.arriving.clear(cluster.agents.count);
  cluster.barrier.completed.clear(cluster.agents.count);
  for (Block& block : cluster.blocks) block.start(fill);
  cluster.agents.count = cluster.agents.first_mbarrier;
  run_warps(cluster);
  for (const Block& block : cluster.blocks) block.check_end();
}

// Reading unwritten memory is fine while the value is thrown away, as with the padding of an edge tile. To tell, run
// the cluster again on other garbage: every store to global memory must come out the same.
void check_garbage_is_unused(Cluster& cluster) {
  const auto blame_the_read = [&](const char* detail) {
    const UnwrittenRead& read = cluster.unwritten_read;
    return describe(cluster.warp(read.warp), {"unwritten shared memory", read.lane, detail}, read.line);
  };
  if (!cluster.global.can_replay())
    throw blame_the_read("the value cannot be followed in a block with millions of global accesses");
  for (Block& block : cluster.blocks) block.counting = false;
  for (u8 fill : kReplayFills) {
    cluster.global.start_replay();
    run_once(cluster, fill);
    if (!cluster.global.replay_is_complete()) throw blame_the_read("which stores run depends on it");
  }
}

}  // namespace

Cluster::Cluster(const Program& program, const tcemu_launch_args& launch, Coordinates shape, Allocations& allocations,
                 Ordering& ordering)
    : launch(launch),
      shape(shape),
      grid{launch.grid[0] / shape[0], launch.grid[1] / shape[1], launch.grid[2] / shape[2]},
      size(shape[0] * shape[1] * shape[2]),
      global(program, launch, allocations, ordering, size),
      agents(number_agents(program, launch, size, global.follows_ordering())) {
  for (u32 rank = 0; rank < size; ++rank) blocks.emplace_back(program, *this, rank);
}

Coordinates Cluster::block_index(u64 cluster_number, u32 rank) const {
  Coordinates index = coordinates(cluster_number, grid.data());
  const Coordinates within = coordinates(rank, shape.data());
  for (u32 axis = 0; axis < 3; ++axis) index[axis] = index[axis] * shape[axis] + within[axis];
  return index;
}

void Cluster::run(u64 cluster_number) {
  number = cluster_number;
  for (Block& block : blocks) block.counting = launch.counts != nullptr;
  unwritten_read = {};
  global.start_cluster(blocks.front().races.has_value());
  run_once(*this, kFirstFill);
  if (unwritten_read.line) check_garbage_is_unused(*this);
  global.end_cluster();
}

}  // namespace tcemu
