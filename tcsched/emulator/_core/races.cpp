#include "races.h"

#include "fault.h"

namespace tcemu {
namespace {

constexpr u8 kUntouched = 255;  // a grain: the chunk's cells hold leftovers from another block

}  // namespace

std::string RaceDetector::name_thread(u32 warp, u32 stamp) const {
  return (lane_of(stamp) == kSeveralLanes ? "" : format("lane %u of ", lane_of(stamp))) + agents_.name_warp(warp);
}

RaceDetector::RaceDetector(u32 bytes, const Agents& agents)
    : agents_(agents),
      readers_((agents.first_bulk_write + 3) / 4 * 4),
      cell_words_(sizeof(Cell) / 4 + readers_),
      chunks_((bytes + 15) / 16),
      grain_(chunks_),
      cells_(16 * chunks_ * cell_words_) {}

void RaceDetector::reset() {
  std::fill(grain_.begin(), grain_.end(), kUntouched);
  atomic_words_.clear();
}

u32 RaceDetector::split(u32 offset, u32 size) {
  const u32 start = offset & ~15u;
  u8& grain = grain_[offset / 16];
  if (grain == kUntouched) {
    std::memset(&cell(start), 0, cell_words_ * 4);
    grain = 16;
  }
  for (u32 at = start; at < start + 16; at += size)
    if (at & (grain - 1)) std::memcpy(&cell(at), &cell(at & -u32{grain}), cell_words_ * 4);
  return grain = u8(size);
}

void RaceDetector::check_and_forget_reads(Cell& last, u32 offset, const Accessor& who) {
  using Four = s32 __attribute__((vector_size(16), aligned(4)));
  using FourStamps = u32 __attribute__((vector_size(16), aligned(4)));
  for (u32 first = 0; first < readers_; first += 4) {
    FourStamps& reads = *reinterpret_cast<FourStamps*>(last.reads() + first);
    const Four unseen = Four(reads >> 6) > *reinterpret_cast<const Four*>(who.clock->seen + first);
    u64 halves[2];
    std::memcpy(halves, &unseen, sizeof halves);
    for (u32 agent = first; (halves[0] | halves[1]) && agent < first + 4; ++agent) {
      if (who.comes_after(agent, last.reads()[agent])) continue;
      if (agent < agents_.first_mma)
        fail("race", who.lane, "writes shared address %#x with no barrier since %s read it (last read at line %u)",
             offset, name_thread(agent, last.reads()[agent]).c_str(), last.read_line);
      fail("race", who.lane, "writes shared address %#x while a %s may still be reading it (last read at line %u)",
           offset, agent < agents_.first_bulk_store ? agents_.mma_name : "bulk store", last.read_line);
    }
    reads = FourStamps{};
  }
}

void RaceDetector::check_read(u32 offset, u32 size, const Accessor& who) {
  for (u32 grain = refine(offset, size), at = offset; at < offset + size; at += grain)
    if (!who.comes_after(cell(at).writer, cell(at).write_stamp)) fail_after_write(cell(at), at, who, "reads");
}

void RaceDetector::record_read(u32 offset, u32 size, const Accessor& who) {
  for (u32 grain = refine(offset, size), at = offset; at < offset + size; at += grain) {
    cell(at).read_line = who.line;
    who.add_to(cell(at).reads()[who.agent]);
  }
}

void RaceDetector::strong_write(u32 offset, u32 size, const Accessor& who) {
  read(offset, size, who);
  for (u32 grain = refine(offset, size), at = offset; at < offset + size; at += grain)
    if (!cell(at).write_line) cell(at).write_line = who.line;
}

void RaceDetector::check_all_precede(const Accesses& earlier, const Accessor& who, u32 offset, const char* verb,
                                     const char* earlier_verb) const {
  for (const auto& [warp, latest] : earlier.by_warp)
    if (!who.comes_after(warp, latest.stamp))
      fail("race", who.lane, "%s shared address %#x with no barrier since %s %s it at line %u", verb, offset,
           name_thread(warp, latest.stamp).c_str(), earlier_verb, latest.line);
}

void RaceDetector::atomic_update(u32 offset, u32 size, const Accessor& who) {
  for (u32 at = offset; at < offset + size; at += 4) {
    AtomicWord& word = atomic_words_[at];
    check_all_precede(word.reads, who, at, "atomically updates", "read");
    word.updates.add(who);
  }
}

void RaceDetector::read_beside_atomics(u32 offset, u32 size, const Accessor& who) {
  for (u32 at = offset & ~3u; at < offset + size; at += 4)
    if (const auto found = atomic_words_.find(at); found != atomic_words_.end()) {
      check_all_precede(found->second.updates, who, at, "reads", "atomically updated");
      found->second.reads.add(who);
    }
}

void RaceDetector::fail_after_write(const Cell& last, u32 offset, Accessor who, const char* verb) const {
  if (epoch_of(last.write_stamp) == kInFlight || last.writer >= agents_.first_mbarrier)
    fail("race", who.lane, "%s shared address %#x without having waited for the copy that line %u makes there", verb,
         offset, last.write_line);
  fail("race", who.lane, "%s shared address %#x with no barrier since %s wrote it at line %u", verb, offset,
       name_thread(last.writer, last.write_stamp).c_str(), last.write_line);
}

void RaceDetector::fail_without_fence(const Cell& last, u32 offset, Accessor who) const {
  fail("missing fence", who.lane,
       "touches shared address %#x through the async proxy with no fence.proxy.async since line %u wrote it", offset,
       last.write_line);
}

}  // namespace tcemu
