// Finds races in shared memory: it remembers each byte's last write, and each agent's last read since.
// The common paths are inline, since a kernel's main loop spends much of its time in them.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "clock.h"
#include "support.h"

namespace tcemu {

constexpr u32 kSeveralLanes = 32;
constexpr u32 kInFlight = (1u << 26) - 1;  // the epoch of a copy that nobody has waited for

// A stamp packs an epoch with a lane. 0 stands for no access, which comes before everything.
inline u32 stamp(u32 epoch, u32 lane) { return epoch << 6 | lane; }
inline u32 epoch_of(u32 stamp) { return stamp >> 6; }
inline u32 lane_of(u32 stamp) { return stamp & 63; }

struct Accessor {
  const Clock* clock;                  // of the warp that issues the access
  u32 warp, agent, epoch, lane, line;  // `warp` is that warp's number as an agent
  bool async_proxy;

  // A thread's own accesses keep their order, and an async access is on behalf of the thread that issued it.
  bool comes_after(u32 other_agent, u32 other) const {
    if (__builtin_expect(epoch_of(other) <= clock->seen[other_agent], 1)) return true;
    if (const AwaitedStores& stores = clock->awaited; other_agent == stores.agent && epoch_of(other) <= stores.epoch)
      return lane == kSeveralLanes || has_lane(stores.lanes, lane);
    return other_agent == warp && lane_of(other) == lane && lane != kSeveralLanes && epoch_of(other) != kInFlight;
  }

  // Adds this access to the stamp of its agent's earlier ones.
  void add_to(u32& mine) const {
    const bool shared_with_other_lane = lane_of(mine) != lane && epoch_of(mine) > clock->seen[agent];
    mine = stamp(std::max(epoch, epoch_of(mine)), shared_with_other_lane ? kSeveralLanes : lane);
  }
};

// An access is 1, 2, 4, 8 or 16 aligned bytes.
class RaceDetector {
 public:
  RaceDetector(u32 bytes, const Agents& agents);
  void reset();

  // Returns whether all the bytes were ever written.
  [[gnu::always_inline]] bool read(u32 offset, u32 size, const Accessor& who) {
    bool written = true;
    for (u32 grain = refine(offset, size), at = offset; at < offset + size; at += grain) {
      Cell& last = cell(at);
      if (!who.comes_after(last.writer, last.write_stamp)) fail_after_write(last, at, who, "reads");
      if (lacks_fence(last, who)) fail_without_fence(last, at, who);
      written &= last.write_line != 0;
      last.read_line = who.line;
      who.add_to(last.reads()[who.agent]);
    }
    return written;
  }

  // The halves of a read, for mbarriers: other things than the clocks can order their set-up and their signals.
  void check_read(u32 offset, u32 size, const Accessor& who);
  void record_read(u32 offset, u32 size, const Accessor& who);

  // Writes that leave the value as it is do not race with each other: compilers replicate values across threads.
  [[gnu::always_inline]] void write(u32 offset, u32 size, const Accessor& who, const u8* before, const u8* after) {
    for (u32 grain = refine(offset, size), at = offset; at < offset + size; at += grain) {
      Cell& last = cell(at);
      if (!who.comes_after(last.writer, last.write_stamp) && std::memcmp(before, after, size))
        fail_after_write(last, at, who, "writes");
      if (lacks_fence(last, who)) fail_without_fence(last, at, who);
      if (last.read_line) check_and_forget_reads(last, at, who);
      last = Cell{stamp(who.epoch, who.lane), who.line, 0, u16(who.agent), who.async_proxy};
    }
    if (size == 16) grain_[offset / 16] = 16;
  }

  // A volatile write. It races with plain writes only.
  void strong_write(u32 offset, u32 size, const Accessor& who);

  // To the cells an atomic is a read. These find its races with plain reads, from a word's first atomic on.
  void atomic_update(u32 offset, u32 size, const Accessor& who);
  void read_beside_atomics(u32 offset, u32 size, const Accessor& who);
  bool has_atomics() const { return !atomic_words_.empty(); }

  // The copy in flight to these bytes has landed, as an access of `agent`.
  void land(u32 offset, u32 size, u32 agent, u32 epoch, u32 lane) {
    for (u32 grain = refine(offset, size), at = offset; at < offset + size; at += grain) {
      Cell& last = cell(at);
      if (epoch_of(last.write_stamp) == kInFlight) last.write_stamp = stamp(epoch, lane), last.writer = u16(agent);
    }
  }

 private:
  struct Cell {
    u32 write_stamp, write_line, read_line;  // a line of 0 means never
    u16 writer, by_async_proxy;
    u32* reads() { return reinterpret_cast<u32*>(this + 1); }  // one stamp for each agent that can read
  };

  struct Accesses {
    struct Latest {
      u32 stamp, line;
    };
    std::map<u32, Latest> by_warp;
    void add(const Accessor& who) { who.add_to(by_warp[who.warp].stamp), by_warp[who.warp].line = who.line; }
  };
  struct AtomicWord {
    Accesses updates, reads;
  };

  static bool lacks_fence(const Cell& last, const Accessor& who) {
    return who.async_proxy && !last.by_async_proxy && epoch_of(last.write_stamp) > who.clock->fenced[last.writer];
  }

  // The first cells of all chunks lie together, since a tensor-core kernel's main loop needs no others.
  Cell& cell(u32 offset) {
    return *reinterpret_cast<Cell*>(cells_.data() + (offset % 16 * chunks_ + offset / 16) * cell_words_);
  }

  // Makes the cells at `offset` stand for at most `size` bytes each, and returns for how many.
  u32 refine(u32 offset, u32 size) {
    const u32 grain = grain_[offset / 16];
    return __builtin_expect(grain <= size, 1) ? grain : split(offset, size);
  }
  u32 split(u32 offset, u32 size);

  void check_all_precede(const Accesses&, const Accessor&, u32 offset, const char* verb,
                         const char* earlier_verb) const;
  std::string name_thread(u32 warp, u32 stamp) const;
  void check_and_forget_reads(Cell&, u32 offset, const Accessor&);
  [[noreturn]] void fail_after_write(const Cell&, u32 offset, Accessor, const char* verb) const;
  [[noreturn]] void fail_without_fence(const Cell&, u32 offset, Accessor) const;

  const Agents& agents_;
  size_t readers_, cell_words_, chunks_;
  std::vector<u8> grain_;  // for each 16 bytes, how many of them one cell stands for
  LazyZeros<u32> cells_;
  std::unordered_map<u32, AtomicWord> atomic_words_;  // by offset
};

}  // namespace tcemu
