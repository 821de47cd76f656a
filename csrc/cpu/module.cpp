// lazygraph._cpu: one call builds a whole batch.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <stdexcept>

#include "binding.hpp"
#include "cpu/bin_packing.hpp"
#include "cpu/expand.hpp"
#include "cpu/fill.hpp"
#include "cpu/fractions.hpp"
#include "cpu/gate.hpp"
#include "cpu/shifts.hpp"
#include "cpu/symmetry.hpp"
#include "cpu/tensors.hpp"
#include "geometry/padding.hpp"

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

// A graph's tensors, under their names.
class NamedTensors {
public:
    NamedTensors() { tensors_.reserve(kMostTensors); }

    template <class T> T* add(const char* name, std::initializer_list<size_t> shape) {
        return tensors_.emplace_back(name, Tensor::of<T>(shape)).second.template data<T>();
    }

    nb::dict to_python() {
        nb::dict result;
        for (auto& [name, tensor] : tensors_) result[interned(name)] = tensor.to_torch();
        return result;
    }

private:
    static constexpr size_t kMostTensors = 17;

    std::vector<std::pair<const char*, Tensor>> tensors_;
};

// Mirrored by Stage in lazygraph/engine/job.py.
enum class Stage { count, fill, expand };

// The sizes of a batch's tensors, which have one more row if it is padded.
struct RowCounts {
    size_t atoms, structures;
};

Counts add_counts(RowCounts rows, NamedTensors& tensors) {
    return {tensors.add<int64_t>("num_atoms", {rows.structures}),
            tensors.add<int64_t>("num_edges", {rows.structures}),
            tensors.add<int64_t>("num_triplets", {rows.structures})};
}

void write_counts(const Batch& batch, const Topology& topology, Counts counts) {
    for (int32_t structure = 0; structure < batch.num_structures; ++structure) {
        const int64_t begin = batch.ptr[structure], end = batch.ptr[structure + 1];
        counts.atoms[structure] = end - begin;
        counts.edges[structure] = topology.edge_ptr[end] - topology.edge_ptr[begin];
        counts.triplets[structure] = topology.triplet_ptr[end] - topology.triplet_ptr[begin];
    }
}

// A graph owns copies of its structures' arrays. Torch takes longer over those than a small search takes.
template <class Real>
void add_geometry(const Batch& batch, RowCounts rows, Outputs& outputs, NamedTensors& tensors) {
    const size_t atoms = size_t(batch.num_atoms), structures = size_t(batch.num_structures);
    outputs.numbers = tensors.add<int64_t>("numbers", {rows.atoms});
    outputs.positions = tensors.add<Real>("positions", {rows.atoms, 3});
    outputs.cell = tensors.add<Real>("cell", {rows.structures, 3, 3});
    outputs.pbc = reinterpret_cast<Vec3<uint8_t>*>(tensors.add<bool>("pbc", {rows.structures, 3}));
    outputs.ptr = tensors.add<int64_t>("ptr", {rows.structures + 1});
    std::copy_n(batch.numbers, atoms, outputs.numbers);
    std::copy_n(reinterpret_cast<const double*>(batch.positions), 3 * atoms,
                static_cast<Real*>(outputs.positions));
    std::copy_n(reinterpret_cast<const double*>(batch.cells), 9 * structures,
                static_cast<Real*>(outputs.cell));
    std::copy_n(batch.pbc, structures, outputs.pbc);
    std::copy_n(batch.ptr, structures + 1, outputs.ptr);
}

template <class Real, class Index>
void add_graph(const Rule& rule, Stage stage, RowCounts rows, Outputs& outputs, NamedTensors& tensors) {
    const size_t edges = size_t(outputs.num_edges), triplets = size_t(outputs.num_triplets);
    outputs.batch = tensors.add<Index>("batch", {rows.atoms});
    outputs.edge_index = tensors.add<Index>("edge_index", {2, edges});
    outputs.shifts = reinterpret_cast<Shift*>(tensors.add<int32_t>("shifts", {edges, 3}));
    outputs.vectors = tensors.add<Real>("vectors", {edges, 3});
    outputs.distances = tensors.add<Real>("distances", {edges});
    if (rule.is_voronoi()) outputs.face_areas = tensors.add<Real>("face_areas", {edges});
    if (rule.repeats != Repeats::never) outputs.added = tensors.add<bool>("_added", {edges});
    if (!rule.has_line_graph()) return;
    if (stage == Stage::fill) {
        outputs.links = tensors.add<int64_t>("links", {3, edges});
    } else {
        outputs.triplet_index = tensors.add<Index>("triplet_index", {2, triplets});
        outputs.cosines = tensors.add<Real>("cosines", {triplets});
    }
}

// Calls visit(Real{}, Index{}).
template <class Visit> void with_types(const Outputs& outputs, const Visit& visit) {
    if (outputs.float64)
        outputs.int64 ? visit(double{}, int64_t{}) : visit(double{}, int32_t{});
    else
        outputs.int64 ? visit(float{}, int64_t{}) : visit(float{}, int32_t{});
}

// Returns whether one raised, as that of Ctrl-C does.
bool run_signal_handlers() {
    const nb::gil_scoped_acquire locked;
    return PyErr_CheckSignals() != 0;
}

// An estimate may be past any whole number.
int64_t as_count(double estimate) { return int64_t(lesser(estimate, 0x1p62)); }

// Returns the tensors by name, or the Status of a refusal. With a `capacity` that status is one of them.
nb::object build(const std::array<uintptr_t, 5>& addresses, int32_t num_structures, int32_t num_atoms,
                 nb::handle flat_rule, nb::handle pair_cutoffs, nb::handle limits, int stage,
                 nb::handle capacity, bool float64, bool int64, const std::string& simd, int threads) {
    const Batch batch = make_batch(addresses.data(), num_structures, num_atoms);
    const Rule rule = read_rule(flat_rule, pair_cutoffs);
    const Limits size_limits{field<double>(limits, "max_bytes"), field<double>(limits, "max_edges"),
                             field<double>(limits, "edge_bytes"), field<double>(limits, "triplet_bytes")};
    const bool is_padded = !capacity.is_none();
    const RowCounts rows{size_t(num_atoms) + is_padded, size_t(num_structures) + is_padded};
    NamedTensors tensors;
    Outputs outputs{};
    outputs.float64 = float64, outputs.int64 = int64;
    if (is_padded) {
        outputs.num_edges = field<int64_t>(capacity, "edges");
        outputs.num_triplets = field<int64_t>(capacity, "triplets");
        outputs.status = reinterpret_cast<Status*>(tensors.add<int64_t>("_status", {4}));
    }
    Status found{};
    const auto run = [&] {
        const nb::gil_scoped_release unlocked;
        std::optional<Problem> problem;
        std::optional<Topology> topology;
        outputs.counts = add_counts(rows, tensors);
        try {
            topology.emplace(problem.emplace(batch, rule, kernels_named(simd), threads), size_limits);
            found = {int64_t(Fault::none), 0, topology->num_edges(), topology->num_triplets()};
            write_counts(batch, *topology, outputs.counts);
        } catch (const Refusal& refusal) {
            found = {int64_t(refusal.fault), refusal.structure, as_count(refusal.edges),
                     as_count(refusal.triplets)};
            if (!is_padded) return false;
        }
        if (Stage(stage) == Stage::count) return true;
        if (!is_padded) outputs.num_edges = found.edges, outputs.num_triplets = found.triplets;
        with_types(outputs, [&](auto real, auto index) {
            using Real = decltype(real);
            using Index = decltype(index);
            add_geometry<Real>(batch, rows, outputs, tensors);
            add_graph<Real, Index>(rule, Stage(stage), rows, outputs, tensors);
            if (!fits(found, outputs)) return;
            fill_graph(*problem, *topology, outputs.as<Real, Index>());
            if (rule.is_voronoi()) topology->write_face_areas(outputs);
        });
        if (is_padded) Padding(batch, rule, outputs, found).write(0, 1);
        return true;
    };
    Interruption interruption(run_signal_handlers);
    try {
        const bool has_arrays = run();
        if (!interruption.has_happened())
            return has_arrays ? nb::object(tensors.to_python()) : to_python(found);
    } catch (...) {
        if (!interruption.has_happened()) throw;
    }
    throw nb::python_error();  // what the handler raised
}

nb::tuple fractions_at(const std::array<uintptr_t, 5>& addresses, int32_t num_structures, int32_t num_atoms,
                       double steps_per_unit) {
    Tensor fractions = Tensor::of<double>({size_t(num_atoms), 3});
    Tensor volumes = Tensor::of<double>({size_t(num_structures)});
    write_fractions(make_batch(addresses.data(), num_structures, num_atoms), steps_per_unit,
                    fractions.data<Vec3d>(), volumes.data<double>());
    return nb::make_tuple(fractions.to_torch(), volumes.to_torch());
}

// For the addresses of a graph's tensors, with an edge_index of int64.
nb::object forward_shifts_at(nb::handle shifts, nb::handle edge_index, nb::handle added, bool by_atom,
                             int64_t num_edges, bool float64) {
    const auto write = [&](auto real) {
        using Real = decltype(real);
        Tensor out = Tensor::of<Real>({size_t(num_edges), 3});
        const int64_t* centres = as_pointer<int64_t>(edge_index);
        forward_shifts(as_pointer<Shift>(shifts), centres, centres + num_edges, as_pointer<bool>(added),
                       by_atom, num_edges, out.data<Vec3<Real>>());
        return out.to_torch();
    };
    return float64 ? write(double{}) : write(float{});
}

// For the addresses of a graph's tensors. The Cartesian shifts go to `out`, and the others are returned.
nb::object cartesian_shifts_at(nb::handle shifts, nb::handle cell, nb::handle edges_of_each, nb::handle out,
                               int64_t num_structures, int64_t num_edges, bool float64) {
    const auto write = [&](auto real) {
        using Real = decltype(real);
        Tensor units = Tensor::of<Real>({size_t(num_edges), 3});
        cartesian_shifts(as_pointer<Shift>(shifts), as_pointer<Rows<Real>>(cell),
                         as_pointer<int64_t>(edges_of_each), num_structures, units.data<Vec3<Real>>(),
                         as_pointer<Vec3<Real>>(out));
        return units.to_torch();
    };
    return float64 ? write(double{}) : write(float{});
}

template <class T, int kRank = 1>
using Array = nb::ndarray<T, nb::ndim<kRank>, nb::c_contig, nb::device::cpu>;

bool pack_arrays(Array<const int64_t, 2> sizes, Array<const int64_t> budgets, Array<const float> weights,
                 Array<int64_t> queue, int64_t num_batches, Array<int64_t> batch_of) {
    const nb::gil_scoped_release unlocked;
    return pack_batches({int64_t(sizes.shape(0)), int64_t(sizes.shape(1)), sizes.data(), budgets.data(),
                         weights.data(), queue.data()},
                        num_batches, batch_of.data());
}

}  // namespace
}  // namespace lazygraph::cpu

NB_MODULE(_cpu, module) {
    using nanobind::arg;
    lazygraph::cpu::Tensor::find_torch();
    module.def("build", lazygraph::cpu::build, arg("addresses"), arg("num_structures"), arg("num_atoms"),
               arg("rule"), arg("pair_cutoffs").none(), arg("limits"), arg("stage"), arg("capacity").none(),
               arg("float64"), arg("int64"), arg("simd"), arg("threads"));
    module.def("fractions", lazygraph::cpu::fractions_at);
    module.def("forward_shifts", lazygraph::cpu::forward_shifts_at);
    module.def("cartesian_shifts", lazygraph::cpu::cartesian_shifts_at, arg("shifts"), arg("cell"),
               arg("edges_of_each"), arg("out"), arg("num_structures"), arg("num_edges"), arg("float64"));
    module.def("pack_batches", lazygraph::cpu::pack_arrays);
    module.def("simd_levels", lazygraph::cpu::simd_levels);
    lazygraph::cpu::define_symmetry(module);
    lazygraph::cpu::define_expand(module);
    lazygraph::cpu::define_gate(module);
}
