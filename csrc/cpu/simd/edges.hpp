// The inner loop that writes edges. For kernels.cpp alone.
#pragma once

#include "cpu/simd/columns.hpp"

namespace lazygraph::cpu {
namespace {

// A hash of an edge's far end, so that one comparison finds an edge among many. It is linear, so the tags of
// i -> j and its reverse add up to i + j. `T` is uint32_t, or a column of them.
template <class T> T tag_of(T atom, Vec3<T> shift) {
    return atom + shift[0] * 0x9e3779b1u + shift[1] * 0x85ebca77u + shift[2] * 0xc2b2ae3du;
}

// For the last edges of a run, where whole vectors would spill into the next run.
template <class Real, class Index>
__attribute__((noinline)) void write_one_edge(const AtomRun<Real, Index>& run, int64_t edge, int32_t centre,
                                              const Rows<double>& cell, Image end) {
    const Vec3d from = run.batch.positions[centre], to = run.batch.positions[end.atom];
    const Vec3d vector = edge_vector(from, to, end.shift, cell);
    const double distance = pair_distance(run.rule, from, to, end.shift, cell);
    run.out.centres[edge] = centre;
    run.out.neighbors[edge] = end.atom;
    run.out.shifts[edge] = end.shift;
    run.out.vectors[edge] = vector.as<Real>();
    run.out.distances[edge] = Real(distance);
    if (!run.rule.has_line_graph()) return;
    for (int axis = 0; axis < 3; ++axis) run.directions[axis][edge] = Real(1 / distance * vector[axis]);
    run.tags[edge] = tag_of(uint32_t(end.atom), end.shift.as<uint32_t>());
}

template <bool kLineGraph, class Real, class Index>
void write_edges_of(const AtomRun<Real, Index>& shared_run, Range atoms, const Rows<double>& shared_cell) {
    const AtomRun<Real, Index> run = shared_run;  // a copy, which the stores below cannot alias
    const GraphArrays<Real, Index>& out = run.out;
    const Rows<Column<double>> cell = in_every_lane(shared_cell);
    // Whole vectors overrun an atom's edges, and the next atom writes over the excess.
    const int64_t vectors_end = run.edge_ptr[run.atoms.end] - kColumnLanes;
    for (int32_t atom = atoms.begin; atom < atoms.end; ++atom) {
        prefetch_edges_ahead(run.edges, atom, run.batch.num_atoms);
        const Vec3<Column<double>> centre = in_every_lane(run.batch.positions[atom]);
        const Column<Index> centres = Column<Index>{} + Index(atom);
        const Image* ends = run.edges[atom].ends;
        const int64_t end = run.edge_ptr[atom + 1], stop = lesser(end, vectors_end);
        int64_t edge = run.edge_ptr[atom];
        for (; edge < stop; edge += kColumnLanes, ends += kColumnLanes) {
            const ImageColumns images = load_columns(ends);
            const Vec3<Column<double>> neighbor = positions_of(run.batch.positions, ends);
            const Vec3<Column<double>> shift = to_doubles(images.shifts);
            const Vec3<Column<double>> vector = (neighbor - centre) + combine(shift, cell);
            const Column<double> distance =
                square_roots(squared_distance(run.rule, centre, neighbor, shift, cell));

            store(out.centres + edge, centres);
            store(out.neighbors + edge, convert<Index>(images.atoms));
            store_shifts(out.shifts + edge, ends);
            store_rows(out.vectors + edge, convert<Real>(vector));
            store(out.distances + edge, convert<Real>(distance));
            if (!kLineGraph) continue;
            const Vec3<Column<Real>> direction = convert<Real>((1 / distance) * vector);
            for (int axis = 0; axis < 3; ++axis) store(run.directions[axis] + edge, direction[axis]);
            store(run.tags + edge, tag_of(convert<uint32_t>(images.atoms), convert<uint32_t>(images.shifts)));
        }
        for (; edge < end; ++edge) write_one_edge(shared_run, edge, atom, shared_cell, *ends++);
    }
}

// A rule that repeats edges has no long ones beside short ones, so an atom's added edges are its last.
template <class Real, class Index> void flag_added_edges(const AtomRun<Real, Index>& run) {
    bool* const added = run.out.added;
    const int64_t* const edge_ptr = run.edge_ptr;
    memset(added + edge_ptr[run.atoms.begin], false, edge_ptr[run.atoms.end] - edge_ptr[run.atoms.begin]);
    for (int32_t atom = run.atoms.begin; atom < run.atoms.end; ++atom)
        for (int64_t edge = edge_ptr[atom] + run.edges[atom].num_selected; edge < edge_ptr[atom + 1]; ++edge)
            added[edge] = true;
}

template <class Real, class Index> void write_edges(const AtomRun<Real, Index>& run) {
    const auto write =
        run.rule.has_line_graph() ? write_edges_of<true, Real, Index> : write_edges_of<false, Real, Index>;
    int32_t structure = run.first_structure;
    for (int32_t atom = run.atoms.begin; atom < run.atoms.end; ++structure) {
        const int32_t end = lesser(int32_t(run.batch.ptr[structure + 1]), run.atoms.end);
        write(run, {atom, end}, run.batch.cells[structure]);
        while (atom < end) run.out.batch[atom++] = structure;
    }
    if (run.out.added) flag_added_edges(run);
}

}  // namespace
}  // namespace lazygraph::cpu
