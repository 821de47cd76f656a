// lazygraph._cpu: one call builds a whole batch.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "binding.hpp"
#include "cpu/fill.hpp"

namespace lazygraph::cpu {
namespace {

// Best first.
std::vector<const Kernels*> supported_kernels() {
#ifdef LG_HAS_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("popcnt"))
        return {&avx2_kernels, &portable_kernels};
#endif
    return {&portable_kernels};
}

std::vector<std::string> simd_levels() {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
}

const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : supported_kernels())
        if (name == kernels->name) return *kernels;
    throw std::invalid_argument("This processor cannot run the SIMD level " + name);
}

// Arrays that are allocated without the GIL, and handed to torch through DLPack. Each has its own memory, so
// keeping one tensor of a batch does not keep the others.
class Outputs {
public:
    Outputs() { arrays_.reserve(kMostArrays); }

    template <class T> T* add(const char* name, std::initializer_list<size_t> shape) {
        size_t bytes = sizeof(T);
        for (const size_t size : shape)
            if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
        arrays_.push_back({name, {acquire(bytes), release}, {}, shape.size(), nb::dtype<T>()});
        std::copy(shape.begin(), shape.end(), arrays_.back().shape);
        return static_cast<T*>(arrays_.back().memory.get());
    }

    nb::dict to_python() {
        nb::dict result;
        for (Array& array : arrays_) {
            const nb::capsule owner(array.memory.get(), release);
            result[array.name] = nb::ndarray<>(array.memory.release(), array.rank, array.shape, owner,
                                               nullptr, array.dtype, nb::device::cpu::value);
        }
        return result;
    }

private:
    static constexpr size_t kMostArrays = 16;

    struct Array {
        const char* name;
        std::unique_ptr<void, void (*)(void*)> memory;
        size_t shape[3], rank;
        nb::dlpack::dtype dtype;
    };
    std::vector<Array> arrays_;
};

// Mirrored by Stage in lazygraph/engine/cpu.py.
enum class Stage { counts, links, triplets };

void add_counts(const Batch& batch, const Topology& topology, Outputs& outputs) {
    const size_t count = size_t(batch.num_structures);
    int64_t* atoms = outputs.add<int64_t>("num_atoms", {count});
    int64_t* edges = outputs.add<int64_t>("num_edges", {count});
    int64_t* triplets = outputs.add<int64_t>("num_triplets", {count});
    for (size_t structure = 0; structure < count; ++structure) {
        const int64_t begin = batch.ptr[structure], end = batch.ptr[structure + 1];
        atoms[structure] = end - begin;
        edges[structure] = topology.edge_ptr[end] - topology.edge_ptr[begin];
        triplets[structure] = topology.triplet_ptr[end] - topology.triplet_ptr[begin];
    }
}

// A graph owns copies of its structures' arrays. Torch takes longer over those than a small search takes.
template <class Real> void add_geometry(const Batch& batch, const int64_t* numbers, Outputs& outputs) {
    const size_t atoms = size_t(batch.num_atoms), structures = size_t(batch.num_structures);
    std::copy_n(numbers, atoms, outputs.add<int64_t>("numbers", {atoms}));
    std::copy_n(reinterpret_cast<const double*>(batch.positions), 3 * atoms,
                outputs.add<Real>("positions", {atoms, 3}));
    std::copy_n(reinterpret_cast<const double*>(batch.cells), 9 * structures,
                outputs.add<Real>("cell", {structures, 3, 3}));
    std::copy_n(reinterpret_cast<const uint8_t*>(batch.pbc), 3 * structures,
                outputs.add<bool>("pbc", {structures, 3}));
    std::copy_n(batch.ptr, structures + 1, outputs.add<int64_t>("ptr", {structures + 1}));
}

template <class Real, class Index>
void add_graph(const Problem& problem, const Topology& topology, Stage stage, Outputs& outputs) {
    const size_t edges = size_t(topology.num_edges()), triplets = size_t(topology.num_triplets());
    GraphArrays<Real, Index> arrays{};
    arrays.batch = outputs.add<Index>("batch", {size_t(problem.batch.num_atoms)});
    arrays.centres = outputs.add<Index>("edge_index", {2, edges});
    arrays.neighbors = arrays.centres + edges;
    arrays.shifts = reinterpret_cast<Shift*>(outputs.add<int32_t>("shifts", {edges, 3}));
    arrays.vectors = reinterpret_cast<Vec3<Real>*>(outputs.add<Real>("vectors", {edges, 3}));
    arrays.distances = outputs.add<Real>("distances", {edges});
    if (problem.rule.repeats != Repeats::never) arrays.added = outputs.add<bool>("_added", {edges});

    if (stage == Stage::links && problem.rule.has_line_graph()) {
        int64_t* links = outputs.add<int64_t>("links", {3, edges});
        arrays.links = {links, links + edges, links + 2 * edges};
    }
    if (stage == Stage::triplets) {
        arrays.first = outputs.add<Index>("triplet_index", {2, triplets});
        arrays.second = arrays.first + triplets;
        arrays.cosines = outputs.add<Real>("cosines", {triplets});
    }
    fill_graph(problem, topology, arrays);
}

// Returns the arrays by name, or a refusal as (fault, structure, edges, triplets).
nb::object build(nb::handle addresses, uintptr_t numbers, nb::handle plan, nb::handle limits, int stage,
                 bool float64, bool int64, const std::string& simd, int threads) {
    const Batch batch = read_batch(addresses);
    const Rule rule = read_rule(plan);
    const Limits size_limits{field<double>(limits, "max_bytes"), field<double>(limits, "max_edges"),
                             field<double>(limits, "edge_bytes"), field<double>(limits, "triplet_bytes")};
    Outputs outputs;
    try {
        const nb::gil_scoped_release unlocked;
        const Problem problem(batch, rule, kernels_named(simd), threads);
        const Topology topology(problem, size_limits);
        add_counts(batch, topology, outputs);
        if (Stage(stage) != Stage::counts) {
            with_output_types(float64, int64, [&](auto real, auto index) {
                add_geometry<decltype(real)>(batch, reinterpret_cast<const int64_t*>(numbers), outputs);
                add_graph<decltype(real), decltype(index)>(problem, topology, Stage(stage), outputs);
            });
        }
    } catch (const Refusal& refusal) {
        return nb::make_tuple(int(refusal.fault), refusal.structure, refusal.edges, refusal.triplets);
    }
    return outputs.to_python();
}

}  // namespace
}  // namespace lazygraph::cpu

NB_MODULE(_cpu, module) {
    module.def("build", lazygraph::cpu::build);
    module.def("simd_levels", lazygraph::cpu::simd_levels);
}
