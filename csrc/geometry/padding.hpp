// Fills a graph up to fixed sizes with one more structure: an atom in a cubic cell, with edges to its images.
//
// A batch that does not fit, or is refused, still gets valid indices, because nothing waits to learn of it
// before a model runs. Its floats are NaN.
#pragma once

#include "geometry/outputs.hpp"

namespace lazygraph {

// The padding needs an edge of its own, or a model could divide by its number of edges.
LG_INLINE bool fits(const Status& found, const Outputs& outputs) {
    return found.fault == int64_t(Fault::none) &&
           (!outputs.status || (found.edges < outputs.num_edges && found.triplets <= outputs.num_triplets));
}

// In Å, of the padding's edges: just within the cutoff, where an envelope has all but vanished. Only Radius
// must have a cutoff, and a model has seen edges of 5 Å.
LG_INLINE double padding_length(const Rule& rule) {
    return 0.999 * (rule.is_radius() ? rule.cutoff : lesser(rule.cutoff, 5.0));
}

class Padding {
public:
    LG_INLINE Padding(const Batch& batch, const Rule& rule, const Outputs& outputs, const Status& found)
        : batch_(batch),
          outputs_(outputs),
          found_(found),
          length_(padding_length(rule)),
          fits_(fits(found, outputs)),
          first_edge_(fits_ ? found.edges : lesser<int64_t>(batch.num_structures, outputs.num_edges - 1)),
          first_triplet_(fits_ ? found.triplets : 0) {}

    // Each of the `workers` writes its share, and none reads what another writes.
    LG_INLINE void write(int64_t worker, int64_t workers) const {
        if (worker == 0) write_structure(fits_ ? found_.edges : write_stand_ins());
        for (int64_t edge = first_edge_ + worker; edge < outputs_.num_edges; edge += workers)
            write_edge(edge, batch_.num_atoms);
        for (int64_t triplet = first_triplet_ + worker; triplet < outputs_.num_triplets; triplet += workers)
            write_triplet(triplet);
        if (fits_) return;
        for (int64_t atom = worker; atom < batch_.num_atoms; atom += workers) {
            outputs_.write_index(outputs_.batch, atom, find_structure(batch_, int32_t(atom)));
            write_position(atom);
        }
        for (int64_t structure = worker; structure < batch_.num_structures; structure += workers)
            write_cell(structure);
    }

private:
    LG_INLINE double or_nan(double value) const { return fits_ ? value : infinity() - infinity(); }

    // Edges lead along x, y, -x and -y in turn, so each is at a right angle to the next.
    LG_INLINE void write_edge(int64_t edge, int32_t atom) const {
        const int32_t sign = edge % 4 < 2 ? 1 : -1;
        const Shift shift{{edge % 2 ? 0 : sign, edge % 2 ? sign : 0, 0}};
        const double length = or_nan(length_);
        outputs_.write_edge(edge, atom, {length, atom, shift}, length * shift.as<double>(), false);
        if (outputs_.face_areas) outputs_.write_real(outputs_.face_areas, edge, length * length);
    }

    // Triplets are spread over the spare edges, or a model's sums would all queue at one address.
    LG_INLINE void write_triplet(int64_t triplet) const {
        const int64_t edges = outputs_.num_edges - first_edge_;
        const int64_t per_edge = (outputs_.num_triplets - first_triplet_ + edges - 1) / edges;
        const int64_t first = first_edge_ + (triplet - first_triplet_) / per_edge;
        const int64_t second = first + 1 < outputs_.num_edges ? first + 1 : first - (edges > 1);
        outputs_.write_index(outputs_.triplet_index, triplet, first);
        outputs_.write_index(outputs_.triplet_index, outputs_.num_triplets + triplet, second);
        outputs_.write_real(outputs_.cosines, triplet, or_nan(edges > 1 ? 0 : -1));
    }

    LG_INLINE void write_position(int64_t atom) const {
        for (int axis = 0; axis < 3; ++axis)
            outputs_.write_real(outputs_.positions, 3 * atom + axis, or_nan(0));
    }

    LG_INLINE void write_cell(int64_t structure) const {
        for (int at = 0; at < 9; ++at)
            outputs_.write_real(outputs_.cell, 9 * structure + at, or_nan(at % 4 ? 0 : length_));
    }

    LG_INLINE void write_structure(int64_t real_edges) const {
        const int32_t atom = batch_.num_atoms, structure = batch_.num_structures;
        if (fits_) *outputs_.status = found_;
        outputs_.numbers[atom] = atom > 0 ? outputs_.numbers[0] : 1;  // an element that the model knows
        write_position(atom);
        write_cell(structure);
        outputs_.pbc[structure] = {{1, 1, 1}};
        outputs_.ptr[structure + 1] = atom + 1;
        outputs_.write_index(outputs_.batch, atom, structure);
        outputs_.counts.atoms[structure] = 1;
        outputs_.counts.edges[structure] = outputs_.num_edges - real_edges;
        outputs_.counts.triplets[structure] = outputs_.num_triplets - first_triplet_;
    }

    // Gives each structure one edge while there is room, so that the NaN reaches its prediction. Returns
    // how many that made.
    LG_INLINE int64_t write_stand_ins() const {
        const Counts counts = outputs_.counts;
        Status status = found_;
        if (status.fault == int64_t(Fault::none)) {
            status.fault = int64_t(Fault::over_capacity);
            for (int32_t structure = 0; structure < batch_.num_structures; ++structure)
                if (counts.edges[structure] > counts.edges[status.structure]) status.structure = structure;
        }
        *outputs_.status = status;

        int64_t edge = 0;
        for (int32_t structure = 0; structure < batch_.num_structures; ++structure) {
            const int64_t begin = batch_.ptr[structure];
            const int64_t atoms = has_sound_ptr(batch_, structure) ? batch_.ptr[structure + 1] - begin : 0;
            const bool gets_edge = atoms > 0 && edge < first_edge_;
            if (gets_edge) write_edge(edge++, int32_t(begin));
            counts.atoms[structure] = atoms;
            counts.edges[structure] = gets_edge;
            counts.triplets[structure] = 0;
        }
        for (int64_t spare = edge; spare < first_edge_; ++spare) write_edge(spare, batch_.num_atoms);
        return edge;
    }

    const Batch& batch_;
    const Outputs& outputs_;
    const Status found_;
    const double length_;
    const bool fits_;
    const int64_t first_edge_, first_triplet_;  // from which on all are the padding's
};

}  // namespace lazygraph
