// Integer arithmetic, bit fields, moves and predicate logic. Signed overflow wraps (-fwrapv).
#include <limits>

#include "lanewise.h"

namespace tcemu {
namespace {

template <class T> constexpr u32 kBits = 8 * sizeof(T);
template <class T> using Unsigned = std::make_unsigned_t<T>;
template <class T, class IfSigned, class IfUnsigned>
using BySign = std::conditional_t<std::is_signed_v<T>, IfSigned, IfUnsigned>;
template <class T>
using Twice =
    std::conditional_t<sizeof(T) == 2, BySign<T, s32, u32>,
                       std::conditional_t<sizeof(T) == 4, BySign<T, s64, u64>, BySign<T, __int128, unsigned __int128>>>;

template <class T> T same(T a) { return a; }
template <class T> T select(T a, T b, bool first) { return first ? a : b; }
template <class T> T multiply_add(T a, T b, T c) { return a * b + c; }
template <class T> Twice<T> multiply_wide(T a, T b) { return Twice<T>(a) * b; }
template <class T> T multiply_high(T a, T b) { return T(multiply_wide(a, b) >> kBits<T>); }
template <class T> T absolute(T a) { return a < 0 ? -a : a; }

// PTX leaves division by zero open. The host must not trap on it, nor on the least number over -1.
template <class T> bool is_minus_one(T a) { return std::is_signed_v<T> && a == T(-1); }
template <class T> T divide(T a, T b) { return b == 0 ? T(-1) : is_minus_one(b) ? T(-a) : T(a / b); }
template <class T> T modulo(T a, T b) { return b == 0 ? a : is_minus_one(b) ? T(0) : T(a % b); }

template <class T> T add_with_carry(T a, T b, u32 carry) { return a + b + carry; }
template <class T> T subtract_with_borrow(T a, T b, u32 borrow) { return a - b - borrow; }
template <class T> u32 carry_out(T a, T b, u32 carry) { return u32((Twice<T>(a) + b + carry) >> kBits<T>); }
template <class T> u32 borrow_out(T a, T b, u32 borrow) { return Twice<T>(a) < Twice<T>(b) + borrow; }

template <class T> T shift_left(T a, u32 by) { return by < kBits<T> ? T(a << by) : T(0); }
template <class T> T shift_right(T a, u32 by) {
  if (std::is_signed_v<T>) return a >> std::min(by, kBits<T> - 1);
  return by < kBits<T> ? T(a >> by) : T(0);
}

template <class T> u32 count_ones(T a) { return __builtin_popcountll(a); }
template <class T> u32 leading_zeros(T a) { return a ? __builtin_clzll(a) - (64 - kBits<T>) : kBits<T>; }
template <class T> u32 top_bit(T a) { return kBits<T> - 1 - leading_zeros(Unsigned<T>(a < 0 ? ~a : a)); }
template <class T> u32 shift_to_top(T a) { return top_bit(a) == ~0u ? ~0u : kBits<T> - 1 - top_bit(a); }

template <class T> T reverse_bits(T a) {
  T reversed = 0;
  for (u32 bit = 0; bit < kBits<T>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
  return reversed;
}

template <class T> T low_ones(u32 count) { return T(shift_left(Unsigned<T>(1), count) - 1); }

template <class T> T extract_field(T a, u32 start, u32 length) {
  start &= 255, length &= 255;
  const T field = shift_right(a, start) & low_ones<T>(length);
  const bool negative = std::is_signed_v<T> && length && shift_right(a, start + length - 1) & 1;
  return negative ? field | ~low_ones<T>(length) : field;
}

template <class T> T insert_field(T field, T into, u32 start, u32 length) {
  const T mask = shift_left(low_ones<T>(length & 255), start & 255);
  return (into & ~mask) | (shift_left(field, start & 255) & mask);
}

u64 pack_words(u32 low, u32 high) { return u64{high} << 32 | low; }
u32 pack_halves(u16 low, u16 high) { return u32{high} << 16 | low; }
u32 funnel_left(u32 low, u32 high, u32 by) { return u32(pack_words(low, high) << std::min(by, 32u) >> 32); }
u32 funnel_right(u32 low, u32 high, u32 by) { return u32(pack_words(low, high) >> std::min(by, 32u)); }

u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (u32 i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i, byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 i = 0; i < 8; ++i) result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

template <class A, class B> u32 dot_bytes(u32 a, u32 b, u32 sum) {
  for (u32 shift = 0; shift < 32; shift += 8) sum += A(a >> shift) * B(b >> shift);
  return sum;
}

template <class A, class B> u32 dot_halves(u32 a, u32 b, u32 sum) { return sum + A(a) * B(b) + A(a >> 16) * B(b >> 8); }

// cvt.pack: two saturated bytes, shifted into c from below.
template <class T> u32 pack_saturated(s32 a, s32 b, u32 c) {
  const auto byte = [](s32 x) {
    return u8(std::clamp<s32>(x, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  };
  return c << 16 | byte(a) << 8 | byte(b);
}

template <auto function> Mask on_predicates(Warp& warp, const Op& op, Mask active) {
  warp.set_predicate(op.rows[0], function(warp.predicate(op.rows[1]), warp.predicate(op.rows[2])), active);
  return 0;
}

// Operations that ignore the sign.
template <class T> void add_bitwise(Operations& table) {
  const std::string type = "." + type_name<T>();
  table["mov" + type] = hot_lanewise<same<T>>;
  table["selp" + type] = hot_lanewise<select<T>>;
  table["add" + type] = hot_lanewise<add<T>>;
  table["sub" + type] = hot_lanewise<subtract<T>>;
  table["mul.lo" + type] = hot_lanewise<multiply<T>>;
  table["mad.lo" + type] = hot_lanewise<multiply_add<T>>;
  table["and" + type] = hot_lanewise<bit_and<T>>;
  table["or" + type] = hot_lanewise<bit_or<T>>;
  table["xor" + type] = hot_lanewise<bit_xor<T>>;
  table["shl" + type] = hot_lanewise<shift_left<T>>;
  table["addc" + type] = lanewise<add_with_carry<T>>;
  table["subc" + type] = lanewise<subtract_with_borrow<T>>;
  table["carry" + type] = lanewise<carry_out<T>>;
  table["borrow" + type] = lanewise<borrow_out<T>>;
  table["popc" + type] = lanewise<count_ones<T>>;
  table["clz" + type] = lanewise<leading_zeros<T>>;
  table["brev" + type] = lanewise<reverse_bits<T>>;
  table["bfi" + type] = lanewise<insert_field<T>>;
}

template <class T> void add_arithmetic(Operations& table) {
  const std::string type = "." + type_name<T>();
  add_comparisons<T>(table);
  table["mul.hi" + type] = hot_lanewise<multiply_high<T>>;
  table["shr" + type] = hot_lanewise<shift_right<T>>;
  table["div" + type] = lanewise<divide<T>>;
  table["rem" + type] = lanewise<modulo<T>>;
  table["min" + type] = lanewise<minimum<T>>;
  table["max" + type] = lanewise<maximum<T>>;
  if constexpr (std::is_signed_v<T>) table["abs" + type] = lanewise<absolute<T>>;
  if constexpr (sizeof(T) < 8) table["mul.wide" + type] = hot_lanewise<multiply_wide<T>>;
  if constexpr (sizeof(T) > 2) {
    table["bfe" + type] = lanewise<extract_field<T>>;
    table["bfind" + type] = lanewise<top_bit<T>>;
    table["bfind.shiftamt" + type] = lanewise<shift_to_top<T>>;
  }
}

}  // namespace

void add_integer_operations(Operations& table) {
  for (auto add : {add_bitwise<u32>, add_bitwise<u64>, add_arithmetic<u16>, add_arithmetic<s16>, add_arithmetic<u32>,
                   add_arithmetic<s32>, add_arithmetic<u64>, add_arithmetic<s64>})
    add(table);
  table["and.pred"] = on_predicates<bit_and<Mask>>;
  table["or.pred"] = on_predicates<bit_or<Mask>>;
  table["xor.pred"] = on_predicates<bit_xor<Mask>>;
  table["pack.u32"] = hot_lanewise<pack_halves>;
  table["pack.u64"] = lanewise<pack_words>;
  table["shf.l"] = lanewise<funnel_left>;
  table["shf.r"] = lanewise<funnel_right>;
  table["prmt"] = hot_lanewise<permute_bytes>;
  table["lop3"] = lanewise<look_up_bits>;
  table["dp4a.s32.s32"] = lanewise<dot_bytes<s8, s8>>;
  table["dp4a.s32.u32"] = lanewise<dot_bytes<s8, u8>>;
  table["dp4a.u32.s32"] = lanewise<dot_bytes<u8, s8>>;
  table["dp4a.u32.u32"] = lanewise<dot_bytes<u8, u8>>;
  table["dp2a.s32.s32"] = lanewise<dot_halves<s16, s8>>;
  table["dp2a.s32.u32"] = lanewise<dot_halves<s16, u8>>;
  table["dp2a.u32.s32"] = lanewise<dot_halves<u16, s8>>;
  table["dp2a.u32.u32"] = lanewise<dot_halves<u16, u8>>;
  table["cvt.pack.s8"] = lanewise<pack_saturated<s8>>;
  table["cvt.pack.u8"] = lanewise<pack_saturated<u8>>;
}

}  // namespace tcemu
