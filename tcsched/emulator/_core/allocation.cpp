#include "allocation.h"

#include <pthread.h>

#include <mutex>

namespace tcemu {
namespace {

std::mutex first_flag;
// A thread that held it at a fork does not exist in the child.
[[maybe_unused]] const int kFreedInChild = pthread_atfork(nullptr, nullptr, [] { new (&first_flag) std::mutex; });

}  // namespace

u64* ByteFlags::make() {
  const std::lock_guard lock(first_flag);
  if (!words_) words_ = given_ ? given_ : (own_ = std::make_shared<LazyZeros<u64>>(bytes_ / 64 + 1))->data();
  return words_;
}

void Allocation::touch(u64 at, u32 bytes) {
  u64* const bits = touched_sectors.words_to_set();
  const u64 first = (at - address) / kSectorBytes, end = (at - address + bytes + kSectorBytes - 1) / kSectorBytes;
  each_word(first, end - first, [&](u64 word, u64 mask) {
    if (~__atomic_load_n(bits + word, __ATOMIC_RELAXED) & mask) __atomic_fetch_or(bits + word, mask, __ATOMIC_RELAXED);
  });
}

u64 Allocation::touched_bytes() const {
  const u64* bits = touched_sectors.words();
  u64 sectors = 0;
  for (u64 word = 0; bits && word <= size / kSectorBytes / 64; ++word) sectors += __builtin_popcountll(bits[word]);
  return sectors * kSectorBytes;
}

}  // namespace tcemu
