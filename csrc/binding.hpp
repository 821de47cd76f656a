// What both extension modules read from Python. Tensors arrive as addresses, so nothing links to torch.
#pragma once

#include <nanobind/nanobind.h>

#include "geometry/outputs.hpp"

namespace lazygraph {

namespace nb = nanobind;

template <class T> T field(nb::handle record, const char* name) { return nb::cast<T>(record.attr(name)); }

template <class T> T* as_pointer(nb::handle address) {
    return reinterpret_cast<T*>(nb::cast<uintptr_t>(address));
}

inline nb::tuple to_python(const Verdict& verdict) {
    return nb::make_tuple(verdict.fault, verdict.structure, verdict.edges, verdict.triplets);
}

// From a lazygraph.engine.plan.Plan.
inline Rule read_rule(nb::handle plan) {
    return {field<double>(plan, "cutoff"),
            field<double>(plan, "min_distance"),
            field<double>(plan, "tie_tolerance"),
            field<double>(plan, "line_cutoff"),
            field<int32_t>(plan, "k"),
            Exclude(field<int32_t>(plan, "exclude")),
            Repeats(field<int32_t>(plan, "repeats")),
            field<bool>(plan, "cut_ties"),
            field<bool>(plan, "symmetric"),
            field<bool>(plan, "shift_first"),
            field<bool>(plan, "skip_own_images")};
}

}  // namespace lazygraph
