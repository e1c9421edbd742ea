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

}  // namespace tcemu
