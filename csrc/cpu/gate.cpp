#include "cpu/gate.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <stdexcept>
#include <vector>

#include "cpu/simd/gates.hpp"

namespace lazygraph::cpu {
namespace {

namespace nb = nanobind;

// The numbers of edges, nodes and columns, eps, and the addresses of the tensors in `Gating`.
using Described = std::tuple<int64_t, int64_t, int64_t, float, std::array<uintptr_t, 6>>;
using Addresses = std::array<uintptr_t, 3>;

template <class T = float> T* at(uintptr_t address) { return reinterpret_cast<T*>(address); }

// `simd` is one of simd_levels().
const Gates& gates_for([[maybe_unused]] const std::string& simd) {
#ifdef LG_HAS_AVX2
    if (simd != "portable") return avx2_gates;
#endif
    return portable_gates;
}

Gating checked(const Described& described) {
    const auto& [num_edges, num_nodes, width, eps, addresses] = described;
    const auto& [sources, targets, product, nodes, gain, shift] = addresses;
    if (width % kWidthStep)
        throw std::invalid_argument("The gating cannot be " + std::to_string(width) + " wide");
    for (const int64_t* ends : {at<int64_t>(sources), at<int64_t>(targets)})
        for (int64_t edge = 0; edge < num_edges; ++edge)
            if (ends[edge] < 0 || ends[edge] >= num_nodes)
                throw std::out_of_range("An edge ends at node " + std::to_string(ends[edge]) +
                                        ", but the graph has " + std::to_string(num_nodes) +
                                        " nodes. Number them from 0.");
    return {num_edges, num_nodes, width, at<int64_t>(sources), at<int64_t>(targets), at(product), at(nodes),
            at(gain),  at(shift), eps};
}

void gate_forward(const Described& gating, uintptr_t y, Addresses sums, const std::string& simd) {
    gates_for(simd).forward(checked(gating), at(y), {at<double>(sums[0]), at<double>(sums[1]), at(sums[2])});
}

void gate_backward(const Described& described, Addresses slopes, uintptr_t dnodes, uintptr_t dnorm,
                   const std::string& simd) {
    const Gating gating = checked(described);
    std::vector<float> zeros(size_t(gating.width));
    gates_for(simd).backward(gating, {at(slopes[0]), at(slopes[1]), at(slopes[2])}, at(dnodes), at(dnorm),
                             zeros.data());
}

}  // namespace

void define_gate(nb::module_& module) {
    module.def("gate_forward", gate_forward, nb::call_guard<nb::gil_scoped_release>());
    module.def("gate_backward", gate_backward, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace lazygraph::cpu
