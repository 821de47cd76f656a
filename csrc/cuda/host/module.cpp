// lazygraph._cuda: the kernels' sources, and the steps that launch them once they are compiled.
#include "binding.hpp"
#include "cuda/host/steps.hpp"
#include "reduction_binding.hpp"

namespace lazygraph::cuda {
namespace {

// The arguments are read first, and the call runs without the GIL.
template <class Call> auto unlocked(const Call& call) {
    const nb::gil_scoped_release release;
    return call();
}

template <class T> T* address_of(nb::handle tensor) {
    static const nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
    return as_pointer<T>(tensor.attr(data_ptr)());
}

size_t bytes_of(nb::handle tensor) {
    static const nb::handle nbytes = PyUnicode_InternFromString("nbytes");
    return nb::cast<size_t>(tensor.attr(nbytes));
}

template <class T> void find_tensor(const nb::dict& tensors, const char* name, T*& address) {
    PyObject* tensor = PyDict_GetItemString(tensors.ptr(), name);
    address = tensor ? address_of<T>(tensor) : nullptr;
}

Steps* start(Gpu& gpu, uintptr_t stream, nb::handle flat_rule, nb::handle pair_cutoffs,
             const nb::list& tensors) {
    static const nb::handle is_cpu = PyUnicode_InternFromString("is_cpu");
    std::vector<Source> sources;
    for (const nb::handle tensor : tensors)
        sources.push_back(
            {address_of<const char>(tensor), bytes_of(tensor), nb::cast<bool>(tensor.attr(is_cpu))});
    return new Steps(gpu, stream, read_rule(flat_rule, pair_cutoffs), std::move(sources));
}

void count(Steps& steps, nb::handle memory, const nb::dict& tensors, double max_edges, bool will_wait) {
    char* const address = address_of<char>(memory);
    Counts counts;
    find_tensor(tensors, "num_atoms", counts.atoms);
    find_tensor(tensors, "num_edges", counts.edges);
    find_tensor(tensors, "num_triplets", counts.triplets);
    unlocked([&] { steps.count(address, counts, max_edges, will_wait); });
}

// A copy whose dtype is not its source's turns float64 into float32.
void copy(Steps& steps, const nb::list& sources, const nb::list& copies) {
    static const nb::handle dtype = PyUnicode_InternFromString("dtype");
    std::vector<Destination> destinations;
    for (size_t at = 0; at < copies.size(); ++at) {
        const nb::handle source = sources[at], copy = copies[at];
        destinations.push_back({address_of<char>(copy), !copy.attr(dtype).is(source.attr(dtype))});
    }
    unlocked([&] { steps.copy(destinations); });
}

nb::tuple wait(Steps& steps) {
    return to_python(unlocked([&] { return steps.wait(); }));
}

void fill(Steps& steps, const nb::dict& tensors, int64_t num_edges, int64_t num_triplets, bool float64,
          bool int64) {
    Outputs outputs{};
    outputs.float64 = float64, outputs.int64 = int64;
    outputs.num_edges = num_edges, outputs.num_triplets = num_triplets;
    find_tensor(tensors, "batch", outputs.batch);
    find_tensor(tensors, "edge_index", outputs.edge_index);
    find_tensor(tensors, "shifts", outputs.shifts);
    find_tensor(tensors, "vectors", outputs.vectors);
    find_tensor(tensors, "distances", outputs.distances);
    find_tensor(tensors, "face_areas", outputs.face_areas);
    find_tensor(tensors, "faces", outputs.faces);
    find_tensor(tensors, "_added", outputs.added);
    find_tensor(tensors, "links", outputs.links);
    find_tensor(tensors, "_status", outputs.status);
    if (outputs.status) {
        find_tensor(tensors, "numbers", outputs.numbers);
        find_tensor(tensors, "positions", outputs.positions);
        find_tensor(tensors, "cell", outputs.cell);
        find_tensor(tensors, "pbc", outputs.pbc);
        find_tensor(tensors, "ptr", outputs.ptr);
        find_tensor(tensors, "triplet_index", outputs.triplet_index);
        find_tensor(tensors, "cosines", outputs.cosines);
    }
    unlocked([&] { steps.fill(outputs); });
}

template <Kernel kernel> void launch_reduction(Gpu& gpu, nb::handle record, uintptr_t stream) {
    const Reduction reduction = read_reduction(record);
    unlocked([&] {
        Stream(gpu, stream).launch(kernel, &reduction, reduction.num_structures, 1, kReductionBlockSize);
    });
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
    module.attr("SCRATCH_BYTES_PER_MEMBER") = Reduction::kBytesPerMember;
    module.attr("TILE_SIZE") = kTileSize;
    module.attr("FACE_BYTES") = sizeof(Face);
    nb::class_<Gpu>(module, "Gpu")
        .def("__init__",
             [](Gpu* gpu, const char* library, int ordinal, const nb::bytes& cubin) {
                 new (gpu) Gpu(Driver::open(library), ordinal, cubin.data());
             })
        .def("find_classes", launch_reduction<Kernel::find_classes>)
        .def("write_classes", launch_reduction<Kernel::write_classes>)
        .def("start", start, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::keep_alive<0, 1>());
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
