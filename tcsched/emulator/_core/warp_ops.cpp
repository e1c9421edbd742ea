// Control flow, and the instructions by which a warp's lanes exchange values.
#include "lanewise.h"

namespace tcemu {
namespace {

Mask divert(Warp&, const Op&, Mask active) { return active; }  // the scheduler does the rest, by `Op::flow`
Mask nothing(Warp&, const Op&, Mask) { return 0; }
Mask trap(Warp&, const Op&, Mask active) { fail("trap", first_lane(active), "the kernel stopped itself"); }

// The last operand is the member mask. False while some of the members are still on their way here.
bool members_present(Warp& warp, const Op& op, Mask active) {
  const u32* members = warp.row(op.rows.back());
  Mask named = 0;
  for (u32 lane : each(active)) {
    if (!has_lane(members[lane], lane)) fail("divergence", lane, "the member mask %#x lacks this lane", members[lane]);
    named |= members[lane];
  }
  return !(named & warp.live & ~active);
}

enum class Shuffle { Up, Down, Butterfly, Index };

// value, in range <- a, b, clamp and segment mask, members
template <Shuffle mode> Mask shuffle(Warp& warp, const Op& op, Mask active) {
  if (!members_present(warp, op, active)) return active;
  const u32 *values = warp.row(op.rows[2]), *distance = warp.row(op.rows[3]), *control = warp.row(op.rows[4]);
  u32 result[kLanes];
  Mask in_range = 0;
  for (s32 lane = 0; lane < s32{kLanes}; ++lane) {
    const s32 b = distance[lane] & 31, segment = control[lane] >> 8 & 31;
    const s32 bound = (lane & segment) | (control[lane] & 31 & ~segment);
    const s32 source = mode == Shuffle::Up          ? lane - b
                       : mode == Shuffle::Down      ? lane + b
                       : mode == Shuffle::Butterfly ? lane ^ b
                                                    : (lane & segment) | (b & ~segment);
    const bool valid = mode == Shuffle::Up ? source >= bound : source <= bound;
    result[lane] = values[valid ? source : lane];
    in_range |= Mask{valid} << lane;
  }
  set_lanes(warp.row(op.rows[0]), result, active);
  warp.set_predicate(op.rows[1], in_range, active);
  return 0;
}

// The decoder derives vote.all, .any and .uni from this.
Mask ballot(Warp& warp, const Op& op, Mask active) {
  if (!members_present(warp, op, active)) return active;
  const Mask votes = warp.predicate(op.rows[1]) & active;
  for (u32 lane : each(active)) warp.row(op.rows[0])[lane] = votes & warp.row(op.rows[2])[lane];
  return 0;
}

// result <- value, members
template <class T, T (*combine)(T, T)> Mask reduce(Warp& warp, const Op& op, Mask active) {
  if (!members_present(warp, op, active)) return active;
  const u32* values = warp.row(op.rows[1]);
  u32 result[kLanes];
  for (u32 lane : each(active)) {
    result[lane] = values[lane];
    for (u32 other : each(warp.row(op.rows[2])[lane] & active & ~(1u << lane)))
      result[lane] = combine(result[lane], values[other]);
  }
  set_lanes(warp.row(op.rows[0]), result, active);
  return 0;
}

Mask active_mask(Warp& warp, const Op& op, Mask active) {
  for (u32 lane : each(active)) warp.row(op.rows[0])[lane] = active;
  return 0;
}

// leader's lane, is leader <- members
Mask elect(Warp& warp, const Op& op, Mask active) {
  if (!members_present(warp, op, active)) return active;
  Mask leaders = 0;
  for (u32 lane : each(active)) {
    const u32 leader = first_lane(warp.row(op.rows[2])[lane] & active);
    warp.row(op.rows[0])[lane] = leader;
    leaders |= 1u << leader;
  }
  warp.set_predicate(op.rows[1], leaders, active);
  return 0;
}

// A warp that asks for more registers waits until others have given enough back. Options: count.
Mask set_register_budget(Warp& warp, const Op& op, Mask active) {
  Block& block = *warp.block;
  if (!warp.converged(active) || op.options[0] > warp.register_budget + block.spare_registers) return active;
  block.spare_registers += warp.register_budget - op.options[0];
  warp.register_budget = op.options[0];
  return 0;
}

}  // namespace

void add_warp_operations(Operations& table) {
  table["divert"] = divert;
  table["nothing"] = nothing;
  table["trap"] = trap;
  table["shfl.up"] = shuffle<Shuffle::Up>;
  table["shfl.down"] = shuffle<Shuffle::Down>;
  table["shfl.bfly"] = shuffle<Shuffle::Butterfly>;
  table["shfl.idx"] = shuffle<Shuffle::Index>;
  table["ballot"] = ballot;
  table["redux.add.u32"] = table["redux.add.s32"] = reduce<u32, add>;
  table["redux.min.u32"] = reduce<u32, minimum>;
  table["redux.min.s32"] = reduce<s32, minimum>;
  table["redux.max.u32"] = reduce<u32, maximum>;
  table["redux.max.s32"] = reduce<s32, maximum>;
  table["redux.and.b32"] = reduce<u32, bit_and>;
  table["redux.or.b32"] = reduce<u32, bit_or>;
  table["redux.xor.b32"] = reduce<u32, bit_xor>;
  table["activemask"] = active_mask;
  table["elect"] = elect;
  table["setmaxnreg"] = set_register_budget;
}

}  // namespace tcemu
