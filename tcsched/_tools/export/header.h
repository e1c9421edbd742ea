/* Written by tcsched export ($version, format $format) for $gpu ($arch) and $driver.
 *
 * Each function enqueues one kernel on `stream` (a CUstream or cudaStream_t; NULL is the default stream) in the calling
 * thread's CUDA context, and does not wait for it. Threads may call them at once. Tensors are in device memory,
 * contiguous, row-major and aligned to $alignment bytes. `workspace` holds at least <function>_workspace_bytes, need not
 * be cleared, and may be NULL if that is 0. Neither it nor `out` may overlap another tensor. With run-time extents that
 * size does for every call, and <function>_workspace_bytes_at gives what one call needs. A workspace that
 * grows with the rows, as a norm's may, has only the function.
 *
 * A function returns 0, one of the negative statuses below, or the driver's CUresult.
 */
#ifndef ${name}_H_
#define ${name}_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TCSCHED_STATUSES_
#define TCSCHED_STATUSES_
enum {
  TCSCHED_OK = 0,
  TCSCHED_BAD_ADDRESS = -1, /* a pointer is NULL or misaligned */
  TCSCHED_BAD_EXTENT = -2,  /* a run-time extent is out of range */
  TCSCHED_OVERLAP = -3,     /* the output or the workspace overlaps another tensor */
  TCSCHED_NO_DRIVER = -4,   /* there is no driver, or it is too old */
  TCSCHED_WRONG_GPU = -5    /* the kernel was built for another arch */
};
#endif

/* Describes any status that these functions return. */
const char* ${name}_status_text(int status);

$declarations
#ifdef __cplusplus
}
#endif
#endif
