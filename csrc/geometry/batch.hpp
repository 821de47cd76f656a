// The structures that a search reads, and the reasons to refuse them.
#pragma once

#include "geometry/vec3.hpp"

namespace lazygraph {

// The arrays of a Structures.
struct Batch {
    const int64_t* numbers;
    const Vec3d* positions;
    const Rows<double>* cells;
    const Vec3<uint8_t>* pbc;
    const int64_t* ptr;
    int32_t num_structures;
    int32_t num_atoms;
};

// From the addresses of numbers, positions, cell, pbc and ptr.
template <class Address> Batch make_batch(const Address* at, int32_t num_structures, int32_t num_atoms) {
    return {reinterpret_cast<const int64_t*>(at[0]),
            reinterpret_cast<const Vec3d*>(at[1]),
            reinterpret_cast<const Rows<double>*>(at[2]),
            reinterpret_cast<const Vec3<uint8_t>*>(at[3]),
            reinterpret_cast<const int64_t*>(at[4]),
            num_structures,
            num_atoms};
}

// Mirrored by Fault in lazygraph/engine/limits.py.
enum class Fault : int32_t {
    none,
    bad_ptr,
    not_finite,
    huge_coordinate,
    dependent_vectors,
    shift_overflow,
    too_many_neighbors,
    too_many_bytes,
    over_capacity,
    coincident_atoms,
    open_axis,
};

// More than this for one atom is nearly always a cell in the wrong unit.
constexpr int32_t kMaxNeighbors = 100000;
// Atoms on top of each other have no edges, so no limit on the output bounds the time that their pairs take.
constexpr int32_t kMaxCoincident = 10000;
// In Å. A min_distance beyond this is meant to leave out real neighbors, of which there may be many.
constexpr double kCoincidentWithin = 1;
// In Å. Squares of distances up to a million times this still fit in float32.
constexpr double kMaxCoordinate = 1e12;
// A shift is the sum of three terms, each at most this, so it fits in int32.
constexpr double kMaxShiftTerm = 1 << 29;

LG_INLINE Fault check_coordinates(Vec3d point) {
    const Vec3d size = magnitudes(point);
    if (size[0] <= kMaxCoordinate && size[1] <= kMaxCoordinate && size[2] <= kMaxCoordinate)
        return Fault::none;
    const bool finite = size[0] < infinity() && size[1] < infinity() && size[2] < infinity();
    return finite ? Fault::huge_coordinate : Fault::not_finite;
}

// For the number of atoms within `min_distance` of one, which includes itself.
LG_INLINE Fault check_too_close(int64_t count, double min_distance) {
    if (count > kMaxCoincident && min_distance <= kCoincidentWithin) return Fault::coincident_atoms;
    return count > kMaxNeighbors ? Fault::too_many_neighbors : Fault::none;
}

LG_INLINE bool has_sound_ptr(const Batch& batch, int32_t structure) {
    const int64_t begin = batch.ptr[structure], end = batch.ptr[structure + 1];
    return 0 <= begin && begin <= end && end <= batch.num_atoms && (structure > 0 || begin == 0) &&
           (structure + 1 < batch.num_structures || end == batch.num_atoms);
}

// Within the batch even if its ptr is not sound.
LG_INLINE int32_t find_structure(const Batch& batch, int32_t atom) {
    int32_t low = 0, high = batch.num_structures - 1;
    while (low < high) {
        const int32_t middle = low + (high - low) / 2;
        if (batch.ptr[middle + 1] <= atom)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

}  // namespace lazygraph
