// The steps from which the decoder builds every cvt.
#include <cmath>
#include <limits>

#include "halves.h"
#include "lanewise.h"

namespace tcemu {
namespace {

template <class To, class From> To convert(From value) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    // NaN gives zero, but the top bit alone where either type has 64 bits.
    if (value != value) return sizeof(To) == 8 || sizeof(From) == 8 ? To(u64{1} << (8 * sizeof(To) - 1)) : 0;
    if (value <= From(Limits::min())) return Limits::min();
    if (value >= From(Limits::max())) return Limits::max();
  }
  return To(value);
}

// Truncates, and sets the last bit if any was lost. Rounding that to half precision equals rounding once.
float round_to_odd(double value) {
  const float nearest = float(value);
  const u32 truncated = bit_cast<u32>(nearest) - (std::fabs(double{nearest}) > std::fabs(value));
  return bit_cast<float>(truncated | (double{nearest} != value));
}

float multiply_add_to_odd(float a, float b, float c) { return round_to_odd(double{a} * b + c); }

// Steps back from the nearest half if that lies on the wrong side.
template <auto narrow, auto widen> u16 narrow_directed(float value, u32 mode) {
  const u16 nearest = narrow(value);
  const bool outward = Rounding(mode) == (std::signbit(value) ? Rounding::Down : Rounding::Up);
  const float rounded = std::fabs(widen(nearest)), exact = std::fabs(value);
  return outward ? nearest + (rounded < exact) : nearest - (rounded > exact);
}

template <class To, class... From> void add_conversions_to(Operations& table) {
  ((table["cvt." + type_name<To>() + "." + type_name<From>()] = lanewise<convert<To, From>>), ...);
}

template <class... Types> void add_conversions_among(Operations& table) {
  (add_conversions_to<Types, Types...>(table), ...);
}

}  // namespace

void add_conversions(Operations& table) {
  add_conversions_among<u8, s8, u16, s16, u32, s32, u64, s64, float, double>(table);
  table["cvt.f32.f16"] = hot_lanewise<f16_to_float>;
  table["cvt.f16.f32"] = hot_lanewise<float_to_f16>;
  table["cvt.f32.bf16"] = lanewise<bf16_to_float>;
  table["cvt.bf16.f32"] = lanewise<float_to_bf16>;
  table["directed.f16"] = lanewise<narrow_directed<float_to_f16, f16_to_float>>;
  table["directed.bf16"] = lanewise<narrow_directed<float_to_bf16, bf16_to_float>>;
  table["to_odd"] = lanewise<round_to_odd>;
  table["fma_to_odd"] = hot_lanewise<multiply_add_to_odd>;
}

}  // namespace tcemu
