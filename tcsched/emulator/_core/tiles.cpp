#include "tiles.h"

#include "halves.h"
#include "machine.h"

namespace tcemu {

TCEMU_VECTORIZED void widen(float* __restrict to, const void* __restrict from, u32 count, Element type) {
  if (type == Element::F16)
    for (u32 i = 0; i < count; ++i) to[i] = f16_to_float(static_cast<const u16*>(from)[i]);
  else if (type == Element::BF16)
    for (u32 i = 0; i < count; ++i) to[i] = bf16_to_float(static_cast<const u16*>(from)[i]);
  else if (type == Element::S8)
    for (u32 i = 0; i < count; ++i) to[i] = static_cast<const s8*>(from)[i];
  else if (type == Element::U8)
    for (u32 i = 0; i < count; ++i) to[i] = static_cast<const u8*>(from)[i];
  else
    std::memcpy(to, from, count * sizeof(float));
}

void transpose(float* __restrict to, const float* __restrict from, u32 rows, u32 columns) {
  for (size_t first = 0; first < rows; first += 8)
    for (size_t column = 0; column < columns; ++column)
      for (size_t row = first; row < first + 8; ++row) to[column * rows + row] = from[row * columns + column];
}

TCEMU_VECTORIZED void multiply(float* product, Tile left, const float* right, u32 rows, u32 columns, u32 depth) {
  using Eight = float __attribute__((vector_size(32), aligned(4)));
  for (size_t row = 0; row < rows; row += 8)
    for (size_t column = 0; column < columns; column += 8) {
      Eight sums[8] = {};
      const float* factors = left.values + row * left.row_stride;
      for (size_t k = 0; k < depth; ++k, factors += left.column_stride) {
        const Eight across = *reinterpret_cast<const Eight*>(right + k * columns + column);
        for (size_t i = 0; i < 8; ++i) sums[i] += factors[i * left.row_stride] * across;
      }
      for (size_t i = 0; i < 8; ++i) *reinterpret_cast<Eight*>(product + (row + i) * columns + column) = sums[i];
    }
}

TCEMU_VECTORIZED void accumulate(void* to, const void* from, const float* product, u32 count, Accumulation how) {
  const auto* integers = static_cast<const s32*>(from);
  if (how.type == Element::F16)
    for (u32 i = 0; i < count; ++i)
      static_cast<u16*>(to)[i] = float_to_f16(f16_to_float(static_cast<const u16*>(from)[i]) + product[i]);
  else if (how.type == Element::F32)
    for (u32 i = 0; i < count; ++i) static_cast<float*>(to)[i] = static_cast<const float*>(from)[i] + product[i];
  else if (how.saturates)
    for (u32 i = 0; i < count; ++i)
      static_cast<s32*>(to)[i] = s32(std::clamp<s64>(s64{integers[i]} + s32(product[i]), INT32_MIN, INT32_MAX));
  else
    for (u32 i = 0; i < count; ++i) static_cast<s32*>(to)[i] = integers[i] + s32(product[i]);
}

void accumulate_fragment(Warp& warp, const u32* to, const u32* from, Tile product, Accumulation how) {
  static const Row zeros{};
  const auto input = [&](u32 i) { return from ? warp.row(from[i]) : zeros.lane; };
  const size_t down = product.row_stride, across = product.column_stride;
  float values[64];
  if (how.type == Element::F16) {
    for (size_t i = 0; i < 64; ++i) values[i] = product.values[i / 8 * down + i % 8 * across];
    return accumulate(warp.row(to[0]), input(0), values, 64, how);
  }
  for (size_t row = 0; row < 8; ++row)
    for (size_t column = 0; column < 8; ++column)
      values[column % 2 * kLanes + row * 4 + column / 2] = product.values[row * down + column * across];
  for (u32 i = 0; i < 2; ++i) accumulate(warp.row(to[i]), input(i), values + i * kLanes, kLanes, how);
}

void widen_fragment(float* to, Warp& warp, const u32* rows, u32 count, Element type) {
  const u32 per_register = sizeof(Row) / bytes_of(type);
  for (u32 i = 0; i < count; ++i) widen(to + i * per_register, warp.row(rows[i]), per_register, type);
}

}  // namespace tcemu
