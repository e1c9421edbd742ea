// A launch's allocations, and which of their bytes it has read and written.
#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "api.h"
#include "support.h"

namespace tcemu {

constexpr u32 kSectorBytes = 32;

// Calls visit(word, mask) for the bits that stand for `size` bytes at `offset`.
template <class Visit> void each_word(u64 offset, u64 size, Visit visit) {
  for (const u64 end = offset + size; offset < end; offset = (offset | 63) + 1) {
    const u64 count = std::min(end - offset, 64 - offset % 64);
    visit(offset / 64, ~u64{0} >> (64 - count) << offset % 64);
  }
}

// A bit for each byte of an allocation. There are none until one has to be set.
class ByteFlags {
 public:
  ByteFlags(u64 bytes, u64* given) : bytes_(bytes), given_(given) {}
  const u64* words() const { return words_.load(std::memory_order_acquire); }
  u64* words_to_set() {
    u64* words = words_.load(std::memory_order_acquire);
    return words ? words : make();
  }
  std::shared_ptr<const u64> kept() const { return {own_, words()}; }  // for use after the launch

 private:
  u64* make();

  u64 bytes_;
  u64* given_;
  std::atomic<u64*> words_{nullptr};
  std::shared_ptr<LazyZeros<u64>> own_;  // for a caller that gave none
};

struct Footprint;

struct Allocation : tcemu_allocation {
  explicit Allocation(const tcemu_allocation& given)
      : tcemu_allocation(given),
        written_bytes(size, written),
        read_bytes(size, nullptr),
        touched_sectors(size / kSectorBytes, nullptr) {}
  bool holds(u64 at, u64 bytes) const { return at - address < size && bytes <= size - (at - address); }
  u8* host_of(u64 at) const { return static_cast<u8*>(host) + (at - address); }
  void touch(u64 at, u32 bytes);
  u64 touched_bytes() const;

  ByteFlags written_bytes, read_bytes;      // reads are flagged only if a later launch may start before this one ends
  ByteFlags touched_sectors;                // a bit for each sector, if the launch counts them
  std::vector<const Footprint*> contested;  // by earlier launches that may still be running
};

using Allocations = std::deque<Allocation>;

}  // namespace tcemu
