// Stands in for CUDA's driver, with the host's memory as the device's and the shipped kernels on fibers.
//
// It defines the calls that cuda.h declares, and refuses what the real driver refuses. Each thread has one
// stream, on which work runs at once unless it is being captured.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <atomic>
#include <map>
#include <string>
#include <type_traits>
#include <utility>

#include "cuda/host/driver.hpp"
#include "threads.hpp"
// After the stand-ins for CUDA's language.
#include "cuda/kernels/all.cu"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace lazygraph::cuda;
using lazygraph::Reduction;

// The package's own declarations are those of cuda.h, with an int for each enum.
template <class T> using Plain = std::conditional_t<std::is_enum_v<T>, int, T>;
template <class T>
using Declared = std::conditional_t<std::is_pointer_v<T>, Plain<std::remove_pointer_t<T>>*, Plain<T>>;
template <class... Parameters>
auto as_declared(CUresult (*)(Parameters...)) -> int (*)(Declared<Parameters>...);

// cuda.h renames a call that has a newer version, so an outdated name differs from its expansion.
#define EXPANDED(name) #name
#define CHECK(name, ...)                                                                       \
    static_assert(std::is_same_v<decltype(as_declared(name)), decltype(Driver::name)>, #name); \
    static_assert(std::string_view(#name) == EXPANDED(name));
LG_DRIVER_CALLS(CHECK)

struct CUctx_st {};

struct CUfunc_st {
    std::function<std::function<void()>(const void*)> bind;  // copies the parameter, as a launch does
    std::string name{};
};

struct CUmod_st {
    std::map<std::string, CUfunc_st> kernels;
};

namespace {

template <class Parameter> CUfunc_st function_of(void (*kernel)(Parameter)) {
    return {[=](const void* given) {
        return std::function<void()>(
            [=, parameter = *static_cast<const Parameter*>(given)] { kernel(parameter); });
    }};
}

// Kernels as a bad compiler or a strange GPU might run them.
const std::map<std::string, CUfunc_st> kWrongKernels = {
    {"select_nearest", function_of<Search>([](Search search) { ++search.rule.k, select_nearest(search); })},
    {"count_edges",
     function_of<Search>([](Search search) { search.rule.pair_cutoffs = nullptr, count_edges(search); })},
    {"write_edges", function_of<Search>([](Search search) {
         write_edges(search);
         if (thread_number() == 0) static_cast<float*>(search.outputs.vectors)[1] += 1e-3f;
     })},
    {"find_faces", function_of<Search>([](Search search) { search.rule.min_area = 1, find_faces(search); })},
    {"link_edges", function_of<Search>([](Search search) {
         search.rule.exclude = lazygraph::Exclude::nothing, link_edges(search);
     })},
    {"pad_graph", function_of<Search>([](Search search) { search.rule.cutoff = 1, pad_graph(search); })},
    {"find_classes",
     function_of<Reduction>([](Reduction batch) { batch.tolerance = 0, find_classes(batch); })},
};

std::atomic<bool> is_initialized;
CUctx_st primary_context;

std::atomic<int> captures;  // in all threads
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local CUstreamCaptureStatus capture_status = CU_STREAM_CAPTURE_STATUS_NONE;
thread_local std::vector<std::function<void()>> captured;
thread_local std::string log_of_calls;

CUresult in_context() {
    if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
    return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult enqueue(const std::string& name, std::function<void()> work) {
    if (const CUresult result = in_context()) return result;
    if (capture_status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    log_of_calls += name + " ";
    capture_status ? captured.push_back(std::move(work)) : work();
    return CUDA_SUCCESS;
}

// For a call that a graph cannot hold. By default a capture forbids those in every thread.
CUresult outside_capture(const char* name) {
    if (const CUresult result = in_context()) return result;
    log_of_calls += std::string(name) + " ";
    if (capture_status) capture_status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    const bool is_forbidden =
        capture_status || (captures > 0 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    return is_forbidden ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

// One call clears several arrays, and the poisoned gaps between them.
__attribute__((no_sanitize_address)) void set_bytes(CUdeviceptr target, unsigned char value, size_t bytes) {
    for (size_t at = 0; at < bytes; ++at) reinterpret_cast<volatile unsigned char*>(target)[at] = value;
}

}  // namespace

CUresult cuInit(unsigned) { return is_initialized = true, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** words) {
    thread_local std::string text;
    *words = (text = "emulated error " + std::to_string(error)).c_str();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
    return (*device = ordinal) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    return *context = &primary_context, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    if (context != &primary_context) return CUDA_ERROR_INVALID_CONTEXT;
    return contexts.push_back(context), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    if (const CUresult result = in_context()) return result;
    return *context = contexts.back(), contexts.pop_back(), CUDA_SUCCESS;
}

// After the four bytes that start every cubin may come the name of a kernel that is to be wrong.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    if (const CUresult result = in_context()) return result;
    const std::string text(static_cast<const char*>(image));
    if (text.rfind("\177ELF", 0) != 0) return CUDA_ERROR_INVALID_IMAGE;
#define ENTRY(name, Parameter) {#name, function_of<Parameter>(name)},
    *module = new CUmod_st{{LG_KERNELS(ENTRY)}};
    for (const auto& [name, wrong] : kWrongKernels)
        if (text.substr(4) == name) (*module)->kernels[name] = wrong;
    for (auto& [name, kernel] : (*module)->kernels) kernel.name = name;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    if (const CUresult result = in_context()) return result;
    if (!module->kernels.count(name)) return CUDA_ERROR_NOT_FOUND;
    return *function = &module->kernels[name], CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
    if (const CUresult result = outside_capture("pin")) return result;
    return (*memory = malloc(bytes)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream) {
    return enqueue("memset", [=] { set_bytes(target, value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream) {
    return enqueue("upload", [=] { memcpy(reinterpret_cast<void*>(target), source, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream) {
    return enqueue("download", [=] { memcpy(target, reinterpret_cast<void*>(source), bytes); });
}

CUresult cuStreamSynchronize(CUstream) { return outside_capture("wait"); }

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
    return *status = capture_status, in_context();
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream, void** parameters, void**) {
    if (x == 0 || x > INT32_MAX || y == 0 || y > 65535 || z != 1 || threads > 1024)
        return CUDA_ERROR_INVALID_VALUE;
    return enqueue(function->name,
                   [=, kernel = function->bind(parameters[0])] { run_grid({x, y}, threads, kernel); });
}

// The real driver still has the first versions of these, which fail in a context made by the second.
#define OUTDATED(name)                                \
    EXPORT CUresult outdated_##name() __asm__(#name); \
    CUresult outdated_##name() { return CUDA_ERROR_INVALID_CONTEXT; }
OUTDATED(cuCtxPushCurrent)
OUTDATED(cuCtxPopCurrent)
OUTDATED(cuMemcpyHtoDAsync)
OUTDATED(cuMemcpyDtoHAsync)

// The rest is for driver.py.

// Returns this thread's calls since it last asked.
EXPORT const char* take_calls() {
    thread_local std::string taken;
    return (taken = std::exchange(log_of_calls, "")).c_str();
}

EXPORT void begin_capture() {
    ++captures, captured.clear(), capture_status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

// Returns whether the capture is whole.
EXPORT int end_capture() {
    return --captures,
           std::exchange(capture_status, CU_STREAM_CAPTURE_STATUS_NONE) == CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

EXPORT void replay() {
    for (const auto& work : captured) work();
}
