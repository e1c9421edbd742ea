// What the emulator keeps in the 128 opaque bytes of a tensor map.
#pragma once

#include "api.h"
#include "program.h"

namespace tcemu {

struct TensorMap {
  static constexpr u32 kMagic = 0x50414D54;  // "TMAP"

  u64 address;
  u64 dims[5];
  u64 strides[5];  // in bytes; the first is the element's size
  u16 box[5];
  u8 element_strides[5];
  u8 rank, swizzle_bytes, nan_fill;
  u32 magic;
};
static_assert(sizeof(TensorMap) <= TCEMU_TENSOR_MAP_BYTES);

// The rules of cuTensorMapEncodeTiled. Returns the one that the map breaks, or nullptr.
const char* broken_rule(const TensorMap&);

// TMA and wgmma swizzle alike: the number of the 128-byte line picks which 16-byte chunks trade places.
inline u32 swizzled(u32 address, u32 swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}

}  // namespace tcemu
