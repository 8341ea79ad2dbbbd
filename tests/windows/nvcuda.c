/* A stand-in for NVIDIA's driver on Windows. Its functions have the driver's signatures, and note what they get. */

#include <stdint.h>
#include <string.h>

#define API __declspec(dllexport) int __stdcall
#define WORD(value) (uint64_t)(value)
#define NOTE(...) note(__func__, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}))

enum { INVALID_VALUE = 1, INVALID_HANDLE = 400, NOT_READY = 600 };

__declspec(dllexport) struct { const char *name; uint64_t count, arguments[11]; } calls[64];
__declspec(dllexport) uint64_t num_calls;

static int note(const char *name, const uint64_t *arguments, size_t nbytes) {
    calls[num_calls].name = name;
    calls[num_calls].count = nbytes / sizeof *arguments;
    memcpy(calls[num_calls++].arguments, arguments, nbytes);
    return 0;
}

/* Handles need more than 32 bits, which is all that a `long` has on Windows. */
API cuCtxGetCurrent(void **context) { *context = (void *)0xC0000000C0; return 0; }
API cuEventCreate(void **event, unsigned flags) { *event = (void *)0xE0000000E0; return NOTE(flags); }
API cuDriverGetVersion(int *version) { *version = 13000; return 0; }

API cuGetErrorName(int error, const char **name) {
    *name = error == INVALID_HANDLE ? "CUDA_ERROR_INVALID_HANDLE" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

API cuCtxSetCurrent(void *context) { return NOTE(WORD(context)); }
API cuEventDestroy_v2(void *event) { return NOTE(WORD(event)); }
API cuEventRecord(void *event, void *stream) { return NOTE(WORD(event), WORD(stream)); }
API cuStreamQuery(void *stream) { return stream ? NOTE(WORD(stream)) : INVALID_HANDLE; }
API cuStreamWaitEvent(void *stream, void *event, unsigned flags) { return NOTE(WORD(stream), WORD(event), flags); }

API cuEventQuery(void *event) {
    static int num_polls;
    return ++num_polls % 3 ? NOT_READY : NOTE(WORD(event));
}

API cuMemcpyHtoDAsync_v2(unsigned long long target, const void *source, size_t nbytes, void *stream) {
    return NOTE(target, WORD(source), nbytes, WORD(stream));
}

API cuMemcpyDtoHAsync_v2(void *target, unsigned long long source, size_t nbytes, void *stream) {
    return NOTE(WORD(target), source, nbytes, WORD(stream));
}

API cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_nbytes, void *stream, void **parameters,
                   void **extra) {
    return NOTE(WORD(function), grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_nbytes, WORD(stream),
                WORD(parameters), WORD(extra));
}
