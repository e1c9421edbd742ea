// A decoded kernel, and the table of operations that its instructions name.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "api.h"

namespace tcemu {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

using Mask = u32;  // one bit for each lane of a warp
constexpr u32 kLanes = 32;
constexpr Mask kAllLanes = ~Mask{0};

struct Warp;
struct Op;

// Runs an instruction on the active lanes, and returns those that do not go on to the next one.
using Handler = Mask (*)(Warp&, const Op&, Mask active);

// The decoder (_ptx/program.py) numbers these alike.
enum class Space : u32 { Generic, Global, Shared, Local, Param, SharedCluster };
enum class Scope : u8 { Weak, Block, Cluster, Gpu };  // the threads with which an access may coincide, and not race
enum class Rounding : u32 { Nearest, Zero, Down, Up };
enum class Flow : u32 { Wait, Jump, Exit };  // what becomes of the lanes that a handler returns

// Where each space lies among generic addresses. No host pointer is this high.
constexpr u32 kWindowShift = 60;
constexpr u64 kModuleData = u64{0xF} << 56;
constexpr u32 kSharedStart = 1024;  // the hardware reserves the bytes before
// As on a GPU, a shared address holds its block's rank in the cluster from this bit on.
constexpr u32 kRankShift = 24;
constexpr u32 kMaxClusterSize = 16;

struct Address {
  Space space;  // never SharedCluster, which becomes Shared with `any_block`
  u32 row;
  bool wide;
  u64 offset;
  bool any_block;  // it may point into the shared memory of another block of the cluster
};

// An instruction's part in the memory consistency model.
struct Semantics {
  Scope scope;
  bool acquires, releases;
  bool atomic, compares;  // atom or red; atom.cas
  bool non_coherent;      // ld.global.nc
  bool in_bulk_group;     // a TMA store

  bool is_strong() const { return scope != Scope::Weak; }
};

struct Op {
  Handler run;
  Handler rounded;  // what `run` wraps when the rounding is not to nearest
  u32 guard;        // row of the guarding predicate
  Mask guard_flip;
  u32 line;
  Flow flow;
  Rounding rounding;
  Semantics semantics;
  u32 outputs;            // how many of `rows` are written
  bool copies;            // only moves values between registers
  bool near_wgmma;        // names a register that some wgmma uses
  std::vector<u32> rows;  // outputs, then inputs
  std::vector<Address> addresses;
  std::vector<u32> options;  // their meaning is the operation's own
};

struct Constant {
  u32 row;
  bool wide;
  u64 value;
};
struct SpecialRegister {
  u32 row;
  std::string name;
};
struct ParamRegister {
  u32 row;
  u64 offset, size;
};
struct Param {
  u64 offset, size;
};

struct Program : tcemu_directives {
  std::string name;
  u32 rows, static_shared_bytes, dynamic_shared_start, local_bytes, param_bytes;
  u32 cta_group;  // of its tcgen05 instructions, or 0
  std::vector<Param> params;
  std::vector<Constant> constants;
  std::vector<SpecialRegister> specials;
  std::vector<ParamRegister> param_registers;
  std::string module_data;
  std::vector<Op> ops;
  bool has_wgmma = false, has_bulk_stores = false, has_tcgen05 = false, has_tcgen05_fences = false;
  bool has_strong_global_reads = false, launches_dependents = false;
};

// Throws std::runtime_error if the blob is cut off or comes from another version.
Program read_program(const void* blob, size_t size);

using Operations = std::unordered_map<std::string, Handler>;
const Operations& operations();

void add_integer_operations(Operations&);
void add_float_operations(Operations&);
void add_conversions(Operations&);
void add_warp_operations(Operations&);
void add_barrier_operations(Operations&);
void add_cluster_barrier_operations(Operations&);
void add_grid_dependency_operations(Operations&);
void add_memory_operations(Operations&);
void add_async_copies(Operations&);
void add_mbarrier_operations(Operations&);
void add_bulk_copies(Operations&);
void add_mma_operations(Operations&);
void add_wgmma_operations(Operations&);
void add_tensor_memory_operations(Operations&);
void add_tcgen05_mma_operations(Operations&);

Mask run_with_rounding(Warp&, const Op&, Mask active);

}  // namespace tcemu
