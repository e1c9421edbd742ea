#include "ordering.h"

#include "machine.h"

namespace tcemu {
namespace {

u32 count_in(const Releases& releases, const ReleaseSequence* sequence) {
  const auto found = releases.find(sequence);
  return found == releases.end() ? 0 : found->second;
}

void add(Releases& to, const Releases& from) {
  for (const auto& [sequence, count] : from) to[sequence] = std::max(to[sequence], count);
}

void add(std::vector<u32>& to, const std::vector<u32>& from) {
  to.resize(std::max(to.size(), from.size()));
  for (size_t agent = 0; agent < from.size(); ++agent) to[agent] = std::max(to[agent], from[agent]);
}

bool operator==(const GridClock& a, const GridClock& b) {
  return a.acquired == b.acquired && a.observed == b.observed && a.flushed == b.flushed;
}

template <class Change> void change_grid_clock(Warp& warp, Change change) {
  GridClock changed = warp.clock.grid ? *warp.clock.grid : GridClock{};
  change(changed);
  warp.clock.grid = std::make_shared<const GridClock>(std::move(changed));
}

// All that the warp has done or seen so far. What it does next is in a new epoch.
std::vector<u32> end_epoch(Warp& warp) {
  std::vector<u32> seen(warp.clock.seen, warp.clock.seen + warp.block->agents.first_mbarrier);
  seen[warp.agent] = warp.epoch++;
  return seen;
}

}  // namespace

void Clock::join_grid(const std::shared_ptr<const GridClock>& other) {
  if (!grid) return void(grid = other);
  GridClock both = *grid;
  add(both.acquired, other->acquired), add(both.observed, other->observed), add(both.flushed, other->flushed);
  // Clocks that are equal come to share one object, which makes their next join free.
  if (both == *other) grid = other;
  else if (!(both == *grid)) grid = std::make_shared<const GridClock>(std::move(both));
}

void fence_grid(Warp& warp, Semantics fence) {
  change_grid_clock(warp, [&](GridClock& clock) {
    if (fence.acquires) add(clock.acquired, clock.observed);
    if (fence.releases) add(clock.flushed, end_epoch(warp));
  });
}

template <class Visit> void Ordering::each_uses(const u8* host, u32 size, Use use, Visit visit) {
  each_word(reinterpret_cast<uintptr_t>(host), size, [&](u64 word, u64 bytes) {
    Shard& shard = shards_[word / 16 % shards_.size()];
    const std::lock_guard lock(shard.mutex);
    use.bytes = bytes;
    visit(shard.uses, word, use);
  });
}

bool Ordering::precedes(const Use& earlier, const Warp& warp) {
  if (earlier.cluster == warp.block->cluster.number && earlier.epoch <= warp.clock.seen[earlier.agent]) return true;
  if (!warp.clock.grid) return false;
  const std::lock_guard lock(releases_mutex_);
  const std::vector<Release>& releases = releases_[earlier.cluster];
  return std::any_of(releases.rbegin(), releases.rend(), [&](const Release& release) {
    return earlier.epoch <= release.seen[earlier.agent] &&
           release.position < count_in(warp.clock.grid->acquired, release.sequence);
  });
}

void Ordering::check(const Use& earlier, const Use& now, const Warp& warp, u32 lane, u64 offset) {
  const bool same_cluster = earlier.cluster == now.cluster;
  if (!(earlier.bytes & now.bytes) || (same_cluster && earlier.rank == now.rank)) return;
  const Semantics first = earlier.op->semantics, second = now.op->semantics;
  if (std::min(first.scope, second.scope) >= (same_cluster ? Scope::Cluster : Scope::Gpu)) return;
  // A loop around atom.cas starts from a plain read, and a stale value costs it only one more iteration.
  if (earlier.writes != now.writes && (earlier.writes ? first : second).compares) return;
  const bool non_coherent = first.non_coherent || second.non_coherent;
  if (!non_coherent && precedes(earlier, warp)) return;
  const Coordinates other = warp.block->cluster.block_index(earlier.cluster, earlier.rank);
  fail("race between blocks", lane,
       "%s offset %" PRIu64 " of an allocation, which block (%u, %u, %u) %s at line %u, %s",
       now.writes ? "writes" : "reads", offset, other[0], other[1], other[2], earlier.writes ? "writes" : "reads",
       earlier.op->line,
       non_coherent          ? "and ld.global.nc is only for data that the launch does not write"
       : first.in_bulk_group ? "with no cp.async.bulk.wait_group (without .read), release and acquire between them"
                             : "with no release and acquire between them");
}

void Ordering::acquire(Warp& warp, const Op& op, const u8* host) {
  const auto found = sequence_at_.find(host);
  if (found == sequence_at_.end()) return;
  const ReleaseSequence& sequence = *found->second;
  const auto learnt = op.semantics.acquires ? &GridClock::acquired : &GridClock::observed;
  if (warp.clock.grid && count_in(*warp.clock.grid.*learnt, &sequence) == sequence.length) return;
  change_grid_clock(warp, [&](GridClock& clock) {
    add(clock.*learnt, sequence.earlier);
    (clock.*learnt)[&sequence] = sequence.length;
  });
}

void Ordering::release(Warp& warp, const Op& op, const u8* host) {
  if (!op.semantics.atomic) sequence_at_.erase(host);  // only atomics carry the earlier releases on
  const GridClock* clock = warp.clock.grid.get();
  std::vector<u32> seen = op.semantics.releases ? end_epoch(warp) : clock ? clock->flushed : std::vector<u32>{};
  if (seen.empty()) return;
  ReleaseSequence*& sequence = sequence_at_[host];
  if (!sequence) sequence = &sequences_.emplace_back();
  if (clock) add(sequence->earlier, clock->acquired);
  const std::lock_guard lock(releases_mutex_);
  std::vector<Release>& releases = releases_[warp.block->cluster.number];
  if (!releases.empty() && releases.back().sequence == sequence && releases.back().seen == seen) return;
  releases.push_back({sequence, sequence->length++, std::move(seen)});
}

void Ordering::read(Warp& warp, const Op& op, u32 lane, const u8* host, u32 size, u64 offset, bool remember) {
  const Use reading{0, warp.block->cluster.number, warp.block->rank, warp.agent, warp.epoch, &op, false};
  each_uses(host, size, reading, [&](auto& all, u64 word, const Use& now) {
    const auto found = remember ? all.try_emplace(word).first : all.find(word);
    if (found == all.end()) return;
    for (const Use& earlier : found->second.writes) check(earlier, now, warp, lane, offset);
    if (!remember) return;
    std::vector<Use>& reads = found->second.reads;
    if (!reads.empty() && reads.back().continues_in(now)) reads.back().bytes |= now.bytes;
    else reads.push_back(now);
  });
  if (op.semantics.is_strong()) acquire(warp, op, host);
}

void Ordering::write(Warp& warp, const Op& op, u32 lane, const u8* host, u32 size, u64 offset) {
  Use writing{0, warp.block->cluster.number, warp.block->rank, warp.agent, warp.epoch, &op, true};
  if (op.semantics.in_bulk_group)
    writing.agent += warp.block->agents.first_bulk_write, writing.epoch = warp.bulk_stores;
  each_uses(host, size, writing, [&](auto& all, u64 word, const Use& now) {
    Uses& uses = all[word];
    for (std::vector<Use>* list : {&uses.writes, &uses.reads}) {
      for (Use& earlier : *list) check(earlier, now, warp, lane, offset), earlier.bytes &= ~now.bytes;
      list->erase(std::remove_if(list->begin(), list->end(), [](const Use& use) { return !use.bytes; }), list->end());
    }
    if (!uses.writes.empty() && uses.writes.back().continues_in(now)) uses.writes.back().bytes |= now.bytes;
    else uses.writes.push_back(now);
  });
  if (op.semantics.is_strong()) release(warp, op, host);
}

}  // namespace tcemu
