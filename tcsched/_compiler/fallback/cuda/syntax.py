"""C types, literals and operations. Generated code includes no header, since NVRTC would spend its time on that."""

import math
import struct

from tcsched._compiler.fallback.ir.values import HALVES, INTEGERS, Value, is_float, itemsize
from tcsched._kernels.toolchain.dependent_launch import IF_PROGRAMMATIC, WAIT_SOURCE

C_TYPES = {
    **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"},
    **{"uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned", "uint64": "unsigned long long"},
    **{"bool": "bool", "float32": "float", "float64": "double", **dict.fromkeys(HALVES, "unsigned short")},
}

# NVRTC reads through a `const __restrict__` pointer by ld.global.nc, which may pass the wait for earlier launches.
_RESTRICT = f"{IF_PROGRAMMATIC}\n#define RESTRICT\n#else\n#define RESTRICT __restrict__\n#endif\n"

_FUNCTIONS = r"""#define INLINE static __device__ __forceinline__
#define OUTLINE static __device__ __noinline__
INLINE float from_float16(unsigned short x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE float from_bfloat16(unsigned short x) { return __uint_as_float((unsigned)x << 16); }
INLINE unsigned short to_float16(float x) {
  unsigned short y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}
INLINE unsigned short to_float16(double x) {
  unsigned short y;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x));
  return y;
}
INLINE unsigned short to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE long long hidden(long long x) { asm("" : "+l"(x)); return x; }
// Only the last block to call it gets true, and sees what the others stored before. The counter wraps around to 0.
INLINE bool is_last_block(unsigned* counter) {
  __shared__ unsigned arrived;
  __syncthreads();
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(arrived) : "l"(__cvta_generic_to_global(counter)), "r"(gridDim.x - 1) : "memory");
  }
  __syncthreads();
  return arrived == gridDim.x - 1;
}
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif
template <class T> INLINE T integer_mod(T a, T b) { return b ? a % b : 0; }
template <class T> INLINE T integer_divide(T a, T b) { return b ? a / b : 0; }
template <class T> INLINE T with_sign_of(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest; }
template <class T> INLINE T integer_floor_divide(T a, T b) {
  return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}
template <class T> OUTLINE T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 ? 1 : base + 1 != 0 ? 0 : exponent & 1 ? base : 1;
  unsigned long long result = 1, square = base;
  for (; exponent; exponent >>= 1, square *= square) if (exponent & 1) result *= square;
  return result;
}
// These are long, and a thread calls each for every element of its vector.
template <class T> OUTLINE T float_sin(T x) { return sin(x); }
template <class T> OUTLINE T float_cos(T x) { return cos(x); }
template <class T> OUTLINE T float_tan(T x) { return tan(x); }
template <class T> OUTLINE T float_power(T a, T b) { return pow(a, b); }
template <class T> OUTLINE T float_mod(T a, T b) { return fmod(a, b); }
template <class T> OUTLINE T float_floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  return b == 0 ? a / b : rint((a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)));
}
"""
PRELUDE = _RESTRICT + WAIT_SOURCE + _FUNCTIONS

_ON_ANY = {
    **{"equal": "{0} == {1}", "not_equal": "{0} != {1}", "less": "{0} < {1}", "less_equal": "{0} <= {1}"},
    **{"logical_and": "{0} & {1}", "logical_or": "{0} | {1}", "logical_not": "!{0}", "select": "{0} ? {1} : {2}"},
    **{"maximum": "maximum({0}, {1})", "minimum": "minimum({0}, {1})"},
}
_ON_FLOATS = {
    **{"add": "{0} + {1}", "subtract": "{0} - {1}", "divide": "{0} / {1}", "negative": "-({0})"},
    # Never contracted into an fma, so that an expression has one value wherever it is computed.
    "multiply": "__{letter}mul_rn({0}, {1})",
    **{"abs": "fabs({0})", "round": "rint({0})", "sigmoid": "1 / (1 + exp(-({0})))"},
    **{name: f"float_{name}({{all}})" for name in ("sin", "cos", "tan", "power", "mod", "floor_divide")},
    "floor_mod": "with_sign_of(float_mod({0}, {1}), {1})",
}
# Sums and products are taken as unsigned numbers, which may wrap.
_ON_INTEGERS = {
    **{"add": "({u}){0} + ({u}){1}", "subtract": "({u}){0} - ({u}){1}", "multiply": "({u}){0} * ({u}){1}"},
    **{"negative": "0 - ({u}){0}", "abs": "{0} < 0 ? 0 - ({u}){0} : {0}", "bitwise_not": "~{0}"},
    **{"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"},
    "left_shift": "(unsigned long long){1} < {bits} ? ({u}){0} << {1} : 0",
    "right_shift": "(unsigned long long){1} < {bits} ? {0} >> {1} : {0} < 0 ? -1 : 0",
    **{name: f"integer_{name}({{all}})" for name in ("divide", "mod", "floor_divide", "power")},
    "floor_mod": "with_sign_of(integer_mod({0}, {1}), {1})",
}


def literal(x: Value) -> str:
    (text,), c_type = x.args, C_TYPES[x.dtype]
    if not is_float(x.dtype):
        return f"(({c_type}){int(text) % 2**64}ull)" if abs(int(text)) >= 2**31 else f"(({c_type}){text})"
    if math.isfinite(number := float.fromhex(text)) and (x.dtype == "float64" or abs(number) < 2**128 - 2**103):
        return f"(({c_type}){text})"
    (bits,) = struct.unpack("I", struct.pack("f", number * math.inf))
    return f"(({c_type})__uint_as_float({bits:#x}u))"


def operation(x: Value, args: list[str]) -> str:
    """The C expression for `x`, given the names of its arguments."""
    dtype = x.args[-1].dtype
    if x.op == "cast":
        if x.dtype in HALVES or dtype in HALVES:
            return f"to_{x.dtype}({args[0]})" if x.dtype in HALVES else f"from_{dtype}({args[0]})"
        wraps = is_float(dtype) and x.dtype in INTEGERS and itemsize(x.dtype) < 4
        return f"({C_TYPES[x.dtype]}){'(int)' * wraps}{args[0]}"
    op = "logical_not" if (x.op, dtype) == ("bitwise_not", "bool") else x.op
    form = _ON_ANY.get(op) or (_ON_FLOATS.get(op, op + "({all})") if is_float(dtype) else _ON_INTEGERS[op])
    wide = itemsize(dtype) == 8
    unsigned = C_TYPES["uint64" if wide else "uint32"]
    return form.format(*args, all=", ".join(args), u=unsigned, bits=8 * itemsize(dtype), letter="d" if wide else "f")
