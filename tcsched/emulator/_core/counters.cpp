// The model behind the memory counters. It sees PTX, not what ptxas makes of it.
#include "memory.h"

namespace tcemu {
namespace {

constexpr u32 kBanks = 32, kBankBytes = 4;

// The most different words that these lanes ask of any one bank.
u32 count_wavefronts(const Access& access, Mask lanes) {
  Mask banks = 0;
  for (u32 lane : each(lanes)) banks |= 1u << access.address[lane] / kBankBytes % kBanks;
  if (count_lanes(banks) == count_lanes(lanes)) return 1;
  u32 words[kBanks][kLanes], depth[kBanks] = {}, deepest = 0;
  for (u32 lane : each(lanes)) {
    const u32 word = u32(access.address[lane] / kBankBytes), bank = word % kBanks;
    u32* const end = words[bank] + depth[bank];
    if (std::find(words[bank], end, word) != end) continue;
    *end = word;
    deepest = std::max(deepest, ++depth[bank]);
  }
  return deepest;
}

}  // namespace

// Shared memory serves 128 bytes at a time: a warp of 4-byte accesses, half a warp of 8, or a quarter of 16.
void count_shared(tcemu_counts& counts, const Access& access) {
  const u32 together = kBanks * kBankBytes / std::max(access.size, kBankBytes);
  for (u32 first = 0; first < kLanes; first += together)
    if (const Mask lanes = access.lanes & kAllLanes >> (kLanes - together) << first) {
      const u32 wavefronts = count_wavefronts(access, lanes);
      counts.shared_wavefronts += wavefronts;
      counts.bank_conflicts += wavefronts - 1;
    }
}

void count_global(tcemu_counts& counts, const Access& access) {
  u64 sorted[kLanes];
  u32 count = 0;
  for (u32 lane : each(access.lanes)) sorted[count++] = access.address[lane];
  if (!std::is_sorted(sorted, sorted + count)) std::sort(sorted, sorted + count);
  for (u32 i = 0; i < count; ++i) {
    counts.global_sectors += i == 0 || sorted[i] / kSectorBytes != sorted[i - 1] / kSectorBytes;
    counts.global_bytes += i == 0 || sorted[i] != sorted[i - 1] ? access.size : 0;
  }
}

void count_global_range(tcemu_counts& counts, u64 address, u64 bytes) {
  counts.global_sectors += (address + bytes - 1) / kSectorBytes - address / kSectorBytes + 1;
  counts.global_bytes += bytes;
}

}  // namespace tcemu
