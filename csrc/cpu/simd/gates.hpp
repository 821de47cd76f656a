// The gating of ALIGNN's convolution in float32. Its formula and names are in
// lazygraph/alignn/fused/gating.py. Like kernels.cpp, gates.cpp is compiled for each SIMD level.
#pragma once

#include <stdint.h>

namespace lazygraph::cpu {

// A width is a multiple of this, so a row is whole vectors at every level. WIDTH_STEP in fused/native.py.
constexpr int kWidthStep = 8;

struct Gating {
    int64_t num_edges, num_nodes, width;
    const int64_t *sources, *targets;
    float* product;
    const float *nodes, *gain, *shift;
    float eps;
};

// In both, `out` is null where nothing reads it.
struct Sums {
    double *total, *gates;
    float* out;
};
struct Slopes {
    const float *total, *gates, *out;
};

struct Gates {
    // `sums.out` may be `y` itself.
    void (*forward)(Gating, const float* y, Sums sums);
    // The product becomes its own gradient. `spare_row` must hold zeros.
    void (*backward)(Gating, Slopes slopes, float* dnodes, float* dnorm, float* spare_row);
};

extern const Gates portable_gates;
#ifdef LG_HAS_AVX2
extern const Gates avx2_gates;
#endif

}  // namespace lazygraph::cpu
