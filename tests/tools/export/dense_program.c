/* A user's program: it links one exported kernel and checks it against plain loops. It needs no CUDA header. */
#include <stdio.h>

#include "tcsched.h"

enum { M = 40, N = 24, K = 64 };
typedef unsigned long long Address;

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuMemAlloc_v2(Address* address, size_t size);
int cuMemcpyHtoD_v2(Address target, const void* source, size_t size);
int cuMemcpyDtoH_v2(void* target, Address source, size_t size);

int main(void) {
  static int8_t x[M][K], w[N][K];
  static int32_t out[M][N];
  for (int i = 0; i < M * K; ++i) x[i / K][i % K] = (int8_t)(i * 37 % 256 - 128);
  for (int i = 0; i < N * K; ++i) w[i / K][i % K] = (int8_t)(i * 91 % 251 - 125);

  void* context;
  Address at[4];
  size_t sizes[4] = {sizeof x, sizeof w, sizeof out, tcsched_dense_m40_n24_k64_dtype_int8_workspace_bytes + 1};
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 2;
  for (int i = 0; i < 4; ++i) {
    if (cuMemAlloc_v2(&at[i], sizes[i])) return 2;
  }
  if (cuMemcpyHtoD_v2(at[0], x, sizeof x) || cuMemcpyHtoD_v2(at[1], w, sizeof w)) return 2;

  int status = tcsched_dense_m40_n24_k64_dtype_int8((void*)at[0], (void*)at[1], (void*)at[2], (void*)at[3], NULL);
  if (status != TCSCHED_OK) {
    puts(tcsched_status_text(status));
    return 1;
  }

  if (cuMemcpyDtoH_v2(out, at[2], sizeof out)) return 2;
  int right = 0;
  for (int i = 0; i < M * N; ++i) {
    int32_t sum = 0;
    for (int k = 0; k < K; ++k) sum += x[i / N][k] * w[i % N][k];
    right += out[i / N][i % N] == sum;
  }
  printf("%d of %d right\n", right, M * N);
  return right != M * N;
}
