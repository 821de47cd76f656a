// The edges under Voronoi, a warp for each atom. Each cell is cut once to count its faces, and again to list
// them.
#include "cuda/kernels/fill.cu"

namespace lazygraph::cuda {

// With room for this many faces, a block's cells fit in its shared memory.
constexpr int kUsualFaces = 72;

__device__ Neighbor warp_nearest(Neighbor mine) {
    for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
        Neighbor other;
        other.distance = __shfl_xor_sync(kAllLanes, mine.distance, lanes);
        other.atom = __shfl_xor_sync(kAllLanes, mine.atom, lanes);
        for (int axis = 0; axis < 3; ++axis)
            other.shift[axis] = __shfl_xor_sync(kAllLanes, mine.shift[axis], lanes);
        if (other < mine) mine = other;
    }
    return mine;
}

// In each turn the lanes find the nearest neighbor that still cuts the cell, and the first lane cuts.
template <class Cell> __device__ Fault cut_cell(const Search& search, int32_t centre, Cell& cell) {
    const Surroundings surroundings(search, centre);
    const Frame& frame = surroundings.layout().frame;
    __syncwarp();  // the last atom's cell may still be read
    if (lane() == 0) cell.start(frame);
    Neighbor passed = everything_within(-1);
    double radius = surroundings.layout().first_radius;
    while (true) {
        __syncwarp();
        const double reach = cell.reach();
        Neighbor next = everything_within(lesser(radius, reach));
        const bool searched =
            surroundings.for_each_within(next.distance, [&](bool found, const Neighbor& neighbor) {
                if (!found || !(passed < neighbor && neighbor < next)) return;
                const Vec3d vector = surroundings.vector_to(neighbor);
                if (is_coincident(search.rule, centre, neighbor) ||
                    (is_in_box(frame, vector) && cell.is_cut_by(vector)))
                    next = neighbor;
            });
        if (!searched) return Fault::shift_overflow;
        passed = warp_nearest(next);
        __syncwarp();  // every lane has read the cell
        if (passed.atom == INT32_MAX) {
            if (reach <= radius) return Fault::none;
            radius = grow_radius(radius, reach);
        } else if (is_coincident(search.rule, centre, passed)) {
            return Fault::coincident_atoms;
        } else {
            const bool is_full = lane() == 0 && !cell.cut(passed, surroundings.vector_to(passed));
            if (__ballot_sync(kAllLanes, is_full)) return Fault::too_many_neighbors;
        }
    }
}

// The order of arrival differs between runs. write_faces undoes that.
__device__ void add_face(const Search& search, int32_t centre, const Face& face) {
    if (search.is_filling) {
        search.outputs.faces[search.edge_ptr[centre] + atomicAdd(&search.listed_faces[centre], 1)] = face;
        return;
    }
    Degree& degree = search.degrees[centre];
    atomicAdd(&degree.all, 1);
    if (!search.rule.is_short(face.neighbor.distance)) return;
    atomicAdd(&degree.short_out, 1);
    if (loses_successor(search.rule, face.neighbor.atom == centre, true)) atomicAdd(&degree.lost_triplets, 1);
}

// Gives both ends each face that the centre owns.
template <class Cell> __device__ Fault add_faces(const Search& search, int32_t centre, Cell& cell) {
    const Fault fault = cut_cell(search, centre, cell);
    if (fault != Fault::none) return fault;
    if (lane() == 0) cell.measure_faces();
    __syncwarp();
    for (int face = 1 + lane(); face < cell.end_of_faces(); face += kWarpSize) {
        if (!cell.selects(search.rule, centre, face)) continue;
        const Neighbor neighbor = cell.neighbor(face);
        add_face(search, centre, {neighbor, cell.area(face)});
        add_face(search, neighbor.atom, {{neighbor.distance, centre, -neighbor.shift}, cell.area(face)});
    }
    return Fault::none;
}

__device__ bool lacks_room(const Search& search) {
    return search.is_filling && !fits(search.totals->status(), search.outputs);
}

extern "C" __global__ void find_faces(Search search) {
    __shared__ VoronoiCell<kUsualFaces> cells[kWarpsPerBlock];
    int32_t centre;
    if (lacks_room(search) || !claim_centre(search, centre)) return;
    const Fault fault = add_faces(search, centre, cells[warp_in_block()]);
    if (lane() != 0 || search.is_filling) return;
    if (fault == Fault::too_many_neighbors)
        search.crowded[atomicAdd(&search.totals->num_crowded, 1)] = centre;
    else
        refuse(search, fault, search.structure_of[centre]);
}

// A few warps start those cells again that had no room, in global memory.
extern "C" __global__ void find_crowded_faces(Search search) {
    if (lacks_room(search)) return;
    for (int64_t at = warp_number(); at < search.totals->num_crowded; at += thread_count() / kWarpSize) {
        if (__ballot_sync(kAllLanes, search.is_refused())) return;
        const int32_t centre = search.crowded[at];
        refuse(search, add_faces(search, centre, search.large_cells[warp_number()]),
               search.structure_of[centre]);
    }
}

// Each face becomes the edge at its rank, nearest first. That also puts the short edges first.
extern "C" __global__ void write_faces(Search search) {
    int32_t centre;
    if (!start_writing(search, centre)) return;
    const Outputs& outputs = search.outputs;
    const Surroundings surroundings(search, centre);
    const int64_t begin = search.edge_ptr[centre], end = search.edge_ptr[centre + 1];
    for (int64_t at = begin + lane(); at < end; at += kWarpSize) {
        const Face face = outputs.faces[at];
        int64_t edge = begin;
        for (int64_t other = begin; other < end; ++other)
            edge += outputs.faces[other].neighbor < face.neighbor;
        outputs.write_edge(edge, centre, face.neighbor, surroundings.vector_to(face.neighbor), false);
        outputs.write_real(outputs.face_areas, edge, face.area);
    }
}

}  // namespace lazygraph::cuda
