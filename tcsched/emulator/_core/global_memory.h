// Global memory, as one cluster sees it.
//
// In most kernels nothing can order one block after another, so any byte that one writes and another touches is a race,
// and a bit for each byte finds it. The other kernels' accesses go to `Ordering`.
#pragma once

#include <cinttypes>
#include <unordered_map>

#include "allocation.h"
#include "ordering.h"

namespace tcemu {

constexpr char kReadsWhatAnotherWrites[] = "reads offset %" PRIu64 " of an allocation, which another block writes";

// Bytes that a block read and did not write. They race if any block has written them when the launch ends.
struct EarlyRead {
  const Allocation* allocation;
  u64 word, mask;  // of its written bits
  u64 block;
  u32 thread, line;

  u64 written() const {
    const u64* bits = allocation->written_bytes.words();
    return bits ? bits[word] & mask : 0;
  }
};

class GlobalMemory {
 public:
  GlobalMemory(const Program&, const tcemu_launch_args&, Allocations&, Ordering&, u32 cluster_size);
  void start_cluster(bool keep_journal);
  void end_cluster();
  std::deque<EarlyRead> take_early_reads() { return std::move(early_reads_); }  // of all the blocks that ran here

  const u8* read(u64 address, u32 size, Warp& warp, const Op& op, u32 lane) {
    Allocation& allocation = find(address, size, lane, "reads");
    if (counts_sectors_) allocation.touch(address, size);
    if (checks_ && (input_reads_left_ || sees_every_read_ || allocation.written_bytes.words()))
      return checked_read(allocation, address, size, warp, op, lane);
    return allocation.host_of(address);
  }
  void write(u64 address, const u8* data, u32 size, Warp&, const Op&, u32 lane);  // at most 16 bytes
  [[nodiscard]] std::unique_lock<std::mutex> lock_for_strong_access() {
    return std::unique_lock(ordering_.strong_accesses);
  }

  bool follows_ordering() const { return follows_ordering_; }
  bool can_replay() const { return keep_journal_; }

  // From now on, reads give what they gave the first time, and the same writes are expected again.
  void start_replay();
  bool replay_is_complete() const { return replayed_ == journal_.size(); }

 private:
  struct Write {
    u8* host;
    u32 size;
    u8 before[16], after[16];
  };
  struct Read {
    const u8* host;
    u8 bytes[16];
  };

  Allocation& find(u64 address, u32 size, u32 lane, const char* verb) {
    return last_ && last_->holds(address, size) ? *last_ : search(address, size, lane, verb);
  }
  Allocation& search(u64 address, u32 size, u32 lane, const char* verb);
  const u8* checked_read(Allocation&, u64 address, u32 size, Warp&, const Op&, u32 lane);
  const u8* journaled_read(const u8* host, u32 size);
  void check_unordered_read(Allocation&, u64 address, u32 size, const Warp&, const Op&, u32 lane);
  u64 share_of(const u64* word) const;
  void mark_written(Allocation&, u64 address, u32 size, u32 lane, bool must_be_first);

  Allocations& allocations_;
  Ordering& ordering_;
  std::vector<Allocation*> recent_;
  Allocation* last_ = nullptr;
  const bool counts_sectors_, checks_, follows_ordering_, flags_reads_;
  // Other blocks may build on this one's writes at once, so a replay cannot undo them, and is given the old reads.
  const bool journals_reads_;
  const bool sees_every_read_;
  bool keep_journal_ = false, replaying_ = false;
  std::unordered_map<const u64*, u64> mine_;  // this block's share of each word of written bits
  const u64* last_word_ = nullptr;
  u64* last_share_ = nullptr;
  std::vector<Write> journal_;
  std::vector<Read> read_journal_;
  size_t replayed_ = 0, replayed_reads_ = 0;

  std::deque<EarlyRead> early_reads_;
  size_t earlier_blocks_reads_ = 0, ordered_reads_ = 0;
  u32 input_reads_left_ = 1 << 14;  // an array that nobody has written yet is likely an input, so only these are kept
};

}  // namespace tcemu
