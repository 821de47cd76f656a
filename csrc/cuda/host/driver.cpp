#include "cuda/host/driver.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace lazygraph::cuda {
namespace {

void* found(void* address) {
    if (!address) throw std::runtime_error(std::string("CUDA: ") + dlerror());
    return address;
}

}  // namespace

Driver Driver::open(const char* library) {
    Driver calls;
    void* handle = found(dlopen(library, RTLD_NOW));
#define LG_FIND(name, ...) calls.name = reinterpret_cast<decltype(calls.name)>(found(dlsym(handle, #name)));
    LG_DRIVER_CALLS(LG_FIND)
    calls.check(calls.cuInit(0));
    return calls;
}

void Driver::check(int result) const {
    if (result == 0) return;
    const char* words = nullptr;
    cuGetErrorString(result, &words);
    throw std::runtime_error("CUDA: " + std::string(words ? words : "error " + std::to_string(result)));
}

}  // namespace lazygraph::cuda
