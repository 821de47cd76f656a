// The launch layer's other form: kernels that nvcc built in, and the driver's calls made through the runtime.
#include <cuda_runtime.h>

#include <map>
#include <string>

#include "cuda/host/driver.hpp"
#include "cuda/kernels/all.cu"

namespace lazygraph::cuda {
namespace {

void* on_device(unsigned long long address) { return reinterpret_cast<void*>(address); }

// Also loads the kernel, and so fails on a GPU that it was not built for.
int find_kernel(CUfunc_st** function, CUmod_st*, const char* name) {
#define LG_ENTRY(name, Parameter) {#name, reinterpret_cast<void*>(name)},
    static const std::map<std::string, void*> kernels{LG_KERNELS(LG_ENTRY)};
    cudaFuncAttributes unused;
    *function = static_cast<CUfunc_st*>(kernels.at(name));
    return cudaFuncGetAttributes(&unused, static_cast<const void*>(*function));
}

}  // namespace

// The runtime knows devices and not contexts, so a context is the device's number here.
Driver Driver::prebuilt() {
    Driver calls;
    calls.cuGetErrorString = [](int error, const char** words) {
        return *words = cudaGetErrorString(cudaError_t(error)), 0;
    };
    calls.cuDeviceGet = [](int* device, int ordinal) { return *device = ordinal, 0; };
    calls.cuDevicePrimaryCtxRetain = [](CUctx_st** context, int device) {
        return *context = reinterpret_cast<CUctx_st*>(intptr_t(device)), 0;
    };
    calls.cuCtxPushCurrent_v2 = [](CUctx_st* context) -> int {
        return cudaSetDevice(int(intptr_t(context)));
    };
    calls.cuCtxPopCurrent_v2 = [](CUctx_st**) { return 0; };
    calls.cuModuleLoadData = [](CUmod_st** module, const void*) { return *module = nullptr, 0; };
    calls.cuModuleGetFunction = find_kernel;
    calls.cuMemHostAlloc = [](void** memory, size_t bytes, unsigned flags) -> int {
        return cudaHostAlloc(memory, bytes, flags);
    };
    calls.cuMemsetD8Async = [](unsigned long long target, unsigned char value, size_t bytes,
                               CUstream_st* stream) -> int {
        return cudaMemsetAsync(on_device(target), value, bytes, stream);
    };
    calls.cuMemcpyHtoDAsync_v2 = [](unsigned long long target, const void* source, size_t bytes,
                                    CUstream_st* stream) -> int {
        return cudaMemcpyAsync(on_device(target), source, bytes, cudaMemcpyHostToDevice, stream);
    };
    calls.cuMemcpyDtoHAsync_v2 = [](void* target, unsigned long long source, size_t bytes,
                                    CUstream_st* stream) -> int {
        return cudaMemcpyAsync(target, on_device(source), bytes, cudaMemcpyDeviceToHost, stream);
    };
    calls.cuStreamSynchronize = [](CUstream_st* stream) -> int { return cudaStreamSynchronize(stream); };
    calls.cuStreamIsCapturing = [](CUstream_st* stream, int* status) -> int {
        cudaStreamCaptureStatus found{};
        const cudaError_t error = cudaStreamIsCapturing(stream, &found);
        return *status = found, error;
    };
    calls.cuLaunchKernel = [](CUfunc_st* kernel, unsigned x, unsigned y, unsigned z, unsigned threads,
                              unsigned, unsigned, unsigned shared, CUstream_st* stream, void** parameters,
                              void**) -> int {
        return cudaLaunchKernel(static_cast<const void*>(kernel), dim3(x, y, z), dim3(threads), parameters,
                                shared, stream);
    };
    return calls;
}

}  // namespace lazygraph::cuda
