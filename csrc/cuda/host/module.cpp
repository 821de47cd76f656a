// lazygraph._cuda: the kernels' sources, and the steps that launch them once they are compiled.
#include "binding.hpp"
#include "cuda/host/steps.hpp"

namespace lazygraph::cuda {
namespace {

// The arguments are read first, and the call runs without the GIL.
template <class Call> auto unlocked(const Call& call) {
    const nb::gil_scoped_release release;
    return call();
}

template <class T> void find_tensor(const nb::dict& tensors, const char* name, T*& address) {
    PyObject* tensor = PyDict_GetItemString(tensors.ptr(), name);
    address = tensor ? as_pointer<T>(nb::handle(tensor).attr("data_ptr")()) : nullptr;
}

// `sources` holds (address, bytes, whether it is on the host).
Steps* start(Gpu& gpu, uintptr_t stream, nb::handle plan, int32_t num_structures, int32_t num_atoms,
             const nb::list& sources) {
    std::vector<Source> read;
    for (const nb::handle source : sources)
        read.push_back(
            {as_pointer<const char>(source[0]), nb::cast<size_t>(source[1]), nb::cast<bool>(source[2])});
    return new Steps(gpu, stream, read_rule(plan), num_structures, num_atoms, std::move(read));
}

void count(Steps& steps, nb::handle memory, const nb::dict& tensors, double max_edges, bool will_wait) {
    char* const address = as_pointer<char>(memory);
    Counts counts;
    find_tensor(tensors, "num_atoms", counts.atoms);
    find_tensor(tensors, "num_edges", counts.edges);
    find_tensor(tensors, "num_triplets", counts.triplets);
    unlocked([&] { steps.count(address, counts, max_edges, will_wait); });
}

// `destinations` holds (address, whether the copy narrows).
void copy(Steps& steps, const nb::list& destinations) {
    std::vector<Destination> read;
    for (const nb::handle destination : destinations)
        read.push_back({as_pointer<char>(destination[0]), nb::cast<bool>(destination[1])});
    unlocked([&] { steps.copy(read); });
}

nb::tuple wait(Steps& steps) {
    return to_python(unlocked([&] { return steps.wait(); }));
}

void fill(Steps& steps, const nb::dict& tensors, int64_t num_edges, int64_t num_triplets, bool float64,
          bool int64, double padding_length) {
    Targets targets{};
    targets.float64 = float64, targets.int64 = int64;
    targets.num_edges = num_edges, targets.num_triplets = num_triplets;
    targets.padding_length = padding_length;
    find_tensor(tensors, "batch", targets.batch);
    find_tensor(tensors, "edge_index", targets.edge_index);
    find_tensor(tensors, "shifts", targets.shifts);
    find_tensor(tensors, "vectors", targets.vectors);
    find_tensor(tensors, "distances", targets.distances);
    find_tensor(tensors, "_added", targets.added);
    find_tensor(tensors, "links", targets.links);
    find_tensor(tensors, "_verdict", targets.verdict);
    if (targets.verdict) {
        find_tensor(tensors, "numbers", targets.numbers);
        find_tensor(tensors, "positions", targets.positions);
        find_tensor(tensors, "cell", targets.cell);
        find_tensor(tensors, "pbc", targets.pbc);
        find_tensor(tensors, "ptr", targets.ptr);
        find_tensor(tensors, "triplet_index", targets.triplet_index);
        find_tensor(tensors, "cosines", targets.cosines);
    }
    unlocked([&] { steps.fill(targets); });
}

// They are part of this module, so that they cannot disagree with its structs.
nb::dict kernel_sources() {
    nb::dict sources;
#include "kernel_sources.inc"
    return sources;
}

nb::dict parameter_bytes() {
    nb::dict sizes;
#define LG_SIZE(name, Parameter) sizes[#name] = sizeof(Parameter);
    LG_KERNELS(LG_SIZE)
    return sizes;
}

void define(nb::module_& module) {
    module.def("kernel_sources", kernel_sources);
    module.def("parameter_bytes", parameter_bytes);
    module.def("ignore_other_threads_captures", ignore_other_threads_captures);
    module.attr("TILE_SIZE") = kTileSize;
    nb::class_<Gpu>(module, "Gpu")
        .def("__init__", [](Gpu* gpu, const char* library, int ordinal,
                            const nb::bytes& cubin) { new (gpu) Gpu(library, ordinal, cubin.data()); })
        .def("start", start, nb::keep_alive<0, 1>());
    nb::class_<Steps>(module, "Steps")
        .def_prop_ro("bytes", &Steps::bytes)
        .def("count", count)
        .def("copy", copy)
        .def("wait", wait)
        .def("fill", fill);
    nb::set_leak_warnings(false);  // an engine lives as long as its process
}

}  // namespace
}  // namespace lazygraph::cuda

NB_MODULE(_cuda, module) { lazygraph::cuda::define(module); }
