// float16 and bfloat16, as bit patterns. Free of branches, so that loops over them vectorize.
#pragma once

#include "support.h"

namespace tcemu {

constexpr u16 kHalfNaN = 0x7FFF;  // the one that the GPU gives, in both formats

inline u32 blend(bool condition, u32 yes, u32 no) { return (yes & -u32{condition}) | (no & ~-u32{condition}); }

inline float f16_to_float(u16 half) {
  const u32 magnitude = u32(half & 0x7FFF) << 13, exponent = magnitude >> 23;
  const u32 normal = magnitude + blend(exponent == 31, 224u << 23, 112u << 23);
  const float subnormal = bit_cast<float>(magnitude + (113u << 23)) - 0x1p-14f;
  return bit_cast<float>(blend(exponent == 0, bit_cast<u32>(subnormal), normal) | u32(half & 0x8000) << 16);
}

inline u16 float_to_f16(float value) {
  const u32 bits = bit_cast<u32>(value), magnitude = bits & 0x7FFFFFFF;
  // Adding 0.5 leaves the value's multiple of 2^-24, rounded to even, in the low bits.
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<u32>(0.5f);
  const u32 normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const u32 rounded = blend(magnitude >= 143u << 23, 0x7C00, blend(magnitude < 113u << 23, subnormal, normal));
  return u16(blend(magnitude > 0x7F800000, kHalfNaN, rounded | (bits >> 16 & 0x8000)));
}

inline float bf16_to_float(u16 half) { return bit_cast<float>(u32{half} << 16); }

inline u16 float_to_bf16(float value) {
  const u32 bits = bit_cast<u32>(value);
  return u16(blend((bits & 0x7FFFFFFF) > 0x7F800000, kHalfNaN, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
}

}  // namespace tcemu
