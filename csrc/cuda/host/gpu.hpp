// The launch layer: one GPU with the kernels loaded, and a stream on it.
#pragma once

#include <mutex>
#include <vector>

#include "cuda/host/driver.hpp"
#include "cuda/search.hpp"

namespace lazygraph::cuda {

#define LG_NAME(name, Parameter) name,
enum class Kernel { LG_KERNELS(LG_NAME) };
#undef LG_NAME

struct Pinned {
    char* memory = nullptr;
    size_t bytes = 0;
};

// What it takes from the driver is kept until the process ends, when the driver may be gone before it.
class Gpu {
public:
    Gpu(const Driver& driver, int ordinal, const void* cubin);

private:
    friend class Stream;

    const Driver driver_;
    CUctx_st* context_;  // the primary one, which torch uses
    std::vector<CUfunc_st*> kernels_;
    std::mutex mutex_;
    std::vector<Pinned> idle_;
};

// While it lives, the GPU's context is current on this thread, whichever was before.
class Stream {
public:
    Stream(Gpu& gpu, uintptr_t stream);
    Stream(const Stream&) = delete;
    ~Stream();

    // No blocks are no launch.
    void launch(Kernel kernel, const void* parameter, int64_t blocks, int rows = 1,
                int threads = kBlockSize) const;
    void clear(void* target, size_t bytes) const;
    void upload(void* target, const void* pinned, size_t bytes) const;
    void download(void* pinned, const void* source, size_t bytes) const;
    void wait() const;
    bool is_capturing() const;

    // Pinning is slow, so memory that is given back serves later batches.
    Pinned take_pinned(size_t bytes) const;
    void give_back(Pinned pinned) const;

private:
    Gpu& gpu_;
    const Driver& driver_;
    CUstream_st* const stream_;
};

// Lets this thread wait and allocate while another one captures a CUDA graph.
void ignore_other_threads_captures(const char* library);

}  // namespace lazygraph::cuda
