// Global memory: the launch's allocations, and what one block has written to them.
#pragma once

#include <atomic>
#include <cinttypes>
#include <deque>
#include <optional>
#include <unordered_map>

#include "api.h"
#include "support.h"

namespace tcemu {

struct Allocation : tcemu_allocation {
  explicit Allocation(const tcemu_allocation& given) : tcemu_allocation(given) {}
  bool holds(u64 at, u64 bytes) const { return at - address < size && bytes <= size - (at - address); }
  u8* host_of(u64 at) const { return static_cast<u8*>(host) + (at - address); }

  std::atomic<u64*> written_bits{nullptr};  // set at the first tracked write
  std::optional<LazyZeros<u64>> own_bits;   // for a caller that gave none
};

using Allocations = std::deque<Allocation>;

constexpr char kReadsWhatAnotherWrites[] = "reads offset %" PRIu64 " of an allocation, which another block writes";

// Bytes that a block read and did not write. They race if any block has written them when the launch ends.
struct EarlyRead {
  const Allocation* allocation;
  u64 word, mask;  // of its written bits
  u64 block;
  u32 thread, line;

  u64 written() const {
    const u64* bits = allocation->written_bits;
    return bits ? bits[word] & mask : 0;
  }
};

// One block's view.
class GlobalMemory {
 public:
  GlobalMemory(Allocations& allocations, bool checks) : allocations_(allocations), checks_(checks) {}
  void start_block(u64 linear_index, bool keep_journal);
  void end_block();
  std::deque<EarlyRead> take_early_reads() { return std::move(early_reads_); }  // of all the blocks that ran here

  const u8* read(u64 address, u32 size, u32 thread, u32 line) {
    Allocation& allocation = find(address, size, thread % kLanes, "reads");
    if (checks_ && (input_reads_left_ || allocation.written_bits.load(std::memory_order_acquire)))
      check_read(allocation, address, size, thread, line);
    return allocation.host_of(address);
  }
  void write(u64 address, const u8* data, u32 size, u32 lane);  // at most 16 bytes
  u8* for_atomic(u64 address, u32 size, u32 lane);

  // Atomics and volatile accesses can order one block after another, which nothing here follows.
  void note_ordering() { may_be_ordered_ = true; }
  bool can_replay() const { return keep_journal_; }

  // Undoes the block's writes, and from now on expects the same ones again.
  void start_replay();
  bool replay_is_complete() const { return replayed_ == journal_.size(); }

 private:
  struct Write {
    u8* host;
    u32 size;
    u8 before[16], after[16];
  };

  Allocation& find(u64 address, u32 size, u32 lane, const char* verb) {
    return last_ && last_->holds(address, size) ? *last_ : search(address, size, lane, verb);
  }
  Allocation& search(u64 address, u32 size, u32 lane, const char* verb);
  Allocation& find_writable(u64 address, u32 size, u32 lane);
  void check_read(Allocation&, u64 address, u32 size, u32 thread, u32 line);
  u64 share_of(const u64* word) const;
  void mark_written(Allocation&, u64 address, u32 size, u32 lane);

  Allocations& allocations_;
  std::vector<Allocation*> recent_;
  Allocation* last_ = nullptr;
  bool checks_, may_be_ordered_ = false, keep_journal_ = false, replaying_ = false;
  std::unordered_map<const u64*, u64> mine_;  // this block's share of each word of written bits
  const u64* last_word_ = nullptr;
  u64* last_share_ = nullptr;
  std::vector<Write> journal_;
  size_t replayed_ = 0;

  u64 block_ = 0;
  std::deque<EarlyRead> early_reads_;
  size_t earlier_blocks_reads_ = 0;
  u32 input_reads_left_ = 1 << 14;  // an array that nobody has written yet is likely an input, so only these are kept
};

}  // namespace tcemu
