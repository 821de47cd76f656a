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

inline nb::tuple to_python(const Status& status) {
    return nb::make_tuple(status.fault, status.structure, status.edges, status.triplets);
}

// From a lazygraph.engine.job.FlatRule, and its table of pair cutoffs on the searching device, or None.
inline Rule read_rule(nb::handle flat_rule, nb::handle pair_cutoffs) {
    return {pair_cutoffs.is_none() ? nullptr : as_pointer<double>(pair_cutoffs.attr(interned("data_ptr"))()),
            field<double>(flat_rule, "cutoff"),
            field<double>(flat_rule, "min_distance"),
            field<double>(flat_rule, "tie_tolerance"),
            field<double>(flat_rule, "line_cutoff"),
            field<double>(flat_rule, "min_area"),
            field<int32_t>(flat_rule, "k"),
            Exclude(field<int32_t>(flat_rule, "exclude")),
            Repeats(field<int32_t>(flat_rule, "repeats")),
            field<bool>(flat_rule, "cut_ties"),
            field<bool>(flat_rule, "symmetric"),
            field<bool>(flat_rule, "shift_first"),
            field<bool>(flat_rule, "skip_own_images")};
}

}  // namespace lazygraph
