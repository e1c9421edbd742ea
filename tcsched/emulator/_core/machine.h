// The state of a running cluster, its blocks and their warps.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "api.h"
#include "fault.h"
#include "global_memory.h"
#include "races.h"

namespace tcemu {

struct Block;
struct Cluster;
class TensorMemory;

// Of a block in its grid, or of a thread in its block.
using Coordinates = std::array<u32, 3>;
inline Coordinates coordinates(u64 linear_index, const u32* size) {
  return {u32(linear_index % size[0]), u32(linear_index / size[0] % size[1]), u32(linear_index / size[0] / size[1])};
}

// One register, for all lanes. A 64-bit register takes two rows, and a predicate is a mask in the first word.
struct alignas(64) Row {
  u32 lane[kLanes];
};

// Lanes that are at the same instruction.
struct Path {
  u32 pc;
  Mask lanes;
  bool stalled;
};

// One cp.async instruction that nobody has waited for.
struct AsyncCopy {
  Mask lanes;
  u32 size;
  u32 offset[kLanes];
  u32 group[kLanes];  // each thread numbers its own groups
};

// Where a register stands with wgmma.
struct WgmmaUse {
  u32 busy_until = 0;     // the number of the last wgmma that uses it
  u32 fences_needed = 0;  // how many wgmma.fence the warp must have run before a wgmma may use it
  u32 line = 0;           // of whichever of those came last
};

// What starts afresh with each block.
struct WarpState {
  Mask live = 0;  // lanes that have not exited
  std::vector<Path> paths;
  u32 epoch = 1;
  // For relaxed barriers: what came before the last fence, and what the next one will acquire.
  std::unique_ptr<Clock> before_fence, after_fence;
  bool timed_out = false;  // nothing else can run, so a try_wait should give up

  Mask at_barrier = 0, past_barrier = 0, at_warp_barrier = 0, past_warp_barrier = 0;
  Mask barrier_votes = 0;
  u32 barrier_yes = 0, barrier_no = 0;  // the votes at the bar.red just passed
  u32 cluster_arrivals = 0, cluster_waits = 0;
  u32 register_budget = 0;

  std::vector<AsyncCopy> async_copies;
  u32 async_groups[kLanes] = {};

  u32 bulk_stores = 0, bulk_stores_waited = 0, bulk_store_line = 0;
  u32 last_bulk_store[kLanes] = {};
  std::vector<u32> bulk_groups[kLanes];  // the number of each committed group's last store

  u32 wgmmas = 0, wgmmas_waited = 0, wgmma_fences = 0;
  std::vector<u32> wgmma_groups;
  std::vector<WgmmaUse> wgmma_uses;  // by row
};

struct Warp : WarpState {
  Block* block;
  u32 index, agent;  // its number in the block, and in the cluster
  Row* rows;
  u8* local;  // each lane's local memory in turn
  Clock clock{};

  u32* row(u32 number) { return rows[number].lane; }
  u64* wide_row(u32 number) { return reinterpret_cast<u64*>(rows + number); }
  Mask& predicate(u32 number) { return rows[number].lane[0]; }
  void set_predicate(u32 number, Mask value, Mask active) { predicate(number) ^= (predicate(number) ^ value) & active; }

  Accessor accessor(const Op& op, u32 lane) const { return {&clock, agent, agent, epoch, lane, op.line, false}; }
  u32 thread(u32 lane) const { return agent * kLanes + lane; }  // its number in the cluster
  void order_lanes() {
    clock.take_in(clock.awaited);
    clock.seen[agent] = epoch++;
  }
  void release_into(Clock& target);
  void arrive_into(Clock& target, Semantics how) {
    if (how.releases) release_into(target);
    else if (before_fence) join_into(target, *before_fence);
  }
  void join_into(Clock& target, const Clock& source) const;

  // For .aligned instructions. False while some lanes are still on their way here.
  bool converged(Mask active) const {
    if (live != kAllLanes)
      fail("divergence", first_lane(active), "the instruction needs 32 lanes, and the warp has %u", count_lanes(live));
    return active == kAllLanes;
  }
};

struct NamedBarrier {
  u32 expected = 0;  // warps; 0 for all that have not exited
  u32 arrived = 0, yes = 0, no = 0;
  Mask waiting = 0;  // by warp
  Clock clock{};

  void clear(u32 agents) { expected = arrived = yes = no = waiting = 0, clock.clear(agents); }
};

struct ClusterBarrier {
  u32 phases = 0;  // that have ended
  Clock arriving{}, completed{};
};

// Async work that will signal an mbarrier. It lands only when a wait cannot succeed without it.
struct Delivery {
  u32 thread, line, arrivals;
  Block* target;
  u32 offset, bytes;  // of a bulk copy or an st.async
  bool after_grid_wait;
  std::vector<AsyncCopy> copies;
};

struct MBarrier {
  Block* block = nullptr;
  u32 agent = 0, epoch = 0;
  u32 awaited_epoch = 0;  // of the last phase whose end a wait has seen
  bool valid = false;
  bool ready_for_tma = false;  // its set-up has been fenced, or the thread that set it up has armed it
  u32 init_thread = 0, init_epoch = 0, init_line = 0;
  u32 published_by = 0;  // the phase of barrier.cluster that follows its fence.mbarrier_init, or 0
  u32 expected = 0, pending = 0, phase = 0, arrivals_in_flight = 0;
  s64 pending_bytes = 0;
  std::deque<Delivery> in_flight;
  Clock arriving{}, completed{};
};

// An access to a block's shared memory by another block. The block must know of it before it exits, in one of three
// ways.
struct RemoteAccess {
  u32 thread, line;
  u32 agent, epoch;                     // by its clocks
  u32 cluster_phase = 0;                // by passing this phase of barrier.cluster, unless that is 0
  const MBarrier* signalled = nullptr;  // by waiting for the phase of this mbarrier that has `signalled_epoch`
  u32 signalled_epoch = 0;
};

struct Block {
  Block(const Program&, Cluster&, u32 rank);
  ~Block();

  void start(u8 fill);
  void check_end() const;
  void note(const RemoteAccess& access) { remote_accesses[{access.agent, access.signalled}] = access; }

  tcemu_counts* counts_for(const Op& op) { return counting ? &counts[&op - program.ops.data()] : nullptr; }
  void count_macs(const Op& op, u64 macs) {
    if (tcemu_counts* entry = counts_for(op)) entry->macs += macs;
  }

  const Program& program;
  const tcemu_launch_args& launch;
  Cluster& cluster;
  Agents& agents;
  GlobalMemory& global;
  const u32 rank, threads, shared_end;
  Coordinates index{};
  std::vector<Warp> warps;
  u32 live_warps = 0, spare_registers = 0;
  u64 steps = 0;
  u64 events = 0;  // changes to any barrier: the sign that a block is not deadlocked
  bool has_waited = false, launches_dependents_early = false;  // by griddepcontrol

  std::vector<u8> shared;
  std::optional<RaceDetector> races;
  std::map<std::pair<u32, const MBarrier*>, RemoteAccess> remote_accesses;  // the latest of each agent

  std::map<u32, NamedBarrier> barriers;
  std::map<u32, MBarrier> mbarriers;  // by shared address
  std::unique_ptr<TensorMemory> tensor_memory;

  std::vector<tcemu_counts> counts;
  bool counting = false;

  LazyZeros<Row> registers;
  LazyZeros<u8> local;
};

struct UnwrittenRead {
  u32 line, offset, warp, lane;
};

// One worker thread owns one of these, and runs cluster after cluster in it.
struct Cluster {
  Cluster(const Program&, const tcemu_launch_args&, Coordinates shape, Allocations&, Ordering&);

  // Throws a std::string that describes the first fault.
  void run(u64 cluster_number);

  Coordinates block_index(u64 cluster_number, u32 rank) const;
  const Warp& warp(u32 agent) const {
    return blocks[agent / agents.warps_per_block].warps[agent % agents.warps_per_block];
  }

  const tcemu_launch_args& launch;
  const Coordinates shape, grid;  // in blocks, and in clusters
  const u32 size;
  u64 number = 0;  // in the grid, x fastest
  GlobalMemory global;
  Agents agents;
  std::deque<Block> blocks;        // by rank
  UnwrittenRead unwritten_read{};  // the first, if its line is not 0
  ClusterBarrier barrier;
};

inline void Warp::join_into(Clock& target, const Clock& source) const { target.join(source, block->agents.count); }

inline void Warp::release_into(Clock& target) {
  join_into(target, clock);
  target.take_in(clock.awaited);
  target.seen[agent] = epoch++;
}

// A loop that queues async work and never waits must not use up the host's memory first.
inline void check_backlog(size_t queued, u32 lane) {
  if (queued > 1 << 16) fail("endless loop", lane, "over 65536 async operations are queued, and none is waited for");
}

// scheduler.cpp
void run_warps(Cluster&);
std::string describe_where(const Program&, Coordinates block, Coordinates thread, u32 line);
std::string describe(const Warp&, const Fault&, u32 line);

// barriers.cpp
void retire_warp(Warp&);

// cluster_barrier.cpp
void open_cluster_barrier_if_full(Cluster&);

// async_copy.cpp
void land(Block&, const AsyncCopy&, Mask lanes, u32 agent, u32 epoch);
void forget_landed_copies(Warp&);

// wgmma.cpp
void check_against_wgmma(Warp&, const Op&, Mask active);

}  // namespace tcemu
