// Reads the blob that _ptx/program.py writes: little-endian 64-bit words, with counts before lists and strings.
#include "program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace tcemu {
namespace {

constexpr u64 kMagic = 0x02'00'00'55'4D'45'43'54;  // "TCEMU", then the version

class Reader {
 public:
  Reader(const void* data, size_t size) : next_(static_cast<const char*>(data)), left_(size) {}

  u64 word() {
    u64 value;
    std::memcpy(&value, take(8), 8);
    return value;
  }
  u32 small() { return static_cast<u32>(word()); }
  bool flag() { return word() != 0; }

  std::string text() {
    const u64 size = word();
    std::string value(take(size), size);
    take(-size % 8);
    return value;
  }

  template <class ReadOne> auto list(ReadOne read_one) {
    std::vector<decltype(read_one())> items;
    for (u64 count = word(); count > 0; --count) items.push_back(read_one());
    return items;
  }

 private:
  const char* take(u64 size) {
    if (size > left_) throw std::runtime_error("the decoded program is cut off");
    left_ -= size;
    next_ += size;
    return next_ - size;
  }

  const char* next_;
  size_t left_;
};

struct Operation {
  Handler run;
  bool reads_memory;  // ld or atom
};

Address read_address(Reader& in) {
  Address address{static_cast<Space>(in.word()), in.small(), in.flag(), in.word(), false};
  address.any_block = address.space == Space::Generic || address.space == Space::SharedCluster;
  if (address.space == Space::SharedCluster) address.space = Space::Shared;
  return address;
}

// The scope is in the two lowest bits, and the flags follow.
Semantics read_semantics(Reader& in) {
  const u64 bits = in.word();
  const auto flag = [&](u32 index) { return (bits >> (2 + index) & 1) != 0; };
  return {static_cast<Scope>(bits & 3), flag(0), flag(1), flag(2), flag(3), flag(4), flag(5)};
}

Op read_op(Reader& in, const std::vector<Operation>& operations, Program& program) {
  Op op{};
  const Operation& operation = operations.at(in.word());
  op.run = operation.run;
  op.semantics = read_semantics(in);
  op.line = in.small();
  op.guard = in.small();
  op.guard_flip = in.flag() ? kAllLanes : 0;
  op.flow = static_cast<Flow>(in.word());
  op.rounding = static_cast<Rounding>(in.word());
  op.outputs = in.small();
  op.copies = in.flag();
  op.rows = in.list([&] { return in.small(); });
  op.addresses = in.list([&] { return read_address(in); });
  op.options = in.list([&] { return in.small(); });
  if (operation.reads_memory && op.semantics.is_strong())
    program.has_strong_global_reads |= op.addresses.at(0).space <= Space::Global;
  if (op.rounding != Rounding::Nearest) {
    op.rounded = op.run;
    op.run = run_with_rounding;
  }
  return op;
}

// Flags the instructions that could touch a register while a wgmma owns it, so that the rest pay for no check.
void flag_neighbours_of_wgmma(Program& program) {
  const Handler wgmma = operations().at("wgmma");
  std::vector<bool> watched(program.rows);
  const auto is_watched = [&](u32 row) { return watched.at(row); };
  bool grew = false;
  const auto watch = [&](const Op& op, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      grew |= !watched.at(op.rows[i]);
      watched[op.rows[i]] = true;
    }
  };
  for (const Op& op : program.ops)
    if (op.run == wgmma) watch(op, op.outputs + op.options[0]);
  program.has_wgmma = grew;
  while (grew) {
    grew = false;
    for (Op& op : program.ops) {
      op.near_wgmma = op.run != wgmma && std::any_of(op.rows.begin(), op.rows.end(), is_watched);
      if (op.near_wgmma && op.copies) watch(op, op.outputs);
    }
  }
}

}  // namespace

const Operations& operations() {
  static const Operations table = [] {
    Operations all;
    for (auto add : {add_integer_operations, add_float_operations, add_conversions, add_warp_operations,
                     add_barrier_operations, add_memory_operations, add_async_copies, add_mbarrier_operations,
                     add_bulk_copies, add_mma_operations, add_wgmma_operations, add_tensor_memory_operations,
                     add_tcgen05_mma_operations, add_cluster_barrier_operations, add_grid_dependency_operations})
      add(all);
    return all;
  }();
  return table;
}

Program read_program(const void* blob, size_t size) {
  Reader in(blob, size);
  if (in.word() != kMagic) throw std::runtime_error("not a decoded program of this version; install tcsched again");
  Program program;
  program.name = in.text();
  for (u32* field :
       {&program.rows, &program.static_shared_bytes, &program.dynamic_shared_start, &program.local_bytes,
        &program.param_bytes, &program.max_threads, &program.required_block[0], &program.required_block[1],
        &program.required_block[2], &program.max_registers, &program.required_cluster[0], &program.required_cluster[1],
        &program.required_cluster[2], &program.max_cluster_size, &program.explicit_cluster, &program.cta_group})
    *field = in.small();
  program.params = in.list([&] { return Param{in.word(), in.word()}; });
  program.constants = in.list([&] { return Constant{in.small(), in.flag(), in.word()}; });
  program.specials = in.list([&] { return SpecialRegister{in.small(), in.text()}; });
  program.param_registers = in.list([&] { return ParamRegister{in.small(), in.word(), in.word()}; });
  program.module_data = in.text();
  const std::vector<Operation> used = in.list([&] {
    const std::string name = in.text();
    const auto found = operations().find(name);
    if (found == operations().end()) throw std::runtime_error("the core has no operation " + name);
    program.has_bulk_stores |= name == "bulk.store" || name == "tensor.store";
    program.has_tcgen05 |= name.rfind("tcgen05.", 0) == 0;
    program.has_tcgen05_fences |= name.rfind("tcgen05.fence", 0) == 0;
    program.launches_dependents |= name == "griddepcontrol.launch_dependents";
    return Operation{found->second, name.rfind("ld.", 0) == 0 || name.rfind("atom.", 0) == 0};
  });
  program.ops = in.list([&] { return read_op(in, used, program); });
  flag_neighbours_of_wgmma(program);
  if (program.has_wgmma && program.has_tcgen05) throw std::runtime_error("no GPU has both wgmma and tcgen05");
  return program;
}

}  // namespace tcemu
