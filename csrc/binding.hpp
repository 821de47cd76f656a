// What both extension modules read from Python. Tensors arrive as addresses, so nothing links to torch.
#pragma once

#include <nanobind/nanobind.h>

#include <unordered_map>

#include "geometry/outputs.hpp"

namespace lazygraph {

namespace nb = nanobind;

// A string literal as a Python string, made once: a small build would spend a tenth of its time making them.
// Needs the GIL.
inline nb::handle interned(const char* literal) {
    static std::unordered_map<const char*, PyObject*> strings;
    PyObject*& string = strings[literal];
    if (!string && !(string = PyUnicode_InternFromString(literal))) throw nb::python_error();
    return string;
}

template <class T> T field(nb::handle record, const char* literal) {
    return nb::cast<T>(record.attr(interned(literal)));
}

template <class T> T* as_pointer(nb::handle address) {
    return reinterpret_cast<T*>(nb::cast<uintptr_t>(address));
}

inline nb::tuple to_python(const Verdict& verdict) {
    return nb::make_tuple(verdict.fault, verdict.structure, verdict.edges, verdict.triplets);
}

// From a lazygraph.engine.plan.Plan, and its table of pair cutoffs on the searching device, or None.
inline Rule read_rule(nb::handle plan, nb::handle pair_cutoffs) {
    return {pair_cutoffs.is_none() ? nullptr : as_pointer<double>(pair_cutoffs.attr(interned("data_ptr"))()),
            field<double>(plan, "cutoff"),
            field<double>(plan, "min_distance"),
            field<double>(plan, "tie_tolerance"),
            field<double>(plan, "line_cutoff"),
            field<double>(plan, "min_area"),
            field<int32_t>(plan, "k"),
            Exclude(field<int32_t>(plan, "exclude")),
            Repeats(field<int32_t>(plan, "repeats")),
            field<bool>(plan, "cut_ties"),
            field<bool>(plan, "symmetric"),
            field<bool>(plan, "shift_first"),
            field<bool>(plan, "skip_own_images")};
}

}  // namespace lazygraph
