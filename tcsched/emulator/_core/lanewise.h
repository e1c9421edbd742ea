// Turns a function of one lane's values into a handler for a whole warp.
#pragma once

#include <type_traits>
#include <utility>

#include "machine.h"

namespace tcemu {

// Types narrower than 32 bits sit in a 32-bit lane, extended by their sign. `bool` stands for a predicate.
template <class T> using Stored = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T> inline T get_lane(const u32* row, u32 lane) {
  if constexpr (std::is_same_v<T, bool>) return (row[0] & 1u << lane) != 0;
  else if constexpr (std::is_floating_point_v<T>) return reinterpret_cast<const T*>(row)[lane];
  else return T(reinterpret_cast<const Stored<T>*>(row)[lane]);
}

template <class T> inline Stored<T> to_stored(T value) {
  if constexpr (std::is_floating_point_v<T>) return bit_cast<Stored<T>>(value);
  else return Stored<T>(value);
}

template <class T> inline void set_lanes(u32* row, const T (&values)[kLanes], Mask active) {
  if (active == kAllLanes) std::memcpy(row, values, sizeof values);
  else
    for (u32 lane : each(active)) reinterpret_cast<T*>(row)[lane] = values[lane];
}

template <auto function, class Result, class... Inputs, size_t... index>
[[gnu::always_inline]] inline void apply(Warp& warp, const Op& op, Mask active, Result (*)(Inputs...),
                                         std::index_sequence<index...>) {
  const u32* const inputs[] = {warp.row(op.rows[1 + index])...};
  if constexpr (std::is_same_v<Result, bool>) {
    Mask result = 0;
    for (u32 lane = 0; lane < kLanes; ++lane)
      result |= Mask{function(get_lane<Inputs>(inputs[index], lane)...)} << lane;
    warp.set_predicate(op.rows[0], result, active);
  } else {
    Stored<Result> result[kLanes];
    for (u32 lane = 0; lane < kLanes; ++lane)
      result[lane] = to_stored(function(get_lane<Inputs>(inputs[index], lane)...));
    set_lanes(warp.row(op.rows[0]), result, active);
  }
}

template <class Result, class... Inputs> constexpr auto indices_of(Result (*)(Inputs...)) {
  return std::index_sequence_for<Inputs...>{};
}

// The function runs on idle lanes too, so it must be safe on any bits.
template <auto function> Mask lanewise(Warp& warp, const Op& op, Mask active) {
  apply<function>(warp, op, active, function, indices_of(function));
  return 0;
}

// The same, for the operations that kernels spend their time in.
template <auto function> TCEMU_VECTORIZED Mask hot_lanewise(Warp& warp, const Op& op, Mask active) {
  apply<function>(warp, op, active, function, indices_of(function));
  return 0;
}

template <class T> std::string type_name() {
  return (std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "s" : "u") + std::to_string(8 * sizeof(T));
}

template <class T> T add(T a, T b) { return a + b; }
template <class T> T subtract(T a, T b) { return a - b; }
template <class T> T multiply(T a, T b) { return a * b; }
template <class T> T bit_and(T a, T b) { return a & b; }
template <class T> T bit_or(T a, T b) { return a | b; }
template <class T> T bit_xor(T a, T b) { return a ^ b; }
template <class T> T minimum(T a, T b) { return std::min(a, b); }
template <class T> T maximum(T a, T b) { return std::max(a, b); }
template <class T> bool equal(T a, T b) { return a == b; }
template <class T> bool unequal(T a, T b) { return a < b || a > b; }  // false for NaN
template <class T> bool less(T a, T b) { return a < b; }
template <class T> bool less_or_equal(T a, T b) { return a <= b; }

// The decoder gets the other comparisons by swapping operands and by negating.
template <class T> void add_comparisons(Operations& table) {
  table["eq." + type_name<T>()] = hot_lanewise<equal<T>>;
  table["ne." + type_name<T>()] = hot_lanewise<unequal<T>>;
  table["lt." + type_name<T>()] = hot_lanewise<less<T>>;
  table["le." + type_name<T>()] = hot_lanewise<less_or_equal<T>>;
}

}  // namespace tcemu
