#include "tensor_memory.h"

#include <utility>

namespace tcemu {
namespace {

constexpr u32 kAllGroups = (1u << kTensorLanes / kLaneGroup) - 1;

}  // namespace

// Another block on the SM may hold the first columns, so they are given last, to expose code that counts on them.
std::optional<u32> TensorMemory::allocate(Warp& warp, const Op& op, u32 columns) {
  if (columns < 32 || columns > kTensorColumns || columns & (columns - 1))
    fail("bad operand", 0, "tensor memory comes in powers of two from 32 to 512 columns, not in %u", columns);
  if (relinquish_line_) fail("bad operand", 0, "allocates after line %u gave up the right to", relinquish_line_);
  if (columns > most_columns_)
    fail("bad operand", 0, "asks for %u columns after %u, and a block's allocations may not grow", columns,
         most_columns_);
  for (u32 end = kTensorColumns; end; end -= columns) {
    const u32 first = end - columns;
    const auto overlaps = [&](const auto& other) {
      return other.first < end && other.first + other.second.columns > first;
    };
    if (std::any_of(allocations_.begin(), allocations_.end(), overlaps)) continue;
    allocations_[first] = {most_columns_ = columns, warp.index, op.line};
    each_cell({kAllGroups, first, columns}, [](Cell& cell, u32) { cell = Cell{}; });
    return first;
  }
  return std::nullopt;
}

// The next owner may write these columns at once.
void TensorMemory::deallocate(Warp& warp, const Op& op, u32 address, u32 columns) {
  const auto found = allocations_.find(address);
  if (found == allocations_.end() || found->second.columns != columns)
    fail("bad operand", 0, "frees %u columns of tensor memory at %#x, which is not an allocation", columns, address);
  touch({kAllGroups, address, columns}, {warp, 0, op.line, true, warp.agent, warp.epoch});
  allocations_.erase(found);
  ++block_.events;
}

bool TensorMemory::meet_peer(Warp& warp) {
  if (block_.launch.checks && !warp.clock.cluster_phases)
    fail("race", 0, "allocates for a pair before any barrier.cluster shows that the other block has started");
  bool& awaits = warps_[warp.index].awaits_peer;
  if (!awaits) ++meetings_, ++block_.events;
  awaits = peer().meetings_ < meetings_;
  return !awaits;
}

void TensorMemory::check_pair_is_done(Warp& warp, const Op& op, u32 address, u32 columns) {
  if (warps_[warp.index].awaits_peer || !block_.launch.checks || !peer().allocations_.count(address)) return;
  const TensorAccess freeing{warp, 0, op.line, true, warp.agent, warp.epoch};
  const TensorRegion region{kAllGroups, address, std::min(columns, peer().allocations_[address].columns)};
  peer().each_cell(region, [&](Cell& cell, u32 column) {
    check_precedes(cell.write, freeing, column);
    for (const Use& read : cell.reads) check_precedes(read, freeing, column);
  });
}

void TensorMemory::check_all_is_freed() const {
  for (const auto& [first, allocation] : allocations_)
    throw describe(block_.warps[allocation.warp],
                   {"leak", 0, "the block ends, and no tcgen05.dealloc has freed this tensor memory"}, allocation.line);
}

void TensorMemory::check_allocated(const TensorRegion& region, u32 lane) const {
  u32 column = region.column;
  for (const auto& [first, allocation] : allocations_)
    if (first <= column) column = std::max(column, first + allocation.columns);
  if (column < region.column + region.columns)
    fail("out of bounds", lane, "touches column %u of tensor memory, which is not allocated", column);
}

// An MMA of 64 rows leaves half the lanes alone, and a load of all 32 may then drop their values.
void TensorMemory::check_written(const TensorRegion& region, u32 lane) const {
  check_allocated(region, lane);
  if (!block_.launch.checks) return;
  for (u32 column = region.column; column < region.column + region.columns; ++column) {
    bool written = false;
    for (u32 group : each(region.groups)) written |= cells_[group * kTensorColumns + column].write.line != 0;
    if (!written) fail("unwritten tensor memory", lane, "reads column %u, which nothing has written", column);
  }
}

TensorMemory::Use& TensorMemory::read_by(Cell& cell, u32 agent) const {
  const Agents& agents = block_.agents;
  if (agent < agents.first_mma) return cell.reads[agent % agents.warps_per_block / 4];
  return cell.reads[32 / 4 + (agent - agents.first_mma) % kMaxMmaThreads];
}

void TensorMemory::check_precedes(const Use& earlier, const TensorAccess& access, u32 column) const {
  if (!earlier.line) return;
  const Warp& warp = access.warp;
  const char* verb = access.writes ? "writes or frees" : "reads";
  if (earlier.epoch == kRunning)
    fail("race", access.lane, "%s column %u of tensor memory before the tcgen05.wait for line %u of %s", verb, column,
         earlier.line, block_.agents.name_warp(earlier.agent).c_str());
  if (earlier.agent == warp.agent) return;
  if (earlier.epoch == kUnfenced)
    fail("missing fence", access.lane,
         "%s column %u of tensor memory, and no tcgen05.fence::before_thread_sync followed line %u of %s", verb, column,
         earlier.line, block_.agents.name_warp(earlier.agent).c_str());
  if (earlier.epoch > warp.clock.seen[earlier.agent]) {
    if (earlier.agent >= block_.agents.first_mma)
      fail("race", access.lane, "%s column %u of tensor memory without having waited for the MMA at line %u", verb,
           column, earlier.line);
    fail("race", access.lane, "%s column %u of tensor memory with no barrier since %s used it at line %u", verb, column,
         block_.agents.name_warp(earlier.agent).c_str(), earlier.line);
  }
  if (!block_.program.has_tcgen05_fences) return;
  const std::vector<u32>& at_fence = warp.block->tensor_memory->warps_[warp.index].at_fence;
  if (at_fence.empty() || earlier.epoch > at_fence[earlier.agent])
    fail("missing fence", access.lane,
         "%s column %u of tensor memory with no tcgen05.fence::after_thread_sync since it waited for line %u", verb,
         column, earlier.line);
}

void TensorMemory::touch(const TensorRegion& region, const TensorAccess& access) {
  check_allocated(region, access.lane);
  if (!block_.launch.checks) return;
  const Use use{access.epoch, access.line, access.agent};
  each_cell(region, [&](Cell& cell, u32 column) {
    const bool pipelined = access.pipeline && cell.pipeline == access.pipeline && cell.write.agent == access.agent;
    if (!pipelined) check_precedes(cell.write, access, column);
    if (!access.writes) {
      read_by(cell, access.agent) = use;
      cell.was_read = true;
      return;
    }
    // An MMA may overwrite the A of its thread's earlier one: CUTLASS's attention puts S over P with no wait between.
    if (access.pipeline) read_by(cell, access.agent) = Use{};
    if (cell.was_read)
      for (Use& read : cell.reads) check_precedes(std::exchange(read, Use{}), access, column);
    cell.write = use, cell.pipeline = access.pipeline, cell.was_read = false;
  });
  if (access.epoch != kRunning) return;
  std::vector<Transfer>& running = warps_[access.warp.index].running;
  check_backlog(running.size(), access.lane);
  running.push_back({region, access.writes});
}

void TensorMemory::restamp(const Warp& warp, const Transfer& transfer, u32 from, u32 to) {
  each_cell(transfer.region, [&](Cell& cell, u32) {
    Use& use = transfer.stores ? cell.write : read_by(cell, warp.agent);
    if (use.agent == warp.agent && use.epoch == from) use.epoch = to;
  });
}

// Triton and CUTLASS leave out the fences that the PTX ISA asks for, so only a kernel that has some is held to them.
void TensorMemory::wait(Warp& warp, bool for_stores) {
  WarpRecord& record = warps_[warp.index];
  const auto goes_on = [&](const Transfer& transfer) { return transfer.stores != for_stores; };
  const auto done = std::partition(record.running.begin(), record.running.end(), goes_on);
  for (auto transfer = done; transfer != record.running.end(); ++transfer) {
    restamp(warp, *transfer, kRunning, kUnfenced);
    check_backlog(record.unfenced.size(), 0);
    record.unfenced.push_back(*transfer);
  }
  record.running.erase(done, record.running.end());
  if (!block_.program.has_tcgen05_fences) fence_before_sync(warp);
}

void TensorMemory::fence_before_sync(Warp& warp) {
  std::vector<Transfer>& unfenced = warps_[warp.index].unfenced;
  for (const Transfer& transfer : unfenced) restamp(warp, transfer, kUnfenced, warp.epoch);
  unfenced.clear();
}

TensorMemory::Queue& TensorMemory::queue_of(const Warp& warp, u32 lane) {
  for (Queue& queue : queues_)
    if (queue.thread == warp.thread(lane)) return queue;
  if (queues_.size() == kMaxMmaThreads)
    fail("unsupported", lane, "over %u threads of a block issue tcgen05.mma or tcgen05.commit", kMaxMmaThreads);
  const u32 agent = block_.agents.first_mma + block_.rank * kMaxMmaThreads + u32(queues_.size());
  return queues_.emplace_back(Queue{warp.thread(lane), agent, 0});
}

}  // namespace tcemu
