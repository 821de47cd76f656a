// lazygraph._cuda: upload, count, let torch allocate, fill.
#include "binding.hpp"
#include "cuda/engine.hpp"

namespace lazygraph::cuda {
namespace {

template <class T> T* as_pointer(nb::handle address) {
    return reinterpret_cast<T*>(nb::cast<uintptr_t>(address));
}

// From (device, stream).
Queue read_queue(const nb::tuple& queue) { return {nb::cast<int>(queue[0]), nb::cast<uintptr_t>(queue[1])}; }

// From (source, bytes, offset).
Piece read_piece(nb::handle piece) {
    return {as_pointer<const char>(piece[0]), nb::cast<size_t>(piece[1]), nb::cast<size_t>(piece[2])};
}

// From (source, target, bytes, narrows).
Copy read_copy(nb::handle copy) {
    return {as_pointer<const char>(copy[0]), as_pointer<char>(copy[1]), nb::cast<size_t>(copy[2]),
            nb::cast<bool>(copy[3])};
}

template <class T> std::vector<T> read_list(const nb::list& items, T (*read)(nb::handle)) {
    std::vector<T> result;
    result.reserve(items.size());
    for (const nb::handle item : items) result.push_back(read(item));
    return result;
}

// Read once, for all steps of a search.
nb::capsule make_request(nb::handle addresses, nb::handle plan, uintptr_t workspace, nb::handle counts,
                         const nb::tuple& queue) {
    const Request request{read_batch(addresses), read_rule(plan), workspace, as_pointer<int64_t>(counts),
                          read_queue(queue)};
    return nb::capsule(new Request(request), [](void* made) noexcept { delete static_cast<Request*>(made); });
}

const Request& read_request(const nb::capsule& request) { return *static_cast<Request*>(request.data()); }

// The arguments are read first, and the call runs without the GIL.
template <class Function, class... Arguments>
auto call_unlocked(Function function, const Arguments&... arguments) {
    const nb::gil_scoped_release unlocked;
    return function(arguments...);
}

template <class T> T* address_of(const nb::dict& tensors, const char* name) {
    return tensors.contains(name) ? as_pointer<T>(tensors[name].attr("data_ptr")()) : nullptr;
}

void fill(const nb::capsule& request, const nb::dict& tensors, int64_t num_edges, bool float64, bool int64) {
    with_output_types(float64, int64, [&](auto real, auto index) {
        using Real = decltype(real);
        using Index = decltype(index);
        GraphArrays<Real, Index> arrays{};
        arrays.batch = address_of<Index>(tensors, "batch");
        arrays.centres = address_of<Index>(tensors, "edge_index");
        arrays.neighbors = arrays.centres + num_edges;
        arrays.shifts = address_of<Shift>(tensors, "shifts");
        arrays.vectors = address_of<Vec3<Real>>(tensors, "vectors");
        arrays.distances = address_of<Real>(tensors, "distances");
        arrays.added = address_of<bool>(tensors, "_added");
        if (int64_t* links = address_of<int64_t>(tensors, "links"))
            arrays.links = {links, links + num_edges, links + 2 * num_edges};
        call_unlocked(fill_graph<Real, Index>, read_request(request), arrays, num_edges);
    });
}

void define(nb::module_& module) {
    module.def("probe", probe);
    module.def("workspace_bytes", workspace_bytes);
    module.def("link_words", link_words);
    module.def("upload", [](const nb::list& pieces, nb::handle pinned, nb::handle target, size_t bytes,
                            const nb::tuple& queue) {
        call_unlocked(upload, read_list(pieces, read_piece), as_pointer<char>(pinned),
                      as_pointer<char>(target), bytes, read_queue(queue));
    });
    module.def("copy_on_device", [](const nb::list& copies, const nb::tuple& queue) {
        call_unlocked(copy_on_device, read_list(copies, read_copy), read_queue(queue));
    });
    module.def("wait", [](const nb::tuple& queue) { call_unlocked(wait_for, read_queue(queue)); });
    module.def("make_request", make_request);
    module.def("start_count", [](const nb::capsule& request, nb::handle host_ptr, double max_edges) {
        call_unlocked(start_count, read_request(request), as_pointer<const int64_t>(host_ptr), max_edges);
    });
    module.def("finish_count", [](const nb::capsule& request, nb::handle pinned) {
        const Outcome outcome = call_unlocked(finish_count, read_request(request), as_pointer<char>(pinned));
        return nb::make_tuple(int(outcome.fault), outcome.structure, outcome.num_edges, outcome.num_triplets);
    });
    module.def("fill", fill);
}

}  // namespace
}  // namespace lazygraph::cuda

NB_MODULE(_cuda, module) { lazygraph::cuda::define(module); }
