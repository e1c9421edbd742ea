// Small tools with no tie to PTX.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "program.h"

// Hot loops are compiled twice on x86, and the loader picks the one that the CPU can run. They must not throw.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define TCEMU_VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define TCEMU_VECTORIZED
#endif

namespace tcemu {

template <class To, class From> inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// memcpy, but without a call for the sizes that one lane moves.
inline void copy_piece(void* to, const void* from, u32 size) {
  if (size == 16) std::memcpy(to, from, 16);
  else if (size == 4) std::memcpy(to, from, 4);
  else if (size == 2) std::memcpy(to, from, 2);
  else if (size == 8) std::memcpy(to, from, 8);
  else std::memcpy(to, from, size);
}

inline u32 first_lane(Mask lanes) { return __builtin_ctz(lanes); }
inline u32 count_lanes(Mask lanes) { return __builtin_popcount(lanes); }
inline bool has_lane(Mask lanes, u32 lane) { return lanes >> lane & 1; }

// `for (u32 lane : each(mask))` visits the set bits, lowest first.
struct each {
  explicit each(Mask lanes) : left(lanes) {}
  each begin() const { return *this; }
  each end() const { return each(0); }
  bool operator!=(const each& other) const { return left != other.left; }
  u32 operator*() const { return first_lane(left); }
  void operator++() { left &= left - 1; }
  Mask left;
};

// Zeroed memory of which only the touched pages cost anything.
template <class T> class LazyZeros {
 public:
  explicit LazyZeros(size_t count) : bytes_((count + 1) * sizeof(T)) {
    void* mapped = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<T*>(mapped);
  }
  LazyZeros(const LazyZeros&) = delete;
  LazyZeros& operator=(const LazyZeros&) = delete;
  ~LazyZeros() { munmap(data_, bytes_); }
  T* data() const { return data_; }

 private:
  size_t bytes_;
  T* data_;
};

}  // namespace tcemu
