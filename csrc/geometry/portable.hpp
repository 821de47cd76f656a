// The little of the C library that host and device share. NVRTC brings its functions, but no headers.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uintptr_t = unsigned long;
#define INT32_MAX 0x7fffffff
#define INT64_MAX 0x7fffffffffffffffL
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#endif

// Always inlined, so that the linker cannot pick a copy compiled for another SIMD level.
#ifdef __CUDACC__
#define LG_INLINE __device__ __forceinline__
#else
#define LG_INLINE inline __attribute__((always_inline))
#endif

namespace lazygraph {

// No constant, because NVRTC has no way to spell it as one.
LG_INLINE double infinity() {
#ifdef __CUDACC__
    return __longlong_as_double(0x7ff0000000000000);
#else
    return HUGE_VAL;
#endif
}

}  // namespace lazygraph
