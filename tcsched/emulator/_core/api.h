/* The C interface of the emulator's core. Python (through ctypes) and the mock driver both call it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { TCEMU_OK = 0, TCEMU_FAULT = 1, TCEMU_BAD_LAUNCH = 2 };
enum { TCEMU_TENSOR_MAP_BYTES = 128 };

typedef struct tcemu_program tcemu_program;
/* Remembers what its launches touched, for as long as a programmatic launch could overlap them. Until its next launch
 * that is not programmatic, their allocations' `written` words must stay. */
typedef struct tcemu_stream tcemu_stream;

/* Global memory that a kernel may touch: `size` bytes at device address `address`, stored at `host`. */
typedef struct {
  uint64_t address;
  uint64_t size;
  void* host;
  uint64_t* written; /* NULL, or zeroed words that receive one bit for each byte written */
  uint64_t read_only;
} tcemu_allocation;

/* What one instruction did, summed over every warp that ran it. */
typedef struct {
  uint64_t executed, macs, shared_wavefronts, bank_conflicts, global_sectors, global_bytes;
} tcemu_counts;

typedef struct {
  uint32_t grid[3], block[3];
  uint32_t cluster[3];       /* in blocks; zeros for the kernel's .reqnctapercluster, or else one block */
  uint32_t programmatic;     /* it may start before the stream's last launch ends */
  tcemu_stream* stream;      /* or NULL */
  uint64_t shared_bytes;     /* dynamic shared memory */
  uint64_t max_shared_bytes; /* the GPU's limit for one block, static and dynamic together */
  const void* params;        /* laid out as tcemu_param says */
  uint64_t param_bytes;
  const tcemu_allocation* allocations;
  uint64_t allocation_count;
  const uint64_t* blocks; /* linear indices (x fastest) of the blocks whose clusters run, or NULL for all */
  uint64_t block_count;
  uint64_t max_steps;   /* warp instructions in one block that count as an endless loop; 0 for the default */
  uint32_t checks;      /* 0 skips the search for races; bounds, alignment and deadlock are always checked */
  uint32_t threads;     /* 0 for every core that this process may use */
  tcemu_counts* counts; /* NULL, or one zeroed entry for each decoded instruction */
  const uint32_t* stop; /* NULL, or a word that another thread sets to end the launch early, as a fault */
  uint64_t* blocks_run; /* NULL, or where to put how many blocks those clusters have */
  uint64_t* touched_bytes; /* NULL, or where to put the bytes of the distinct 32-byte sectors that it reads or writes */
} tcemu_launch_args;

/* What a kernel's directives demand of its launches. Each is 0 where the PTX does not say. */
typedef struct {
  uint32_t max_threads, required_block[3], max_registers;
  uint32_t required_cluster[3], max_cluster_size, explicit_cluster;
} tcemu_directives;

/* Loads one decoded kernel. Returns NULL, with the reason in `message`, if the blob is not one. */
tcemu_program* tcemu_load(const void* blob, size_t size, char* message, size_t message_size);
void tcemu_unload(tcemu_program* program);

uint64_t tcemu_static_shared_bytes(const tcemu_program* program);
uint64_t tcemu_param_bytes(const tcemu_program* program);
/* Gives the offset and size of parameter `index` and returns 1, or returns 0 past the last one. */
int tcemu_param(const tcemu_program* program, uint64_t index, uint64_t* offset, uint64_t* size);

const tcemu_directives* tcemu_directives_of(const tcemu_program* program);
/* Returns NULL, or the rule that a launch of this kernel with this `grid` and `cluster` would break. */
const char* tcemu_broken_cluster_rule(const tcemu_program* program, const uint32_t* grid, const uint32_t* cluster);

tcemu_stream* tcemu_create_stream(void);
void tcemu_destroy_stream(tcemu_stream* stream);

/* Runs a kernel to its end. Anything but TCEMU_OK comes with a text in `message`. */
int tcemu_launch(const tcemu_program* program, const tcemu_launch_args* args, char* message, size_t message_size);
/* The decoded instructions that warps have run in this process, over all launches. */
uint64_t tcemu_steps(void);

/* cuTensorMapEncodeTiled, with its arguments, enum values and documented rules. Returns NULL, or the broken rule. */
const char* tcemu_encode_tensor_map(void* map, uint32_t data_type, uint32_t rank, uint64_t address,
                                    const uint64_t* dims, const uint64_t* strides, const uint32_t* box,
                                    const uint32_t* element_strides, uint32_t interleave, uint32_t swizzle,
                                    uint32_t l2_promotion, uint32_t oob_fill);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
