// float32 and float64 arithmetic. The decoder builds half precision, .sat and .ftz from these and from conversions.
// The .approx instructions give the host's more accurate results.
#include <cfenv>
#include <cmath>
#include <limits>

#include "lanewise.h"

namespace tcemu {
namespace {

template <class T> T multiply_add(T a, T b, T c) { return std::fma(a, b, c); }
template <class T> T divide(T a, T b) { return a / b; }
template <class T> T negate(T a) { return -a; }
template <class T> T absolute(T a) { return std::fabs(a); }
template <class T> T with_sign(T sign, T magnitude) { return std::copysign(magnitude, sign); }
template <class T> T reciprocal(T a) { return 1 / a; }
template <class T> T root(T a) { return std::sqrt(a); }
template <class T> T reciprocal_root(T a) { return T(1 / std::sqrt(double{a})); }

// A NaN loses to a number, and -0 is less than +0.
template <class T> bool below(T a, T b) { return (a < b) | ((a == b) & std::signbit(a)); }
template <class T> T least_number(T a, T b) { return below(a, b) | (b != b) ? a : b; }
template <class T> T greatest_number(T a, T b) { return below(b, a) | (b != b) ? a : b; }
template <class T> bool unordered(T a, T b) { return a != a || b != b; }
template <class T> T keep_nan(T result, T a, T b) {
  return unordered(a, b) ? std::numeric_limits<T>::quiet_NaN() : result;
}

template <class T> T saturate(T a) { return a > 0 ? std::min(a, T(1)) : 0; }
template <class T> T relu(T a) { return a <= 0 ? 0 : a; }
template <class T> T flush(T a, T least_normal) { return std::fabs(a) < least_normal ? std::copysign(T(0), a) : a; }

template <class T> T to_nearest(T a) { return std::nearbyint(a); }
template <class T> T toward_zero(T a) { return std::trunc(a); }
template <class T> T downward(T a) { return std::floor(a); }
template <class T> T upward(T a) { return std::ceil(a); }

template <class T> bool is_finite(T a) { return std::isfinite(a); }
template <class T> bool is_infinite(T a) { return std::isinf(a); }
template <class T> bool is_number(T a) { return a == a; }
template <class T> bool is_nan(T a) { return a != a; }
template <class T> bool is_subnormal(T a) { return std::fpclassify(a) == FP_SUBNORMAL; }
template <class T> bool is_normal(T a) { return is_finite(a) && !is_subnormal(a); }  // zero counts, in PTX

float power_of_two(float a) { return std::exp2(a); }
float logarithm(float a) { return std::log2(a); }
float sine(float a) { return std::sin(a); }
float cosine(float a) { return std::cos(a); }
float hyperbolic_tangent(float a) { return std::tanh(a); }

template <class T> void add_arithmetic(Operations& table) {
  const std::string type = "." + type_name<T>();
  add_comparisons<T>(table);
  table["nan" + type] = lanewise<unordered<T>>;
  table["add" + type] = hot_lanewise<add<T>>;
  table["sub" + type] = hot_lanewise<subtract<T>>;
  table["mul" + type] = hot_lanewise<multiply<T>>;
  table["fma" + type] = hot_lanewise<multiply_add<T>>;
  table["div" + type] = lanewise<divide<T>>;
  table["neg" + type] = lanewise<negate<T>>;
  table["abs" + type] = lanewise<absolute<T>>;
  table["copysign" + type] = lanewise<with_sign<T>>;
  table["rcp" + type] = lanewise<reciprocal<T>>;
  table["sqrt" + type] = lanewise<root<T>>;
  table["rsqrt" + type] = lanewise<reciprocal_root<T>>;
  table["min" + type] = hot_lanewise<least_number<T>>;
  table["max" + type] = hot_lanewise<greatest_number<T>>;
  table["keep_nan" + type] = lanewise<keep_nan<T>>;
  table["sat" + type] = lanewise<saturate<T>>;
  table["relu" + type] = lanewise<relu<T>>;
  table["flush" + type] = lanewise<flush<T>>;
  table["rni" + type] = hot_lanewise<to_nearest<T>>;
  table["rzi" + type] = lanewise<toward_zero<T>>;
  table["rmi" + type] = lanewise<downward<T>>;
  table["rpi" + type] = lanewise<upward<T>>;
  table["testp.finite" + type] = lanewise<is_finite<T>>;
  table["testp.infinite" + type] = lanewise<is_infinite<T>>;
  table["testp.number" + type] = lanewise<is_number<T>>;
  table["testp.notanumber" + type] = lanewise<is_nan<T>>;
  table["testp.normal" + type] = lanewise<is_normal<T>>;
  table["testp.subnormal" + type] = lanewise<is_subnormal<T>>;
}

}  // namespace

// The arithmetic sits behind a function pointer, so the compiler cannot move it across the change of mode.
Mask run_with_rounding(Warp& warp, const Op& op, Mask active) {
  std::fesetround(op.rounding == Rounding::Zero   ? FE_TOWARDZERO
                  : op.rounding == Rounding::Down ? FE_DOWNWARD
                                                  : FE_UPWARD);
  op.rounded(warp, op, active);
  std::fesetround(FE_TONEAREST);
  return 0;
}

void add_float_operations(Operations& table) {
  add_arithmetic<float>(table);
  add_arithmetic<double>(table);
  table["ex2.f32"] = lanewise<power_of_two>;
  table["lg2.f32"] = lanewise<logarithm>;
  table["sin.f32"] = lanewise<sine>;
  table["cos.f32"] = lanewise<cosine>;
  table["tanh.f32"] = lanewise<hyperbolic_tangent>;
}

}  // namespace tcemu
