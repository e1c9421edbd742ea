// ld, st, st.async, atom, ldmatrix and stmatrix.
#include "memory.h"

namespace tcemu {
namespace {

template <class T> using Lane = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T> Access vector_access(Warp& warp, const Op& op, Mask active) {
  const u32 size = u32(op.rows.size() * sizeof(T));
  return access_at(warp, op.addresses[0], active, size, op.semantics.is_strong() ? Order::Strong : Order::Plain);
}

template <class T> Mask load_vector(Warp& warp, const Op& op, Mask active) {
  Piece pieces[kLanes];
  load(warp, op, vector_access<T>(warp, op, active), pieces);
  for (size_t i = 0; i < op.rows.size(); ++i) {
    auto* row = reinterpret_cast<Lane<T>*>(warp.row(op.rows[i]));
    for (u32 lane : each(active)) row[lane] = reinterpret_cast<const T*>(pieces[lane].bytes)[i];
  }
  return 0;
}

template <class T> Mask store_vector(Warp& warp, const Op& op, Mask active) {
  Piece pieces[kLanes];
  for (size_t i = 0; i < op.rows.size(); ++i) {
    const auto* row = reinterpret_cast<const Lane<T>*>(warp.row(op.rows[i]));
    for (u32 lane = 0; lane < kLanes; ++lane) reinterpret_cast<T*>(pieces[lane].bytes)[i] = T(row[lane]);
  }
  store(warp, op, vector_access<T>(warp, op, active), pieces);
  return 0;
}

// The addresses are the target, then its mbarrier.
template <class T> Mask store_async(Warp& warp, const Op& op, Mask active) {
  const u32 size = u32(op.rows.size() * sizeof(T));
  for (u32 lane : each(active)) {
    Piece piece;
    for (size_t i = 0; i < op.rows.size(); ++i)
      reinterpret_cast<T*>(piece.bytes)[i] = reinterpret_cast<const T*>(warp.row(op.rows[i]))[lane];
    const SharedPlace target = shared_place(warp, op.addresses[0], lane, size, size);
    MBarrier& barrier = mbarrier_for_copy(warp, op, shared_place(warp, op.addresses[1], lane, 8, 8), lane);
    if (barrier.block != &target.block)
      fail("bad operand", lane, "st.async's mbarrier must be in the block that it writes");
    Accessor who = warp.accessor(op, lane);
    who.epoch = kInFlight;
    write_shared(target.block, target.offset, piece.bytes, size, who);
    signal_on_landing(warp, op, lane, barrier, target, size);
    warp.release_into(barrier.arriving);
  }
  return 0;
}

template <class T> T sum(T old, T b, T) { return old + b; }
template <class T> T least(T old, T b, T) { return std::min(old, b); }
template <class T> T greatest(T old, T b, T) { return std::max(old, b); }
template <class T> T bits_and(T old, T b, T) { return old & b; }
template <class T> T bits_or(T old, T b, T) { return old | b; }
template <class T> T bits_xor(T old, T b, T) { return old ^ b; }
template <class T> T exchange(T, T b, T) { return b; }
template <class T> T exchange_if_equal(T old, T b, T c) { return old == b ? c : old; }
u32 increment(u32 old, u32 b, u32) { return old >= b ? 0 : old + 1; }
u32 decrement(u32 old, u32 b, u32) { return old == 0 || old > b ? b : old - 1; }

// old <- b, c.
template <class T, T (*update)(T, T, T)> Mask atomic(Warp& warp, const Op& op, Mask active) {
  Block& block = *warp.block;
  const auto value = [&](u32 operand, u32 lane) -> T& {
    return reinterpret_cast<T*>(warp.row(op.rows[operand]))[lane];
  };
  for (u32 lane : each(active)) {
    const Location location = resolve(op.addresses[0].space, address_of(warp, op.addresses[0], lane));
    check_alignment(location.address, sizeof(T), lane);
    T old;
    if (location.space == Space::Global) {
      const auto lock = block.global.lock_for_strong_access();
      std::memcpy(&old, block.global.read(location.address, sizeof(T), warp, op, lane), sizeof old);
      const T updated = update(old, value(1, lane), value(2, lane));
      block.global.write(location.address, reinterpret_cast<const u8*>(&updated), sizeof(T), warp, op, lane);
    } else {
      const auto [owner, offset] = shared_place(warp, op.addresses[0], lane, sizeof(T), sizeof(T));
      note_access(owner, warp, op, lane);
      std::memcpy(&old, read_shared(owner, offset, sizeof(T), warp.accessor(op, lane)), sizeof old);
      // A loop around atom.cas starts from a plain read, and a stale value costs it only one more iteration.
      if (owner.races && !op.semantics.compares) owner.races->atomic_update(offset, sizeof(T), warp.accessor(op, lane));
      const T updated = update(old, value(1, lane), value(2, lane));
      std::memcpy(owner.shared.data() + offset, &updated, sizeof updated);
    }
    value(0, lane) = old;
  }
  return 0;
}

template <class T, class Signed> void add_atomics(Operations& table, const std::string& bits) {
  table["atom.add.u" + bits] = table["atom.add.s" + bits] = atomic<T, sum<T>>;
  table["atom.min.u" + bits] = atomic<T, least<T>>;
  table["atom.max.u" + bits] = atomic<T, greatest<T>>;
  table["atom.min.s" + bits] = atomic<Signed, least<Signed>>;
  table["atom.max.s" + bits] = atomic<Signed, greatest<Signed>>;
  table["atom.and.b" + bits] = atomic<T, bits_and<T>>;
  table["atom.or.b" + bits] = atomic<T, bits_or<T>>;
  table["atom.xor.b" + bits] = atomic<T, bits_xor<T>>;
  table["atom.exch.b" + bits] = atomic<T, exchange<T>>;
  table["atom.cas.b" + bits] = atomic<T, exchange_if_equal<T>>;
}

// A register, read across its lanes, is an 8×8 matrix of 16-bit values with its rows one after another.
void copy_matrix(void* to, const void* from, bool transposed) {
  if (!transposed) return void(std::memcpy(to, from, sizeof(Row)));
  for (u32 row = 0; row < 8; ++row)
    for (u32 column = 0; column < 8; ++column)
      static_cast<u16*>(to)[row * 8 + column] = static_cast<const u16*>(from)[column * 8 + row];
}

// Each eight lanes give the addresses of one matrix's rows. Options: transposed.
Access matrix_rows(Warp& warp, const Op& op) {
  warp.order_lanes();
  Access rows = access_at(warp, op.addresses[0], kAllLanes >> (kLanes - 8 * op.rows.size()), 16, Order::Collective);
  if (rows.space == Space::Generic)
    for (u32 lane : each(rows.lanes)) shared_offset(warp, op.addresses[0], lane, 16, 16);
  return rows;
}

Mask load_matrices(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  Piece pieces[kLanes];
  load(warp, op, matrix_rows(warp, op), pieces);
  for (size_t i = 0; i < op.rows.size(); ++i) copy_matrix(warp.row(op.rows[i]), pieces + 8 * i, op.options[0]);
  return 0;
}

Mask store_matrices(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  Piece pieces[kLanes];
  for (size_t i = 0; i < op.rows.size(); ++i) copy_matrix(pieces + 8 * i, warp.row(op.rows[i]), op.options[0]);
  store(warp, op, matrix_rows(warp, op), pieces);
  return 0;
}

}  // namespace

void add_memory_operations(Operations& table) {
  table["ld.8"] = load_vector<u8>;
  table["ld.16"] = load_vector<u16>;
  table["ld.32"] = load_vector<u32>;
  table["ld.64"] = load_vector<u64>;
  table["st.8"] = store_vector<u8>;
  table["st.16"] = store_vector<u16>;
  table["st.32"] = store_vector<u32>;
  table["st.64"] = store_vector<u64>;
  table["st.async.32"] = store_async<u32>;
  table["st.async.64"] = store_async<u64>;
  add_atomics<u32, s32>(table, "32");
  add_atomics<u64, s64>(table, "64");
  table["atom.add.f32"] = atomic<float, sum<float>>;
  table["atom.add.f64"] = atomic<double, sum<double>>;
  table["atom.inc.u32"] = atomic<u32, increment>;
  table["atom.dec.u32"] = atomic<u32, decrement>;
  table["ldmatrix"] = load_matrices;
  table["stmatrix"] = store_matrices;
}

}  // namespace tcemu
