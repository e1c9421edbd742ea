#include "races.h"

#include "fault.h"

namespace tcemu {
namespace {

// A stamp packs an epoch with a lane. 0 stands for no access, which comes before everything.
u32 stamp(u32 epoch, u32 lane) { return epoch << 6 | lane; }
u32 epoch_of(u32 stamp) { return stamp >> 6; }
u32 lane_of(u32 stamp) { return stamp & 63; }

bool comes_before(u32 agent, u32 stamp, const Accessor& who) {
  if (epoch_of(stamp) <= who.clock->seen[agent]) return true;
  // A thread's own accesses keep their order. An async access is on behalf of the thread that issued it.
  return agent == who.warp && lane_of(stamp) == who.lane && who.lane != kSeveralLanes && epoch_of(stamp) != kInFlight;
}

std::string name_thread(u32 warp, u32 stamp) {
  if (lane_of(stamp) == kSeveralLanes) return format("warp %u", warp);
  return format("lane %u of warp %u", lane_of(stamp), warp);
}

}  // namespace

struct RaceDetector::Cell {
  u32 write_stamp, write_line, read_line;  // a line of 0 means never
  u16 writer, written_by_async_proxy;

  u32* reads() { return reinterpret_cast<u32*>(this + 1); }  // one stamp for each agent that can read
  const u32* reads() const { return reinterpret_cast<const u32*>(this + 1); }
};

RaceDetector::RaceDetector(u32 bytes, const Agents& agents)
    : agents_(agents),
      readers_(agents.first_mbarrier),
      cell_words_(sizeof(Cell) / 4 + readers_),
      chunks_((bytes + 15) / 16),
      grain_(chunks_),
      cells_(size_t{16} * chunks_ * cell_words_) {}

void RaceDetector::reset() { std::fill(grain_.begin(), grain_.end(), 0); }

// The first cells of all chunks lie together, since a tensor-core kernel's main loop needs no others.
RaceDetector::Cell& RaceDetector::cell(u32 offset) {
  return *reinterpret_cast<Cell*>(cells_.data() + size_t{offset % 16 * chunks_ + offset / 16} * cell_words_);
}

template <class Visit>
void RaceDetector::visit(u32 offset, u32 size, Visit visit_cell) {
  const u32 start = offset & ~15u;
  u8& grain = grain_[offset / 16];
  if (grain == 0) {
    std::memset(&cell(start), 0, cell_words_ * 4);
    grain = 16;
  }
  if (size < grain) {
    for (u32 at = start; at < start + 16; at += size)
      if (at % grain) std::memcpy(&cell(at), &cell(at - at % grain), cell_words_ * 4);
    grain = u8(size);
  }
  for (u32 at = offset, step = grain; at < offset + size; at += step) visit_cell(cell(at), at);
}

inline void RaceDetector::check_last_write(const Cell& last, u32 offset, const Accessor& who, const char* verb) const {
  if (comes_before(last.writer, last.write_stamp, who)) return;
  if (epoch_of(last.write_stamp) == kInFlight || last.writer >= agents_.first_mbarrier)
    fail("race", who.lane, "%s shared address %#x without having waited for the copy that line %u makes there", verb,
         offset, last.write_line);
  fail("race", who.lane, "%s shared address %#x with no barrier since %s wrote it at line %u", verb, offset,
       name_thread(last.writer, last.write_stamp).c_str(), last.write_line);
}

void RaceDetector::check_reads(const Cell& last, u32 offset, const Accessor& who) const {
  for (u32 agent = 0; agent < readers_; ++agent) {
    if (comes_before(agent, last.reads()[agent], who)) continue;
    if (agent < agents_.first_warpgroup)
      fail("race", who.lane, "writes shared address %#x with no barrier since %s read it (last read at line %u)",
           offset, name_thread(agent, last.reads()[agent]).c_str(), last.read_line);
    fail("race", who.lane, "writes shared address %#x while a %s may still be reading it (last read at line %u)",
         offset, agent < agents_.first_bulk_store ? "wgmma" : "bulk store", last.read_line);
  }
}

bool RaceDetector::read(u32 offset, u32 size, const Accessor& who) {
  bool written = true;
  visit(offset, size, [&](Cell& last, u32 at) {
    check_last_write(last, at, who, "reads");
    if (who.async_proxy && !last.written_by_async_proxy && epoch_of(last.write_stamp) > who.clock->fenced[last.writer])
      fail("missing fence", who.lane,
           "reads shared address %#x through the async proxy with no fence.proxy.async since line %u wrote it", at,
           last.write_line);
    written &= last.write_line != 0;
    last.read_line = who.line;
    u32& mine = last.reads()[who.agent];
    const bool other_lane_unordered = lane_of(mine) != who.lane && epoch_of(mine) > who.clock->seen[who.agent];
    mine = stamp(std::max(who.epoch, epoch_of(mine)), other_lane_unordered ? kSeveralLanes : who.lane);
  });
  return written;
}

void RaceDetector::write(u32 offset, u32 size, const Accessor& who, const u8* before, const u8* after) {
  visit(offset, size, [&](Cell& last, u32 at) {
    if (!comes_before(last.writer, last.write_stamp, who) && std::memcmp(before, after, size))
      check_last_write(last, at, who, "writes");
    if (last.read_line) {
      check_reads(last, at, who);
      std::fill_n(last.reads(), readers_, 0);
    }
    last = Cell{stamp(who.epoch, who.lane), who.line, 0, u16(who.agent), who.async_proxy};
  });
  if (size == 16) grain_[offset / 16] = 16;
}

void RaceDetector::strong_write(u32 offset, u32 size, const Accessor& who) {
  read(offset, size, who);
  visit(offset, size, [&](Cell& last, u32) {
    if (!last.write_line) last.write_line = who.line;
  });
}

void RaceDetector::land(u32 offset, u32 size, u32 agent, u32 epoch, u32 lane) {
  visit(offset, size, [&](Cell& last, u32) {
    if (epoch_of(last.write_stamp) != kInFlight) return;
    last.write_stamp = stamp(epoch, lane);
    last.writer = u16(agent);
  });
}

}  // namespace tcemu
