// An atom's Voronoi cell: a box, cut by the plane halfway to each neighbor, nearest first (Ray and others
// 2018, "Meshless Voronoi on the GPU").
//
// A plane that misses the cell changes nothing. So every back end that offers the others in the order of
// Neighbor gets the same cell, bit for bit. The two cells at a face round differently, so only one of them
// decides: its *owner* selects the edge, and adds the reverse with the same area.
#pragma once

#include "geometry/lattice.hpp"
#include "geometry/rule.hpp"

namespace lazygraph {

// A cell that needs more is refused. Real atoms have up to about a hundred.
constexpr int kMaxFaces = 4000;

// An atom's own images keep its cell within half of each basis vector b, that is |x . b| <= b . b / 2. So its
// neighbors lie within twice that, however much vacuum there is. This is that box, and a little more.
LG_INLINE double box_limit(Vec3d basis_vector) { return 1.001 * dot(basis_vector, basis_vector); }

LG_INLINE bool is_in_box(const Frame& frame, Vec3d vector) {
    bool is_inside = true;
    for (int axis = 0; axis < 3; ++axis)
        is_inside &= fabs(dot(vector, frame.basis[axis])) <= box_limit(frame.basis[axis]);
    return is_inside;
}

// How many cells the box reaches along an axis, with room for rounding in float32.
LG_INLINE double cells_in_box(const Frame& frame, int axis) {
    double cells = 0.01;
    for (int other = 0; other < 3; ++other)
        cells += fabs(dot(frame.reciprocal[axis], frame.reciprocal[other])) * box_limit(frame.basis[other]);
    return cells;
}

// No plane lies between two atoms in one place.
LG_INLINE bool is_coincident(const Rule& rule, int32_t centre, const Neighbor& neighbor) {
    return neighbor.distance <= rule.min_distance && !(neighbor.atom == centre && neighbor.shift == Shift{});
}

LG_INLINE bool owns_face(int32_t centre, int32_t atom, Shift shift) {
    return Neighbor{0, centre, {}} < Neighbor{0, atom, shift};
}

// Three sides meet at each vertex. Where more planes meet, as in a perfect lattice, several vertices coincide
// and the faces between them have no area. A cut follows the links between sides and puts each new vertex on
// an old side, so the cell stays closed whichever way rounding sorts the vertices that lie on the plane.
template <int kRoom> class VoronoiCell {
public:
    // Makes the cell the box, around an atom at the origin.
    LG_INLINE void start(const Frame& frame) {
        num_vertices_ = 8;
        num_faces_ = 1;  // face 0 stands for all of the box's, none of which will be left
        for (int vertex = 0; vertex < 8; ++vertex) {
            Vec3d corner{};
            for (int axis = 0; axis < 3; ++axis) {
                const double sign = vertex >> axis & 1 ? 1 : -1;
                corner = corner + sign * box_limit(frame.basis[axis]) * frame.reciprocal[axis];
            }
            place(vertex, corner);
            // Every other corner is a mirror image, so it takes the axes in the opposite order.
            const bool is_mirrored = (vertex ^ vertex >> 1 ^ vertex >> 2) & 1;
            for (int turn = 0; turn < 3; ++turn) {
                const int opposite = (3 - turn) % 3, axis = is_mirrored ? opposite : turn;
                twins_[side_of(vertex, turn)] = side_of(vertex ^ 1 << axis, opposite);
                faces_[side_of(vertex, turn)] = 0;
            }
        }
    }

    // No neighbor beyond this distance cuts the cell.
    LG_INLINE double reach() const {
        double farthest = 0;
        for (int vertex = 0; vertex < num_vertices_; ++vertex)
            farthest = greater(farthest, dot(position(vertex), position(vertex)));
        return 2 * sqrt(farthest);
    }

    // Whether the neighbor at `vector` cuts off more than rounding. With an `allowance` in Å², whether it
    // nearly does.
    LG_INLINE bool is_cut_by(Vec3d vector, double allowance = 0) const {
        const double limit = (0.5 + 0x1p-48) * dot(vector, vector) - allowance;
        // Compilers vectorize this gathering of signs, and not a comparison.
        int64_t signs = 0;
        for (int vertex = 0; vertex < num_vertices_; ++vertex) {
            const double depth = limit - dot(position(vertex), vector);
            int64_t bits;
            memcpy(&bits, &depth, sizeof bits);
            signs |= bits;
        }
        return signs < 0;
    }

    // Returns false if there is no room for the result.
    LG_INLINE bool cut(const Neighbor& neighbor, Vec3d vector) {
        const int first_new = num_vertices_;
        const double limit = 0.5 * dot(vector, vector);
        for (int vertex = 0; vertex < first_new; ++vertex)
            heights_[vertex] = dot(position(vertex), vector) - limit;
        int num_lost = 0, num_new = 0;
        for (int vertex = 0; vertex < first_new; ++vertex) {
            lost_[num_lost] = Id(vertex);
            num_lost += heights_[vertex] > 0;
        }
        for (int at = 0; at < num_lost; ++at) {
            for (int turn = 0; turn < 3; ++turn) {
                const Id side = crossing_[num_new] = side_of(lost_[at], turn);
                num_new += !(heights_[vertex_of(twins_[side])] > 0);
            }
        }
        if (num_faces_ == kRoom || first_new + num_new > kVertices) return false;

        for (int at = 0; at < num_new; ++at) split(crossing_[at], first_new + at);
        // Around each face that is cut, the lost sides lead from one new vertex to the next.
        for (int at = 0; at < num_new; ++at) {
            Id side = twins_[turned(crossing_[at])];
            while (vertex_of(side) < first_new) side = twins_[turned(side)];
            join(side_of(first_new + at, 1), side_of(vertex_of(side), 2));
        }
        num_vertices_ += num_new;
        while (num_lost > 0) move(--num_vertices_, lost_[--num_lost]);
        neighbors_[num_faces_++] = neighbor;
        return true;
    }

    // Call it once all neighbors have cut.
    LG_INLINE void measure_faces() {
        for (int face = 0; face < num_faces_; ++face) normals_[face] = {};
        for (int vertex = 0; vertex < num_vertices_; ++vertex) {
            const Vec3d from = position(vertex);
            for (int turn = 0; turn < 3; ++turn) {
                const Id side = side_of(vertex, turn);
                Vec3d& normal = normals_[faces_[side]];
                normal = normal + cross(from, position(vertex_of(twins_[side])) - from);
            }
        }
    }

    // Faces are numbered from 1 and end before this, nearest first. One that was cut away has no area.
    LG_INLINE int end_of_faces() const { return num_faces_; }
    LG_INLINE const Neighbor& neighbor(int face) const { return neighbors_[face]; }
    LG_INLINE double area(int face) const { return 0.5 * norm(normals_[face]); }

    LG_INLINE bool selects(const Rule& rule, int32_t centre, int face) const {
        return owns_face(centre, neighbor(face).atom, neighbor(face).shift) && area(face) > rule.min_area;
    }

private:
    // Of a vertex, a face or a side. A side leads from its vertex to that of its twin, along its face.
    using Id = unsigned short;
    static constexpr int kVertices = 2 * kRoom;  // by Euler's formula
    static_assert(4 * kVertices <= 1 << 16, "each side needs an Id");

    LG_INLINE static Id side_of(int vertex, int turn) { return Id(4 * vertex + turn); }
    LG_INLINE static int vertex_of(Id side) { return side / 4; }
    // The next side of the same vertex. It follows this one's twin around their face.
    LG_INLINE static Id turned(Id side) { return Id(side % 4 == 2 ? side - 2 : side + 1); }

    LG_INLINE Vec3d position(int vertex) const { return {{x_[vertex], y_[vertex], z_[vertex]}}; }
    LG_INLINE void place(int vertex, Vec3d at) { x_[vertex] = at[0], y_[vertex] = at[1], z_[vertex] = at[2]; }
    LG_INLINE void join(Id side, Id twin) { twins_[side] = twin, twins_[twin] = side; }

    // Puts `vertex` where a side from a lost vertex to a kept one crosses the plane.
    LG_INLINE void split(Id inward, int vertex) {
        const Id outward = twins_[inward];
        const int lost = vertex_of(inward), kept = vertex_of(outward);
        const double share = heights_[kept] / (heights_[kept] - heights_[lost]);
        place(vertex, position(kept) + share * (position(lost) - position(kept)));
        faces_[side_of(vertex, 0)] = faces_[inward];
        faces_[side_of(vertex, 1)] = faces_[outward];
        faces_[side_of(vertex, 2)] = Id(num_faces_);
        join(side_of(vertex, 0), outward);
        twins_[inward] = side_of(vertex, 0);
    }

    LG_INLINE void move(int from, int to) {
        if (from == to) return;
        place(to, position(from));
        for (int turn = 0; turn < 3; ++turn) {
            faces_[side_of(to, turn)] = faces_[side_of(from, turn)];
            join(side_of(to, turn), twins_[side_of(from, turn)]);
        }
    }

    int num_vertices_, num_faces_;
    double x_[kVertices], y_[kVertices], z_[kVertices];
    Id twins_[4 * kVertices], faces_[4 * kVertices];  // of each side
    Neighbor neighbors_[kRoom];
    Vec3d normals_[kRoom];  // twice as long as the face's area

    // Of one cut.
    double heights_[kVertices];  // above the plane
    Id lost_[kVertices];
    Id crossing_[3 * kRoom + 1];  // the sides from a lost vertex to a kept one
};

}  // namespace lazygraph
