// The fixed bases of lazygraph.features. Like kernels.cpp, expansions.cpp is compiled for each SIMD level.
#pragma once

#include <stdint.h>

namespace lazygraph::cpu {

// MAX_SIZE in lazygraph/features/expansion.py.
constexpr int kMaxBasisSize = 1024;

// Writes `size` values for each of `rows` inputs, and nothing beyond them. The constants are those of the
// Triton kernel of the same name.
template <class Real>
using Expand = void (*)(const Real* constants, int size, const Real* values, int64_t rows, Real* out);

template <class Real> struct Bases {
    Expand<Real> gaussians, bessels, polynomials, harmonics;
};

struct Expansions : Bases<float>, Bases<double> {};

extern const Expansions portable_expansions;
#ifdef LG_HAS_AVX2
extern const Expansions avx2_expansions;
#endif

}  // namespace lazygraph::cpu
