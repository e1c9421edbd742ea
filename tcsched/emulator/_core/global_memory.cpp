#include "global_memory.h"

#include <algorithm>

#include "machine.h"
#include "stream.h"

namespace tcemu {
namespace {

constexpr size_t kLongestJournal = 1 << 22;  // accesses; it bounds the memory that an endless loop takes
constexpr size_t kMostRememberedReads = 1 << 20;

}  // namespace

GlobalMemory::GlobalMemory(const Program& program, const tcemu_launch_args& launch, Allocations& allocations,
                           Ordering& ordering, u32 cluster_size)
    : allocations_(allocations),
      ordering_(ordering),
      counts_sectors_(launch.touched_bytes),
      checks_(launch.checks),
      follows_ordering_(checks_ && (program.has_strong_global_reads || cluster_size > 1)),
      // Without launch_dependents, every block has exited before the next launch starts, so its reads are over.
      flags_reads_(launch.stream && program.launches_dependents),
      journals_reads_(program.has_strong_global_reads),
      sees_every_read_(flags_reads_ || journals_reads_ || launch.programmatic) {}

void GlobalMemory::start_cluster(bool keep_journal) {
  earlier_blocks_reads_ = early_reads_.size();
  replaying_ = false;
  keep_journal_ = keep_journal;
  if (!mine_.empty()) mine_.clear();
  last_word_ = nullptr;
  journal_.clear();
  read_journal_.clear();
}

[[gnu::noinline]] Allocation& GlobalMemory::search(u64 address, u32 size, u32 lane, const char* verb) {
  for (Allocation* allocation : recent_)
    if (allocation->holds(address, size)) return *(last_ = allocation);
  const Allocation* nearest = nullptr;
  u64 least_distance = u64{1} << 39;
  for (Allocation& allocation : allocations_) {
    if (allocation.holds(address, size)) return *(last_ = recent_.emplace_back(&allocation));
    const u64 end = allocation.address + allocation.size;
    const u64 distance = address < allocation.address ? allocation.address - address : address - std::min(address, end);
    if (distance < least_distance) nearest = &allocation, least_distance = distance;
  }
  if (!nearest) fail("out of bounds", lane, "%s %u bytes at %#" PRIx64 ", in no allocation", verb, size, address);
  fail("out of bounds", lane, "%s %u bytes at offset %" PRId64 " of an allocation of %" PRIu64 " bytes", verb, size,
       s64(address - nearest->address), nearest->size);
}

u64 GlobalMemory::share_of(const u64* word) const {
  const auto share = mine_.find(word);
  return share == mine_.end() ? 0 : share->second;
}

[[gnu::flatten]] const u8* GlobalMemory::checked_read(Allocation& allocation, u64 address, u32 size, Warp& warp,
                                                      const Op& op, u32 lane) {
  const u8* host = allocation.host_of(address);
  if (replaying_) return journals_reads_ ? journaled_read(host, size) : host;
  const u64 offset = address - allocation.address;
  if (!allocation.contested.empty()) check_against_earlier_launches(allocation, address, size, warp, op, lane, false);
  if (flags_reads_) {
    u64* const bits = allocation.read_bytes.words_to_set();
    each_word(offset, size, [&](u64 word, u64 mask) {
      if (~__atomic_load_n(bits + word, __ATOMIC_RELAXED) & mask)
        __atomic_fetch_or(bits + word, mask, __ATOMIC_RELAXED);
    });
  }
  // A caller's array has a second allocation at its host address, through which TMA may have written it.
  const bool may_have_alias = follows_ordering_ && allocation.written && !allocation.read_only;
  const bool is_input = !allocation.written_bytes.words() && !may_have_alias;
  if (!is_input || input_reads_left_ || op.semantics.is_strong()) {
    input_reads_left_ -= is_input && input_reads_left_;
    if (follows_ordering_) ordering_.read(warp, op, lane, host, size, offset, ordered_reads_++ < kMostRememberedReads);
    else check_unordered_read(allocation, address, size, warp, op, lane);
  }
  return journals_reads_ && keep_journal_ ? journaled_read(host, size) : host;
}

const u8* GlobalMemory::journaled_read(const u8* host, u32 size) {
  if (size > sizeof(Read::bytes)) return host;  // a tensor map, which no block changes
  if (replaying_) {
    const Read* first = replayed_reads_ < read_journal_.size() ? &read_journal_[replayed_reads_++] : nullptr;
    return first && first->host == host ? first->bytes : host;
  }
  keep_journal_ = read_journal_.size() < kLongestJournal;
  copy_piece(read_journal_.emplace_back(Read{host, {}}).bytes, host, size);
  return host;
}

void GlobalMemory::check_unordered_read(Allocation& allocation, u64 address, u32 size, const Warp& warp, const Op& op,
                                        u32 lane) {
  const u64* bits = allocation.written_bytes.words();
  each_word(address - allocation.address, size, [&](u64 word, u64 mask) {
    const u64 written = bits ? __atomic_load_n(bits + word, __ATOMIC_RELAXED) & mask : 0;
    if (written && written & ~share_of(bits + word))
      fail("race between blocks", lane, kReadsWhatAnotherWrites, address - allocation.address);
    if (written != mask && early_reads_.size() < kMostRememberedReads)
      early_reads_.push_back({&allocation, word, mask, warp.block->cluster.number, warp.thread(lane), op.line});
  });
}

void GlobalMemory::end_cluster() {
  const auto first = early_reads_.begin() + earlier_blocks_reads_;
  for (auto read = first; read != early_reads_.end(); ++read)
    if (const u64* bits = read->allocation->written_bytes.words()) read->mask &= ~share_of(bits + read->word);
  const auto is_harmless = [](const EarlyRead& read) { return !read.mask; };
  early_reads_.erase(std::remove_if(first, early_reads_.end(), is_harmless), early_reads_.end());
}

void GlobalMemory::mark_written(Allocation& allocation, u64 address, u32 size, u32 lane, bool must_be_first) {
  if (!checks_ && !allocation.written) return;
  u64* const bits = allocation.written_bytes.words_to_set();
  each_word(address - allocation.address, size, [&](u64 index, u64 mask) {
    u64* const word = bits + index;
    const u64 earlier = __atomic_fetch_or(word, mask, __ATOMIC_RELAXED) & mask;
    if (!checks_ || follows_ordering_) return;
    if (word != last_word_) last_share_ = &mine_[last_word_ = word];
    if (earlier & ~*last_share_ && must_be_first)
      fail("race between blocks", lane, "writes offset %" PRIu64 " of an allocation, which another block writes too",
           address - allocation.address);
    *last_share_ |= mask;
  });
}

[[gnu::flatten]] void GlobalMemory::write(u64 address, const u8* data, u32 size, Warp& warp, const Op& op, u32 lane) {
  Allocation& allocation = find(address, size, lane, "writes");
  if (allocation.read_only) fail("out of bounds", lane, "writes to a read-only array");
  if (counts_sectors_) allocation.touch(address, size);
  u8* host = allocation.host_of(address);
  const u64 offset = address - allocation.address;
  if (replaying_) {
    const Write* first = replay_is_complete() ? nullptr : &journal_[replayed_++];
    if (!first || first->host != host || first->size != size || std::memcmp(first->after, data, size))
      fail("unwritten shared memory", lane, "what is stored at offset %" PRIu64 " of an allocation depends on it",
           offset);
    if (journals_reads_) return;
  } else {
    if (!allocation.contested.empty()) check_against_earlier_launches(allocation, address, size, warp, op, lane, true);
    mark_written(allocation, address, size, lane, op.semantics.scope < Scope::Gpu);
    if (follows_ordering_) ordering_.write(warp, op, lane, host, size, offset);
    keep_journal_ &= journal_.size() < kLongestJournal;
    if (keep_journal_) {
      Write& entry = journal_.emplace_back(Write{host, size, {}, {}});
      copy_piece(entry.before, host, size);
      copy_piece(entry.after, data, size);
    }
  }
  copy_piece(host, data, size);
}

void GlobalMemory::start_replay() {
  if (!journals_reads_)
    for (auto entry = journal_.rbegin(); entry != journal_.rend(); ++entry)
      copy_piece(entry->host, entry->before, entry->size);
  replaying_ = true;
  replayed_ = replayed_reads_ = 0;
}

}  // namespace tcemu
