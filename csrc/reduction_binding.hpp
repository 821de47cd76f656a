// Reads a lazygraph.engine.symmetry.Reduction, for both extension modules.
#pragma once

#include "binding.hpp"
#include "geometry/reduction.hpp"

namespace lazygraph {

// Null for None.
template <class T> T* tensor_field(nb::handle record, const char* literal) {
    const nb::object tensor = record.attr(interned(literal));
    return tensor.is_none() ? nullptr : as_pointer<T>(tensor.attr(interned("data_ptr"))());
}

inline Members read_members(nb::handle record, bool int64, bool float64) {
    Members members;
    members.count = field<int64_t>(record, "count");
    members.stops = tensor_field<int64_t>(record, "stops");
    members.ends = {tensor_field<void>(record, "ends"), int64};
    members.values = {tensor_field<void>(record, "values"), float64};
    members.columns = tensor_field<double>(record, "columns");
    members.num_columns = field<int32_t>(record, "num_columns");
    members.classes = {tensor_field<void>(record, "classes"), int64};
    members.class_counts = tensor_field<int64_t>(record, "class_counts");
    members.num_classes = field<int64_t>(record, "num_classes");
    members.class_stops = tensor_field<int64_t>(record, "class_stops");
    members.first_members = tensor_field<int64_t>(record, "first_members");
    members.multiplicity = tensor_field<int64_t>(record, "multiplicity");
    members.class_ends = {tensor_field<void>(record, "class_ends"), int64};
    members.means = {tensor_field<void>(record, "means"), float64};
    return members;
}

inline Reduction read_reduction(nb::handle record) {
    const bool int64 = field<bool>(record, "int64"), float64 = field<bool>(record, "float64");
    Reduction reduction;
    reduction.num_structures = field<int32_t>(record, "num_structures");
    reduction.tolerance = field<double>(record, "tolerance");
    reduction.numbers = tensor_field<int64_t>(record, "numbers");
    reduction.atoms = read_members(record.attr(interned("atoms")), int64, float64);
    reduction.edges = read_members(record.attr(interned("edges")), int64, float64);
    reduction.triplets = read_members(record.attr(interned("triplets")), int64, float64);
    reduction.is_refused = tensor_field<int64_t>(record, "is_refused");
    reduction.scratch = tensor_field<char>(record, "scratch");
    return reduction;
}

}  // namespace lazygraph
