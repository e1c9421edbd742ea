#include "tensor_map.h"

#include <algorithm>
#include <cstring>
#include <iterator>

namespace tcemu {

const char* broken_rule(const TensorMap& map) {
  const u64 element = map.strides[0];
  if (map.magic != TensorMap::kMagic) return "these bytes were not encoded by the emulator";
  if (map.rank < 1 || map.rank > 5) return "the rank must be 1 to 5";
  if (element != 1 && element != 2 && element != 4 && element != 8) return "the element size must be 1, 2, 4 or 8";
  if (map.address % 16) return "the global address must be a multiple of 16";
  for (u32 axis = 0; axis < map.rank; ++axis) {
    if (map.dims[axis] < 1 || map.dims[axis] > u64{1} << 32) return "each dimension must be 1 to 2^32";
    if (axis && (map.strides[axis] % 16 || map.strides[axis] >= u64{1} << 40))
      return "each stride must be a multiple of 16 below 2^40";
    if (map.box[axis] < 1 || map.box[axis] > 256) return "each box dimension must be 1 to 256";
    if (map.element_strides[axis] < 1 || map.element_strides[axis] > 8) return "each element stride must be 1 to 8";
  }
  if (map.box[0] * element % 16) return "the box's inner dimension must be a multiple of 16 bytes";
  if (map.swizzle_bytes && map.box[0] * element > map.swizzle_bytes)
    return "the box's inner dimension must not exceed the swizzle's span";
  return nullptr;
}

}  // namespace tcemu

const char* tcemu_encode_tensor_map(void* encoded, uint32_t data_type, uint32_t rank, uint64_t address,
                                    const uint64_t* dims, const uint64_t* strides, const uint32_t* box,
                                    const uint32_t* element_strides, uint32_t interleave, uint32_t swizzle,
                                    uint32_t l2_promotion, uint32_t oob_fill) {
  using namespace tcemu;
  // By CUtensorMapDataType, up to bfloat16. The types after it change the values that they copy.
  constexpr u8 kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  constexpr u32 kFirstFloatType = 6;
  if (data_type >= std::size(kElementBytes)) return "the emulator has no such data type";
  if (rank < 1 || rank > 5) return "the rank must be 1 to 5";
  if (interleave) return "the emulator has no interleaved layouts";
  if (swizzle > 3) return "the swizzle must be none, 32, 64 or 128 bytes";
  if (l2_promotion > 3) return "the L2 promotion must be none, 64, 128 or 256 bytes";
  if (oob_fill > 1 || (oob_fill && data_type < kFirstFloatType))
    return "the fill must be zero, or NaN for a float type";
  TensorMap map;
  std::memset(&map, 0, sizeof map);
  map.address = address;
  for (u32 axis = 0; axis < rank; ++axis) {
    map.dims[axis] = dims[axis];
    map.strides[axis] = axis ? strides[axis - 1] : kElementBytes[data_type];
    map.box[axis] = u16(std::min(box[axis], 0xFFFFu));
    map.element_strides[axis] = u8(std::min(element_strides[axis], 0xFFu));
  }
  map.rank = u8(rank);
  map.swizzle_bytes = swizzle ? 16 << swizzle : 0;
  map.nan_fill = u8(oob_fill);
  map.magic = TensorMap::kMagic;
  if (const char* rule = broken_rule(map)) return rule;
  std::memset(encoded, 0, TCEMU_TENSOR_MAP_BYTES);
  std::memcpy(encoded, &map, sizeof map);
  return nullptr;
}
