#include "cuda/host/gpu.hpp"

namespace lazygraph::cuda {
namespace {

// Enough for a typical batch.
constexpr size_t kSmallestPinnedBytes = 1 << 17;

unsigned long long on_device(const void* address) { return reinterpret_cast<uintptr_t>(address); }

}  // namespace

Gpu::Gpu(const Driver& driver, int ordinal, const void* cubin) : driver_(driver) {
    int device;
    driver_.check(driver_.cuDeviceGet(&device, ordinal));
    driver_.check(driver_.cuDevicePrimaryCtxRetain(&context_, device));
    const Stream current(*this, 0);
    CUmod_st* module;
    driver_.check(driver_.cuModuleLoadData(&module, cubin));
#define LG_TEXT(name, Parameter) #name,
    for (const char* name : {LG_KERNELS(LG_TEXT)})
        driver_.check(driver_.cuModuleGetFunction(&kernels_.emplace_back(), module, name));
}

Stream::Stream(Gpu& gpu, uintptr_t stream)
    : gpu_(gpu), driver_(gpu.driver_), stream_(reinterpret_cast<CUstream_st*>(stream)) {
    driver_.check(driver_.cuCtxPushCurrent_v2(gpu.context_));
}

Stream::~Stream() {
    CUctx_st* popped;
    driver_.cuCtxPopCurrent_v2(&popped);
}

void Stream::launch(Kernel kernel, const void* parameter, int64_t blocks, int rows, int threads) const {
    void* parameters[] = {const_cast<void*>(parameter)};
    if (blocks > 0)
        driver_.check(driver_.cuLaunchKernel(gpu_.kernels_[size_t(kernel)], unsigned(blocks), unsigned(rows),
                                             1, unsigned(threads), 1, 1, 0, stream_, parameters, nullptr));
}

void Stream::clear(void* target, size_t bytes) const {
    driver_.check(driver_.cuMemsetD8Async(on_device(target), 0, bytes, stream_));
}

void Stream::upload(void* target, const void* pinned, size_t bytes) const {
    driver_.check(driver_.cuMemcpyHtoDAsync_v2(on_device(target), pinned, bytes, stream_));
}

void Stream::download(void* pinned, const void* source, size_t bytes) const {
    driver_.check(driver_.cuMemcpyDtoHAsync_v2(pinned, on_device(source), bytes, stream_));
}

void Stream::wait() const { driver_.check(driver_.cuStreamSynchronize(stream_)); }

bool Stream::is_capturing() const {
    int status;
    driver_.check(driver_.cuStreamIsCapturing(stream_, &status));
    return status != 0;
}

Pinned Stream::take_pinned(size_t bytes) const {
    Pinned pinned;
    if (const std::lock_guard lock(gpu_.mutex_); !gpu_.idle_.empty()) {
        pinned = gpu_.idle_.back();
        gpu_.idle_.pop_back();
    }
    if (pinned.memory && pinned.bytes >= bytes) return pinned;
    // One that is too small is not freed, which would wait for every stream. Doubling bounds the waste.
    size_t size = kSmallestPinnedBytes;
    while (size < bytes) size *= 2;
    void* memory;
    driver_.check(driver_.cuMemHostAlloc(&memory, size, 0));
    return {static_cast<char*>(memory), size};
}

void Stream::give_back(Pinned pinned) const {
    const std::lock_guard lock(gpu_.mutex_);
    gpu_.idle_.push_back(pinned);
}

void ignore_other_threads_captures(const char* library) {
    const Driver driver = Driver::open(library);
    int mode = 1;  // CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    driver.check(driver.cuThreadExchangeStreamCaptureMode(&mode));
}

}  // namespace lazygraph::cuda
