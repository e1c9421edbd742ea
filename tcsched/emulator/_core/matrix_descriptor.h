// How wgmma and tcgen05.mma find an operand in shared memory. Their descriptors differ only in the top bits.
#pragma once

#include "memory.h"
#include "tensor_map.h"
#include "tiles.h"

namespace tcemu {

constexpr u32 kDepthBytes = 32, kMaxColumns = 256;  // of one instruction

struct MatrixDescriptor {
  MatrixDescriptor(u64 bits, u32 swizzle_bytes, u32 lane)
      : start(field(bits, 0)), leading(field(bits, 16)), stride(field(bits, 32)), swizzle_bytes(swizzle_bytes) {
    if (bits >> 49 & 7) fail("unsupported", lane, "a matrix descriptor with a base offset");
  }

  // The 16 bytes of row `mn` that start `chunk` × 16 bytes along K.
  u32 k_major(u32 mn, u32 chunk) const {
    if (!swizzle_bytes) return start + mn / 8 * stride + mn % 8 * 16 + chunk * leading;
    return swizzled(start + mn / 8 * stride + mn % 8 * swizzle_bytes + chunk * 16, swizzle_bytes);
  }

  // The 16 bytes that start `mn_bytes` along M or N, at one k.
  u32 mn_major(u32 mn_bytes, u32 k) const {
    if (!swizzle_bytes) return start + mn_bytes / 16 * stride + k % 8 * 16 + k / 8 * leading;
    const u32 along = mn_bytes % swizzle_bytes + mn_bytes / swizzle_bytes * leading;
    return swizzled(start + along + k % 8 * swizzle_bytes + k / 8 * stride, swizzle_bytes);
  }

  static u32 field(u64 bits, u32 shift) { return u32(bits >> shift & 0x3FFF) * 16; }

  u32 start, leading, stride, swizzle_bytes;
};

// Reads `count` rows from `first` on, and returns them as a count × K tile.
inline Tile read_operand(float* values, Block& block, const Accessor& who, const MatrixDescriptor& from, bool mn_major,
                         u32 first, u32 count, Element type) {
  const u32 size = bytes_of(type), depth = kDepthBytes / size;
  Piece pieces[kMaxColumns * 2];
  Piece* next = pieces;
  *next = {};  // the compiler cannot tell that `count` is never 0
  const auto read = [&](u32 address) { std::memcpy(next++, read_shared(block, address, 16, who), 16); };
  if (mn_major)
    for (u32 k = 0; k < depth; ++k)
      for (u32 at = first * size; at < (first + count) * size; at += 16) read(from.mn_major(at, k));
  else
    for (u32 mn = first; mn < first + count; ++mn)
      for (u32 chunk = 0; chunk < 2; ++chunk) read(from.k_major(mn, chunk));
  widen(values, pieces, count * depth, type);
  return mn_major ? Tile{values, 1, count} : Tile{values, depth, 1};
}

}  // namespace tcemu
