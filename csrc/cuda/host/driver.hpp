// The calls of CUDA's driver that lazygraph makes. They are found at run time, so building needs no toolkit.
//
// tests/emulation/driver.cpp holds the names and types to those in cuda.h.
#pragma once

#include <stddef.h>

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

// Without its _v2, a name would find the call of CUDA 3.
#define LG_DRIVER_CALLS(X)                                                                              \
    X(cuInit, unsigned)                                                                                 \
    X(cuGetErrorString, int, const char**)                                                              \
    X(cuDeviceGet, int*, int)                                                                           \
    X(cuDevicePrimaryCtxRetain, CUctx_st**, int)                                                        \
    X(cuCtxPushCurrent_v2, CUctx_st*)                                                                   \
    X(cuCtxPopCurrent_v2, CUctx_st**)                                                                   \
    X(cuModuleLoadData, CUmod_st**, const void*)                                                        \
    X(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                                         \
    X(cuMemHostAlloc, void**, size_t, unsigned)                                                         \
    X(cuMemsetD8Async, unsigned long long, unsigned char, size_t, CUstream_st*)                         \
    X(cuMemcpyHtoDAsync_v2, unsigned long long, const void*, size_t, CUstream_st*)                      \
    X(cuMemcpyDtoHAsync_v2, void*, unsigned long long, size_t, CUstream_st*)                            \
    X(cuStreamSynchronize, CUstream_st*)                                                                \
    X(cuStreamIsCapturing, CUstream_st*, int*)                                                          \
    X(cuThreadExchangeStreamCaptureMode, int*)                                                          \
    X(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      CUstream_st*, void**, void**)

namespace lazygraph::cuda {

// Each call returns a CUresult.
struct Driver {
    // Throws if the library, or one of its calls, is missing.
    static Driver open(const char* library);

    void check(int result) const;

#define LG_MEMBER(name, ...) int (*name)(__VA_ARGS__) = nullptr;
    LG_DRIVER_CALLS(LG_MEMBER)
#undef LG_MEMBER
};

}  // namespace lazygraph::cuda
