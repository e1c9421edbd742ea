// Blackwell's tensor memory: 512 columns of 128 lanes, each a 32-bit word, and the checks on who may touch them.
//
// Values move at once. But a tcgen05.ld or tcgen05.st counts as running until its warp's tcgen05.wait, and an MMA until
// a warp has waited for an mbarrier that a later tcgen05.commit of the same thread signals.
#pragma once

#include "machine.h"

namespace tcemu {

constexpr u32 kTensorLanes = 128, kTensorColumns = 512;
constexpr u32 kLaneGroup = 16;  // no instruction touches fewer lanes of a column

// Columns of some groups of lanes, of which `groups` has a bit for each.
struct TensorRegion {
  u32 groups, column, columns;
};

// The instruction that touches a region.
struct TensorAccess {
  Warp& warp;
  u32 lane, line;
  bool writes;
  u32 agent, epoch;
  u32 pipeline = 0;  // MMAs of one thread run in order if they share this: their accumulator and shape
};

class TensorMemory {
 public:
  static constexpr u32 kRunning = ~0u, kUnfenced = ~0u - 1;  // epochs that no other warp can have seen

  explicit TensorMemory(Block& block) : block_(block), warps_(block.warps.size()) {}

  // The first column, or nothing while there is no room.
  std::optional<u32> allocate(Warp&, const Op&, u32 columns);
  void deallocate(Warp&, const Op&, u32 address, u32 columns);
  // With cta_group::2, a warp of each block of the pair allocates or frees, and each waits here for the other.
  // This orders no memory, so before a free, the warp must know by other means that both blocks are done.
  bool meet_peer(Warp&);
  void check_pair_is_done(Warp&, const Op&, u32 address, u32 columns);
  void relinquish(const Op& op) { relinquish_line_ = op.line; }
  void check_all_is_freed() const;

  u32* column(u32 number) { return words_.data() + number * kTensorLanes; }

  // Checks bounds and races, and records the access.
  void touch(const TensorRegion&, const TensorAccess&);
  void check_written(const TensorRegion&, u32 lane) const;

  void wait(Warp&, bool for_stores);
  void fence_before_sync(Warp&);
  void fence_after_sync(Warp& warp) {
    warps_[warp.index].at_fence.assign(warp.clock.seen, warp.clock.seen + block_.agents.first_bulk_store);
  }

  // The MMAs of one thread, which complete in order.
  struct Queue {
    u32 thread, agent, issued;
  };
  Queue& queue_of(const Warp&, u32 lane);

 private:
  struct Use {
    u32 epoch = 0, line = 0, agent = 0;  // a line of 0 means never
  };
  struct Cell {
    Use write;
    u32 pipeline = 0;
    bool was_read = false;
    Use reads[32 / 4 + kMaxMmaThreads];  // by the warps that can reach these lanes, then by the queues
  };
  struct Allocation {
    u32 columns, warp, line;
  };
  struct Transfer {
    TensorRegion region;
    bool stores;
  };
  struct WarpRecord {
    std::vector<Transfer> running, unfenced;
    bool awaits_peer = false;
    std::vector<u32> at_fence;  // what the warp had seen at its last tcgen05.fence::after_thread_sync
  };

  template <class Visit> void each_cell(const TensorRegion& region, Visit visit) {
    for (u32 group : each(region.groups))
      for (u32 column = region.column; column < region.column + region.columns; ++column)
        visit(cells_[group * kTensorColumns + column], column);
  }
  TensorMemory& peer() const { return *block_.cluster.blocks[block_.rank ^ 1].tensor_memory; }
  Use& read_by(Cell&, u32 agent) const;
  void check_allocated(const TensorRegion&, u32 lane) const;
  void check_precedes(const Use& earlier, const TensorAccess&, u32 column) const;
  void restamp(const Warp&, const Transfer&, u32 from, u32 to);

  Block& block_;
  std::vector<u32> words_ = std::vector<u32>(kTensorColumns * kTensorLanes, ~0u);
  std::vector<Cell> cells_ = std::vector<Cell>(kTensorColumns * kTensorLanes / kLaneGroup);
  std::map<u32, Allocation> allocations_;  // by first column
  u32 most_columns_ = kTensorColumns, relinquish_line_ = 0, meetings_ = 0;
  std::vector<WarpRecord> warps_;
  std::deque<Queue> queues_;
};

}  // namespace tcemu
