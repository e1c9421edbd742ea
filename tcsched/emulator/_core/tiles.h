// The arithmetic that all tensor-core instructions share.
//
// Operands are widened to float32. That is exact for float16 and for 8-bit integers, and so is each product, and so
// is an integer sum over one instruction's K.
#pragma once

#include "program.h"

namespace tcemu {

enum class Element : u32 { F16, BF16, S8, U8, F32, S32 };  // as the decoder numbers them

inline u32 bytes_of(Element type) { return type >= Element::F32 ? 4 : type >= Element::S8 ? 1 : 2; }

// A matrix of floats with any strides.
struct Tile {
  const float* values;
  u32 row_stride, column_stride;
};

void widen(float* to, const void* from, u32 count, Element type);
// Widens `count` registers, each read across its lanes, one after another.
void widen_fragment(float* to, Warp&, const u32* rows, u32 count, Element type);
void transpose(float* to, const float* from, u32 rows, u32 columns);  // multiples of 8

// product[rows][columns] = left[rows][depth] × right[depth][columns]. Rows and columns are multiples of 8.
void multiply(float* product, Tile left, const float* right, u32 rows, u32 columns, u32 depth);

struct Accumulation {
  Element type;
  bool saturates;
};

// to[i] = from[i] + product[i] for the values of one register.
void accumulate(void* to, const void* from, const float* product, Accumulation how);

// Adds an 8×8 product to the registers that hold it in mma and wgmma. Lane 4r + c has row r, columns 2c and 2c + 1:
// packed in one register for float16, and in two registers otherwise. A null `from` stands for zeros.
void accumulate_fragment(Warp&, const u32* to, const u32* from, const float* product, Accumulation how);

}  // namespace tcemu
