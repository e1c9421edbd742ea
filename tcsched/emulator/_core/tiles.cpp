#include "tiles.h"

#include "halves.h"
#include "machine.h"

namespace tcemu {

namespace {

using Eight = float __attribute__((vector_size(32), aligned(4)));

#ifdef __clang__
#define TCEMU_SHUFFLE __builtin_shufflevector
#else
using EightIndices = s32 __attribute__((vector_size(32)));
#define TCEMU_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, EightIndices{__VA_ARGS__})
#endif

[[gnu::always_inline]] inline void widen_values(float* __restrict to, const void* __restrict from, u32 count,
                                                Element type) {
  if (type == Element::F16)
    for (u32 i = 0; i < count; ++i) to[i] = f16_to_float(static_cast<const u16*>(from)[i]);
  else if (type == Element::BF16)
    for (u32 i = 0; i < count; ++i) to[i] = bf16_to_float(static_cast<const u16*>(from)[i]);
  else if (type == Element::S8)
    for (u32 i = 0; i < count; ++i) to[i] = static_cast<const s8*>(from)[i];
  else
    for (u32 i = 0; i < count; ++i) to[i] = static_cast<const u8*>(from)[i];
}

[[gnu::always_inline]] inline void add_values(void* to, const void* from, const float* __restrict product,
                                              Accumulation how) {
  const auto* integers = static_cast<const s32*>(from);
  Row acc;
  if (how.type == Element::F16)
    for (u32 i = 0; i < 2 * kLanes; ++i)
      reinterpret_cast<u16*>(&acc)[i] = float_to_f16(f16_to_float(static_cast<const u16*>(from)[i]) + product[i]);
  else if (how.type == Element::F32)
    for (u32 i = 0; i < kLanes; ++i) acc.lane[i] = bit_cast<u32>(static_cast<const float*>(from)[i] + product[i]);
  else if (how.saturates)
    for (u32 i = 0; i < kLanes; ++i)
      acc.lane[i] = u32(std::clamp<s64>(s64{integers[i]} + s32(product[i]), INT32_MIN, INT32_MAX));
  else
    for (u32 i = 0; i < kLanes; ++i) acc.lane[i] = integers[i] + s32(product[i]);
  for (u32 i = 0; i < 4; ++i) static_cast<Eight*>(to)[i] = reinterpret_cast<const Eight*>(&acc)[i];
}

// Three perfect shuffles of eight rows transpose them.
[[gnu::always_inline]] inline void transpose_eight(float* to, size_t to_stride, const float* from, size_t from_stride) {
  Eight rows[8], mixed[8];
  for (u32 i = 0; i < 8; ++i) rows[i] = *reinterpret_cast<const Eight*>(from + i * from_stride);
  for (u32 round = 0; round < 3; ++round) {
    for (u32 i = 0; i < 4; ++i) {
      mixed[2 * i] = TCEMU_SHUFFLE(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = TCEMU_SHUFFLE(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    for (u32 i = 0; i < 8; ++i) rows[i] = mixed[i];
  }
  for (u32 i = 0; i < 8; ++i) *reinterpret_cast<Eight*>(to + i * to_stride) = rows[i];
}

}  // namespace

TCEMU_VECTORIZED void widen(float* to, const void* from, u32 count, Element type) {
  widen_values(to, from, count, type);
}

TCEMU_VECTORIZED void widen_fragment(float* to, Warp& warp, const u32* rows, u32 count, Element type) {
  const u32 per_register = sizeof(Row) / bytes_of(type);
  for (u32 i = 0; i < count; ++i) widen_values(to + i * per_register, warp.row(rows[i]), per_register, type);
}

TCEMU_VECTORIZED void transpose(float* to, const float* from, u32 rows, u32 columns) {
  for (size_t row = 0; row < rows; row += 8)
    for (size_t column = 0; column < columns; column += 8)
      transpose_eight(to + column * rows + row, rows, from + row * columns + column, columns);
}

TCEMU_VECTORIZED void multiply(float* product, Tile left, const float* right, u32 rows, u32 columns, u32 depth) {
  for (size_t row = 0; row < rows; row += 8)
    for (size_t column = 0; column < columns; column += 8) {
      Eight acc[8] = {};
      const float* factors = left.values + row * left.row_stride;
      for (size_t k = 0; k < depth; ++k, factors += left.column_stride) {
        const Eight across = *reinterpret_cast<const Eight*>(right + k * columns + column);
        for (size_t i = 0; i < 8; ++i) acc[i] += factors[i * left.row_stride] * across;
      }
      for (size_t i = 0; i < 8; ++i) *reinterpret_cast<Eight*>(product + (row + i) * columns + column) = acc[i];
    }
}

TCEMU_VECTORIZED void accumulate(void* to, const void* from, const float* product, Accumulation how) {
  add_values(to, from, product, how);
}

TCEMU_VECTORIZED void accumulate_fragment(Warp& warp, const u32* to, const u32* from, const float* product,
                                          Accumulation how) {
  static const Row zeros{};
  const auto input = [&](u32 i) { return from ? warp.row(from[i]) : zeros.lane; };
  if (how.type == Element::F16) return add_values(warp.row(to[0]), input(0), product, how);
  float values[2][kLanes];
  for (u32 lane = 0; lane < kLanes; ++lane)
    values[0][lane] = product[2 * lane], values[1][lane] = product[2 * lane + 1];
  for (u32 i = 0; i < 2; ++i) add_values(warp.row(to[i]), input(i), values[i], how);
}

}  // namespace tcemu
