// The work of ALIGNN's layers in float32, but for the matrix products. The formula and the names are in
// lazygraph/alignn/conv/gating.py. Like kernels.cpp, gates.cpp is compiled for each SIMD level.
#pragma once

#include <stdint.h>

namespace lazygraph::cpu {

// A width is a multiple of this, so a row is whole vectors at every level. Also in conv/backends.py.
constexpr int kWidthStep = 8;
// Two rows of values, each with its tangents.
constexpr int kScratchRows = 4;

// A tensor and its tangent. Either is null where it is absent.
struct Pair {
    float *values, *tangents;
};

struct Norm {
    int64_t width;
    const float *gain, *shift;
    float eps;
};

// The tensors of both passes. Those that a pass does not use are null.
struct Gating {
    Norm norm;
    const int64_t *sources, *targets;
    Pair product, nodes, weights;
    const float* y;
    float* out;
    float* sums;
    const float *dout, *dsums;
    Pair dnodes;
    float* dweights;
};

struct Update {
    Norm norm;
    Pair own, sums;
    int64_t own_stride;
    float constant;
    const float* x;
    float* out;
    const float* dout;
    Pair down;
    float* dsums;
};

// One thread's share of the edges or nodes. No other task writes where this one does.
struct Task {
    const int64_t *begin, *end;
    float* scratch;  // kScratchRows rows
    float* dnorm;    // two rows, to which the task adds
};

struct Gates {
    // A task has all the edges of its targets, in their order.
    void (*forward)(const Gating&, Task);
    // A task has all the edges of its sources. It leaves the gradient of `b` to `sum_by_target`.
    void (*backward)(const Gating&, Task);
    void (*sum_by_target)(const Gating&, Task);
    void (*update_forward)(const Update&, Task);
    void (*update_backward)(const Update&, Task);
};

// Each has the functions for values, and then those for tangents.
extern const Gates portable_gates[2];
#ifdef LG_HAS_AVX2
extern const Gates avx2_gates[2];
#endif

}  // namespace lazygraph::cpu
