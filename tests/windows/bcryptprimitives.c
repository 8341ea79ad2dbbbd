/* Rust's standard library, and so tokenizers, needs this function of Windows 10, which Wine 8 lacks. */

#include <windows.h>

BOOLEAN NTAPI SystemFunction036(PVOID buffer, ULONG nbytes); /* RtlGenRandom */

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T nbytes) {
    return SystemFunction036(buffer, (ULONG)nbytes);
}
