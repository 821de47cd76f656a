#include "cpu/expand.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "cpu/memory.hpp"
#include "cpu/simd/expansions.hpp"
#include "cpu/threads.hpp"

namespace lazygraph::cpu {
namespace {

namespace nb = nanobind;

// Tens of microseconds of work, which is worth handing to another thread.
constexpr int64_t kValuesInTask = 1 << 17;

// `simd` is one of simd_levels().
const Expansions& expansions_for([[maybe_unused]] const std::string& simd) {
#ifdef LG_HAS_AVX2
    if (simd != "portable") return avx2_expansions;
#endif
    return portable_expansions;
}

template <class Real> Expand<Real> basis_named(const Bases<Real>& bases, const std::string& name) {
    if (name == "gaussians") return bases.gaussians;
    if (name == "bessels") return bases.bessels;
    if (name == "polynomials") return bases.polynomials;
    if (name == "harmonics") return bases.harmonics;
    throw std::invalid_argument("There is no kernel " + name);
}

// Returns (rows, size), for the contiguous inputs at `address`.
template <class Real>
nb::ndarray<> expand(const std::string& name, int size, const std::vector<double>& numbers, uintptr_t address,
                     int64_t rows, const std::string& simd, int threads) {
    if (size < 1 || size > kMaxBasisSize)
        throw std::invalid_argument("A basis cannot have the size " + std::to_string(size));
    const Expand<Real> basis = basis_named<Real>(expansions_for(simd), name);
    const std::vector<Real> constants(numbers.begin(), numbers.end());
    const Real* values = reinterpret_cast<const Real*>(address);
    const int64_t inputs = name == "harmonics" ? 3 : 1, grain = kValuesInTask / size;
    Real* out = static_cast<Real*>(acquire(size_t(rows) * size * sizeof(Real)));
    const nb::capsule owner(out, release);
    {
        const nb::gil_scoped_release unlocked;
        Interruption never([] { return false; });  // one pass over memory is soon over
        parallel_for(threads, (rows + grain - 1) / grain, [&](int64_t task, int) {
            const int64_t first = task * grain, count = std::min(grain, rows - first);
            basis(constants.data(), size, values + first * inputs, count, out + first * size);
        });
    }
    return {out, {size_t(rows), size_t(size)}, owner, {}, nb::dtype<Real>(), nb::device::cpu::value};
}

}  // namespace

void define_expand(nb::module_& module) {
    module.def("expand",
               [](const std::string& name, int size, const std::vector<double>& constants, uintptr_t address,
                  int64_t rows, bool float64, const std::string& simd, int threads) {
                   return (float64 ? expand<double> : expand<float>)(name, size, constants, address, rows,
                                                                     simd, threads);
               });
}

}  // namespace lazygraph::cpu
