// A stand-in for libcuda that runs nothing, and keeps the last launch for a test to read.
#include <stdint.h>
#include <string.h>

int parameter_count;
uint32_t parameters[128];  // the low half of each
uint32_t programs;
void *function;

int cuLaunchKernelEx(uint32_t *grid, void *launched, void **values, void **extra) {
  programs = grid[0];
  function = launched;
  for (int i = 0; i < parameter_count; ++i) memcpy(&parameters[i], values[i], 4);
  return 0;
}

static char handles[4096];
static int used;

#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
#define SUCCEEDS(name) int name(void) { return 0; }

int cuPointerGetAttribute(uint64_t *result, int which, uint64_t pointer) {
  *result = pointer;
  return 0;
}

GIVES(cuModuleLoadData, void *, &handles[used++])
GIVES(cuModuleGetFunction, void *, &handles[used++])
GIVES(cuCtxGetCurrent, void *, handles)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuCtxGetLimit, size_t, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 232448)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuFuncGetAttribute, int, 1024)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
